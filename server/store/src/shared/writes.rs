//! Writes to the shared store: the object first, and then the entry that names it.

use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, DigestFunction, Instance};
use headroom_support::{blocking, try_blocking};

use super::{
    bucket::OBJECT_CONCURRENCY,
    catalog::{CatalogEntry, MAX_INLINE_BLOB_BYTES, NewRow},
    objects,
    store::SharedStore,
};
use crate::{blob_store::BlobStore, error::Result, key::Key, reader::Reader};

/// A value of up to this size stays in the database. A farm may hold little but values, so the bound is lower than for blobs.
const MAX_INLINE_VALUE_BYTES: u64 = 4096;

/// A blob, result or value that is to be stored.
pub struct NewEntry {
    pub key: Key,
    /// The data, which for a blob has been checked against its digest.
    pub bytes: Reader,
    /// The time of the last use, or `None` for now.
    pub used: Option<SystemTime>,
}

impl SharedStore {
    /// Stores one entry from memory. A blob must have been checked against its digest.
    pub(super) async fn put_bytes(&self, key: Key, data: Vec<u8>) -> Result<()> {
        self.limits.check_fits(key.scope(), data.len() as u64)?;
        self.cache_copies(key.digest(data.len() as u64).map(|digest| (digest, &data))).await;
        self.put_entries(vec![NewEntry { key, bytes: Reader::from_bytes(data), used: None }]).await
    }

    /// Stores a blob that fits in its row and has been checked against its digest. It replaces any that is there, since
    /// a client that sends one blob has usually just been told that it is missing.
    pub(super) async fn put_inline_blob(&self, key: Key, data: Vec<u8>) -> Result<()> {
        let size = data.len() as u64;
        self.limits.check_fits(key.scope(), size)?;
        let entry = CatalogEntry { key, size, object: None, hash: None, data: Some(data) };
        self.catalog.insert(vec![NewRow { entry, stored_bytes: size, used: None }]).await
    }

    /// Stores the blobs that match their digests and fit, and returns the outcome for each.
    pub(super) async fn put_blobs(
        &self,
        instance: &Instance,
        blobs: Vec<(Digest, Vec<u8>)>,
    ) -> Result<Vec<Result<()>>> {
        let hash =
            |(digest, data): (Digest, Vec<u8>)| (digest.verify(&digest.function.digest(&data)), digest, data);
        let (mut outcomes, mut accepted) = (Vec::new(), Vec::new());
        for (checked, digest, data) in
            blocking(move || blobs.into_iter().map(hash).collect::<Vec<_>>()).await?
        {
            let key = Key::blob(instance, &digest);
            let checked = checked.and_then(|()| self.check_fits(instance, digest.size));
            accepted.extend((checked.is_ok() && digest.size > 0).then_some((key, digest, data)));
            outcomes.push(checked.map_err(Into::into));
        }
        self.cache_copies(accepted.iter().map(|(_, digest, data)| (*digest, data)).collect::<Vec<_>>()).await;
        let new_entries = accepted.into_iter().map(|(key, _, data)| NewEntry {
            key,
            bytes: Reader::from_bytes(data),
            used: None,
        });
        self.put_entries(new_entries.collect()).await.map(|()| outcomes)
    }

    /// Caches the blobs that go to the bucket, since what has just been uploaded is about to be read.
    async fn cache_copies(&self, blobs: impl IntoIterator<Item = (Digest, &Vec<u8>)>) {
        let objects: Vec<_> = blobs
            .into_iter()
            .filter(|(digest, _)| digest.size > MAX_INLINE_BLOB_BYTES)
            .map(|(digest, data)| (digest, data.clone()))
            .collect();
        self.cache.insert(objects).await;
    }

    /// Adds blobs that are not there yet, and adds or replaces anything else.
    pub async fn put_entries(&self, mut new_entries: Vec<NewEntry>) -> Result<()> {
        new_entries.sort_by(|a, b| a.key.0.cmp(&b.key.0));
        new_entries.dedup_by(|a, b| a.key == b.key);
        let blobs: Vec<_> = new_entries
            .iter()
            .filter(|new_entry| new_entry.key.is_blob())
            .map(|new_entry| new_entry.key.clone())
            .collect();
        let present = self.catalog.look_up(&blobs, false).await?;
        new_entries.retain(|new_entry| !present.contains_key(&new_entry.key));
        if new_entries.is_empty() {
            return Ok(());
        }
        let prepared: Vec<_> = new_entries.into_iter().map(prepare).collect();
        let prepared: Vec<_> =
            stream::iter(prepared).buffer_unordered(OBJECT_CONCURRENCY).try_collect().await?;
        let objects =
            prepared.iter().filter_map(|(row, bytes)| row.entry.object.as_deref().zip(bytes.as_ref()));
        let sends: Vec<_> = objects.clone().map(|(object, bytes)| self.bucket.put(object, bytes)).collect();
        self.catalog.register_orphans(objects.map(|(object, _)| object).collect()).await?;
        stream::iter(sends).buffer_unordered(OBJECT_CONCURRENCY).try_collect::<()>().await?;
        self.catalog.insert(prepared.into_iter().map(|(row, _)| row).collect()).await
    }
}

/// Returns an entry's row, and the bytes of its object unless the row holds them itself.
async fn prepare(NewEntry { key, bytes, used }: NewEntry) -> Result<(NewRow, Option<Reader>)> {
    let max_inline_bytes = if key.is_blob() { MAX_INLINE_BLOB_BYTES } else { MAX_INLINE_VALUE_BYTES };
    let mut entry = CatalogEntry { key, size: bytes.size(), object: None, hash: None, data: None };
    if entry.size <= max_inline_bytes || entry.key.is_result_or_manifest() {
        entry.data = Some(bytes.read_at(0, entry.size.try_into().unwrap_or(usize::MAX)).await?);
        return Ok((NewRow { stored_bytes: entry.size, entry, used }, None));
    }
    if entry.digest().is_none() {
        entry.hash = Some(sha256(bytes.clone()).await?.hash.into());
    }
    let (object, stored) = objects::prepare(&entry.key, bytes).await?;
    entry.object = Some(object);
    Ok((NewRow { entry, stored_bytes: stored.size(), used }, Some(stored)))
}

async fn sha256(bytes: Reader) -> Result<Digest> {
    try_blocking(move || {
        let (mut hasher, mut offset) = (DigestFunction::Sha256.hasher(), 0);
        while offset < bytes.size() {
            let piece = bytes.read_blocking(offset, bytes.next_length(offset, u64::MAX))?;
            hasher.update(&piece);
            offset += piece.len() as u64;
        }
        Ok(hasher.finish())
    })
    .await
}
