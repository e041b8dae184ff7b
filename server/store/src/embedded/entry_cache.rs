//! Keeps recently used entries in memory, so that most look-ups need no thread that may block.

use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;

use super::database::Entry;
use crate::key::Key;

/// This many entries take about 20 MiB, and cover the inputs and results of several large builds.
const MAX_ENTRIES: NonZero<usize> = NonZero::new(100_000).unwrap();
/// The lock is released after this many entries, since async threads take it too.
const LOCK_BATCH_SIZE: usize = 256;

pub struct EntryCache(Mutex<State>);

struct State {
    entries: LruCache<Key, Entry>,
    /// The number of times that entries have been replaced or removed.
    version: u64,
}

impl Default for EntryCache {
    fn default() -> Self {
        Self(Mutex::new(State { entries: LruCache::sparse(MAX_ENTRIES), version: 0 }))
    }
}

impl EntryCache {
    pub fn get(&self, keys: &[Key]) -> Vec<Option<Entry>> {
        let mut found = Vec::with_capacity(keys.len());
        for keys in keys.chunks(LOCK_BATCH_SIZE) {
            let mut state = self.0.lock();
            found.extend(keys.iter().map(|key| state.entries.get(key).cloned()));
        }
        found
    }

    pub fn version(&self) -> u64 {
        self.0.lock().version
    }

    /// Caches entries that were read from the database, unless it may have changed since `version`.
    pub fn insert_if_unchanged(&self, version: u64, read: &[(&Key, &Entry)]) {
        for read in read.chunks(LOCK_BATCH_SIZE) {
            let mut state = self.0.lock();
            if state.version == version {
                for &(key, entry) in read {
                    state.entries.put(key.clone(), entry.clone());
                }
            }
        }
    }

    /// Applies the changes of a transaction that has been committed. `None` is a removal.
    pub fn apply(&self, changes: Vec<(Key, Option<Entry>)>, has_replaced: bool) {
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let mut state = self.0.lock();
            state.version += u64::from(has_replaced);
            for (key, entry) in changes.by_ref().take(LOCK_BATCH_SIZE) {
                match entry {
                    Some(entry) => state.entries.put(key, entry),
                    None => state.entries.pop(&key),
                };
            }
        }
    }
}
