//! Copies blobs from one instance to another.

use std::sync::Arc;

use headroom_proto::{
    Digest, Instance,
    batch::{self, MAX_BATCHED_BLOB_BYTES},
};

use crate::{
    blob_store::BlobStore,
    chunks::ChunkedStore,
    error::{Result, StoreError},
};

/// Copies those of `digests` that `to` does not have whole. The caller pins them in both instances.
pub async fn copy(
    store: &Arc<ChunkedStore>,
    from: &Instance,
    to: &Instance,
    digests: Vec<Digest>,
) -> Result<()> {
    let missing = |digest: Digest| StoreError::Missing(vec![digest]);
    let (small, large): (Vec<_>, Vec<_>) = store
        .find_missing_whole(to, digests)
        .await?
        .into_iter()
        .partition(|digest| digest.size <= MAX_BATCHED_BLOB_BYTES);
    for batch in batch::batches(small, |digest| digest.size) {
        let blobs = batch.iter().zip(store.read(from, batch.clone()).await?);
        let blobs = blobs.map(|(digest, data)| Ok((*digest, data.ok_or_else(|| missing(*digest))?)));
        store.entries.put(to, blobs.collect::<Result<_>>()?).await?.into_iter().collect::<Result<()>>()?;
    }
    for digest in large {
        let reader = store.open(from, digest).await?.ok_or_else(|| missing(digest))?;
        store.upload(to, digest)?.copy_from(&reader).await?;
    }
    Ok(())
}
