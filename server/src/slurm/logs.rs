//! Manages the jobs' logs, in a directory that the server and the nodes share.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use headroom_support::blocking;

use super::failure::{Failure, last_lines};

/// Pruning keeps this many logs. It begins once there are a tenth more.
const MAX_LOGS: usize = 1000;
const TAIL_BYTES: u64 = 4096;

/// Returns the name of the log of the job with the id `job`.
pub fn file_name(job: &str) -> String {
    format!("headroom-{job}.log")
}

/// Creates the directory, and removes all logs but those that were written to last.
pub async fn prepare(dir: PathBuf) -> Result<(), Failure> {
    let shown = dir.display().to_string();
    let prepared = blocking(move || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let is_log =
            |name: &str| Some(name.strip_prefix("headroom-")?.strip_suffix(".log")?.parse::<u64>().is_ok());
        let entries = fs::read_dir(&dir)?.flatten();
        let mut logs: Vec<_> =
            entries.filter(|entry| entry.file_name().to_str().and_then(is_log) == Some(true)).collect();
        if logs.len() > MAX_LOGS + MAX_LOGS / 10 {
            logs.sort_by_cached_key(|log| {
                std::cmp::Reverse(log.metadata().and_then(|found| found.modified()).ok())
            });
            for log in &logs[MAX_LOGS..] {
                _ = fs::remove_file(log.path());
            }
        }
        Ok(())
    });
    (prepared.await.unwrap_or_else(|error| Err(io::Error::other(error)))).map_err(|error| {
        Failure::permanent(format!(
            "The server cannot use {shown} for logs: {error}. Choose another `log-dir`"
        ))
    })
}

/// Returns the failure of a job that ended before its worker joined, with the end of its log if there is one.
pub async fn diagnose_early_exit(dir: &Path, job: &str) -> Failure {
    let path = dir.join(file_name(job));
    let shown = path.display().to_string();
    let tail = blocking(move || {
        let (mut file, mut tail) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut tail)?;
        io::Result::Ok(last_lines(&String::from_utf8_lossy(&tail)))
    });
    let evidence = match tail.await {
        Ok(Ok(tail)) if tail.is_empty() => format!("{shown} is empty: a line of `setup` may have failed"),
        Ok(Ok(tail)) => format!("{shown} ends: {tail}"),
        _ => format!("There is no {shown}: it was cancelled, or its node cannot write to `log-dir`"),
    };
    Failure::permanent(format!("Job {job} ended before its worker joined. {evidence}"))
}
