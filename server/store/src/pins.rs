//! Blobs that eviction must spare.

use std::{
    collections::{HashMap, VecDeque, hash_map},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::{InputTree, database::Key};

/// The most that lingering trees may expand to together.
const LINGERING_ENTRIES: u64 = 200_000;
const LINGERING_TREES: usize = 32;

type Counts = Arc<Mutex<HashMap<Key, usize>>>;

#[derive(Default)]
pub struct Pins {
    counts: Counts,
    /// Written for the length of a round of eviction.
    eviction: RwLock<()>,
    /// The latest actions' inputs stay checked, and so pinned, until something has to be evicted.
    lingering: Mutex<VecDeque<Arc<InputTree>>>,
}

/// Keeps some blobs in the store for as long as it lives.
pub struct Pin {
    counts: Counts,
    keys: Vec<Key>,
}

impl Pins {
    pub fn hold(&self, keys: Vec<Key>) -> Pin {
        let mut counts = self.counts.lock();
        for key in &keys {
            *counts.entry(key.clone()).or_default() += 1;
        }
        Pin { counts: self.counts.clone(), keys }
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.counts.lock().contains_key(key)
    }

    pub fn keep_pinned(&self, tree: Arc<InputTree>) {
        let mut trees = self.lingering.lock();
        trees.push_back(tree);
        while trees.len() > LINGERING_TREES
            || trees.iter().map(|tree| tree.entries()).sum::<u64>() > LINGERING_ENTRIES
        {
            trees.pop_front();
        }
    }

    pub fn end_lingering(&self) {
        drop(std::mem::take(&mut *self.lingering.lock()));
    }

    pub fn begin_eviction(&self) -> RwLockWriteGuard<'_, ()> {
        self.end_lingering();
        self.eviction.write()
    }

    /// If so, [`Self::await_eviction`] would not have waited.
    pub fn is_between_evictions(&self) -> bool {
        self.eviction.try_read().is_some()
    }

    /// Waits out a round of eviction that may have missed a pin just taken. A pinned blob that is
    /// found after this is safe.
    pub fn await_eviction(&self) {
        drop(self.eviction.read());
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        for key in self.keys.drain(..) {
            if let hash_map::Entry::Occupied(mut count) = counts.entry(key) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }
}
