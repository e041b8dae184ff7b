//! Keeping the store within its limit and each instance within its quota, by evicting the least
//! recently used.

use std::{collections::HashMap, sync::Arc};

use headroom_support::clock;
use parking_lot::{Mutex, MutexGuard};
use rocksdb::{Direction, IteratorMode};

use super::{
    Result, StoreError,
    bounds::EXPECTED_LIFETIME,
    change::{Change, Dead},
    database::{Column, Key},
    index::{Index, Ledger, MINUTE},
};

/// The most entries that one hold of the lock looks at for eviction.
const EVICTION_ROUND: usize = 4096;

/// The bytes of files that are still being written, by scope.
#[derive(Clone, Default)]
pub struct Arriving(Arc<Mutex<HashMap<Vec<u8>, u64>>>);

/// One file's part of [`Arriving`], until this is dropped.
pub struct Arrival {
    all: Arriving,
    scope: Vec<u8>,
    bytes: u64,
}

impl Arriving {
    pub fn begin(&self, key: &Key) -> Arrival {
        Arrival { all: self.clone(), scope: key.scope().into(), bytes: 0 }
    }

    /// Those of one scope, and those of all.
    fn bytes(&self, scope: &[u8]) -> (u64, u64) {
        let all = self.0.lock();
        (all.get(scope).copied().unwrap_or(0), all.values().sum())
    }
}

impl Arrival {
    pub fn resize(&mut self, bytes: u64) {
        let mut all = self.all.0.lock();
        let others = all.remove(&self.scope).unwrap_or(0).saturating_sub(self.bytes);
        all.extend((others + bytes > 0).then(|| (self.scope.clone(), others + bytes)));
        self.bytes = bytes;
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// What must be freed, and from where.
#[derive(Clone, Copy)]
struct Shortage<'a> {
    bytes: u64,
    /// The scope and the quota, if it is one instance that is over.
    quota: Option<(&'a [u8], u64)>,
}

impl Index {
    /// Returns the locked ledger once `cost` more bytes fit under `key`, beside the files that are
    /// arriving. An entry that is there already is about to be replaced, so it does not count.
    pub fn make_room(&self, key: &Key, cost: u64) -> Result<MutexGuard<'_, Ledger>> {
        let (scope, quota) = (key.scope(), self.bounds.quota(key.scope()));
        let (mut began, mut counts_slack) = (None, true);
        loop {
            let mut ledger = self.ledger.lock();
            let (own_arriving, arriving) = self.arriving.bytes(scope);
            let used = ledger.totals.bytes + arriving + cost;
            if quota.is_none() && used + self.slack(&ledger) <= self.bounds.limit {
                return Ok(ledger);
            }
            let replaced = self.database.entry(key)?.map_or(0, |old| old.cost(key));
            let over = |used: u64, limit: u64| used.saturating_sub(replaced + limit);
            let own = self.share(scope)?.map_or(0, |share| share.bytes) + own_arriving + cost;
            let slack = if counts_slack { self.slack(&ledger) } else { 0 };
            let (shortage, is_slack) = match quota.filter(|quota| over(own, *quota) > 0) {
                Some(quota) => (Shortage { bytes: over(own, quota), quota: Some((scope, quota)) }, false),
                None => (Shortage { bytes: over(used + slack, self.bounds.limit), quota: None }, slack > 0),
            };
            if shortage.bytes == 0 {
                return Ok(ledger);
            }
            let began = *began.get_or_insert(ledger.totals.clock);
            let evicted = self.evict(&mut ledger, shortage, began);
            drop(ledger);
            match evicted {
                // No write is refused for what the database has yet to clear away.
                Err(StoreError::Full(_)) if is_slack => counts_slack = false,
                dead => self.bury(&dead?)?,
            }
        }
    }

    /// One round of eviction. Pinned entries count as just used, so to meet one that was used after
    /// `began` is to have been through them all.
    fn evict(&self, ledger: &mut Ledger, shortage: Shortage, began: u64) -> Result<Dead> {
        let _evicting = self.pins.begin_eviction();
        let (scope, limit) = shortage.quota.unwrap_or((&[], self.bounds.limit));
        // Go a little further than is needed, so that most writes evict nothing.
        let goal = shortage.bytes + (limit / 256).min(64 << 20);
        let mut change = Change::new(self, ledger);
        let own_oldest = if scope.is_empty() { 0 } else { change.share(scope)?.oldest_use };
        let mut cursor = ledger.oldest_use.max(own_oldest);
        let recency = self.database.column(Column::Recency);
        let mut oldest = self
            .database
            .0
            .iterator_cf(recency, IteratorMode::From(&cursor.to_be_bytes(), Direction::Forward));
        let (mut freed, mut early, mut youngest, mut exhausted) = (0, 0, 0, false);
        for _ in 0..EVICTION_ROUND {
            let next = oldest.next().transpose()?;
            let Some((last_use, key)) = next.as_ref().and_then(|(position, _)| position.split_first_chunk())
            else {
                exhausted = true;
                break;
            };
            let (last_use, key) = (u64::from_be_bytes(*last_use), Key(key.into()));
            match key.0.starts_with(scope).then(|| self.database.entry(&key)).transpose()?.flatten() {
                None => {}
                Some(entry) if !self.pins.holds(&key) => {
                    freed += entry.cost(&key);
                    early += u64::from(last_use + EXPECTED_LIFETIME > clock::now_micros());
                    youngest = last_use;
                    change.delete(&key, entry)?;
                }
                Some(_) if last_use > began && freed == 0 => {
                    exhausted = true;
                    break;
                }
                Some(entry) => change.touch(&key, &entry),
            }
            cursor = last_use + 1;
            if freed >= goal {
                break;
            }
        }
        let (subject, fix) = self.bounds.describe(shortage.quota);
        if exhausted && freed < shortage.bytes {
            return Err(StoreError::Full(format!(
                "{subject} holds only what is pinned: inputs of queued and running actions, and uploads in \
                 progress. {fix}, or build with fewer --jobs"
            )));
        }
        let evicted = ledger.totals.entries.saturating_sub(change.totals.entries);
        if !scope.is_empty() {
            change.share(scope)?.oldest_use = cursor;
        }
        let dead = change.write(ledger)?;
        if scope.is_empty() {
            ledger.oldest_use = cursor;
        }
        ledger.evicted += evicted;
        ledger.evicted_early += early;
        if early > 0 && !self.is_cache && ledger.last_warning + 10 * MINUTE < clock::now_micros() {
            ledger.last_warning = clock::now_micros();
            let minutes = clock::now_micros().saturating_sub(youngest) / MINUTE;
            tracing::warn!(
                "{subject} is evicting blobs used {minutes} minutes ago, and Bazel counts on three hours. {fix}"
            );
        }
        Ok(dead)
    }
}
