//! Claims the directory in which a worker keeps its cached inputs from one start to the next. Everything here blocks,
//! unless it says otherwise.
//!
//! A user's workers on one host each lock a numbered directory beneath a common root. A worker changes only its own, and
//! copies from those of its *peers*. A file's name gives its digest, and no file is used until it has been hashed.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use headroom_proto::{Digest, DigestFunction, Invalid, invalid};
use parking_lot::Mutex;

use crate::sys::disk;

/// The name of the root, within the directory that the operator has chosen.
const ROOT: &str = "headroom-inputs";
const LOCK: &str = "lock";
const MAX_WORKERS: u32 = 64;
/// The files of a directory that no worker has had for this long are deleted when a worker starts.
const MAX_IDLE_TIME: Duration = Duration::from_hours(7 * 24);
/// The list of peers is read again once it is this old.
const PEERS_LIFETIME: Duration = Duration::from_secs(1);

/// A directory of cached inputs that this worker alone changes.
pub struct CacheDir {
    path: PathBuf,
    /// The lock, unless the directory is private and ends with the worker.
    lock: Option<Mutex<File>>,
    /// The peers' directories, and when they were listed.
    peers: Mutex<Option<(Instant, Arc<[PathBuf]>)>>,
}

impl CacheDir {
    /// Returns a directory that has no peers, and that its caller removes.
    pub fn private(path: PathBuf) -> Self {
        Self { path, lock: None, peers: Mutex::default() }
    }

    /// Locks the first free directory beneath `parent`.
    pub fn claim(parent: &Path) -> Result<Self, Invalid> {
        let claim = || {
            let root = make_root(parent)?;
            for path in (1..=MAX_WORKERS).map(|number| root.join(number.to_string())) {
                if let Some(lock) = try_lock(&path)? {
                    lock.set_modified(SystemTime::now())?;
                    return Ok(Self { path, lock: Some(lock.into()), peers: Mutex::default() });
                }
            }
            Err(io::Error::other(format!("{MAX_WORKERS} workers are using it")))
        };
        let claimed = claim()
            .map_err(|error| invalid!("cannot keep inputs in {}: {error}", parent.join(ROOT).display()))?;
        claimed.empty_idle_peers(MAX_IDLE_TIME);
        Ok(claimed)
    }

    /// Deletes the files that earlier workers have left beneath `parent`, apart from those that a worker is using.
    pub fn clear(parent: &Path) {
        if parent.join(ROOT).exists()
            && let Ok(own) = Self::claim(parent)
        {
            own.empty_idle_peers(Duration::ZERO);
            empty(&own.path);
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory beneath `parent` that holds the directories of all the user's workers.
    pub fn root_in(parent: &Path) -> PathBuf {
        parent.join(ROOT)
    }

    /// Makes this directory and its lock again if something has deleted them, as a cleaner of old files may.
    pub fn restore(&self) -> io::Result<()> {
        let (Some(lock), Some(parent)) = (&self.lock, self.path.ancestors().nth(2)) else { return Ok(()) };
        let mut lock = lock.lock();
        if lock.metadata().is_ok_and(|found| found.nlink() > 0) {
            return Ok(());
        }
        make_root(parent)?;
        // If another worker has taken the directory meanwhile, the check after each run notices what that one replaces.
        if let Some(new) = try_lock(&self.path)? {
            *lock = new;
        }
        Ok(())
    }

    /// Lists the files that earlier workers have left, the least recently used first, and removes anything else.
    pub fn list(&self) -> io::Result<Vec<(Digest, bool)>> {
        fs::create_dir_all(&self.path)?;
        let mut found = Vec::new();
        for part in subdirectories(&self.path) {
            for entry in fs::read_dir(part)? {
                let entry = entry?;
                // Each use of a file links it or reads it, and so sets one of these two times.
                let last_use = entry
                    .metadata()
                    .ok()
                    .filter(fs::Metadata::is_file)
                    .map(|file| file.ctime().max(file.atime()));
                let named = entry.file_name().to_str().and_then(parse_name);
                match last_use.zip(
                    named.filter(|&(digest, executable)| {
                        file_in(&self.path, digest, executable) == entry.path()
                    }),
                ) {
                    Some(file) => found.push(file),
                    None => disk::remove(&entry.path())?,
                }
            }
        }
        found.sort_unstable();
        Ok(found.into_iter().map(|(_, file)| file).collect())
    }

    /// Returns false if there is known to be no peer. This does not block.
    pub fn may_have_peers(&self) -> bool {
        self.lock.is_some() && self.recent_peers().is_none_or(|peers| !peers.is_empty())
    }

    pub fn peers(&self) -> Arc<[PathBuf]> {
        self.recent_peers().unwrap_or_else(|| {
            let all = self.lock.iter().flat_map(|_| subdirectories(&self.path.with_file_name("")));
            let peers: Arc<[_]> = all.filter(|path| *path != self.path).collect();
            *self.peers.lock() = Some((Instant::now(), peers.clone()));
            peers
        })
    }

    /// Deletes the files of each peer that no worker has had for `idle_time`.
    pub fn empty_idle_peers(&self, idle_time: Duration) {
        for peer in self.peers().iter() {
            let released = fs::metadata(peer.join(LOCK)).and_then(|lock| lock.modified());
            if released.is_ok_and(|at| at.elapsed().is_ok_and(|age| age >= idle_time))
                && let Ok(Some(_lock)) = try_lock(peer)
            {
                empty(peer);
            }
        }
    }

    fn recent_peers(&self) -> Option<Arc<[PathBuf]>> {
        self.peers.lock().clone().filter(|(at, _)| at.elapsed() < PEERS_LIFETIME).map(|(_, peers)| peers)
    }
}

impl Drop for CacheDir {
    fn drop(&mut self) {
        self.lock.iter().for_each(|lock| _ = lock.lock().set_modified(SystemTime::now()));
    }
}

/// Returns the path of a file in the cache directory `dir`. Creating a file searches its directory under a lock, so the
/// files are spread over 256 directories.
pub fn file_in(dir: &Path, digest: Digest, executable: bool) -> PathBuf {
    let mode = if executable { 'x' } else { 'r' };
    dir.join(format!(
        "{}/{}.{}.{}.{mode}",
        digest.short(2),
        digest.short(64),
        digest.size,
        digest.function.to_wire()
    ))
}

fn parse_name(name: &str) -> Option<(Digest, bool)> {
    let [hash, size, function, mode] = name.split('.').collect::<Vec<_>>().try_into().ok()?;
    let function = DigestFunction::from_wire(function.parse().ok()?).ok()?;
    Some((Digest::new(function, hash, size.parse().ok()?).ok()?, mode == "x"))
}

/// Makes the root beneath `parent` if need be, closes it to other users, and returns its real path.
fn make_root(parent: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(parent.join(ROOT))?;
    let (root, user) = (parent.canonicalize()?.join(ROOT), rustix::process::geteuid().as_raw());
    // Another user could have made either directory first, as in /tmp.
    let (own, above) = (fs::symlink_metadata(&root)?, fs::metadata(parent)?);
    if !own.is_dir() || own.uid() != user || own.mode() & 0o022 != 0 || ![0, user].contains(&above.uid()) {
        return Err(io::Error::other("it is not yours alone"));
    }
    fs::set_permissions(&root, Permissions::from_mode(0o700)).map(|()| root)
}

/// Deletes the files of the cache directory `dir`, whose lock the caller holds.
fn empty(dir: &Path) {
    for part in subdirectories(dir) {
        _ = disk::remove(&part);
    }
}

fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}

/// Makes `dir` and locks it. Returns `None` if another worker has it.
fn try_lock(dir: &Path) -> io::Result<Option<File>> {
    fs::create_dir_all(dir)?;
    let lock = File::options().create(true).append(true).open(dir.join(LOCK))?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}
