//! Evicts the least recently used entries, to keep the store within its limit and each instance within its quota.
//!
//! Every write calls [`Index::evict_to_fit`] first, which runs [`Index::evict`] until the write fits.

use headroom_support::clock;
use parking_lot::MutexGuard;
use rocksdb::{Direction, IteratorMode};

use super::{
    database::Column,
    index::{Accounting, Index},
    transaction::{Garbage, Transaction},
};
use crate::{
    error::{Result, StoreError},
    key::{ARCHIVES_SCOPE, Key},
    size_limits::{EXPECTED_LIFETIME_MICROS, MINUTE_MICROS},
};

/// The most entries that eviction looks at under one hold of the accounting lock.
const EVICTION_BATCH_SIZE: usize = 4096;

/// The number of bytes that must be freed, and from where.
#[derive(Clone, Copy)]
struct Shortage<'a> {
    bytes: u64,
    /// The scope and the quota, if it is one instance that is over its limit.
    quota: Option<(&'a [u8], u64)>,
}

impl Index {
    /// Evicts until the store is within its limit.
    pub fn shrink(&self) -> Result<()> {
        self.compact_packs();
        self.measure_database_overhead(&mut self.accounting.lock());
        // Making room for zero bytes evicts down to the limit. The key is a dummy, in the default instance.
        self.evict_to_fit(&Key(Box::new([0; 35])), 0).map(drop)
    }

    /// Evicts until `cost` more bytes fit under `key`, beside the files that are being written, and returns the locked
    /// accounting. An entry that is under `key` already is about to be replaced, so it does not count.
    pub fn evict_to_fit(&self, key: &Key, cost: u64) -> Result<MutexGuard<'_, Accounting>> {
        let (scope, quota) = (key.scope(), self.limits.quota(key.scope()));
        let (mut began, mut counts_overhead) = (None, true);
        loop {
            let mut accounting = self.accounting.lock();
            let (own_reserved, reserved) = self.reservations.bytes(scope);
            let used = accounting.totals.bytes + reserved + cost;
            if quota.is_none() && used + self.disk_overhead(&accounting) <= self.limits.total
                || scope == *ARCHIVES_SCOPE
            {
                return Ok(accounting);
            }
            let used =
                used.saturating_sub(self.archives()?.bytes + self.reservations.bytes(&ARCHIVES_SCOPE).0);
            let replaced = self.database.entry(key)?.map_or(0, |old| old.cost(key));
            let over = |used: u64, limit: u64| used.saturating_sub(replaced + limit);
            let own = self.usage(scope)?.map_or(0, |usage| usage.bytes) + own_reserved + cost;
            let disk_overhead = if counts_overhead { self.disk_overhead(&accounting) } else { 0 };
            let (shortage, includes_overhead) = match quota.filter(|quota| over(own, *quota) > 0) {
                Some(quota) => (Shortage { bytes: over(own, quota), quota: Some((scope, quota)) }, false),
                None => (
                    Shortage { bytes: over(used + disk_overhead, self.limits.total), quota: None },
                    disk_overhead > 0,
                ),
            };
            if shortage.bytes == 0 {
                return Ok(accounting);
            }
            let began = *began.get_or_insert(accounting.totals.clock);
            let evicted = self.evict(&mut accounting, shortage, began);
            drop(accounting);
            match evicted {
                // No write is refused because of data that has yet to be compacted away.
                Err(StoreError::Full(_)) if includes_overhead => counts_overhead = false,
                garbage => self.free_garbage(&garbage?)?,
            }
        }
    }

    /// Runs one round of eviction, from the least recently used entry on. A pinned entry is not evicted, but marked as
    /// just used. So a pinned entry whose last use is after `began` shows that eviction has been through all entries.
    fn evict(&self, accounting: &mut Accounting, shortage: Shortage, began: u64) -> Result<Garbage> {
        let _evicting = self.begin_eviction();
        let (scope, limit) = shortage.quota.unwrap_or((&[], self.limits.total));
        // Eviction goes a little further than is needed, so that most writes evict nothing.
        let goal = shortage.bytes + (limit / 256).min(64 << 20);
        let mut transaction = Transaction::new(self, accounting);
        let own_oldest = if scope.is_empty() { 0 } else { transaction.usage(scope)?.oldest_use };
        let mut cursor = accounting.oldest_use.max(own_oldest);
        let recency = self.database.column(Column::Recency);
        let mut oldest = self
            .database
            .0
            .iterator_cf(recency, IteratorMode::From(&cursor.to_be_bytes(), Direction::Forward));
        let (mut freed, mut early, mut youngest, mut exhausted) = (0, 0, 0, false);
        for _ in 0..EVICTION_BATCH_SIZE {
            let next = oldest.next().transpose()?;
            let Some((last_use, key)) =
                next.as_ref().and_then(|(recency_key, _)| recency_key.split_first_chunk())
            else {
                exhausted = true;
                break;
            };
            let (last_use, key) = (u64::from_be_bytes(*last_use), Key(key.into()));
            let is_candidate = key.0.starts_with(scope) && key.scope() != *ARCHIVES_SCOPE;
            match is_candidate.then(|| self.database.entry(&key)).transpose()?.flatten() {
                None => {}
                Some(entry) if !self.pins.is_pinned(&key) => {
                    freed += entry.cost(&key);
                    early += u64::from(last_use + EXPECTED_LIFETIME_MICROS > clock::now_micros());
                    youngest = last_use;
                    transaction.delete(&key, entry)?;
                }
                Some(_) if last_use > began && freed == 0 => {
                    exhausted = true;
                    break;
                }
                Some(entry) => transaction.touch(&key, &entry),
            }
            cursor = last_use + 1;
            if freed >= goal {
                break;
            }
        }
        let (subject, fix) = self.limits.describe(shortage.quota);
        if exhausted && freed < shortage.bytes {
            return Err(StoreError::Full(format!(
                "{subject} holds only what is pinned: inputs of queued and running actions, and uploads in \
                 progress. {fix}, or build with fewer --jobs"
            )));
        }
        let evicted = accounting.totals.entries.saturating_sub(transaction.totals.entries);
        if !scope.is_empty() {
            transaction.usage(scope)?.oldest_use = cursor;
        }
        let garbage = transaction.commit(accounting)?;
        if scope.is_empty() {
            accounting.oldest_use = cursor;
        }
        accounting.evicted += evicted;
        accounting.evicted_early += early;
        if early > 0 && !self.is_cache && accounting.last_warning + 10 * MINUTE_MICROS < clock::now_micros() {
            accounting.last_warning = clock::now_micros();
            let minutes = clock::now_micros().saturating_sub(youngest) / MINUTE_MICROS;
            tracing::warn!(
                "{subject} is evicting blobs used {minutes} minutes ago, and Bazel counts on three hours. {fix}"
            );
        }
        Ok(garbage)
    }
}
