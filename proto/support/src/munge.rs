//! Makes and checks MUNGE credentials, with MUNGE's own programs. A credential says which Unix user of a cluster made it.

use std::{io, process::Stdio, time::Duration};

use headroom_proto::{Invalid, invalid};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::text;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// The contents of a valid credential.
pub struct Decoded {
    /// The id of the Unix user who made the credential.
    pub user_id: u32,
    /// That user as MUNGE prints them, such as `ada (1000)`.
    pub user: String,
    /// The bytes that the user put in the credential.
    pub payload: Vec<u8>,
}

/// Makes a credential of this Unix user. If there is a `reader`, only the user with that id can decode it.
pub async fn encode(payload: &[u8], reader: Option<u32>) -> Result<String, Invalid> {
    let restriction = reader.map(|id| format!("--restrict-uid={id}"));
    let credential = run(Command::new("munge").args(restriction), payload).await?;
    Ok(String::from_utf8_lossy(&credential).trim().into())
}

/// Decodes `credential`. MUNGE refuses a credential that is forged, old, for another reader, or was decoded before.
pub async fn decode(credential: &str) -> Result<Decoded, Invalid> {
    let output = run(Command::new("unmunge").arg("--keys=STATUS,UID"), credential.as_bytes()).await?;
    // A blank line separates the metadata from the payload, if there is a payload.
    let end = output.windows(2).position(|pair| pair == b"\n\n").unwrap_or(output.len());
    let metadata = String::from_utf8_lossy(&output[..end]);
    let user = metadata.lines().find_map(|line| line.strip_prefix("UID:")).unwrap_or_default().trim();
    let user_id = user.rsplit_once('(').and_then(|(_, id)| id.strip_suffix(')')?.parse().ok());
    Ok(Decoded {
        user_id: user_id.ok_or_else(|| invalid!("unmunge named no user, but printed {metadata:?}"))?,
        user: user.into(),
        payload: output.get(end + 2..).unwrap_or_default().into(),
    })
}

/// Runs `command` with `input`, and returns what it prints.
async fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>, Invalid> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let finish = async {
        let mut child = command.spawn()?;
        // Both programs read all their input before they print. If one fails earlier, its exit status says why.
        if let Some(mut stdin) = child.stdin.take() {
            _ = stdin.write_all(input).await;
        }
        child.wait_with_output().await
    };
    let output =
        tokio::time::timeout(COMMAND_TIMEOUT, finish).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    let output = output.map_err(|error| invalid!("cannot run {program}: {error}"))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    // For a credential that is old or replayed, unmunge gives the reason only as its first line of metadata.
    let printed =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    let reason = printed.lines().next().unwrap_or_default().trim_start_matches("STATUS:").trim();
    Err(invalid!("{program} failed: {}", text::shortened(&text::one_line(reason), 300)))
}
