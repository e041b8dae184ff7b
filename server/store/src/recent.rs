//! The entries that were used lately, in memory, so that most look-ups need no thread that may block.

use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;

use super::database::{Entry, Key};

/// About 20 MiB: the inputs and results of several large builds.
const MAX_ENTRIES: NonZero<usize> = NonZero::new(100_000).unwrap();
/// The lock is given up after this many, since async threads take it too.
const AT_ONCE: usize = 256;

pub struct Recent(Mutex<State>);

struct State {
    entries: LruCache<Key, Entry>,
    /// How many times entries have been replaced or removed.
    version: u64,
}

impl Default for Recent {
    fn default() -> Self {
        Self(Mutex::new(State { entries: LruCache::sparse(MAX_ENTRIES), version: 0 }))
    }
}

impl Recent {
    pub fn get(&self, keys: &[Key]) -> Vec<Option<Entry>> {
        let mut found = Vec::with_capacity(keys.len());
        for keys in keys.chunks(AT_ONCE) {
            let mut state = self.0.lock();
            found.extend(keys.iter().map(|key| state.entries.get(key).cloned()));
        }
        found
    }

    pub fn version(&self) -> u64 {
        self.0.lock().version
    }

    /// Keeps what was read from the database, unless that may have changed since `version`.
    pub fn note(&self, version: u64, read: &[(&Key, &Entry)]) {
        for read in read.chunks(AT_ONCE) {
            let mut state = self.0.lock();
            if state.version == version {
                for &(key, entry) in read {
                    state.entries.put(key.clone(), entry.clone());
                }
            }
        }
    }

    /// Follows a change that has been written. `None` is a removal.
    pub fn follow(&self, changes: Vec<(Key, Option<Entry>)>, has_replaced: bool) {
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let mut state = self.0.lock();
            state.version += u64::from(has_replaced);
            for (key, entry) in changes.by_ref().take(AT_ONCE) {
                match entry {
                    Some(entry) => state.entries.put(key, entry),
                    None => state.entries.pop(&key),
                };
            }
        }
    }
}
