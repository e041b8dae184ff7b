//! Adds entries to the index, after evicting to make space for them.

use std::{
    collections::HashSet,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use headroom_proto::chunking::MAX_CHUNK_BYTES;
use headroom_support::clock;

use super::{
    database::Entry,
    files::NewFile,
    index::{Accounting, Index},
    transaction::{Garbage, Transaction},
};
use crate::{
    error::Result,
    key::{Key, entry_overhead},
};

/// The number of generations in which the limit's worth of bytes is written. Generations keep the order of eviction
/// fine enough in a store that turns over within minutes.
const GENERATIONS_PER_LIMIT: u64 = 64;

impl Index {
    /// Creates the file for an entry that is expected to have `size` bytes. A blob that is as small as a chunk is
    /// compressed. A larger one is soon cut into chunks, and most values are compressed by their clients.
    pub fn create_file(&self, key: &Key, size: u64) -> Result<NewFile> {
        let compresses = key.is_blob() && !self.is_cache && (1..=MAX_CHUNK_BYTES).contains(&size);
        self.files.create(key, self.reservations.begin(key), compresses)
    }

    /// Appends `data` to the file for `key`, and evicts to make space for it.
    pub fn append(&self, key: &Key, mut file: NewFile, data: &[u8]) -> Result<NewFile> {
        let size = file.size() + data.len() as u64;
        self.limits.check_fits(key.scope(), size)?;
        let accounting = self.evict_to_fit(key, data.len() as u64)?;
        file.reservation.resize(size);
        drop(accounting);
        file.append(data)?;
        Ok(file)
    }

    /// Adds or replaces the entry under `key`, evicting others as needed.
    pub fn insert_file(&self, key: &Key, mut file: NewFile) -> Result<()> {
        let entry = file.seal()?;
        // A file that replaces another is synced first, or a power loss could take both the old bytes and the new.
        if self.database.entry(key)?.is_some() {
            file.sync()?;
        }
        self.limits.check_fits(key.scope(), entry.size)?;
        let mut accounting = self.evict_to_fit(key, entry.cost(key).saturating_sub(entry.size))?;
        file.reservation.resize(0);
        let garbage = self.add_entries(&mut accounting, [(key, entry)], false)?;
        drop(accounting);
        self.files.keep(file);
        self.free_garbage(&garbage)
    }

    /// Adds or replaces small entries in a pack, evicting others as needed. They must be of one instance, and no key
    /// may come twice.
    pub fn insert_packed(&self, records: &[(Key, Vec<u8>)]) -> Result<()> {
        // An identical record that is there already stays, since it may have been synced.
        let keys: Vec<_> = records.iter().map(|(key, _)| key.clone()).collect();
        let is_stored = |(key, data): &(Key, Vec<u8>), entry: &Entry| {
            let read = entry
                .location
                .filter(|_| entry.size == data.len() as u64)
                .map(|location| self.packs.read(key, location, entry.size));
            matches!(read, Some(Ok(Some(stored))) if stored == *data)
        };
        let additions = self.additions.load(Acquire);
        let records: Vec<_> = records
            .iter()
            .zip(self.look_up(&keys)?)
            .filter(|(record, entry)| entry.as_ref().is_none_or(|entry| !is_stored(record, entry)))
            .collect();
        let were_absent = records.iter().all(|(_, entry)| entry.is_none());
        let records: Vec<_> = records.into_iter().map(|(record, _)| record).collect();
        let Some((first, _)) = records.first() else { return Ok(()) };
        let sizes = records.iter().map(|(_, data)| data.len() as u64);
        self.limits.check_fits(first.scope(), sizes.clone().sum())?;
        let mut accounting =
            self.evict_to_fit(first, sizes.clone().map(|size| size + entry_overhead(first.scope())).sum())?;
        let locations = self
            .packs
            .append(records.iter().map(|(key, data)| (key, data.as_slice())), clock::now_micros())?;
        let entries = sizes.zip(locations).map(|(size, location)| Entry {
            size,
            location: Some(location),
            ..Entry::default()
        });
        let are_absent = were_absent && self.additions.load(Acquire) == additions;
        let garbage =
            self.add_entries(&mut accounting, records.iter().map(|(key, _)| key).zip(entries), are_absent)?;
        drop(accounting);
        self.free_garbage(&garbage)
    }

    /// Stores records in packs, and returns the outcome for each.
    pub fn insert_each(&self, mut records: &[(Key, Vec<u8>)]) -> Vec<Result<()>> {
        let mut outcomes = Vec::with_capacity(records.len());
        while let Some((first, _)) = records.first() {
            // A group has the records of one instance, and no key twice. Its size is bounded, so that making room for
            // the group evicts little more than making room for a single record would.
            let (mut seen, mut budget) =
                (HashSet::new(), (self.limits.max_blob_size(first.scope()) / 64).min(4 << 20));
            let fits = |(key, data): &&(Key, Vec<u8>)| {
                budget = budget.saturating_sub(data.len() as u64 + entry_overhead(key.scope()));
                budget > 0 && key.scope() == first.scope() && seen.insert(key.clone())
            };
            let group;
            (group, records) = records.split_at(records.iter().take_while(fits).count().max(1));
            match self.insert_packed(group) {
                Ok(()) => outcomes.extend(group.iter().map(|_| Ok(()))),
                Err(error) if group.len() == 1 => outcomes.push(Err(error)),
                Err(_) => outcomes.extend(group.chunks(1).map(|alone| self.insert_packed(alone))),
            }
        }
        outcomes
    }

    fn add_entries<'a>(
        &self,
        accounting: &mut Accounting,
        entries: impl IntoIterator<Item = (&'a Key, Entry)>,
        are_absent: bool,
    ) -> Result<Garbage> {
        let mut transaction = Transaction::new(self, accounting);
        for (key, entry) in entries {
            accounting.generation_bytes += entry.cost(key);
            if !are_absent && let Some(old) = self.database.entry(key)? {
                transaction.delete(key, old)?;
            }
            transaction.add(key, entry)?;
        }
        let garbage = transaction.commit(accounting);
        self.additions.fetch_add(1, Release);
        let garbage = garbage?;
        if accounting.generation_bytes > self.limits.total / GENERATIONS_PER_LIMIT {
            accounting.generation_bytes = 0;
            self.generation_start.store(accounting.totals.clock, Relaxed);
            self.measure_database_overhead(accounting);
        }
        Ok(garbage)
    }
}
