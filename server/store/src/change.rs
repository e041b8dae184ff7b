//! Changes to entries that are written together with the totals, or not at all.

use std::collections::HashMap;

use headroom_support::clock;
use prost::Message;
use rocksdb::WriteBatch;

use super::{
    Result,
    database::{Column, Entry, Key, Share, Spot, Totals},
    index::{Index, Ledger},
    packs::{self, Deltas},
};

pub struct Change<'a> {
    index: &'a Index,
    batch: WriteBatch,
    pub totals: Totals,
    /// Those of the instances that it touches, by scope.
    shares: HashMap<Vec<u8>, Share>,
    packs: Deltas,
    /// `None` is a removal.
    entries: Vec<(Key, Option<Entry>)>,
    /// It does more than add entries.
    has_replaced: bool,
    dead: Dead,
}

/// What a change has left unused. Give it to [`Index::bury`] once the ledger is unlocked.
#[derive(Default)]
pub struct Dead {
    pub files: Vec<Vec<u8>>,
    pub has_records: bool,
}

impl<'a> Change<'a> {
    pub fn new(index: &'a Index, ledger: &Ledger) -> Self {
        let (batch, shares, packs, entries, has_replaced, dead) = Default::default();
        Self { index, batch, totals: ledger.totals, shares, packs, entries, has_replaced, dead }
    }

    pub fn share(&mut self, scope: &[u8]) -> Result<&mut Share> {
        let stored = if self.shares.contains_key(scope) { None } else { self.index.share(scope)? };
        let first = Share { oldest_use: self.totals.clock, ..Share::default() };
        Ok(self.shares.entry(scope.into()).or_insert(stored.unwrap_or(first)))
    }

    pub fn add(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let share = self.share(key.scope())?;
        share.bytes += entry.cost(key);
        share.entries += 1;
        self.totals.bytes += entry.cost(key);
        self.count_record(key, &entry, 1);
        self.totals.entries += 1;
        self.put_as_newest(key, entry);
        Ok(())
    }

    pub fn touch(&mut self, key: &Key, entry: &Entry) {
        self.batch.delete_cf(self.index.database.column(Column::Recency), position(key, entry));
        self.put_as_newest(key, entry.clone());
        self.has_replaced = true;
    }

    /// Its record has been copied to `spot`.
    pub fn relocate(&mut self, key: &Key, mut entry: Entry, spot: Spot) {
        self.count_record(key, &entry, -1);
        entry.spot = Some(spot);
        self.count_record(key, &entry, 1);
        self.put(key, entry);
        self.has_replaced = true;
    }

    pub fn delete(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let database = &self.index.database;
        let share = self.share(key.scope())?;
        share.bytes = share.bytes.saturating_sub(entry.cost(key));
        share.entries = share.entries.saturating_sub(1);
        self.totals.bytes = self.totals.bytes.saturating_sub(entry.cost(key));
        self.totals.entries = self.totals.entries.saturating_sub(1);
        self.batch.delete_cf(database.column(Column::Entries), &key.0);
        self.batch.delete_cf(database.column(Column::Recency), position(key, &entry));
        self.count_record(key, &entry, -1);
        self.entries.push((key.clone(), None));
        self.has_replaced = true;
        if entry.file.is_empty() {
            self.dead.has_records = true;
        } else {
            self.index.files.condemn(&entry.file, &mut self.batch);
            self.dead.files.push(entry.file);
        }
        Ok(())
    }

    pub fn write(mut self, ledger: &mut Ledger) -> Result<Dead> {
        let column = self.index.database.column(Column::Totals);
        self.batch.put_cf(column, [], self.totals.encode_to_vec());
        for (scope, share) in self.shares {
            if share.entries == 0 {
                self.batch.delete_cf(column, scope);
            } else {
                self.batch.put_cf(column, scope, share.encode_to_vec());
            }
        }
        self.index.packs.account(&self.packs, self.totals.clock, &self.index.database, self.batch)?;
        self.index.recent.follow(self.entries, self.has_replaced);
        ledger.totals = self.totals;
        Ok(self.dead)
    }

    fn count_record(&mut self, key: &Key, entry: &Entry, sign: i64) {
        if let Some(spot) = entry.spot {
            *self.packs.entry(spot.pack).or_default() +=
                sign * packs::record_bytes(key, entry.size).cast_signed();
        }
    }

    fn put_as_newest(&mut self, key: &Key, mut entry: Entry) {
        self.totals.clock = clock::now_micros().max(self.totals.clock + 1);
        entry.last_use = self.totals.clock;
        self.batch.put_cf(self.index.database.column(Column::Recency), position(key, &entry), []);
        self.put(key, entry);
    }

    fn put(&mut self, key: &Key, entry: Entry) {
        self.batch.put_cf(self.index.database.column(Column::Entries), &key.0, entry.encode_to_vec());
        self.entries.push((key.clone(), Some(entry)));
    }
}

/// An entry's key in the recency column.
fn position(key: &Key, entry: &Entry) -> Vec<u8> {
    [&entry.last_use.to_be_bytes(), &*key.0].concat()
}
