//! Compresses blobs on their way to the bucket where that pays, and expands them on their way back.

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use headroom_proto::{chunking::MAX_CHUNK_BYTES, compression};
use headroom_support::{blocking, try_blocking};
use prost::bytes::Bytes;
use uuid::Uuid;

use super::{bucket::Bucket, ownership::OBJECT_PREFIX};
use crate::{error::Result, key::Key, reader::Reader};

/// The name of an object that is one zstd frame ends in this.
const COMPRESSED_SUFFIX: &str = ".zst";

/// Returns a new name for the object of an entry, and the bytes that the object is to have.
pub async fn prepare(key: &Key, bytes: Reader) -> Result<(String, Reader)> {
    let name = format!("{OBJECT_PREFIX}{}", Uuid::new_v4().simple());
    if !key.is_blob() || bytes.size() > MAX_CHUNK_BYTES {
        return Ok((name, bytes));
    }
    try_blocking(move || {
        let data = bytes.read_blocking(0, bytes.size().try_into().unwrap_or(usize::MAX))?;
        Ok(compression::compress(&data).map_or((name.clone(), bytes), |compressed| {
            (name + COMPRESSED_SUFFIX, Reader::from_bytes(compressed))
        }))
    })
    .await
}

/// Streams the bytes of the entry whose object is `name`. Returns `None` if the object is gone, or cannot be expanded.
pub async fn read(bucket: &Bucket, name: &str) -> Result<Option<BoxStream<'static, Result<Bytes>>>> {
    let (mut pieces, mut compressed) = match bucket.get(name).await? {
        Some(pieces) if name.ends_with(COMPRESSED_SUFFIX) => (pieces, Vec::new()),
        plain => return Ok(plain),
    };
    while compressed.len() as u64 <= MAX_CHUNK_BYTES
        && let Some(piece) = pieces.try_next().await?
    {
        compressed.extend(piece);
    }
    let expanded = blocking(move || compression::decompress(&compressed, MAX_CHUNK_BYTES).ok()).await?;
    Ok(expanded.map(|data| stream::iter([Ok(data.into())]).boxed()))
}
