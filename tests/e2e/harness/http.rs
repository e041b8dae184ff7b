//! HTTP requests, by curl.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::{Farm, tool};

static CURL: LazyLock<String> = LazyLock::new(|| tool("curl"));

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub body: Vec<u8>,
    /// It was not cut short.
    pub is_whole: bool,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

pub fn curl(farm: &Farm, method: &str, path: &str) -> Command {
    let mut command = Command::new(&*CURL);
    command.args(["-q", "--silent", "--noproxy", "*", "--path-as-is", "--write-out", "%{http_code}"]);
    command.args(if method == "HEAD" { vec!["--head"] } else { vec!["--request", method] });
    command.args(farm.connect.ca_cert.iter().flat_map(|path| [Path::new("--cacert"), path]));
    command.arg(farm.http() + path);
    command
}

pub fn send(command: &mut Command, body: Option<&[u8]>) -> Reply {
    command.args(body.iter().flat_map(|_| ["--data-binary", "@-"]));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(body.unwrap_or_default()).unwrap();
    let mut output = child.wait_with_output().unwrap();
    let code = String::from_utf8(output.stdout.split_off(output.stdout.len() - 3)).unwrap().parse().unwrap();
    Reply { code, body: output.stdout, is_whole: output.status.success() }
}

pub fn get(farm: &Farm, path: &str) -> Reply {
    send(&mut curl(farm, "GET", path), None)
}

pub fn put(farm: &Farm, path: &str, body: &[u8]) -> Reply {
    send(&mut curl(farm, "PUT", path), Some(body))
}
