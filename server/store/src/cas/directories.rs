//! Reads and parses `Directory` messages, and checks trees against the protocol's limits.

use std::collections::HashSet;

use headroom_proto::{
    Digest, Instance, Invalid, batch,
    directory::{self, Entries, Node},
    invalid, limits,
};

use super::messages::check_message_size;
use crate::{
    chunks::ChunkedStore,
    error::{Result, StoreError},
};

/// Returns each directory both as it is stored and parsed, or `None` if it is missing.
pub async fn read_directories(
    store: &ChunkedStore,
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

/// Returns every directory and file of the trees at `roots`, each once. The trees must be known to be within the limits.
pub async fn blobs_beneath(
    store: &ChunkedStore,
    instance: &Instance,
    roots: Vec<Digest>,
) -> Result<HashSet<Digest>> {
    let (mut directories, mut files) = (roots.iter().copied().collect::<HashSet<_>>(), HashSet::new());
    let mut level = roots;
    while !level.is_empty() {
        for batch in batch::batches(std::mem::take(&mut level), |digest| digest.size) {
            for (digest, found) in batch.iter().zip(read_directories(store, instance, &batch).await?) {
                for node in found.ok_or_else(|| StoreError::Missing(vec![*digest]))?.1.into_values() {
                    match node {
                        Node::File { digest, .. } => _ = files.insert(digest),
                        Node::Directory(child) => level.extend(directories.insert(child).then_some(child)),
                        Node::Symlink(_) => {}
                    }
                }
            }
        }
    }
    files.extend(directories);
    Ok(files)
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
