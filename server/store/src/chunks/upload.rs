//! Takes in a large blob that a client sends whole. A shared store cuts the blob before it stores any of it. An embedded
//! store keeps the blob whole at first, so that the client need not wait for the cutting, unless many are waiting.

use std::sync::Arc;

use async_trait::async_trait;
use headroom_proto::{Digest, Instance, chunking};
use prost::bytes::Bytes;

use super::store::ChunkedStore;
use crate::{
    blob_store::BlobStore,
    error::Result,
    key::Key,
    upload::{Expected, Upload, UploadSession},
};

struct WholeUpload {
    store: Arc<ChunkedStore>,
    instance: Instance,
    /// The blob's digest, whose size may not be known yet.
    digest: Digest,
    inner: Upload,
}

impl ChunkedStore {
    /// Starts writing a blob in pieces. Fails if the blob could never fit.
    pub fn upload(self: &Arc<Self>, instance: &Instance, digest: Digest) -> Result<Upload> {
        let inner = self.entries.clone().upload(
            Key::blob(instance, &digest),
            Expected::Digest(digest),
            digest.size,
        )?;
        Ok(if chunking::applies_to(digest.size) {
            self.cut_on_commit(instance, digest, inner)
        } else {
            inner
        })
    }

    /// Starts writing a blob that has the hash of `digest`, and any size.
    pub fn upload_by_hash(
        self: &Arc<Self>,
        instance: &Instance,
        digest: Digest,
        announced_size: u64,
    ) -> Result<Upload> {
        let inner = self.entries.clone().upload(
            Key::blob(instance, &digest),
            Expected::Hash(digest),
            announced_size,
        )?;
        Ok(self.cut_on_commit(instance, digest, inner))
    }

    /// Stores blobs from memory, each only if it matches its digest. Returns the outcome for each.
    pub async fn put(
        self: &Arc<Self>,
        instance: &Instance,
        blobs: Vec<(Digest, Vec<u8>)>,
    ) -> Result<Vec<Result<()>>> {
        let (mut small, mut outcomes) = (Vec::new(), Vec::new());
        for (digest, data) in blobs {
            if chunking::applies_to(digest.size) {
                outcomes.push(Some(self.put_one(instance, digest, data).await));
            } else {
                small.push((digest, data));
                outcomes.push(None);
            }
        }
        let mut of_small = self.entries.put(instance, small).await?.into_iter();
        Ok(outcomes.into_iter().filter_map(|outcome| outcome.or_else(|| of_small.next())).collect())
    }

    /// Stores one blob from memory, if it matches its digest.
    pub async fn put_one(self: &Arc<Self>, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        if !chunking::applies_to(digest.size) {
            return self.entries.put_one(instance, digest, data).await;
        }
        let mut upload = self.upload(instance, digest)?;
        upload.append(data.into()).await?;
        upload.commit().await
    }

    fn cut_on_commit(self: &Arc<Self>, instance: &Instance, digest: Digest, inner: Upload) -> Upload {
        Upload::new(WholeUpload { store: self.clone(), instance: instance.clone(), digest, inner })
    }
}

#[async_trait]
impl UploadSession for WholeUpload {
    fn received(&self) -> u64 {
        self.inner.received()
    }

    async fn append(&mut self, data: Bytes) -> Result<()> {
        self.inner.append(data).await?;
        if let Some(backlog) = self.store.backlog.as_ref().filter(|_| chunking::applies_to(self.received())) {
            backlog.note_upload();
        }
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let Self { store, instance, digest, inner } = *self;
        let digest = Digest { size: inner.received(), ..digest };
        if !store.is_to_cut(&instance, digest.size) {
            return inner.commit().await;
        }
        if let Some(unstored) = inner.commit_if_local().await? {
            return store.put_as_chunks(&instance, digest, unstored).await;
        }
        // Whole blobs that pile up would evict entries for which there is ample room once the blobs are cut.
        let is_cut = store.is_backlog_full(&instance, digest.size)
            && store.split(&instance, digest).await.is_ok_and(|chunks| chunks.is_some());
        if !is_cut {
            store.cut_later(&instance, digest);
        }
        Ok(())
    }
}
