//! Caches input files on the worker's disk, within limits on their size and number.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_client::cas::Cas;
use headroom_proto::{ByteSize, Digest, batch};
use headroom_support::{blocking, dirs, try_blocking};
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::{Stat, fstat, lstat};
use tokio::sync::OwnedMutexGuard;

use super::change_time::ChangeTime;
use crate::{
    failure::Failure,
    sys::{disk, user::ActionUser},
};

/// The modification time of every input, which is in 2001. Make then takes no input for older than another, and any
/// write shows, however coarse the file system's clock.
pub const INPUT_MTIME: Duration = Duration::from_hours(11_323 * 24);
const MAX_FILES: u64 = 200_000;
const BLOCK_BYTES: u64 = 4096;
const DOWNLOAD_CONCURRENCY: usize = 4;
/// The number of directories that hold the cache's files. Creating a file searches its directory under a lock, so the
/// directories are kept small.
const DIRECTORY_COUNT: u64 = 1024;
/// The number of consecutive files that go in one directory, so that concurrent downloads use different directories.
const DIRECTORY_BATCH_SIZE: u64 = 32;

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
    digest: Digest,
    executable: bool,
    path: PathBuf,
    policy: FilePolicy,
    /// The file's inode and change time, once it is complete.
    stored: OnceLock<(u64, ChangeTime)>,
    download: Arc<tokio::sync::Mutex<()>>,
    /// This says whether an action changed the file, which has therefore left the cache.
    invalidated: AtomicBool,
}

impl Blob {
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

    fn is_ready(&self) -> bool {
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
    fn create(&self) -> io::Result<File> {
        File::create_new(&self.path).or_else(|_| {
            disk::remove(&self.path)?;
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            File::create_new(&self.path)
        })
    }

    /// Marks the download as complete. The file is closed first, since nothing can execute a file that is open for
    /// writing.
    fn complete(&self, file: File) -> io::Result<()> {
        let stored = self.set_attributes(&file)?;
        drop(file);
        _ = self.stored.set(stored);
        Ok(())
    }
}

#[derive(Clone)]
pub struct BlobCache(Arc<Mutex<CacheState>>);

pub struct CacheState {
    dir: PathBuf,
    policy: FilePolicy,
    /// The files, by digest and executable bit. One digest can be wanted in both modes, and hard links share their
    /// mode.
    entries: LruCache<(Digest, bool), Arc<Blob>>,
    used: ByteSize,
    limit: ByteSize,
    max_files: usize,
    last_file: u64,
}

impl BlobCache {
    pub fn new(dir: PathBuf, limit: Option<ByteSize>, policy: FilePolicy) -> io::Result<Self> {
        fs::create_dir_all(&dir)?;
        let (free, inodes) = dirs::free_space(&dir)?;
        let limit = limit.unwrap_or(free.percent(25).min(ByteSize::gib(20)));
        let max_files = (inodes / 4).min(MAX_FILES).try_into().unwrap_or(usize::MAX);
        let cache = CacheState {
            dir,
            policy,
            entries: LruCache::unbounded(),
            used: ByteSize::ZERO,
            limit,
            max_files,
            last_file: 0,
        };
        Ok(Self(Arc::new(Mutex::new(cache))))
    }

    /// Returns the cache's entry for a file, which may have yet to be downloaded.
    pub fn entry(&self, digest: Digest, executable: bool) -> Arc<Blob> {
        let mut cache = self.0.lock();
        if let Some(blob) = cache.entries.get(&(digest, executable)) {
            return blob.clone();
        }
        cache.last_file += 1;
        let directory = cache.last_file / DIRECTORY_BATCH_SIZE % DIRECTORY_COUNT;
        let path = cache.dir.join(format!("{directory:x}/{:x}", cache.last_file));
        let (stored, download, invalidated) = Default::default();
        let blob =
            Arc::new(Blob { digest, executable, path, policy: cache.policy, stored, download, invalidated });
        cache.used = cache.used + blob.disk_size();
        cache.entries.put((digest, executable), blob.clone());
        blob
    }

    /// Downloads those of `blobs` that are not on disk, and waits for those that another action is downloading.
    pub async fn download(&self, cas: &Cas, mut blobs: Vec<Arc<Blob>>) -> Result<(), Failure> {
        loop {
            blobs.retain(|blob| !blob.is_ready());
            let Some(first) = blobs.first() else { return Ok(()) };
            let claim = |blob: &Arc<Blob>| Some((blob.clone(), blob.download.clone().try_lock_owned().ok()?));
            let claimed: Vec<_> =
                blobs.iter().filter_map(claim).filter(|(blob, _)| !blob.is_ready()).collect();
            if claimed.is_empty() {
                drop(first.download.lock().await);
                continue;
            }
            if self.0.lock().is_over_limit() {
                let cache = self.clone();
                blocking(move || cache.trim()).await?;
            }
            let batches = stream::iter(batch::batches(claimed, |(blob, _)| blob.digest.size));
            batches
                .map(Ok)
                .try_for_each_concurrent(DOWNLOAD_CONCURRENCY, |batch| download_batch(cas, batch))
                .await?;
        }
    }

    /// Evicts unused files until the cache is within its limits. Returns false if it is still over them. This blocks.
    pub fn trim(&self) -> bool {
        self.evict_while(CacheState::is_over_limit)
    }

    /// Does the same as [`Self::trim`], but evicts for as long as `should_evict` returns true.
    pub fn evict_while(&self, should_evict: impl Fn(&CacheState) -> bool) -> bool {
        let mut cache = self.0.lock();
        let mut evicted = Vec::new();
        for _ in 0..cache.entries.len() {
            let Some((key, blob)) = should_evict(&cache).then(|| cache.entries.pop_lru()).flatten() else {
                break;
            };
            if Arc::strong_count(&blob) > 1 {
                cache.entries.put(key, blob);
            } else {
                cache.used = cache.used - blob.disk_size();
                evicted.push(blob);
            }
        }
        let fits = !cache.is_over_limit();
        drop(cache);
        for blob in evicted {
            _ = fs::remove_file(&blob.path);
        }
        fits
    }

    /// Discards those of `blobs` whose files have been changed. Returns true if there were any. This blocks.
    pub fn discard_changed(&self, blobs: Vec<&Arc<Blob>>) -> bool {
        let (mut seen, mut any) = (HashSet::new(), false);
        for blob in blobs.into_iter().filter(|blob| blob.digest.size > 0 && seen.insert(Arc::as_ptr(blob))) {
            if lstat(&blob.path).is_ok_and(|stat| blob.is_unchanged(&stat, &Copies::new())) {
                continue;
            }
            any = true;
            if !blob.invalidated.swap(true, Relaxed) {
                let mut cache = self.0.lock();
                cache.entries.pop(&(blob.digest, blob.executable));
                cache.used = cache.used - blob.disk_size();
                drop(cache);
                _ = disk::remove(&blob.path);
            }
        }
        any
    }
}

impl CacheState {
    fn is_over_limit(&self) -> bool {
        self.used > self.limit || self.entries.len() > self.max_files
    }
}

async fn download_batch(cas: &Cas, mut batch: Vec<(Arc<Blob>, OwnedMutexGuard<()>)>) -> Result<(), Failure> {
    // Each claim moves to the blocking thread, which runs on if this future is dropped.
    if let Some((blob, claim)) = batch.pop_if(|(blob, _)| blob.digest.size > batch::MAX_BATCHED_BLOB_BYTES) {
        let (file, blob, claim) = try_blocking(move || blob.create().map(|file| (file, blob, claim))).await?;
        let mut file = tokio::fs::File::from_std(file);
        cas.read_into(blob.digest, &mut file).await?;
        let file = file.into_std().await;
        return Ok(try_blocking(move || blob.complete(file).map(|()| drop(claim))).await?);
    }
    let contents = cas.read_batch(&batch.iter().map(|(blob, _)| blob.digest).collect::<Vec<_>>()).await?;
    try_blocking(move || {
        for ((blob, _claim), data) in batch.into_iter().zip(contents) {
            let mut file = blob.create()?;
            file.write_all(&data)?;
            blob.complete(file)?;
        }
        Ok(())
    })
    .await
}
