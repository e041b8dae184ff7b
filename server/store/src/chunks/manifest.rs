//! Defines the list of a blob's chunks, which is part of the data format.

use headroom_proto::{Digest, DigestFunction};
use prost::Message;

#[derive(Clone, PartialEq, Message)]
struct Manifest {
    /// The chunks' hashes, one after another. The blob's own digest function has made them.
    #[prost(bytes = "vec", tag = "1")]
    hashes: Vec<u8>,
    #[prost(uint64, repeated, tag = "2")]
    sizes: Vec<u64>,
}

pub fn encode(chunks: &[Digest]) -> Vec<u8> {
    let hashes = chunks.iter().flat_map(|chunk| chunk.hash).collect();
    Manifest { hashes, sizes: chunks.iter().map(|chunk| chunk.size).collect() }.encode_to_vec()
}

/// Returns the chunks that `encoded` lists, or `None` if it is damaged.
pub fn decode(function: DigestFunction, encoded: &[u8]) -> Option<Vec<Digest>> {
    let Manifest { hashes, sizes } = Manifest::decode(encoded).ok()?;
    let chunks =
        hashes.as_chunks().0.iter().zip(&sizes).map(|(&hash, &size)| Digest { function, hash, size });
    (hashes.len() == 32 * sizes.len() && !sizes.is_empty()).then(|| chunks.collect())
}

pub fn total_size(chunks: &[Digest]) -> u64 {
    chunks.iter().fold(0, |sum, chunk| sum.saturating_add(chunk.size))
}
