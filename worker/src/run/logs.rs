//! Limits the size of an action's standard output and standard error, and reads pieces of them.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use headroom_proto::ByteSize;

/// The size of its logs at which an action is stopped, since it would go on to fill the disk.
pub const MAX_TOTAL_SIZE: ByteSize = ByteSize::gib(1);
/// The amount that is kept of each end of a long log.
const SIZE_KEPT_PER_END: ByteSize = ByteSize::mib(32);
const PIECE_BYTES: u64 = 64 * 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Waits until `logs` together hold [`MAX_TOTAL_SIZE`].
pub async fn wait_for_overflow(logs: &[PathBuf]) {
    let mut total = 0;
    while total < MAX_TOTAL_SIZE.0 {
        tokio::time::sleep(POLL_INTERVAL).await;
        total = 0;
        for log in logs {
            total += tokio::fs::symlink_metadata(log).await.map_or(0, |metadata| metadata.len());
        }
    }
}

/// Cuts the middle out of a long log. This blocks.
pub fn truncate_middle(log: &Path) -> io::Result<()> {
    let size =
        fs::symlink_metadata(log).ok().filter(fs::Metadata::is_file).map_or(0, |metadata| metadata.len());
    if size <= 2 * SIZE_KEPT_PER_END.0 + 4096 {
        return Ok(());
    }
    let (mut tail, mut file) = (File::open(log)?, File::options().write(true).open(log)?);
    tail.seek(SeekFrom::Start(size - SIZE_KEPT_PER_END.0))?;
    file.seek(SeekFrom::Start(SIZE_KEPT_PER_END.0))?;
    write!(file, "\n[headroom left out {} here]\n", ByteSize(size - 2 * SIZE_KEPT_PER_END.0))?;
    io::copy(&mut tail.take(SIZE_KEPT_PER_END.0), &mut file)?;
    let end = file.stream_position()?;
    file.set_len(end)
}

/// Reads the end of each log, where a program says why it failed. This blocks.
pub fn tails(logs: [&Path; 2]) -> String {
    logs.map(|path| String::from_utf8_lossy(&read_piece(path, None).unwrap_or_default()).into_owned())
        .join("\n")
}

/// Reads a piece of a log from `offset`, or else its end. This blocks.
pub fn read_piece(path: &Path, offset: Option<u64>) -> io::Result<Vec<u8>> {
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)?;
    let end_start = file.metadata()?.len().saturating_sub(PIECE_BYTES);
    file.seek(SeekFrom::Start(offset.unwrap_or(end_start)))?;
    let mut bytes = Vec::new();
    file.take(PIECE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
