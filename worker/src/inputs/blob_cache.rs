//! Caches input files on the worker's disk, within limits on their size and number.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    fs, io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_client::cas::Cas;
use headroom_proto::{ByteSize, Digest, batch, chunking, limits};
use headroom_support::{blocking, dirs, try_blocking};
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::lstat;

use super::{
    blob::{Blob, Copies, FilePolicy},
    cache_dir::CacheDir,
    download::{Claimed, download_batch},
};
use crate::{failure::Failure, sys::disk};

const MAX_FILES: u64 = 200_000;
const DOWNLOAD_CONCURRENCY: usize = 4;
/// The most cached files that are considered as a source of a large file's chunks. Many may be other instances' files,
/// whose chunks the server does not list.
const MAX_SIMILAR_FILES: usize = 64;

/// A file's digest and executable bit. One digest can be wanted in both modes, and hard links share their mode.
type Name = (Digest, bool);

#[derive(Clone)]
pub struct BlobCache {
    pub dir: Arc<CacheDir>,
    state: Arc<Mutex<CacheState>>,
}

pub struct CacheState {
    policy: FilePolicy,
    entries: LruCache<Name, Arc<Blob>>,
    /// The claims on the evicted files that have yet to be removed. A new entry of the same name waits for its claim.
    removals: HashMap<Name, Arc<tokio::sync::Mutex<()>>>,
    used: ByteSize,
    limit: ByteSize,
    max_files: usize,
}

impl BlobCache {
    /// Opens the cache in `dir`, with the files that are there. This blocks.
    pub fn open(dir: CacheDir, limit: Option<ByteSize>, policy: FilePolicy) -> io::Result<Self> {
        let (dir, mut entries, mut used) = (Arc::new(dir), LruCache::unbounded(), ByteSize::ZERO);
        for name in dir.list()? {
            let mut blob = Blob::new(&dir, name, policy);
            (blob.is_inherited, used) = (true, used + blob.disk_size());
            entries.put(name, Arc::new(blob));
        }
        let (free, inodes) = dirs::free_space(dir.path())?;
        let limit = limit.unwrap_or((free + used).percent(25).min(ByteSize::gib(20)));
        let max_files =
            (inodes.saturating_add(entries.len() as u64) / 4).min(MAX_FILES).try_into().unwrap_or(usize::MAX);
        let state = CacheState { policy, entries, removals: HashMap::new(), used, limit, max_files };
        let cache = Self { dir, state: Arc::new(Mutex::new(state)) };
        cache.trim();
        Ok(cache)
    }

    /// Returns the cache's entry for a file, which may have yet to be downloaded.
    pub fn entry(&self, digest: Digest, executable: bool) -> Arc<Blob> {
        let (name, mut cache) = ((digest, executable), self.state.lock());
        if let Some(blob) = cache.entries.get(&name) {
            return blob.clone();
        }
        let mut blob = Blob::new(&self.dir, name, cache.policy);
        if let Some(claim) = cache.removals.get(&name) {
            blob.claim = claim.clone();
        }
        let blob = Arc::new(blob);
        cache.used = cache.used + blob.disk_size();
        cache.entries.put(name, blob.clone());
        blob
    }

    /// Returns the short hashes of the largest files.
    pub fn large_files(&self) -> Vec<u64> {
        let mut large = self.files_where(|digest| digest.size >= limits::MIN_LARGE_INPUT_BYTES);
        large.sort_by_key(|blob| Reverse(blob.digest.size));
        large.iter().take(limits::MAX_CACHED_INPUTS).map(|blob| blob.digest.short_hash()).collect()
    }

    /// Completes those of `blobs` that are not, and waits for those that another action is completing.
    pub async fn download(&self, cas: &Cas, mut blobs: Vec<Arc<Blob>>) -> Result<(), Failure> {
        loop {
            blobs.retain(|blob| !blob.is_ready());
            let Some(first) = blobs.first() else { return Ok(()) };
            let claim = |blob: &Arc<Blob>| {
                Some(Claimed { blob: blob.clone(), _claim: blob.claim.clone().try_lock_owned().ok()? })
            };
            let claimed: Vec<_> =
                blobs.iter().filter_map(claim).filter(|claimed| !claimed.blob.is_ready()).collect();
            if claimed.is_empty() {
                drop(first.claim.lock().await);
                continue;
            }
            if self.state.lock().is_over_limit() {
                let cache = self.clone();
                blocking(move || cache.trim()).await?;
            }
            let batches = stream::iter(batch::batches(claimed, |claimed| claimed.blob.digest.size));
            batches
                .map(Ok)
                .try_for_each_concurrent(DOWNLOAD_CONCURRENCY, |batch| self.complete(cas, batch))
                .await?;
        }
    }

    /// Evicts unused files until the cache is within its limits. Returns false if it is still over them. This blocks.
    pub fn trim(&self) -> bool {
        self.evict_while(CacheState::is_over_limit)
    }

    /// Does the same as [`Self::trim`], but evicts for as long as `should_evict` returns true.
    pub fn evict_while(&self, should_evict: impl Fn(&CacheState) -> bool) -> bool {
        let mut cache = self.state.lock();
        let mut evicted = Vec::new();
        for _ in 0..cache.entries.len() {
            let Some((name, blob)) = should_evict(&cache).then(|| cache.entries.pop_lru()).flatten() else {
                break;
            };
            if Arc::strong_count(&blob) == 1
                && let Ok(claim) = blob.claim.clone().try_lock_owned()
            {
                cache.used = cache.used - blob.disk_size();
                cache.removals.insert(name, blob.claim.clone());
                evicted.push((name, blob, claim));
            } else {
                cache.entries.put(name, blob);
            }
        }
        let fits = !cache.is_over_limit();
        drop(cache);
        for (name, blob, _claim) in evicted {
            _ = fs::remove_file(&blob.path);
            self.state.lock().removals.remove(&name);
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
                // The file goes before its entry, since the next entry of that name has the same path.
                _ = disk::remove(&blob.path);
                let mut cache = self.state.lock();
                cache.entries.pop(&(blob.digest, blob.executable));
                cache.used = cache.used - blob.disk_size();
            }
        }
        any
    }

    /// Completes a batch of files from what is on this host, and downloads the rest.
    async fn complete(&self, cas: &Cas, mut batch: Vec<Claimed>) -> Result<(), Failure> {
        if self.dir.may_have_peers() || batch.iter().any(|claimed| claimed.blob.is_inherited) {
            let dir = self.dir.clone();
            batch = try_blocking(move || {
                let peers = dir.peers();
                batch.iter().try_for_each(|claimed| claimed.blob.recover(&peers).map(drop)).map(|()| batch)
            })
            .await?;
            batch.retain(|claimed| !claimed.blob.is_ready());
        }
        let Some(first) = batch.first() else { return Ok(()) };
        let similar = self.similar_to(first.blob.digest);
        Ok(download_batch(cas, batch, similar).await?)
    }

    /// Returns the files that are nearest in size to the large blob `wanted`, as an earlier build of it would be.
    fn similar_to(&self, wanted: Digest) -> Vec<Arc<Blob>> {
        if !chunking::applies_to(wanted.size) {
            return Vec::new();
        }
        let mut similar = self.files_where(|digest| {
            digest.function == wanted.function && digest.size.abs_diff(wanted.size) <= wanted.size / 4
        });
        similar.sort_by_key(|blob| blob.digest.size.abs_diff(wanted.size));
        similar.truncate(MAX_SIMILAR_FILES);
        similar
    }

    /// Returns the files that are on disk and whose digests are `wanted`, the most recently used first.
    fn files_where(&self, wanted: impl Fn(&Digest) -> bool) -> Vec<Arc<Blob>> {
        let cache = self.state.lock();
        let found = cache
            .entries
            .iter()
            .filter(|((digest, _), blob)| wanted(digest) && (blob.is_inherited || blob.is_ready()));
        found.map(|(_, blob)| blob.clone()).collect()
    }
}

impl CacheState {
    fn is_over_limit(&self) -> bool {
        self.used > self.limit || self.entries.len() > self.max_files
    }
}
