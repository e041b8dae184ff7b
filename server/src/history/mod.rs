//! What earlier runs say about the memory, time and cores that an action will take.

mod catalog;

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

pub use catalog::Selection;

const ESTIMATES_AT_ONCE: usize = 500;

#[derive(Debug, Clone)]
pub struct HistoryConfig {
    pub estimator: Estimator,
    /// An output takes two: its instance's own, and the shared one.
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
    /// Held while records are read, changed and written back. It counts how many more may be
    /// added before the next pruning.
    room: Arc<Mutex<usize>>,
    /// One for each call of [`Self::record`] that waits for `room`.
    waiting: Arc<parking_lot::Mutex<Vec<Waiting>>>,
}

type Waiting = (Signature, Observation, oneshot::Sender<()>);

impl History {
    pub fn new(store: Store, config: HistoryConfig) -> Self {
        Self { store, config: Arc::new(config), room: Arc::default(), waiting: Arc::default() }
    }

    pub async fn estimate(&self, action: &Signature) -> (Estimate, &'static str) {
        self.config.estimator.estimate(action, &in_tiers(self.read(&[action]).await))
    }

    /// As [`Self::estimate`] of each, in few reads.
    pub async fn estimates(&self, actions: &[&Signature]) -> Vec<(Estimate, &'static str)> {
        let mut all = Vec::new();
        for actions in actions.chunks(ESTIMATES_AT_ONCE) {
            let mut found = self.read(actions).await.into_iter();
            all.extend(
                actions.iter().map(|action| self.config.estimator.estimate(action, &in_tiers(&mut found))),
            );
        }
        all
    }

    /// Those that come together are written together. A failure is only logged, since the action has its answer without this.
    pub async fn record(&self, action: &Signature, seen: Observation) {
        let (written, mut is_written) = oneshot::channel();
        self.waiting.lock().push((action.clone(), seen, written));
        let mut room = self.room.lock().await;
        if is_written.try_recv() != Err(TryRecvError::Empty) {
            return;
        }
        // Dropping a sender tells its caller.
        let waiting = std::mem::take(&mut *self.waiting.lock());
        let (batch, _callers): (Vec<_>, Vec<_>) = waiting
            .into_iter()
            .map(|(action, seen, written)| ((Tiers::of(&action), action, seen), written))
            .unzip();
        let keys: BTreeSet<Key> = batch.iter().flat_map(|(keys, ..)| keys.clone().into_array()).collect();
        let change =
            self.store.change_records(Table::History, keys.iter().cloned().collect(), move |found| {
                let before: BTreeMap<_, Record> =
                    keys.into_iter().zip(found.into_iter().map(Option::unwrap_or_default)).collect();
                let mut after = before.clone();
                for (keys, action, seen) in batch {
                    let keys = keys.into_array();
                    let mut tiers = in_tiers(keys.iter().map(|key| after.get(key).cloned()));
                    learn(&action, &mut tiers, seen, now());
                    after.extend(keys.into_iter().zip(tiers.into_array()));
                }
                let changed: Vec<_> =
                    before.into_values().zip(after).filter(|(before, (_, after))| before != after).collect();
                let added = changed.iter().filter(|(before, _)| before.updated == 0).count();
                (changed.into_iter().map(|(_, (key, after))| (key, Some(after))).collect(), added)
            });
        if let Err(error) = async { self.count_added(&mut room, change.await?).await }.await {
            tracing::warn!("cannot record the history of {}: {error}", action.label);
        }
    }

    /// Each action's tiers in turn. After a failure, which is logged, nothing is known.
    async fn read(&self, actions: &[&Signature]) -> Vec<Option<Record>> {
        let keys = actions.iter().flat_map(|action| Tiers::of(action).into_array()).collect();
        self.store.records(Table::History, keys).await.unwrap_or_else(|error| {
            let label = actions.first().map_or("", |action| &action.label);
            tracing::warn!("cannot read the history of {label}: {error}");
            Vec::new()
        })
    }

    /// Once the room is used up, drops the oldest records so that a tenth of the limit is free.
    async fn count_added(&self, room: &mut usize, added: usize) -> Result<(), StoreError> {
        if let Some(left) = room.checked_sub(added) {
            *room = left;
            return Ok(());
        }
        let limit = self.config.max_records;
        let list = |dates: &mut Vec<u64>, _: &[u8], record: Record| dates.push(record.updated);
        let mut dates = self.store.fold_records(Table::History, Vec::new(), Vec::new(), list).await?;
        let excess = dates.len().saturating_sub(limit - limit / 10);
        if excess > 0 {
            let cutoff = *dates.select_nth_unstable(excess - 1).1;
            let mut ties = excess - dates.iter().filter(|date| **date < cutoff).count();
            let pick = move |doomed: &mut Vec<(Key, Option<Record>)>, key: &[u8], record: Record| {
                let at_cutoff = record.updated == cutoff && ties > 0;
                ties -= usize::from(at_cutoff);
                doomed.extend((record.updated < cutoff || at_cutoff).then(|| (key.to_vec(), None)));
            };
            let doomed = self.store.fold_records(Table::History, Vec::new(), Vec::new(), pick).await?;
            self.store.put_records(Table::History, doomed).await?;
        }
        *room = limit - (dates.len() - excess);
        Ok(())
    }
}

fn in_tiers(found: impl IntoIterator<Item = Option<Record>>) -> Tiers<Record> {
    let mut found = found.into_iter();
    Tiers::from_array(std::array::from_fn(|_| found.next().flatten().unwrap_or_default()))
}

fn now() -> u64 {
    clock::now_seconds().max(1)
}

#[cfg(test)]
mod tests;
