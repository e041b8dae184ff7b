//! Cuts large blobs into chunks with FastCDC 2020, using the parameters that the Remote Execution API recommends. The
//! cuts depend only on the bytes around them, so two blobs that are mostly alike have most of their chunks in common.

use std::io::{self, Read};

use fastcdc::v2020::{Normalization, StreamCDC};

use crate::{Digest, DigestFunction};

/// The size that chunks have on average.
pub const AVERAGE_CHUNK_BYTES: usize = 512 << 10;
/// No chunk but a blob's last is smaller than this.
pub const MIN_CHUNK_BYTES: u64 = AVERAGE_CHUNK_BYTES as u64 / 4;
/// No chunk is larger than this.
pub const MAX_CHUNK_BYTES: u64 = AVERAGE_CHUNK_BYTES as u64 * 4;
/// The list of a larger blob's chunks might not fit in one gRPC message.
const MAX_CHUNKED_BLOB_BYTES: u64 = 6 << 30;
/// [`groups`] ends a group once it has this size.
const GROUP_BYTES: usize = 4 << 20;

/// Returns whether a blob of `size` bytes is stored and sent in chunks.
pub fn applies_to(size: u64) -> bool {
    (MAX_CHUNK_BYTES + 1..=MAX_CHUNKED_BLOB_BYTES).contains(&size)
}

/// Cuts `source` into chunks, and returns them with their digests, a few MiB at a time. The iterator blocks.
pub fn groups(
    function: DigestFunction,
    source: impl Read,
) -> impl Iterator<Item = io::Result<Vec<(Digest, Vec<u8>)>>> {
    let mut chunks = chunker(source, AVERAGE_CHUNK_BYTES);
    std::iter::from_fn(move || {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while bytes < GROUP_BYTES {
            match chunks.next() {
                None => break,
                Some(Err(error)) => return Some(Err(error.into())),
                Some(Ok(chunk)) => {
                    bytes += chunk.length;
                    group.push((function.digest(&chunk.data), chunk.data));
                }
            }
        }
        (bytes > 0).then_some(Ok(group))
    })
}

fn chunker<R: Read>(source: R, average: usize) -> StreamCDC<R> {
    StreamCDC::with_level(source, average / 4, average, average * 4, Normalization::Level2)
}
