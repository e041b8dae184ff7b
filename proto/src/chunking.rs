//! Cuts large blobs into chunks with FastCDC 2020, using the parameters that the Remote Execution API recommends. The
//! cuts depend only on the bytes around them, so two blobs that are mostly alike have most of their chunks in common.

use std::io::{self, Read};

use fastcdc::v2020::{FastCDC, Normalization};

use crate::{Digest, DigestFunction};

/// The size that chunks have on average.
pub const AVERAGE_CHUNK_BYTES: usize = 512 << 10;
/// No chunk but a blob's last is smaller than this.
pub const MIN_CHUNK_BYTES: u64 = AVERAGE_CHUNK_BYTES as u64 / 4;
/// No chunk is larger than this.
pub const MAX_CHUNK_BYTES: u64 = AVERAGE_CHUNK_BYTES as u64 * 4;
/// The list of a larger blob's chunks might not fit in one gRPC message.
const MAX_CHUNKED_BLOB_BYTES: u64 = 6 << 30;
/// [`groups`] cuts this many bytes at a time. The value must exceed [`MAX_CHUNK_BYTES`].
const GROUP_BYTES: usize = 4 << 20;

/// Returns whether a blob of `size` bytes is stored and sent in chunks.
pub fn applies_to(size: u64) -> bool {
    (MAX_CHUNK_BYTES + 1..=MAX_CHUNKED_BLOB_BYTES).contains(&size)
}

/// Cuts `source` into chunks, and returns them with their digests, a few MiB at a time. The iterator blocks.
pub fn groups(
    function: DigestFunction,
    mut source: impl Read,
) -> impl Iterator<Item = io::Result<Vec<(Digest, Vec<u8>)>>> {
    let mut buffer = Vec::with_capacity(GROUP_BYTES);
    std::iter::from_fn(move || {
        if let Err(error) = (&mut source).take((GROUP_BYTES - buffer.len()) as u64).read_to_end(&mut buffer) {
            return Some(Err(error));
        }
        // A chunk that reaches the end of a full buffer may go on, so it is cut again with the bytes that follow.
        let chunks = chunker(&buffer, AVERAGE_CHUNK_BYTES)
            .map(|chunk| chunk.offset..chunk.offset + chunk.length)
            .filter(|range| range.end < GROUP_BYTES);
        let group: Vec<_> =
            chunks.map(|range| (function.digest(&buffer[range.clone()]), buffer[range].to_vec())).collect();
        buffer.drain(..group.iter().map(|(_, data)| data.len()).sum::<usize>());
        (!group.is_empty()).then_some(Ok(group))
    })
}

/// Returns the chunker that the API prescribes for chunks of this `average` size.
fn chunker(data: &[u8], average: usize) -> FastCDC<'_> {
    FastCDC::with_level(data, average / 4, average, average * 4, Normalization::Level2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_have_the_chunks_of_the_whole() {
        let mut random = vec![0; 11 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut random);
        // Zeroes are cut only at the largest size, so their chunks end exactly where a group does.
        let zeroes = vec![0; 2 * GROUP_BYTES + 1];
        let sizes = [0, 1, GROUP_BYTES - 1, GROUP_BYTES, GROUP_BYTES + 1, zeroes.len()];
        for data in sizes.into_iter().flat_map(|size| [&random[..size], &zeroes[..size]]).chain([&*random]) {
            let whole = chunker(data, AVERAGE_CHUNK_BYTES).map(|chunk| &data[chunk.offset..][..chunk.length]);
            let grouped: Vec<_> = groups(DigestFunction::Blake3, data).flat_map(Result::unwrap).collect();
            assert!(grouped.iter().map(|(_, data)| &**data).eq(whole), "{} bytes", data.len());
            assert!(grouped.iter().all(|(digest, data)| *digest == DigestFunction::Blake3.digest(data)));
        }
    }

    #[test]
    #[ignore = "make test-chunk-vectors runs it"]
    fn cuts_as_the_remote_execution_apis_test_vectors_say() {
        let read = |variable| std::fs::read(std::env::var(variable).expect(variable)).expect(variable);
        let (vectors, input) = (String::from_utf8(read("VECTORS")).unwrap(), read("INPUT"));
        // Headroom announces only the seed 0.
        let of_seed = vectors.lines().skip_while(|line| *line != "# Seed: 0").skip(1);
        let expected: Vec<_> = of_seed.take_while(|line| !line.is_empty()).collect();
        let found = chunker(&input, 16384).map(|chunk| {
            let hash = DigestFunction::Sha256.digest(&input[chunk.offset..][..chunk.length]).short(64);
            format!("{}\t{}\t{hash}\t{}", chunk.offset, chunk.length, chunk.hash)
        });
        assert!(!expected.is_empty(), "VECTORS has no section for the seed 0");
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }
}
