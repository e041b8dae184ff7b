//! Reads and parses `Directory` messages, and checks trees against the protocol's limits.

use headroom_proto::{
    Digest, Instance, Invalid,
    directory::{self, Entries},
    invalid, limits,
};

use super::blobs::check_message_size;
use crate::{blob_store::BlobStore, error::Result};

/// Returns each directory both as it is stored and parsed, or `None` if it is missing.
pub async fn read_directories(
    store: &dyn BlobStore,
    instance: &Instance,
    digests: &[Digest],
) -> Result<Vec<Option<(Vec<u8>, Entries)>>> {
    for digest in digests {
        check_message_size(*digest, limits::MAX_MESSAGE_BYTES, "directory")?;
    }
    let parse = |digest: &Digest, encoded: Vec<u8>| match directory::parse(digest.function, &encoded) {
        Ok(entries) => Ok((encoded, entries)),
        Err(error) => Err(error.within(format!("directory {digest}")).into()),
    };
    let blobs = store.read(instance, digests.to_vec()).await?;
    digests
        .iter()
        .zip(blobs)
        .map(|(digest, blob)| blob.map(|encoded| parse(digest, encoded)).transpose())
        .collect()
}

pub fn check_limits(entries: u64, depth: usize, longest_path: usize) -> Result<(), Invalid> {
    if entries > limits::MAX_TREE_ENTRIES {
        Err(invalid!(
            "the tree expands to more than {} files and directories. Declare fewer inputs",
            limits::MAX_TREE_ENTRIES
        ))
    } else if depth > limits::MAX_TREE_DEPTH {
        Err(invalid!("the tree is too deep: directories may nest {} levels", limits::MAX_TREE_DEPTH))
    } else if longest_path > limits::MAX_TREE_PATH_BYTES {
        Err(invalid!(
            "the tree has a path of {longest_path} bytes; the limit is {}",
            limits::MAX_TREE_PATH_BYTES
        ))
    } else {
        Ok(())
    }
}
