//! Stores what earlier runs took, and estimates from that the memory, time and cores that an action will take.

mod admin;
mod dependencies;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use headroom_scheduler::{
    Estimate,
    estimator::{Estimator, Key, Observation, Record, Signature, Tiers, learn},
};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use tokio::sync::{
    Mutex,
    oneshot::{self, error::TryRecvError},
};

pub use admin::Selection;
use dependencies::Dependencies;

const ESTIMATE_BATCH_SIZE: usize = 500;

/// The contents of the `[history]` table.
#[derive(Debug, Clone)]
pub struct HistoryConfig {
    pub estimator: Estimator,
    /// The history keeps at most this many records. An output takes two: its instance's own, and the shared one. A
    /// compile takes a third for its source.
    pub max_records: usize,
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self { estimator: Estimator::default(), max_records: 500_000 }
    }
}

/// A handle to the history. Clones share it.
#[derive(Clone)]
pub struct History {
    store: Store,
    config: Arc<HistoryConfig>,
    /// This many more records may be added before the next pruning. The lock is also held while records are read,
    /// changed and written back.
    free_records: Arc<Mutex<usize>>,
    /// This has one entry for each call of [`Self::record`] that waits for the lock on `free_records`.
    pending: Arc<parking_lot::Mutex<Vec<PendingObservation>>>,
    dependencies: Arc<Dependencies>,
}

type PendingObservation = (Signature, Observation, oneshot::Sender<()>);

impl History {
    pub fn new(store: Store, config: HistoryConfig) -> Self {
        Self {
            store,
            config: Arc::new(config),
            free_records: Arc::default(),
            pending: Arc::default(),
            dependencies: Arc::default(),
        }
    }

    /// Returns the estimate for `action`, and a phrase that says where its figure for memory comes from.
    pub async fn estimate(&self, action: &Signature) -> (Estimate, &'static str) {
        self.config.estimator.estimate(action, &into_tiers(self.read(&[action]).await))
    }

    /// Does what [`Self::estimate`] does for each of `actions`, with few reads of the store.
    pub async fn estimates(&self, actions: &[&Signature]) -> Vec<(Estimate, &'static str)> {
        let mut all = Vec::new();
        for actions in actions.chunks(ESTIMATE_BATCH_SIZE) {
            let mut found = self.read(actions).await.into_iter();
            all.extend(
                actions.iter().map(|action| self.config.estimator.estimate(action, &into_tiers(&mut found))),
            );
        }
        all
    }

    /// Adds a run of `action` to the history. Concurrent calls are written in one batch. A failure is only logged,
    /// since the action has its response without the history.
    pub async fn record(&self, action: &Signature, observation: Observation) {
        let (written, mut is_written) = oneshot::channel();
        self.pending.lock().push((action.clone(), observation, written));
        let mut free_records = self.free_records.lock().await;
        if is_written.try_recv() != Err(TryRecvError::Empty) {
            return;
        }
        // Each other caller in the batch learns that it has been written when its sender is dropped.
        let pending = std::mem::take(&mut *self.pending.lock());
        let (batch, _callers): (Vec<_>, Vec<_>) = pending
            .into_iter()
            .map(|(action, observation, written)| ((Tiers::of(&action), action, observation), written))
            .unzip();
        let keys: BTreeSet<Key> = batch.iter().flat_map(|(keys, ..)| keys.clone().into_array()).collect();
        let change =
            self.store.change_records(Table::History, keys.iter().cloned().collect(), move |found| {
                let before: BTreeMap<_, Record> =
                    keys.into_iter().zip(found.into_iter().map(Option::unwrap_or_default)).collect();
                let mut after = before.clone();
                for (keys, action, observation) in batch {
                    let keys = keys.into_array();
                    let mut tiers = into_tiers(keys.iter().map(|key| after.get(key).cloned()));
                    learn(&action, &mut tiers, observation, timestamp());
                    after.extend(keys.into_iter().zip(tiers.into_array()));
                }
                let changed: Vec<_> =
                    before.into_values().zip(after).filter(|(before, (_, after))| before != after).collect();
                let added = changed.iter().filter(|(before, _)| before.updated == 0).count();
                (changed.into_iter().map(|(_, (key, after))| (key, Some(after))).collect(), added)
            });
        if let Err(error) = async { self.prune_if_full(&mut free_records, change.await?).await }.await {
            tracing::warn!("cannot record the history of {}: {error}", action.label);
        }
    }

    /// Returns the records of each action's tiers, one action after another. After a failure, which is logged, it
    /// returns no records.
    async fn read(&self, actions: &[&Signature]) -> Vec<Option<Record>> {
        let keys = actions.iter().flat_map(|action| Tiers::of(action).into_array()).collect();
        self.store.records(Table::History, keys).await.unwrap_or_else(|error| {
            let label = actions.first().map_or("", |action| &action.label);
            tracing::warn!("cannot read the history of {label}: {error}");
            Vec::new()
        })
    }

    /// Subtracts `added` from `free_records`. If that is used up, deletes the oldest records so that a tenth of the
    /// limit is free.
    async fn prune_if_full(&self, free_records: &mut usize, added: usize) -> Result<(), StoreError> {
        if let Some(left) = free_records.checked_sub(added) {
            *free_records = left;
            return Ok(());
        }
        let limit = self.config.max_records;
        let list = |timestamps: &mut Vec<u64>, _: &[u8], record: Record| timestamps.push(record.updated);
        let mut timestamps = self.store.fold_records(Table::History, Vec::new(), Vec::new(), list).await?;
        let excess = timestamps.len().saturating_sub(limit - limit / 10);
        if excess > 0 {
            let cutoff = *timestamps.select_nth_unstable(excess - 1).1;
            let mut ties = excess - timestamps.iter().filter(|updated| **updated < cutoff).count();
            let collect_deletions =
                move |deletions: &mut Vec<(Key, Option<Record>)>, key: &[u8], record: Record| {
                    let at_cutoff = record.updated == cutoff && ties > 0;
                    ties -= usize::from(at_cutoff);
                    deletions.extend((record.updated < cutoff || at_cutoff).then(|| (key.to_vec(), None)));
                };
            let deletions =
                self.store.fold_records(Table::History, Vec::new(), Vec::new(), collect_deletions).await?;
            self.store.put_records(Table::History, deletions).await?;
        }
        *free_records = limit - (timestamps.len() - excess);
        Ok(())
    }
}

/// Takes one action's tiers from the start of `found`. A missing record becomes an empty one.
fn into_tiers(found: impl IntoIterator<Item = Option<Record>>) -> Tiers<Record> {
    let mut found = found.into_iter();
    Tiers::from_array(std::array::from_fn(|_| found.next().flatten().unwrap_or_default()))
}

/// Returns the time in seconds since 1970. It is never zero, which marks a record that has not been stored.
fn timestamp() -> u64 {
    clock::now_seconds().max(1)
}

#[cfg(test)]
mod tests;
