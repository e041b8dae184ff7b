//! Computes the state of all the software that an action could read, for a run that has no full trace. Everything here
//! blocks.
//!
//! The state rests mostly on the files' sizes and dates, since there are far too many files to read.

use std::{
    collections::HashSet,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use headroom_proto::{ByteSize, Digest};
use headroom_support::dirs;

use super::{FieldHasher, HOST_IDENTITY_FILES, changed_at, names_in};
use crate::{facts::is_system, sys::scan_cache::ScanCache};

/// The most entries that a tree may have. A larger tree has no state, so no untraced result is cached.
const MAX_ENTRIES: usize = 3_000_000;
/// The paths that are left out. They differ between the hosts of one cluster or change by themselves, and hold nothing
/// that a build uses.
const SKIPPED: [&str; 19] = [
    "etc/NetworkManager",
    "etc/adjtime",
    "etc/fstab",
    "etc/group-",
    "etc/lvm",
    "etc/netplan",
    "etc/network",
    "etc/passwd-",
    "etc/ssh",
    "etc/sysconfig",
    "etc/udev",
    "usr/lib/debug",
    "usr/lib/firmware",
    "usr/lib/modules",
    "usr/lib/sysimage",
    "usr/share/doc",
    "usr/share/man",
    "usr/share/rpm",
    "usr/tmp",
];
/// The size of the largest file that is identified by its contents, outside the system's packages.
const MAX_READ_FILE: ByteSize = ByteSize::mib(1);
/// The most that is read of one tree's files.
const MAX_READ: ByteSize = ByteSize::mib(64);

pub struct Tree {
    top: PathBuf,
    state: ScanCache<Option<(Digest, SystemTime)>>,
}

impl Tree {
    pub fn new(top: PathBuf) -> Self {
        Self { top, state: ScanCache::default() }
    }

    /// Returns a digest of the tree without its `hidden` paths, and the time of its last change.
    pub fn state(&self, hidden: &[PathBuf]) -> Option<(Digest, SystemTime)> {
        self.state.get(|| walk(&self.top, hidden))
    }
}

fn walk(top: &Path, hidden: &[PathBuf]) -> Option<(Digest, SystemTime)> {
    // A program can set a file's date, but not its change time. The change time differs between hosts, though, unless
    // they share the file.
    let is_shared = dirs::network_file_system(top).is_some();
    let is_packaged = is_system(top) && top != "/etc";
    let mut read_allowance = if is_shared || is_packaged { 0 } else { MAX_READ.0 };
    let skipped =
        SKIPPED.iter().map(|path| Path::new("/").join(path)).chain(HOST_IDENTITY_FILES.map(PathBuf::from));
    let skipped: HashSet<_> = skipped.chain(hidden.iter().cloned()).collect();
    let (mut hasher, mut changed, mut pending) =
        (FieldHasher::default(), SystemTime::UNIX_EPOCH, vec![top.to_owned()]);
    for _ in 0..MAX_ENTRIES {
        let Some(path) = pending.pop() else { return Some((hasher.finish(), changed)) };
        let Some(metadata) = fs::symlink_metadata(&path).ok().filter(|_| !skipped.contains(&path)) else {
            continue;
        };
        // Actions cannot read the host's keys and passwords.
        if top == "/etc" && metadata.mode() & 0o004 == 0 {
            continue;
        }
        changed = changed.max(changed_at(&metadata));
        hasher.add(path.strip_prefix(top).unwrap_or(&path).as_os_str().as_bytes());
        hasher.add(&metadata.mode().to_le_bytes());
        if metadata.is_dir() {
            pending.extend(names_in(&path).into_iter().map(|name| path.join(name)));
        } else if metadata.is_symlink() {
            hasher.add(fs::read_link(&path).unwrap_or_default().as_os_str().as_bytes());
        } else if metadata.is_file() && metadata.len() < read_allowance.min(MAX_READ_FILE.0) {
            // A tiny file takes as long to read as a block does.
            read_allowance = read_allowance.saturating_sub(metadata.len().max(4096));
            hasher.add(&fs::read(&path).unwrap_or_default());
        } else if metadata.is_file() {
            let shared_time = if is_shared { metadata.ctime() } else { 0 };
            let numbers =
                [metadata.size().cast_signed(), metadata.mtime(), metadata.mtime_nsec(), shared_time];
            hasher.add(numbers.map(i64::to_le_bytes).as_flattened());
        }
    }
    tracing::warn!(
        "{} has over {MAX_ENTRIES} files, so untraced results are not cached. Show less of it",
        top.display()
    );
    None
}
