//! Writes one blob or value in pieces. The data is staged in the cache, and goes to the bucket once it has been
//! checked.

use std::sync::Arc;

use async_trait::async_trait;
use prost::bytes::Bytes;

use super::{cache::ObjectCache, store::SharedStore, writes::NewEntry};
use crate::{
    blob_store::BlobStore,
    embedded::{EmbeddedUpload, Finished},
    error::Result,
    key::Key,
    reader::Reader,
    upload::{Expected, UploadSession},
};

pub struct SharedUpload {
    store: Arc<SharedStore>,
    key: Key,
    staging_key: Key,
    staged: EmbeddedUpload,
}

impl SharedUpload {
    pub fn new(store: Arc<SharedStore>, key: Key, expected: Expected) -> Self {
        let staging_key = ObjectCache::staging_key(&key);
        let staged = store.cache.disk.start_upload(staging_key.clone(), expected, 0);
        Self { store, key, staging_key, staged }
    }
}

#[async_trait]
impl UploadSession for SharedUpload {
    fn received(&self) -> u64 {
        self.staged.received()
    }

    async fn append(&mut self, data: Bytes) -> Result<()> {
        self.store.limits.check_fits(self.key.scope(), self.staged.received() + data.len() as u64)?;
        self.staged.append(data).await
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let Self { store, key, staging_key, staged } = *self;
        // The cache must not evict a staged file before the bucket has it.
        let pin = store.cache.disk.pins().pin(vec![staging_key.clone()]);
        match staged.finish().await? {
            Finished::Stored => {
                let bytes = store.cache.open_staged(staging_key).await?;
                store.put_entries(vec![NewEntry { key, bytes, used: None }]).await
            }
            Finished::Buffered(data) => {
                drop(pin);
                store.put_bytes(key, data).await
            }
            Finished::EmptyBlob => Ok(()),
        }
    }

    async fn commit_if_local(self: Box<Self>) -> Result<Option<Reader>> {
        let Self { store, staging_key, staged, .. } = *self;
        // The staged file is left for the cache to evict, since another upload of the same blob may be about to open it.
        let _pin = store.cache.disk.pins().pin(vec![staging_key.clone()]);
        Ok(Some(match staged.finish().await? {
            Finished::Stored => store.cache.open_staged(staging_key).await?,
            Finished::Buffered(data) => Reader::from_bytes(data),
            Finished::EmptyBlob => Reader::from_bytes(Vec::new()),
        }))
    }
}
