//! The worker's bounded cache of input files.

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

/// Every input has this one date in 2001. Make then takes no input for older than another, and any
/// write shows, however coarse the file system's clock.
pub const INPUT_MTIME: Duration = Duration::from_hours(11_323 * 24);
const MAX_FILES: u64 = 200_000;
const BLOCK_BYTES: u64 = 4096;
const DOWNLOAD_CONCURRENCY: usize = 4;
/// Creating a file searches its directory under a lock. So the directories are small, and files
/// that are downloaded together share a few that other batches do not use.
const DIRECTORY_COUNT: u64 = 1024;
const DIRECTORY_BATCH_SIZE: u64 = 32;

/// What each copied input holds and when it was made, by its inode. Size and date alone do not tell two copies apart.
pub type Copies = HashMap<u64, (Digest, ChangeTime)>;

/// How the cache's files and their copies are finished.
#[derive(Clone, Copy)]
pub struct FilePolicy {
    /// They belong to this user, so that its actions may write to their inputs.
    pub user: Option<ActionUser>,
    /// No link to them is ever made, so their change times prove that nothing has touched them. This is so wherever an
    /// action could reach them by their paths.
    pub is_never_linked: bool,
}

/// One file of the cache. It cannot be evicted while anything else holds it.
pub struct Blob {
    digest: Digest,
    executable: bool,
    path: PathBuf,
    policy: FilePolicy,
    /// The file's inode and change time, once it is complete.
    stored: OnceLock<(u64, ChangeTime)>,
    download: Arc<tokio::sync::Mutex<()>>,
    /// An action changed it, and it has left the cache.
    invalidated: AtomicBool,
}

impl Blob {
    /// Puts the file at `path`. If that takes a copy in place of a link, it is added to `copies`.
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

    /// Whether `stat` is this file, or one of `copies` that was made from it, as it was placed.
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

    /// These are the modes of a checkout's files. A copy that an action makes inherits them.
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

    /// The directory may be missing, or an earlier download may have been given up and even be
    /// writing still.
    fn create(&self) -> io::Result<File> {
        File::create_new(&self.path).or_else(|_| {
            disk::remove(&self.path)?;
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            File::create_new(&self.path)
        })
    }

    /// The file must be closed before anything runs it.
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
    /// One digest can be wanted in both modes, and links share their mode.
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

    /// The cache's entry for a file, which may have yet to be downloaded.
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

    /// Makes sure that all of `blobs` are on disk. What another action is downloading is waited for.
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

    /// Evicts what nothing holds, and says whether the cache is now within its limits. This blocks.
    pub fn trim(&self) -> bool {
        self.evict_while(CacheState::is_over_limit)
    }

    /// As [`Self::trim`], for as long as `should_evict` says.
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

    /// Drops those of `blobs` whose files have been changed, and says whether any had. This blocks.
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
    // Each claim goes along to the blocking thread, which runs on if this future is dropped.
    if let Some((blob, claim)) = batch.pop_if(|(blob, _)| blob.digest.size > batch::BATCHED_BYTES) {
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
