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
        let staged = store.cache.disk.start_upload(staging_key.clone(), expected);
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
}
