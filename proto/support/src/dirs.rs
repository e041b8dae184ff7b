//! Choosing and claiming the directories that hold a server's or a worker's files.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use headroom_proto::{ByteSize, Invalid, invalid};

/// Where state goes by default: the user's cache directory, or /var/tmp if that is on the network.
pub fn default_base() -> Result<PathBuf, Invalid> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    if let Some(cache) = cache.filter(|cache| network_file_system(cache).is_none()) {
        return Ok(cache.join("headroom"));
    }
    let user = rustix::process::geteuid().as_raw();
    let base = PathBuf::from(format!("/var/tmp/headroom-{user}"));
    _ = fs::DirBuilder::new().mode(0o700).create(&base);
    // Anyone could have made this name first.
    if !fs::symlink_metadata(&base).is_ok_and(|found| found.is_dir() && found.uid() == user) {
        return Err(invalid!(
            "{} is not a directory of yours; choose one with --data-dir or --work-dir",
            base.display()
        ));
    }
    Ok(base)
}

/// Creates `dir` for this user alone, and locks it for as long as the returned file is open.
/// `flag` is the option that names the directory.
pub fn claim(dir: &Path, flag: &str) -> Result<File, Invalid> {
    let failed = |error: io::Error| {
        invalid!("cannot use {}: {error}. Choose another directory with {flag}", dir.display())
    };
    if dir.as_os_str().is_empty() {
        return Err(invalid!("{flag} is empty. Name a directory, or leave it out"));
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
    let mut lock = (File::options().read(true).write(true).create(true).truncate(false))
        .open(dir.join("headroom.lock"))
        .map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(failed(error)),
        Err(TryLockError::WouldBlock) => {
            let mut holder = String::new();
            _ = lock.take(20).read_to_string(&mut holder);
            if holder.trim() == std::process::id().to_string() {
                return Err(invalid!(
                    "{} is the data directory, and cannot be {flag} too. Choose another",
                    dir.display()
                ));
            }
            return Err(invalid!(
                "{} is locked by another headroom (process {}). Stop that one, or choose another directory with {flag}",
                dir.display(),
                holder.trim()
            ));
        }
    }
    // Only a courtesy to the next process, so a full disk must not stop this one.
    _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
    if let Some(kind) = network_file_system(dir) {
        tracing::warn!(
            "{} is on {kind}, which is slow for many small files. Give {flag} a local disk",
            dir.display()
        );
    }
    Ok(lock)
}

/// Replaces a leading `~`, which no shell does for a config file or after `=`.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path,
    }
}

/// The bytes and inodes that this user can still take on the disk of `dir`.
pub fn free_space(dir: &Path) -> io::Result<(ByteSize, u64)> {
    let stats = rustix::fs::statvfs(dir)?;
    // Some file systems have no fixed number of inodes, and report none.
    let inodes = if stats.f_files == 0 { u64::MAX } else { stats.f_favail };
    Ok((ByteSize(stats.f_bavail.saturating_mul(stats.f_frsize)), inodes))
}

pub fn network_file_system(path: &Path) -> Option<&'static str> {
    match path.ancestors().find_map(|dir| rustix::fs::statfs(dir).ok())?.f_type {
        0x6969 => Some("NFS"),
        0x0BD0_0BD0 => Some("Lustre"),
        0x4750_4653 => Some("GPFS"),
        _ => None,
    }
}
