//! Sends HTTP requests to a farm with curl.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::{Farm, tool};

/// The path of curl.
static CURL: LazyLock<String> = LazyLock::new(|| tool("curl"));

/// An HTTP response.
#[derive(Debug)]
pub struct Reply {
    /// The status code, or 0 if no response arrived.
    pub code: u16,
    /// The body. The headers come first if the request was a HEAD, or if curl was given `--include`.
    pub body: Vec<u8>,
    /// This says whether the response arrived in full, and was not cut short.
    pub is_complete: bool,
}

impl Reply {
    /// Returns the body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

/// Returns a curl command for `path` on `farm`. Add any headers to it, and pass it to [`send`].
///
/// The command trusts the farm's certificate authority, but carries no token.
pub fn curl(farm: &Farm, method: &str, path: &str) -> Command {
    let mut command = Command::new(&*CURL);
    command.args(["-q", "--silent", "--noproxy", "*", "--path-as-is", "--write-out", "%{http_code}"]);
    command.args(if method == "HEAD" { vec!["--head"] } else { vec!["--request", method] });
    command.args(farm.connect.ca_cert.iter().flat_map(|path| [Path::new("--cacert"), path]));
    command.arg(farm.http() + path);
    command
}

/// Runs a command from [`curl`], with `body` as the request's body.
pub fn send(command: &mut Command, body: Option<&[u8]>) -> Reply {
    command.args(body.iter().flat_map(|_| ["--data-binary", "@-"]));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(body.unwrap_or_default()).unwrap();
    let mut output = child.wait_with_output().unwrap();
    let code = String::from_utf8(output.stdout.split_off(output.stdout.len() - 3)).unwrap().parse().unwrap();
    Reply { code, body: output.stdout, is_complete: output.status.success() }
}

/// Sends a GET with no token.
pub fn get(farm: &Farm, path: &str) -> Reply {
    send(&mut curl(farm, "GET", path), None)
}

/// Sends a PUT with no token.
pub fn put(farm: &Farm, path: &str, body: &[u8]) -> Reply {
    send(&mut curl(farm, "PUT", path), Some(body))
}
