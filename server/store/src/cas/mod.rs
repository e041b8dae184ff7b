//! Works on the Merkle trees and other messages in the content-addressable storage (CAS), whichever back end has them.

mod copy;
mod directories;
mod input_tree;
mod messages;
mod tree_walk;

pub use copy::copy;
pub use directories::blobs_beneath;
pub use input_tree::{InputTree, TreeCache};
pub use messages::read_message;
pub use tree_walk::TreeWalk;
