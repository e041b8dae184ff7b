//! Writes changes to entries together with the totals, or not at all.

use std::collections::HashMap;

use headroom_support::clock;
use prost::Message;
use rocksdb::WriteBatch;

use super::{
    database::{Column, Entry, InstanceUsage, PackLocation, Totals},
    index::{Accounting, Index},
    packs::{self, LiveByteDeltas},
};
use crate::{error::Result, key::Key};

/// A set of changes to entries. The accounting must stay locked from [`Self::new`] until [`Self::commit`].
pub struct Transaction<'a> {
    index: &'a Index,
    batch: WriteBatch,
    pub totals: Totals,
    /// The usage of each instance that the transaction changes, by scope.
    usages: HashMap<Vec<u8>, InstanceUsage>,
    packs: LiveByteDeltas,
    /// The new state of each changed entry. `None` is a removal.
    entries: Vec<(Key, Option<Entry>)>,
    /// This says whether the transaction does more than add entries.
    has_replaced: bool,
    garbage: Garbage,
}

/// The disk space that a transaction has left unused. Give it to `Index::free_garbage` once the accounting is
/// unlocked.
#[derive(Default)]
pub struct Garbage {
    /// The ids of the files that no entry refers to any more.
    pub files: Vec<Vec<u8>>,
    /// This says whether any record in a pack has lost its entry.
    pub has_pack_records: bool,
}

impl<'a> Transaction<'a> {
    pub fn new(index: &'a Index, accounting: &Accounting) -> Self {
        let (batch, usages, packs, entries, has_replaced, garbage) = Default::default();
        Self { index, batch, totals: accounting.totals, usages, packs, entries, has_replaced, garbage }
    }

    pub fn usage(&mut self, scope: &[u8]) -> Result<&mut InstanceUsage> {
        let stored = if self.usages.contains_key(scope) { None } else { self.index.usage(scope)? };
        let first = InstanceUsage { oldest_use: self.totals.clock, ..InstanceUsage::default() };
        Ok(self.usages.entry(scope.into()).or_insert(stored.unwrap_or(first)))
    }

    pub fn add(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let usage = self.usage(key.scope())?;
        usage.bytes += entry.cost(key);
        usage.entries += 1;
        self.totals.bytes += entry.cost(key);
        self.count_record(key, &entry, 1);
        self.totals.entries += 1;
        self.put_as_newest(key, entry);
        Ok(())
    }

    /// Makes `entry` the most recently used.
    pub fn touch(&mut self, key: &Key, entry: &Entry) {
        self.batch.delete_cf(self.index.database.column(Column::Recency), recency_key(key, entry));
        self.put_as_newest(key, entry.clone());
        self.has_replaced = true;
    }

    /// Points `entry` at `location`, to which its record has been copied.
    pub fn relocate(&mut self, key: &Key, mut entry: Entry, location: PackLocation) {
        self.count_record(key, &entry, -1);
        entry.location = Some(location);
        self.count_record(key, &entry, 1);
        self.put(key, entry);
        self.has_replaced = true;
    }

    pub fn delete(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let database = &self.index.database;
        let usage = self.usage(key.scope())?;
        usage.bytes = usage.bytes.saturating_sub(entry.cost(key));
        usage.entries = usage.entries.saturating_sub(1);
        self.totals.bytes = self.totals.bytes.saturating_sub(entry.cost(key));
        self.totals.entries = self.totals.entries.saturating_sub(1);
        self.batch.delete_cf(database.column(Column::Entries), &key.0);
        self.batch.delete_cf(database.column(Column::Recency), recency_key(key, &entry));
        self.count_record(key, &entry, -1);
        self.entries.push((key.clone(), None));
        self.has_replaced = true;
        if entry.file.is_empty() {
            self.garbage.has_pack_records = true;
        } else {
            self.index.files.mark_deleted(&entry.file, &mut self.batch);
            self.garbage.files.push(entry.file);
        }
        Ok(())
    }

    pub fn commit(mut self, accounting: &mut Accounting) -> Result<Garbage> {
        let column = self.index.database.column(Column::Totals);
        self.batch.put_cf(column, [], self.totals.encode_to_vec());
        for (scope, usage) in self.usages {
            if usage.entries == 0 {
                self.batch.delete_cf(column, scope);
            } else {
                self.batch.put_cf(column, scope, usage.encode_to_vec());
            }
        }
        self.index.packs.write_with_live_bytes(
            &self.packs,
            self.totals.clock,
            &self.index.database,
            self.batch,
        )?;
        self.index.entry_cache.apply(self.entries, self.has_replaced);
        accounting.totals = self.totals;
        Ok(self.garbage)
    }

    fn count_record(&mut self, key: &Key, entry: &Entry, sign: i64) {
        if let Some(location) = entry.location {
            *self.packs.entry(location.pack).or_default() +=
                sign * packs::record_bytes(key, entry.size).cast_signed();
        }
    }

    fn put_as_newest(&mut self, key: &Key, mut entry: Entry) {
        self.totals.clock = clock::now_micros().max(self.totals.clock + 1);
        entry.last_use = self.totals.clock;
        self.batch.put_cf(self.index.database.column(Column::Recency), recency_key(key, &entry), []);
        self.put(key, entry);
    }

    fn put(&mut self, key: &Key, entry: Entry) {
        self.batch.put_cf(self.index.database.column(Column::Entries), &key.0, entry.encode_to_vec());
        self.entries.push((key.clone(), Some(entry)));
    }
}

/// Returns an entry's key in the recency column.
fn recency_key(key: &Key, entry: &Entry) -> Vec<u8> {
    [&entry.last_use.to_be_bytes(), &*key.0].concat()
}
