//! Lists the directories of a Merkle tree, for `GetTree`.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use headroom_proto::{Digest, Instance, directory::Node};

use super::directories::{check_limits, read_directories};
use crate::{
    chunks::ChunkedStore,
    error::{Result, StoreError},
};

/// An iterator over the distinct directories of a tree, breadth first. A missing directory is left out, with all that
/// is beneath it.
pub struct TreeWalk {
    store: Arc<ChunkedStore>,
    instance: Instance,
    unread: VecDeque<Digest>,
    ready: VecDeque<Vec<u8>>,
    seen: HashSet<Digest>,
}

impl TreeWalk {
    pub(crate) async fn start(store: Arc<ChunkedStore>, instance: &Instance, root: Digest) -> Result<Self> {
        if !store.find_missing(instance, vec![root]).await?.is_empty() {
            return Err(StoreError::Missing(vec![root]));
        }
        Ok(Self {
            store,
            instance: instance.clone(),
            unread: VecDeque::from([root]),
            ready: VecDeque::new(),
            seen: HashSet::from([root]),
        })
    }

    /// Returns the next `Directory` message, encoded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        while self.ready.is_empty() && !self.unread.is_empty() {
            let small = self.unread.iter().take(256).take_while(|digest| digest.size <= 8192).count();
            let batch: Vec<_> = self.unread.drain(..small.max(1)).collect();
            for (encoded, entries) in
                read_directories(&self.store, &self.instance, &batch).await?.into_iter().flatten()
            {
                self.ready.push_back(encoded);
                for node in entries.into_values() {
                    if let Node::Directory(child) = node {
                        self.unread.extend(self.seen.insert(child).then_some(child));
                    }
                }
                check_limits(self.seen.len() as u64, 0, 0)?;
            }
        }
        Ok(self.ready.pop_front())
    }
}
