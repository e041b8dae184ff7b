//! Reads blobs that hold messages, within a limit on their size.

use headroom_proto::{ByteSize, Digest, Instance, Invalid, invalid};

use crate::{
    chunks::ChunkedStore,
    error::{Result, StoreError},
};

/// Reads a blob that holds a message of at most `limit` bytes. `what` names the message in an error.
pub async fn read_message(
    store: &ChunkedStore,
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
