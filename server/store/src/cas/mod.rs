//! Implements the content-addressable storage (CAS) over any [`BlobStore`](crate::blob_store::BlobStore): blobs by
//! their digests, and the Merkle trees that are made of them.

mod blobs;
mod directories;
mod input_tree;
mod tree_walk;

pub use blobs::{find_missing, open, pin, read_message};
pub use input_tree::{InputTree, TreeCache};
pub use tree_walk::TreeWalk;
