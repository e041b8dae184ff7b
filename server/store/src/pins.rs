//! Counts the pins that keep blobs from being evicted. Pins are in memory, so only this server knows them.

use std::{
    collections::{HashMap, VecDeque, hash_map},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::key::Key;

/// The most files and directories that the retained trees may expand to together.
const MAX_RETAINED_ENTRIES: u64 = 200_000;
const MAX_RETAINED_TREES: usize = 32;

type Counts = Arc<Mutex<HashMap<Key, Count>>>;

#[derive(Default)]
struct Count {
    pins: usize,
    /// The pin on what the entry needs, such as a manifest's chunks.
    attached: Option<Box<Pin>>,
}

/// The pins of one store.
#[derive(Default)]
pub struct Pins {
    counts: Counts,
    /// The input trees of the latest actions. They stay checked, and so pinned, until something has to be evicted.
    retained: Mutex<VecDeque<RetainedTree>>,
}

struct RetainedTree {
    _tree: Arc<dyn Send + Sync>,
    entries: u64,
}

/// A guard that keeps some blobs in the store for as long as it lives.
pub struct Pin {
    counts: Counts,
    keys: Vec<Key>,
}

impl Pins {
    pub fn pin(&self, keys: Vec<Key>) -> Pin {
        let mut counts = self.counts.lock();
        for key in &keys {
            counts.entry(key.clone()).or_default().pins += 1;
        }
        Pin { counts: self.counts.clone(), keys }
    }

    /// Keeps `pin` for as long as `key` stays pinned. If `key` is not pinned now, `pin` is dropped.
    pub fn attach(&self, key: &Key, pin: Pin) {
        let mut spare = Some(Box::new(pin));
        if let Some(count) = self.counts.lock().get_mut(key) {
            std::mem::swap(&mut count.attached, &mut spare);
        }
    }

    pub fn is_pinned(&self, key: &Key) -> bool {
        self.counts.lock().contains_key(key)
    }

    /// Keeps `tree`, and so the pins that it owns, until newer trees displace it or [`Self::release_retained`] is
    /// called. `entries` is the number of files and directories that the tree expands to.
    pub fn retain(&self, tree: Arc<dyn Send + Sync>, entries: u64) {
        let mut trees = self.retained.lock();
        trees.push_back(RetainedTree { _tree: tree, entries });
        while trees.len() > MAX_RETAINED_TREES
            || trees.iter().map(|tree| tree.entries).sum::<u64>() > MAX_RETAINED_ENTRIES
        {
            trees.pop_front();
        }
    }

    /// Drops the retained trees. Call this before evicting, and when a blob has turned out to be lost.
    pub fn release_retained(&self) {
        drop(std::mem::take(&mut *self.retained.lock()));
    }
}

impl Pin {
    /// Takes over all that `other` pins. Both must be pins of one store.
    pub(crate) fn merge(&mut self, mut other: Self) {
        self.keys.append(&mut other.keys);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // The attached pins take the lock too, so they are dropped after it.
        let mut attached = Vec::new();
        let mut counts = self.counts.lock();
        for key in self.keys.drain(..) {
            if let hash_map::Entry::Occupied(mut count) = counts.entry(key) {
                count.get_mut().pins -= 1;
                if count.get().pins == 0 {
                    attached.extend(count.remove().attached);
                }
            }
        }
        drop(counts);
    }
}
