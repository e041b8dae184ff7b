//! Counts, clears and verifies the entries of an embedded store that is in use.

use std::sync::Arc;

use headroom_proto::{Digest, Instance, v1};
use prost::Message;
use rocksdb::IteratorMode;

use super::{
    database::{Column, InstanceUsage},
    index::Index,
    transaction::{Garbage, Transaction},
};
use crate::{
    error::Result,
    key::{Key, instance_name},
    progress::Progress,
};

/// The most entries that are cleared under one hold of the accounting lock.
const CLEAR_BATCH_SIZE: usize = 1024;

impl Index {
    pub fn stats(&self, is_listed: impl Fn(&str) -> bool, max: usize) -> Result<v1::CacheStats> {
        let mut instances: Vec<v1::InstanceStats> = Vec::new();
        let trim = |instances: &mut Vec<v1::InstanceStats>| {
            instances.sort_by_key(|instance| std::cmp::Reverse(instance.used_bytes));
            instances.truncate(max);
        };
        for item in self.database.0.iterator_cf(self.database.column(Column::Totals), IteratorMode::Start) {
            let (scope, usage) = item?;
            if scope.is_empty() || !is_listed(instance_name(&scope)) {
                continue;
            }
            let InstanceUsage { bytes, entries, .. } = InstanceUsage::decode(&*usage)?;
            let (name, quota_bytes) = (instance_name(&scope).into(), self.limits.quota(&scope).unwrap_or(0));
            instances.push(v1::InstanceStats { name, used_bytes: bytes, entries, quota_bytes });
            if instances.len() > 2 * max {
                trim(&mut instances);
            }
        }
        trim(&mut instances);
        Ok(v1::CacheStats { store: Some(self.status()?), instances })
    }

    /// Deletes the entries in `scope` that are not pinned.
    pub fn clear(&self, scope: &[u8], progress: &mut Progress) -> Result<()> {
        let mut entries = self.database.entries(scope).peekable();
        let mut has_pack_records = false;
        while entries.peek().is_some() {
            let mut accounting = self.accounting.lock();
            let (mut transaction, evicting) = (Transaction::new(self, &accounting), self.begin_eviction());
            for item in entries.by_ref().take(CLEAR_BATCH_SIZE) {
                let (key, listed) = item?;
                let current = self.database.entry(&key)?.filter(|_| !self.pins.is_pinned(&key));
                progress.count(listed.size, current.is_some())?;
                current.map(|entry| transaction.delete(&key, entry)).transpose()?;
            }
            let garbage = transaction.commit(&mut accounting)?;
            drop((evicting, accounting));
            has_pack_records |= garbage.has_pack_records;
            self.files.unlink_deleted(&garbage.files)?;
        }
        // Compacting any sooner would copy records that are about to be deleted.
        self.free_garbage(&Garbage { has_pack_records, ..Garbage::default() })
    }

    /// Drops the blobs among `digests` that are corrupt, and returns those that are now missing.
    pub fn verify(self: &Arc<Self>, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let mut missing = Vec::new();
        for digest in digests {
            let key = Key::blob(instance, &digest);
            match self.open_blob(instance, digest)? {
                Some(reader) if reader.is_intact(&key)? => continue,
                Some(_) => {
                    tracing::warn!("dropped blob {digest}, which is corrupt");
                    self.remove(&key, |_| true)?;
                }
                None => {}
            }
            missing.push(digest);
        }
        Ok(missing)
    }

    pub fn verify_all(self: &Arc<Self>, progress: &mut Progress) -> Result<()> {
        self.database.entries(&[]).try_for_each(|item| {
            let (key, entry) = item?;
            let is_intact = self.open_verified(&key, &entry)?.is_some();
            progress.count(entry.size, !is_intact && self.discard(&key, &entry)?)
        })
    }
}
