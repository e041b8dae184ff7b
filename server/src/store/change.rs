//! Changes to entries that are written together with the totals, or not at all.

use std::collections::HashMap;

use prost::Message;
use rocksdb::WriteBatch;

use super::{
    Result,
    database::{Column, Entry, Key, Share, Totals},
    index::{Index, Ledger, now},
};

pub struct Change<'a> {
    index: &'a Index,
    pub batch: WriteBatch,
    pub totals: Totals,
    /// Those of the instances that it touches, by scope.
    shares: HashMap<Vec<u8>, Share>,
    dead_files: Vec<Vec<u8>>,
}

impl<'a> Change<'a> {
    pub fn new(index: &'a Index, ledger: &Ledger) -> Self {
        let (batch, shares, dead_files) = Default::default();
        Self { index, batch, totals: ledger.totals, shares, dead_files }
    }

    pub fn share(&mut self, scope: &[u8]) -> Result<&mut Share> {
        let stored = if self.shares.contains_key(scope) { None } else { self.index.share(scope)? };
        let first = Share { oldest_use: self.totals.clock, ..Share::default() };
        Ok(self.shares.entry(scope.into()).or_insert(stored.unwrap_or(first)))
    }

    pub fn add(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let share = self.share(key.scope())?;
        share.bytes += entry.cost();
        share.entries += 1;
        self.totals.bytes += entry.cost();
        self.totals.file_bytes += entry.file_bytes();
        self.totals.entries += 1;
        self.put_as_newest(key, entry);
        Ok(())
    }

    pub fn touch(&mut self, key: &Key, entry: &Entry) {
        self.batch.delete_cf(self.index.database.column(Column::Recency), position(key, entry));
        self.put_as_newest(key, entry.clone());
    }

    pub fn delete(&mut self, key: &Key, entry: Entry) -> Result<()> {
        let database = &self.index.database;
        let share = self.share(key.scope())?;
        share.bytes = share.bytes.saturating_sub(entry.cost());
        share.entries = share.entries.saturating_sub(1);
        self.totals.bytes = self.totals.bytes.saturating_sub(entry.cost());
        self.totals.file_bytes = self.totals.file_bytes.saturating_sub(entry.file_bytes());
        self.totals.entries = self.totals.entries.saturating_sub(1);
        self.batch.delete_cf(database.column(Column::Entries), &key.0);
        self.batch.delete_cf(database.column(Column::Recency), position(key, &entry));
        if entry.file.is_empty() {
            self.batch.delete_cf(database.column(Column::Data), &key.0);
        } else {
            self.index.files.condemn(&entry.file, &mut self.batch);
            self.dead_files.push(entry.file);
        }
        Ok(())
    }

    /// Returns the files to bury once the ledger is unlocked.
    pub fn write(mut self, ledger: &mut Ledger) -> Result<Vec<Vec<u8>>> {
        let column = self.index.database.column(Column::Totals);
        self.batch.put_cf(column, [], self.totals.encode_to_vec());
        for (scope, share) in self.shares {
            if share.entries == 0 {
                self.batch.delete_cf(column, scope);
            } else {
                self.batch.put_cf(column, scope, share.encode_to_vec());
            }
        }
        self.index.database.0.write(self.batch)?;
        ledger.totals = self.totals;
        Ok(self.dead_files)
    }

    fn put_as_newest(&mut self, key: &Key, mut entry: Entry) {
        let database = &self.index.database;
        self.totals.clock = now().max(self.totals.clock + 1);
        entry.last_use = self.totals.clock;
        self.batch.put_cf(database.column(Column::Entries), &key.0, entry.encode_to_vec());
        self.batch.put_cf(database.column(Column::Recency), position(key, &entry), []);
    }
}

/// An entry's key in the recency column.
fn position(key: &Key, entry: &Entry) -> Vec<u8> {
    [&entry.last_use.to_be_bytes(), &*key.0].concat()
}
