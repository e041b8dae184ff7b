//! Looks entries up, and records their use. The fast paths that answer from memory without blocking are here.

use std::{collections::HashSet, sync::atomic::Ordering::Relaxed};

use headroom_proto::{Digest, Instance};
use headroom_support::clock;
use prost::Message;

use super::{
    database::{Column, Entry},
    index::Index,
    packs::MAX_PACKED_BYTES,
    transaction::Transaction,
};
use crate::{error::Result, key::Key, size_limits::MINUTE_MICROS};

/// A use is recorded only if the last recorded one is older than this, or than the current generation.
const USE_RESOLUTION_MICROS: u64 = 10 * MINUTE_MICROS;

impl Index {
    /// Does the same as [`Self::look_up`] without blocking. Returns `None` unless all the entries are in memory
    /// and their use need not be recorded.
    pub fn look_up_nonblocking(&self, keys: &[Key]) -> Option<Vec<Entry>> {
        let fresh_after = self.is_between_evictions().then(|| self.fresh_after())?;
        self.entry_cache
            .get(keys)
            .into_iter()
            .map(|entry| entry.filter(|entry| entry.last_use > fresh_after))
            .collect()
    }

    /// Returns the bytes of a small entry, if both the entry and its bytes are in memory. `None` does not mean that
    /// the entry is missing.
    pub fn read_nonblocking(&self, key: &Key) -> Option<Vec<u8>> {
        let entry = self
            .look_up_nonblocking(std::slice::from_ref(key))?
            .pop()
            .filter(|entry| entry.size <= MAX_PACKED_BYTES)?;
        self.packs.read_nonblocking(key, entry.location?, entry.size)
    }

    /// Does the same as [`Self::read_nonblocking`] for a blob, and checks its size.
    pub fn read_blob_nonblocking(&self, instance: &Instance, digest: Digest) -> Option<Vec<u8>> {
        if !(1..=MAX_PACKED_BYTES).contains(&digest.size) {
            return digest.is_empty().then(Vec::new);
        }
        self.read_nonblocking(&Key::blob(instance, &digest)).filter(|data| data.len() as u64 == digest.size)
    }

    /// Looks entries up, and records that they were used.
    pub fn look_up(&self, keys: &[Key]) -> Result<Vec<Option<Entry>>> {
        self.wait_for_eviction();
        let (version, mut entries) = (self.entry_cache.version(), self.entry_cache.get(keys));
        let mut unknown: Vec<_> =
            keys.iter().zip(&mut entries).filter(|(_, entry)| entry.is_none()).collect();
        let column = self.database.column(Column::Entries);
        let values =
            self.database.0.batched_multi_get_cf(column, unknown.iter().map(|(key, _)| &key.0), false);
        for ((_, entry), value) in unknown.iter_mut().zip(values) {
            **entry = value?.map(|value| Entry::decode(&*value)).transpose()?;
        }
        let read: Vec<_> = unknown.iter().filter_map(|(key, entry)| Some((*key, entry.as_ref()?))).collect();
        self.entry_cache.insert_if_unchanged(version, &read);

        let fresh_after = self.fresh_after();
        let is_stale =
            |entry: &Option<Entry>| entry.as_ref().is_some_and(|entry| entry.last_use <= fresh_after);
        if entries.iter().any(is_stale) {
            let mut accounting = self.accounting.lock();
            let mut transaction = Transaction::new(self, &accounting);
            let mut touched = HashSet::new();
            for (key, entry) in keys.iter().zip(&mut entries).filter(|(_, entry)| is_stale(entry)) {
                // The entry may have been evicted since the look-up above.
                *entry = self.database.entry(key)?;
                if let Some(entry) = entry.as_ref().filter(|_| touched.insert(key)) {
                    transaction.touch(key, entry);
                }
            }
            // A full disk must not turn hits into errors.
            if let Err(error) = transaction.commit(&mut accounting) {
                tracing::debug!("cannot record the use of blobs: {error}");
            }
        }
        Ok(entries)
    }

    /// Returns the time after which a recorded use is recent enough not to be recorded again.
    fn fresh_after(&self) -> u64 {
        self.generation_start.load(Relaxed).max(clock::now_micros().saturating_sub(USE_RESOLUTION_MICROS))
    }
}
