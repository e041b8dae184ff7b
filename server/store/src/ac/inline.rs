//! Copies small output blobs into an action result, which spares the client a request for each.

use std::collections::HashSet;

use headroom_proto::{DigestFunction, Instance, limits, reapi::ActionResult};
use prost::Message;

use crate::{chunks::ChunkedStore, error::Result};

/// The most bytes that one inlined blob may add to a reply.
const MAX_INLINE_BYTES: u64 = 1 << 20;

/// The parts of a result that a client would like to have in the reply itself.
#[derive(Debug, Clone, Default)]
pub struct Inline {
    /// This says whether to inline the standard output.
    pub stdout: bool,
    /// This says whether to inline the standard error.
    pub stderr: bool,
    /// The paths of the output files to inline.
    pub files: Vec<String>,
}

/// Copies the small blobs that `wanted` names into `result`, as far as they fit in one reply.
pub async fn inline(
    store: &ChunkedStore,
    instance: &Instance,
    function: DigestFunction,
    result: &mut ActionResult,
    wanted: &Inline,
) -> Result<()> {
    let mut bytes_left = limits::MAX_BATCH_BYTES.saturating_sub(result.encoded_len()) as u64;
    let names: HashSet<_> = wanted.files.iter().collect();
    let streams = [
        wanted.stdout.then_some((&result.stdout_digest, &mut result.stdout_raw)),
        wanted.stderr.then_some((&result.stderr_digest, &mut result.stderr_raw)),
    ];
    let files = result.output_files.iter_mut().filter(|file| names.contains(&file.path));
    let (mut digests, mut slots) = (Vec::new(), Vec::new());
    for (digest, slot) in
        streams.into_iter().flatten().chain(files.map(|file| (&file.digest, &mut file.contents)))
    {
        if let Ok(digest) = function.parse(digest.as_ref(), "digest")
            && digest.size > 0
            && digest.size + 16 <= bytes_left.min(MAX_INLINE_BYTES)
        {
            bytes_left -= digest.size + 16;
            digests.push(digest);
            slots.push(slot);
        }
    }
    if !digests.is_empty() {
        for (slot, data) in slots.into_iter().zip(store.read(instance, digests).await?) {
            *slot = data.unwrap_or_default();
        }
    }
    Ok(())
}
