//! Makes a blob of the chunks that a client has uploaded.

use std::sync::Arc;

use headroom_proto::{
    Digest, Instance,
    chunking::{self, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES},
    invalid,
};

use super::{manifest, store::ChunkedStore};
use crate::{
    blob_store::BlobStore,
    error::{Result, StoreError},
};

impl ChunkedStore {
    /// Stores the blob that `parts` make in their order, if it has this `digest`. The parts stay as the blob's chunks if
    /// the client `claims_fastcdc` and they have the sizes that it gives. Otherwise the blob is cut afresh.
    pub async fn splice(
        self: &Arc<Self>,
        instance: &Instance,
        digest: Digest,
        parts: &[Digest],
        claims_fastcdc: bool,
    ) -> Result<()> {
        let size = manifest::total_size(parts);
        if size != digest.size {
            return Err(invalid!("the chunks have {size} bytes in all, and so cannot make {digest}").into());
        } else if self.find_missing(instance, vec![digest]).await?.is_empty() {
            return Ok(());
        }
        let _pin = self.pin(instance, parts);
        let missing = self.find_missing(instance, parts.into()).await?;
        if !missing.is_empty() {
            return Err(StoreError::Missing(missing));
        }
        self.entries.check_fits(instance, size)?;
        if !self.make_up(instance, parts, digest).await? {
            return Err(match self.verify(instance, parts.into()).await? {
                corrupt if corrupt.is_empty() => {
                    invalid!("the chunks, in this order, do not have the digest {digest}").into()
                }
                corrupt => StoreError::Missing(corrupt),
            });
        }
        let are_chunks = parts.iter().all(|part| (1..=MAX_CHUNK_BYTES).contains(&part.size))
            && parts.iter().rev().skip(1).all(|part| part.size >= MIN_CHUNK_BYTES);
        if claims_fastcdc && are_chunks && chunking::applies_to(size) {
            self.put_manifest(instance, digest, parts).await
        } else {
            self.concatenate(instance, digest, parts).await
        }
    }

    async fn concatenate(
        self: &Arc<Self>,
        instance: &Instance,
        digest: Digest,
        parts: &[Digest],
    ) -> Result<()> {
        let mut upload = self.upload(instance, digest)?;
        for &part in parts {
            let reader = self.open(instance, part).await?.ok_or_else(|| StoreError::Missing(vec![part]))?;
            upload.append_all(&reader).await?;
        }
        upload.commit().await
    }
}
