//! Counts the files of one input root that have equal contents.
//!
//! Two links to one cached file share an inode, and programs take them for one file: clang skips the second header
//! under `#pragma once`, and tar stores a link. So only the first is linked, and the rest are copied.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::ByteSize;

use super::blob::Blob;

/// The size of the largest file that is counted. Larger files stay links, since a hermetic compiler is an input under
/// several names, and each root would copy it.
const MAX_SIZE: ByteSize = ByteSize::mib(1);

/// The number of times that each blob is in a root or its subtree cache, by the blob's address.
#[derive(Default)]
pub struct LinkCounts(HashMap<usize, usize>);

impl LinkCounts {
    /// Counts one more of `blob`. Returns true if the root holds it already.
    pub fn add(&mut self, blob: &Arc<Blob>) -> bool {
        if blob.disk_size() > MAX_SIZE {
            return false;
        }
        let count = self.0.entry(Arc::as_ptr(blob).addr()).or_default();
        *count += 1;
        *count > 1
    }

    /// Counts one fewer of `blob`.
    pub fn remove(&mut self, blob: &Arc<Blob>) {
        let address = Arc::as_ptr(blob).addr();
        match self.0.get_mut(&address) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.0.remove(&address),
        }
    }
}
