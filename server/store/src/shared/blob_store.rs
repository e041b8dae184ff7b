//! Implements [`BlobStore`] on the catalogue, the bucket and the cache.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance, Invalid, invalid, v1};

use super::{
    bucket::OBJECT_CONCURRENCY,
    catalog::{CatalogEntry, MAX_INLINE_BLOB_BYTES},
    store::SharedStore,
    upload::SharedUpload,
};
use crate::{
    blob_store::{BlobStore, InstanceFilter, MaintenanceJob},
    error::Result,
    key::{Key, scope},
    pins::Pins,
    progress::Progress,
    reader::Reader,
    upload::{Expected, Upload},
};

#[async_trait]
impl BlobStore for SharedStore {
    async fn sizes(&self, keys: Vec<Key>) -> Result<Vec<Option<u64>>> {
        let found = self.catalog.look_up(&keys, false).await?;
        Ok(keys.iter().map(|key| Some(found.get(key)?.size)).collect())
    }

    async fn open(&self, key: Key, size: Option<u64>) -> Result<Option<Reader>> {
        let found = self.catalog.look_up_one(&key).await?;
        self.open_entry(found.filter(|entry| size.is_none_or(|size| entry.size == size))).await
    }

    async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        let found = self.catalog.look_up_blobs(instance, &digests).await?;
        let read = |(digest, entry): (Digest, Option<CatalogEntry>)| async move {
            match self.open_entry(entry).await? {
                Some(reader) => reader.read_all().await,
                None => Ok(digest.is_empty().then(Vec::new)),
            }
        };
        stream::iter(digests.into_iter().zip(found))
            .map(read)
            .buffered(OBJECT_CONCURRENCY)
            .try_collect()
            .await
    }

    async fn put(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        self.put_blobs(instance, blobs).await
    }

    async fn put_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        if !(1..=MAX_INLINE_BLOB_BYTES).contains(&(data.len() as u64)) {
            return self.put_blobs(instance, vec![(digest, data)]).await?.into_iter().collect();
        }
        // Hashing so few bytes takes less time than handing them to another thread.
        digest.verify(&digest.function.digest(&data))?;
        self.put_inline_blob(Key::blob(instance, &digest), data).await
    }

    async fn put_result(&self, key: Key, data: Vec<u8>) -> Result<()> {
        self.put_bytes(key, data).await
    }

    fn upload(self: Arc<Self>, key: Key, expected: Expected, announced_size: u64) -> Result<Upload> {
        self.limits.check_fits(key.scope(), announced_size)?;
        self.cache.disk.limits().check_fits(key.scope(), announced_size)?;
        Ok(Upload::new(SharedUpload::new(self, key, expected)))
    }

    async fn remove(&self, key: Key) -> Result<bool> {
        self.catalog.remove(&key).await
    }

    async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.verify_blobs(instance, digests).await
    }

    fn pins(&self) -> &Pins {
        &self.catalog.pins
    }

    fn max_blob_size(&self, instance: &Instance) -> u64 {
        self.cache.disk.max_blob_size(instance).min(self.limits.max_blob_size(&scope(instance)))
    }

    fn check_fits(&self, instance: &Instance, size: u64) -> Result<(), Invalid> {
        self.limits.check_fits(&scope(instance), size)?;
        self.cache.disk.check_fits(instance, size)
    }

    fn disk_limit(&self) -> u64 {
        self.cache.disk.disk_limit()
    }

    async fn status(&self) -> Result<v1::StoreStatus> {
        Ok(self.collect_stats(|_| false, 0).await?.store.unwrap_or_default())
    }

    async fn stats(&self, is_listed: InstanceFilter, max: usize) -> Result<v1::CacheStats> {
        self.collect_stats(is_listed, max).await
    }

    fn clear(self: Arc<Self>, instance: &Instance, mut progress: Progress) -> MaintenanceJob {
        let scope = scope(instance);
        Box::pin(async move {
            self.clear_scope(&scope, &mut progress).await?;
            Ok(progress.into_totals())
        })
    }

    fn verify_all(self: Arc<Self>, mut progress: Progress) -> MaintenanceJob {
        Box::pin(async move {
            self.verify_entries(&mut progress).await?;
            Ok(progress.into_totals())
        })
    }

    fn back_up(self: Arc<Self>, _: PathBuf, _: Progress) -> Result<MaintenanceJob> {
        Err(invalid!(
            "this farm is in PostgreSQL and a bucket. Back it up with their own tools, such as pg_dump"
        )
        .into())
    }
}
