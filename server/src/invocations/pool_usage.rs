//! Sums up what each pool's actions have waited for lately, and prepares the latest of them for a replay.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use headroom_proto::ByteSize;
use headroom_scheduler::{
    WaitCause,
    replay::{RecordedAction, WorkerSize},
};
use headroom_store::StoreError;

use super::{
    Invocations,
    row::{Outcome, Row, RunSummary, State},
};

/// A replay covers this many of a pool's latest actions.
const MAX_REPLAYED_ACTIONS: usize = 2000;
/// An action that has waited this long shows that the pool's workers were all busy.
const MIN_NOTABLE_WAIT_MS: u64 = 1000;

/// The totals of one pool's recent actions.
#[derive(Default)]
pub struct PoolUsage {
    pub actions: u64,
    /// The time that all the actions have waited for each of [`WaitCause::ALL`].
    pub waited_ms: [u64; 4],
    pub evictions: u64,
    /// The time that the evicted runs had lasted.
    pub wasted_ms: u64,
    /// The most memory that an action had reached when it failed for lack of more, unless it has succeeded since.
    pub too_large: ByteSize,
    /// The most memory that an action has asked for and then failed with no run.
    pub refused: ByteSize,
    /// The latest actions that have run to their end, the latest first.
    pub finished: Vec<Row>,
}

impl PoolUsage {
    fn add(&mut self, row: &Row) {
        self.actions += 1;
        self.waited_ms.iter_mut().zip(row.waited_ms).for_each(|(sum, part)| *sum += part);
        for run in row.runs.iter().filter(|run| run.outcome == Outcome::Evicted) {
            self.evictions += 1;
            self.wasted_ms += run.length_ms(0);
        }
        let has_run_since =
            || self.finished.iter().any(|later| later.name == row.name && later.output == row.output);
        match row.runs.last().map(|run| run.outcome) {
            Some(Outcome::Finished) if self.finished.len() < MAX_REPLAYED_ACTIONS => {
                self.finished.push(row.clone());
            }
            Some(Outcome::Evicted)
                if row.state == State::Failed && row.peak_bytes() > self.too_large.0 && !has_run_since() =>
            {
                self.too_large = ByteSize(row.peak_bytes());
            }
            None if row.state == State::Failed => {
                self.refused = self.refused.max(ByteSize(row.declared_bytes));
            }
            _ => {}
        }
    }

    pub fn waited_for(&self, cause: WaitCause) -> u64 {
        self.waited_ms[cause as usize]
    }

    /// Returns the finished actions for a replay. Each is taken to have waited for the action of its build that ended last
    /// before it was asked for.
    pub fn recorded_actions(&self) -> Vec<RecordedAction> {
        let start = self.finished.iter().map(|row| row.queued_at_ms).min().unwrap_or(0);
        let mut ends = HashMap::<_, BTreeMap<u64, usize>>::new();
        let record = |(index, row): (usize, &Row)| {
            let ends = ends.entry(row.builds.first().copied()).or_default();
            let after = ends
                .range(..=row.queued_at_ms)
                .next_back()
                .map(|(end, index)| (*end, *index))
                .filter(|_| !row.builds.is_empty());
            ends.insert(row.ended_at_ms, index);
            RecordedAction {
                after: after.map(|(_, index)| index),
                delay: Duration::from_millis(row.queued_at_ms - after.map_or(start, |(end, _)| end)),
                duration: Duration::from_millis(
                    row.runs.last().map_or(0, |run| run.length_ms(0).saturating_sub(run.parked_ms)),
                ),
                peak: ByteSize(row.peak_bytes()),
            }
        };
        self.finished.iter().rev().enumerate().map(record).collect()
    }

    /// Returns the workers that were running actions the last time that one had to wait for them.
    pub fn workers_at_last_wait(&self) -> Vec<WorkerSize> {
        let was_held_up = |row: &&Row| {
            let waited = row.waited_ms[WaitCause::Memory as usize] + row.waited_ms[WaitCause::Cores as usize];
            row.evictions() > 0
                || waited + row.runs.iter().map(|run| run.parked_ms).sum::<u64>() >= MIN_NOTABLE_WAIT_MS
        };
        let Some(waiter) = self.finished.iter().find(was_held_up) else { return Vec::new() };
        let end = waiter.runs.last().map_or(0, |run| run.started_at_ms);
        // The records of an earlier release give no size.
        let overlaps = |run: &&RunSummary| {
            run.slots > 0 && run.started_at_ms <= end && run.ended_at_ms >= waiter.queued_at_ms
        };
        let runs = self.finished.iter().flat_map(|row| &row.runs).filter(overlaps);
        let workers: BTreeSet<_> = runs
            .map(|run| (WorkerSize { capacity: ByteSize(run.capacity_bytes), slots: run.slots }, &run.worker))
            .collect();
        workers.into_iter().map(|(size, _)| size).collect()
    }
}

impl Invocations {
    /// Returns each pool's totals, over the actions of every instance that have been in progress since `since_ms`. The
    /// actions that were refused before they had a pool are under an empty name.
    pub async fn pool_usage(&self, since_ms: u64) -> Result<BTreeMap<Arc<str>, PoolUsage>, StoreError> {
        let add = move |pools: &mut BTreeMap<Arc<str>, PoolUsage>, row: &Row| {
            if row.ended_at_ms >= since_ms || row.state.is_in_progress() {
                pools.entry(row.pool.clone()).or_default().add(row);
            }
        };
        self.fold(BTreeMap::new(), add).await
    }
}
