//! Implements the content-addressable storage (CAS) over any [`BlobStore`](crate::blob_store::BlobStore): blobs by
//! their digests, and the Merkle trees that are made of them.

mod blobs;
mod copy;
mod directories;
mod input_tree;
mod links;
mod tree_walk;

pub use blobs::{find_missing, open, pin, read_message};
pub use copy::copy;
pub use directories::blobs_beneath;
pub use input_tree::{InputTree, TreeCache};
pub use links::LinkedStore;
pub use tree_walk::TreeWalk;
