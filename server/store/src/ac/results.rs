//! Stores, looks up and deletes action results.

use headroom_proto::{ByteSize, Digest, Instance, invalid, limits, reapi::ActionResult};
use prost::Message;

use super::{
    completeness::{References, check_complete, files_of},
    origin::Origin,
};
use crate::{
    blob_store::BlobStore,
    cas::TreeCache,
    chunks::ChunkedStore,
    error::{Result, StoreError},
    key::Key,
};

#[derive(Clone, PartialEq, Message)]
struct StoredResult {
    #[prost(message, optional, tag = "1")]
    result: Option<ActionResult>,
    /// The origin, or `None` if a client uploaded the result.
    #[prost(message, optional, tag = "2")]
    origin: Option<Origin>,
}

/// Returns the result of `action`, if it is complete and `is_valid` accepts its origin.
pub async fn get(
    store: &ChunkedStore,
    trees: &TreeCache,
    instance: &Instance,
    action: Digest,
    is_valid: impl FnOnce(&Origin) -> bool,
) -> Result<Option<ActionResult>> {
    let Some(reader) = store.entries.open(Key::result(instance, &action), None).await? else {
        return Ok(None);
    };
    let Some(stored) = reader.read_all().await? else { return Ok(None) };
    let StoredResult { result, origin } = StoredResult::decode(stored.as_slice())?;
    let Some(result) = result.filter(|_| origin.as_ref().is_none_or(is_valid)) else { return Ok(None) };
    match check_complete(store, trees, instance, action.function, &result).await {
        Ok(()) => Ok(Some(result)),
        Err(StoreError::Missing(_) | StoreError::Invalid(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Stores or replaces the result of `action`. Fails if the result is malformed or too large.
pub async fn put(
    store: &ChunkedStore,
    instance: &Instance,
    action: Digest,
    result: ActionResult,
    origin: Option<Origin>,
) -> Result<()> {
    References::parse(action.function, &result)?;
    // The server adds a little metadata to a result that a worker has measured.
    if result.encoded_len() > limits::MAX_RESULT_BYTES + 4096 {
        let [size, max] =
            [result.encoded_len(), limits::MAX_RESULT_BYTES].map(|bytes| ByteSize(bytes as u64));
        return Err(invalid!("the result takes {size}, and may take {max}. Refer to blobs by digest").into());
    }
    let stored = StoredResult { result: Some(result), origin };
    store.entries.put_result(Key::result(instance, &action), stored.encode_to_vec()).await
}

/// Deletes the result of `action`, and those of its files that are corrupt. Returns false if there was no result.
pub async fn delete(
    store: &ChunkedStore,
    trees: &TreeCache,
    instance: &Instance,
    action: Digest,
) -> Result<bool> {
    if let Some(result) = get(store, trees, instance, action, |_| true).await? {
        let files = files_of(store, trees, instance, action.function, &result).await?;
        trees.verify(store, instance, files).await?;
    }
    store.entries.remove(Key::result(instance, &action)).await
}
