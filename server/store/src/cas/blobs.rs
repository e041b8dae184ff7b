//! Finds, opens and pins blobs by their digests. The empty blob is always present.

use headroom_proto::{ByteSize, Digest, Instance, Invalid, invalid};

use crate::{
    blob_store::BlobStore,
    error::{Result, StoreError},
    key::Key,
    pins::Pin,
    reader::Reader,
};

/// Returns the digests of the blobs that `instance` lacks. A blob of another size counts as missing.
pub async fn find_missing(
    store: &dyn BlobStore,
    instance: &Instance,
    mut digests: Vec<Digest>,
) -> Result<Vec<Digest>> {
    digests.retain(|digest| !digest.is_empty());
    let mut sizes = store.sizes(Key::blobs(instance, &digests)).await?.into_iter();
    digests.retain(|digest| sizes.next().flatten() != Some(digest.size));
    Ok(digests)
}

pub async fn open(store: &dyn BlobStore, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
    if digest.is_empty() {
        return Ok(Some(Reader::from_bytes(Vec::new())));
    }
    store.open(Key::blob(instance, &digest), Some(digest.size)).await
}

pub fn pin(store: &dyn BlobStore, instance: &Instance, digests: impl IntoIterator<Item = Digest>) -> Pin {
    store.pin(instance, &Vec::from_iter(digests))
}

/// Reads a blob that holds a message of at most `limit` bytes. `what` names the message in an error.
pub async fn read_message(
    store: &dyn BlobStore,
    instance: &Instance,
    digest: Digest,
    limit: usize,
    what: &str,
) -> Result<Vec<u8>> {
    check_message_size(digest, limit, what)?;
    let data = store.read(instance, vec![digest]).await?.pop().flatten();
    data.ok_or_else(|| StoreError::Missing(vec![digest]))
}

pub fn check_message_size(digest: Digest, limit: usize, what: &str) -> Result<(), Invalid> {
    if digest.size > limit as u64 {
        let (size, limit) = (ByteSize(digest.size), ByteSize(limit as u64));
        return Err(invalid!("{what} {digest} takes {size}; the limit is {limit}"));
    }
    Ok(())
}
