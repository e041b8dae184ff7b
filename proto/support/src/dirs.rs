//! Chooses and locks the directories that hold a server's or a worker's files.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use headroom_proto::{ByteSize, Invalid, invalid};

/// Returns the default directory for Headroom's state. It is in the user's cache directory, or in /var/tmp if that
/// directory is unknown or on a network file system. This call blocks.
pub fn default_base() -> Result<PathBuf, Invalid> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    if let Some(cache) = cache.filter(|cache| network_file_system(cache).is_none()) {
        return Ok(cache.join("headroom"));
    }
    let user = rustix::process::geteuid().as_raw();
    let base = PathBuf::from(format!("/var/tmp/headroom-{user}"));
    _ = fs::DirBuilder::new().mode(0o700).create(&base);
    // Another user could have created this path first.
    if !fs::symlink_metadata(&base).is_ok_and(|found| found.is_dir() && found.uid() == user) {
        return Err(invalid!(
            "{} is not a directory of yours; choose one with --data-dir or --work-dir",
            base.display()
        ));
    }
    Ok(base)
}

/// Creates `dir` for this user alone, and locks it for as long as the returned file is open. Errors mention `flag`,
/// the option that names the directory. This call blocks.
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
    // The process id only improves the next process's error, so a full disk must not stop this process.
    _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
    if let Some(kind) = network_file_system(dir) {
        tracing::warn!(
            "{} is on {kind}, which is slow for many small files. Give {flag} a local disk",
            dir.display()
        );
    }
    Ok(lock)
}

/// Replaces a leading `~` with the home directory. No shell does that in a config file, or after the `=` of a flag.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path,
    }
}

/// Returns the bytes and inodes that are available to this user on the file system of `dir`. This call blocks.
pub fn free_space(dir: &Path) -> io::Result<(ByteSize, u64)> {
    let stats = rustix::fs::statvfs(dir)?;
    // Some file systems have no fixed number of inodes, and report none.
    let inodes = if stats.f_files == 0 { u64::MAX } else { stats.f_favail };
    Ok((ByteSize(stats.f_bavail.saturating_mul(stats.f_frsize)), inodes))
}

/// Returns "NFS", "Lustre" or "GPFS" if `path` is on such a file system. For a path that does not exist, its nearest
/// existing ancestor decides. This call blocks.
pub fn network_file_system(path: &Path) -> Option<&'static str> {
    match path.ancestors().find_map(|dir| rustix::fs::statfs(dir).ok())?.f_type {
        0x6969 => Some("NFS"),
        0x0BD0_0BD0 => Some("Lustre"),
        0x4750_4653 => Some("GPFS"),
        _ => None,
    }
}
