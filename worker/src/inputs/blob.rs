//! Defines one file of the worker's cache of inputs. Everything that touches the file blocks.

use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use headroom_proto::{ByteSize, Digest};
use rustix::fs::{Stat, fstat};

use super::{
    cache_dir::{self, CacheDir},
    change_time::ChangeTime,
};
use crate::sys::{disk, user::ActionUser};

/// The modification time of every input, which is in 2001. Make then takes no input for older than another, and any
/// write shows, however coarse the file system's clock.
pub const INPUT_MTIME: Duration = Duration::from_hours(11_323 * 24);
const BLOCK_BYTES: u64 = 4096;

/// The digest and change time of each copied input, by its inode. Size and date alone do not tell two copies apart.
pub type Copies = HashMap<u64, (Digest, ChangeTime)>;

/// The rules for the cache's files and their copies.
#[derive(Clone, Copy)]
pub struct FilePolicy {
    /// The user that owns the files, so that its actions may write to their inputs.
    pub user: Option<ActionUser>,
    /// This says whether the files are never hard-linked, so that their change times prove that nothing has touched
    /// them. This is so wherever an action could reach them by their paths.
    pub is_never_linked: bool,
}

/// A file of the cache. It cannot be evicted while anything else holds it.
pub struct Blob {
    pub(super) digest: Digest,
    pub(super) executable: bool,
    pub(super) path: PathBuf,
    dir: Arc<CacheDir>,
    policy: FilePolicy,
    /// The file's inode and change time, once it is complete.
    stored: OnceLock<(u64, ChangeTime)>,
    /// This says whether an earlier worker has left the file, which is not to be trusted until it has been hashed.
    pub(super) is_inherited: bool,
    /// Whoever makes or removes the file holds this lock.
    pub(super) claim: Arc<tokio::sync::Mutex<()>>,
    /// This says whether an action changed the file, which has therefore left the cache.
    pub(super) invalidated: AtomicBool,
}

impl Blob {
    /// Describes a file of the cache in `dir`. This does not touch the file.
    pub(super) fn new(dir: &Arc<CacheDir>, (digest, executable): (Digest, bool), policy: FilePolicy) -> Self {
        let (stored, is_inherited, claim, invalidated) = Default::default();
        let path = cache_dir::file_in(dir.path(), digest, executable);
        Self { digest, executable, path, dir: dir.clone(), policy, stored, is_inherited, claim, invalidated }
    }

    /// Completes the file from what is on this host: the file that it has inherited, or else a copy of a peer's. Returns
    /// false if none of those has the right bytes.
    pub(super) fn recover(&self, peers: &[PathBuf]) -> io::Result<bool> {
        // A crash may have cut any of these files short or filled it with zeros, and a peer may be writing its own.
        let open = |path: &Path| {
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(path)
                .ok()?;
            file.metadata()
                .is_ok_and(|found| found.is_file() && found.len() == self.digest.size)
                .then_some(file)
        };
        let intact = || {
            let file = open(&self.path)?;
            (self.digest.function.hasher().read_all(&file).ok()? == self.digest).then_some(file)
        };
        if let Some(file) = self.is_inherited.then(intact).flatten() {
            return self.complete(file).map(|()| true);
        }
        let paths = peers.iter().map(|peer| cache_dir::file_in(peer, self.digest, self.executable));
        for mut original in paths.filter_map(|path| open(&path)) {
            if io::copy(&mut original, &mut self.create()?).is_ok()
                && let Some(file) = intact()
            {
                return self.complete(file).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Puts the file at `path`, as a hard link if possible. A copy is recorded in `copies`.
    pub fn materialize(&self, path: &Path, must_copy: bool, copies: &mut Copies) -> io::Result<()> {
        // Empty files are so common that they would soon reach the limit on links.
        if !must_copy && self.digest.size > 0 && fs::hard_link(&self.path, path).is_ok() {
            return Ok(());
        }
        let mut copy = File::create_new(path)?;
        if self.digest.size > 0 {
            let mut original = File::open(&self.path)?;
            io::copy(&mut original, &mut copy)?;
            if !self.is_unchanged(&fstat(&original)?, &Copies::new()) {
                return Err(io::Error::other("something changed an input in the worker's cache"));
            }
        }
        let (inode, changed) = self.set_attributes(&copy)?;
        copies.insert(inode, (self.digest, changed));
        Ok(())
    }

    /// Returns true if `stat` describes this file, or one of its `copies`, and nothing has changed it.
    pub fn is_unchanged(&self, stat: &Stat, copies: &Copies) -> bool {
        let is_untouched = |changed| !self.policy.is_never_linked || changed == ChangeTime::of(stat);
        let is_original =
            self.stored.get().is_some_and(|&(inode, at)| inode == stat.st_ino && is_untouched(at));
        let is_copy = |&(digest, at): &(Digest, ChangeTime)| digest == self.digest && is_untouched(at);
        self.has_expected_attributes(stat) && (is_original || copies.get(&stat.st_ino).is_some_and(is_copy))
    }

    pub fn is_invalidated(&self) -> bool {
        self.invalidated.load(Relaxed)
    }

    fn has_expected_attributes(&self, stat: &Stat) -> bool {
        stat.st_mode == libc::S_IFREG | self.mode()
            && stat.st_size.cast_unsigned() == self.digest.size
            && (stat.st_mtime.cast_unsigned(), stat.st_mtime_nsec) == (INPUT_MTIME.as_secs(), 0)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.digest.is_empty() || self.stored.get().is_some()
    }

    /// Returns the mode that the file would have in a checkout. A copy that an action makes inherits it.
    fn mode(&self) -> u32 {
        if self.executable { 0o755 } else { 0o644 }
    }

    pub fn disk_size(&self) -> ByteSize {
        ByteSize(self.digest.size.div_ceil(BLOCK_BYTES).saturating_mul(BLOCK_BYTES))
    }

    /// Gives a file its owner, mode and date. Returns its inode and change time.
    fn set_attributes(&self, file: &File) -> io::Result<(u64, ChangeTime)> {
        if let Some(ActionUser { uid, gid }) = self.policy.user {
            fchown(file, Some(uid), Some(gid))?;
        }
        file.set_permissions(Permissions::from_mode(self.mode()))?;
        file.set_modified(SystemTime::UNIX_EPOCH + INPUT_MTIME)?;
        let stat = fstat(file)?;
        Ok((stat.st_ino, ChangeTime::of(&stat)))
    }

    /// Creates the file. Its directory may be missing, or an abandoned download may have left a file and even be
    /// writing to it still.
    pub(super) fn create(&self) -> io::Result<File> {
        File::create_new(&self.path).or_else(|_| {
            self.dir.restore()?;
            disk::remove(&self.path)?;
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            File::create_new(&self.path)
        })
    }

    /// Marks the download as complete. The file is closed first, since nothing can execute a file that is open for
    /// writing.
    pub(super) fn complete(&self, file: File) -> io::Result<()> {
        let stored = self.set_attributes(&file)?;
        drop(file);
        _ = self.stored.set(stored);
        Ok(())
    }
}
