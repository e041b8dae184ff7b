//! Finds, opens, pins and verifies blobs, whether they are stored whole or as chunks. The empty blob is always present.

use std::{collections::HashSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{
    Digest, Instance,
    chunking::{self, MAX_CHUNK_BYTES},
};
use headroom_support::blocking;
use tokio::sync::{Mutex, RwLock};

use super::{backlog::Backlog, manifest, reader::ChunkedFile};
use crate::{
    blob_store::BlobStore,
    error::{Result, StoreError},
    key::Key,
    links::LinkedStore,
    pins::Pin,
    reader::Reader,
};

/// The most blobs that are cut at once.
pub(super) const CUT_CONCURRENCY: usize = 8;
/// A whole blob is cut only if its instance could hold it this many times. Cutting needs room for the blob twice, and
/// so may evict that much early.
const MIN_ROOM_FACTOR: u64 = 16;
/// A reader opens this many chunks ahead if they may have to come from a bucket, and two otherwise.
const REMOTE_READ_AHEAD: usize = 8;

/// The blobs of a store.
pub struct ChunkedStore {
    /// The whole blobs, chunks and manifests, together with the store's other entries.
    pub entries: Arc<LinkedStore>,
    /// The blobs to cut later. A shared store has none: it cuts a blob before storing it, and never replaces a whole one,
    /// which another server may have pinned.
    pub(super) backlog: Option<Backlog>,
    /// A blob is cut under the lock that its hash selects.
    pub(super) cut_locks: [Mutex<()>; CUT_CONCURRENCY],
    /// This lock is held for reading while a whole blob is replaced by chunks. A job that goes through all entries holds
    /// it for writing, or the job could miss the blob in both of its forms.
    pub replacement_lock: RwLock<()>,
}

impl ChunkedStore {
    /// Returns the digests of the blobs that `instance` lacks. A blob of another size counts as missing.
    pub async fn find_missing(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let large: Vec<_> =
            digests.iter().filter(|digest| chunking::applies_to(digest.size)).copied().collect();
        // A whole blob is removed only after its manifest is stored, so looking in this order misses neither.
        let mut missing = self.find_missing_whole(instance, digests).await?;
        if large.is_empty() {
            return Ok(missing);
        }
        let mut not_whole: HashSet<_> = missing.iter().copied().collect();
        for digest in large.into_iter().collect::<HashSet<_>>() {
            if !not_whole.contains(&digest) {
                self.cut_later(instance, digest);
            } else if self.chunks_of(instance, digest).await?.is_some() {
                not_whole.remove(&digest);
            }
        }
        missing.retain(|digest| not_whole.contains(digest));
        Ok(missing)
    }

    /// Does the same as [`Self::find_missing`], but counts a blob that is stored as chunks as missing.
    pub async fn find_missing_whole(
        &self,
        instance: &Instance,
        mut digests: Vec<Digest>,
    ) -> Result<Vec<Digest>> {
        digests.retain(|digest| !digest.is_empty());
        let mut sizes = self.entries.sizes(Key::blobs(instance, &digests)).await?.into_iter();
        digests.retain(|digest| sizes.next().flatten() != Some(digest.size));
        Ok(digests)
    }

    /// Opens a blob. Returns `None` if it is missing.
    pub async fn open(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        if digest.is_empty() {
            return Ok(Some(Reader::from_bytes(Vec::new())));
        }
        match self.entries.open(Key::blob(instance, &digest), Some(digest.size)).await? {
            None => {
                Ok(self.chunks_of(instance, digest).await?.map(|chunks| self.reader_of(instance, &chunks)))
            }
            whole => {
                self.cut_later(instance, digest);
                Ok(whole)
            }
        }
    }

    /// Opens the blob that has the hash of `digest`, whatever its size.
    pub async fn open_by_hash(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        if let Some(whole) = self.entries.open(Key::blob(instance, &digest), None).await? {
            self.cut_later(instance, Digest { size: whole.size(), ..digest });
            return Ok(Some(whole));
        }
        let Some(chunks) = self.manifest_of(instance, digest).await? else {
            return Ok(digest.is_empty().then(|| Reader::from_bytes(Vec::new())));
        };
        Ok(self
            .if_all_stored(instance, digest, chunks)
            .await?
            .map(|chunks| self.reader_of(instance, &chunks)))
    }

    /// Reads whole blobs into memory, and returns `None` for each that is missing. The caller bounds their sizes.
    pub async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        let large: Vec<_> = digests
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, digest)| chunking::applies_to(digest.size))
            .collect();
        let mut blobs = self.entries.read(instance, digests).await?;
        for (index, digest) in large {
            if blobs[index].is_none()
                && let Some(reader) = self.open(instance, digest).await?
            {
                blobs[index] = reader.read_all().await?;
            }
        }
        Ok(blobs)
    }

    /// Keeps blobs from being evicted until the pin is dropped. A blob's chunks are pinned from when it is next found.
    pub fn pin(&self, instance: &Instance, digests: &[Digest]) -> Pin {
        let mut pin = self.entries.pin(instance, digests);
        let large = digests.iter().filter(|digest| chunking::applies_to(digest.size));
        let manifests: Vec<_> = large.map(|digest| Key::manifest(instance, digest)).collect();
        if !manifests.is_empty() {
            pin.merge(self.entries.pins().pin(manifests));
        }
        pin
    }

    /// Hashes blobs again, and drops what is corrupt. Returns the digests of the blobs that are now missing.
    pub async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let mut missing = Vec::new();
        for digest in self.entries.verify(instance, digests).await? {
            if let Some(chunks) = self.chunks_of(instance, digest).await? {
                if self.entries.verify(instance, chunks.clone()).await?.is_empty()
                    && self.make_up(instance, &chunks, digest).await?
                {
                    continue;
                }
                self.entries.remove(Key::manifest(instance, &digest)).await?;
            }
            missing.push(digest);
        }
        Ok(missing)
    }

    /// Returns the chunks of a blob, if its manifest and all of them are stored.
    pub(super) async fn chunks_of(&self, instance: &Instance, digest: Digest) -> Result<Option<Vec<Digest>>> {
        if !chunking::applies_to(digest.size) {
            return Ok(None);
        }
        let listed = self.manifest_of(instance, digest).await?;
        match listed.filter(|chunks| manifest::total_size(chunks) == digest.size) {
            Some(chunks) => self.if_all_stored(instance, digest, chunks).await,
            None => Ok(None),
        }
    }

    /// Returns `chunks`, which the manifest of `digest` lists, unless one is missing. A pin on the manifest spreads to them.
    async fn if_all_stored(
        &self,
        instance: &Instance,
        digest: Digest,
        chunks: Vec<Digest>,
    ) -> Result<Option<Vec<Digest>>> {
        let (pins, key) = (self.entries.pins(), Key::manifest(instance, &digest));
        if pins.is_pinned(&key) {
            pins.attach(&key, self.entries.pin(instance, &chunks));
        }
        Ok(self.find_missing_whole(instance, chunks.clone()).await?.is_empty().then_some(chunks))
    }

    /// Stores the manifest of a blob. The chunks must be known to make up the blob, and must be pinned meanwhile.
    pub async fn put_manifest(&self, instance: &Instance, digest: Digest, chunks: &[Digest]) -> Result<()> {
        let key = Key::manifest(instance, &digest);
        self.entries.put_result(key.clone(), manifest::encode(chunks)).await?;
        self.entries.pins().attach(&key, self.entries.pin(instance, chunks));
        Ok(())
    }

    /// Returns whether the blobs `parts`, in their order, have this `digest`. A part that is lost counts as a mismatch.
    pub(super) async fn make_up(
        &self,
        instance: &Instance,
        parts: &[Digest],
        digest: Digest,
    ) -> Result<bool> {
        let opened = stream::iter(parts.to_vec()).map(|part| self.open(instance, part));
        let (mut readers, mut hasher) =
            (opened.buffered(REMOTE_READ_AHEAD).boxed(), digest.function.hasher());
        while let Some(reader) = readers.try_next().await? {
            let Some(reader) = reader else { return Ok(false) };
            let mut offset = 0;
            while offset < reader.size() {
                let length = MAX_CHUNK_BYTES.min(reader.size() - offset);
                let piece = match reader.read_at(offset, length.try_into().unwrap_or(0)).await {
                    Err(StoreError::Corrupt) => return Ok(false),
                    piece => piece?,
                };
                offset += length;
                hasher = blocking(move || {
                    hasher.update(&piece);
                    hasher
                })
                .await?;
            }
        }
        Ok(hasher.finish() == digest)
    }

    /// Returns whether a whole blob is to be cut into chunks. None is in the server's own instances: an archive is never
    /// evicted, and others have links to a sharing group's blobs.
    pub(super) fn is_to_cut(&self, instance: &Instance, size: u64) -> bool {
        chunking::applies_to(size)
            && size <= self.entries.max_blob_size(instance) / MIN_ROOM_FACTOR
            && instance.as_str().parse::<Instance>().is_ok()
    }

    /// Has a blob that is stored whole cut into chunks soon, if it is to be.
    pub fn cut_later(&self, instance: &Instance, digest: Digest) {
        if let Some(backlog) = self.backlog.as_ref().filter(|_| self.is_to_cut(instance, digest.size)) {
            backlog.push(instance, digest);
        }
    }

    /// Returns whether the blobs that wait to be cut would take too much of the instance's room with `size` more bytes.
    pub(super) fn is_backlog_full(&self, instance: &Instance, size: u64) -> bool {
        let waiting = self.backlog.as_ref().map_or(0, Backlog::bytes);
        waiting + size > self.entries.max_blob_size(instance) / MIN_ROOM_FACTOR
    }

    async fn manifest_of(&self, instance: &Instance, digest: Digest) -> Result<Option<Vec<Digest>>> {
        let Some(reader) = self.entries.open(Key::manifest(instance, &digest), None).await? else {
            return Ok(None);
        };
        Ok(reader.read_all().await?.and_then(|encoded| manifest::decode(digest.function, &encoded)))
    }

    fn reader_of(&self, instance: &Instance, chunks: &[Digest]) -> Reader {
        let read_ahead = if self.backlog.is_some() { 2 } else { REMOTE_READ_AHEAD };
        ChunkedFile::open(self.entries.clone(), instance, chunks, read_ahead)
    }
}
