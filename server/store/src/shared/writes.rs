//! Writes to the shared store: the object first, and then the entry that names it.

use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, DigestFunction, Instance};
use headroom_support::{blocking, try_blocking};
use uuid::Uuid;

use super::{
    bucket::OBJECT_CONCURRENCY, catalog::CatalogEntry, ownership::OBJECT_PREFIX, store::SharedStore,
};
use crate::{error::Result, key::Key, reader::Reader};

/// Results, and anything up to this size, stay in the database. Most directories and actions are smaller, and a
/// request to the bucket would cost more than they do.
const MAX_INLINE_BYTES: u64 = 4096;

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
            let checked = checked
                .and_then(|()| self.limits.check_fits(key.scope(), digest.size))
                .and_then(|()| self.cache.disk.limits().check_fits(key.scope(), digest.size));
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
            .filter(|(digest, _)| digest.size > MAX_INLINE_BYTES)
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
        let name = |new_entry: &NewEntry| {
            (new_entry.bytes.size() > MAX_INLINE_BYTES && !new_entry.key.is_result())
                .then(|| format!("{OBJECT_PREFIX}{}", Uuid::new_v4().simple()))
        };
        let objects: Vec<_> = new_entries.iter().map(name).collect();
        self.catalog.register_orphans(objects.iter().flatten().map(String::as_str).collect()).await?;
        let sends: Vec<_> = new_entries
            .into_iter()
            .zip(objects)
            .map(|(new_entry, object)| self.send(new_entry, object))
            .collect();
        let entries: Vec<_> = stream::iter(sends).buffer_unordered(OBJECT_CONCURRENCY).try_collect().await?;
        self.catalog.insert(&entries).await
    }

    /// Uploads an entry's bytes to `object`, or else reads them into its row. Returns the row to insert.
    async fn send(
        &self,
        NewEntry { key, bytes, used }: NewEntry,
        object: Option<String>,
    ) -> Result<(CatalogEntry, Option<SystemTime>)> {
        let mut entry = CatalogEntry { key, size: bytes.size(), object, hash: None, data: None };
        if let Some(object) = &entry.object {
            self.bucket.put(object, &bytes).await?;
            if entry.digest().is_none() {
                entry.hash = Some(sha256(bytes).await?.hash.into());
            }
        } else {
            entry.data = Some(bytes.read_at(0, entry.size.try_into().unwrap_or(usize::MAX)).await?);
        }
        Ok((entry, used))
    }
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
