//! Sums up what each pool's actions have waited for lately, and how large a worker would have spared them that.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use headroom_proto::{ByteSize, limits::memory_threshold};
use headroom_scheduler::WaitCause;
use headroom_store::StoreError;

use super::{
    Invocations,
    row::{Outcome, Row},
};

/// The totals of one pool's recent actions.
#[derive(Default)]
pub struct PoolUsage {
    pub actions: u64,
    /// The time that all the actions have waited for each of [`WaitCause::ALL`].
    pub waited_ms: [u64; 4],
    pub evictions: u64,
    /// The time that the evicted runs had lasted.
    pub wasted_ms: u64,
    /// The number of actions that failed with an eviction, so that the memory they need is unknown.
    pub too_large: u64,
    /// The most memory that a run has reserved or used, by the action's output and name.
    memory_by_output: HashMap<(Arc<str>, Arc<str>), u64>,
}

impl PoolUsage {
    fn add(&mut self, row: &Row) {
        self.actions += 1;
        self.waited_ms.iter_mut().zip(row.waited_ms).for_each(|(sum, part)| *sum += part);
        for run in row.runs.iter().filter(|run| run.outcome == Outcome::Evicted) {
            self.evictions += 1;
            self.wasted_ms += run.length_ms(0);
        }
        let last = row.runs.last();
        self.too_large +=
            u64::from(!row.state.is_in_progress() && last.is_some_and(|run| run.outcome == Outcome::Evicted));
        let memory = self.memory_by_output.entry((row.output.clone(), row.name.clone())).or_default();
        *memory = row.peak_bytes().max(last.map_or(0, |run| run.reserved_bytes)).max(*memory);
    }

    pub fn waited_for(&self, cause: WaitCause) -> u64 {
        self.waited_ms[cause as usize]
    }

    /// Returns the memory with which a worker could fill all of its `slots` with the largest actions at once.
    pub fn advised_memory(&self, slots: u32) -> ByteSize {
        let mut sizes: Vec<_> = self.memory_by_output.values().copied().collect();
        sizes.sort_unstable();
        let sum: ByteSize = sizes.into_iter().rev().take(slots as usize).map(ByteSize).sum();
        // The next estimates will have a margin of 2%, and must fit under the worker's memory line.
        let with_margin =
            u128::from(sum.percent(102).0) * 100 / u128::from(memory_threshold(ByteSize(100)).0);
        let step = if sum < ByteSize::gib(4) { ByteSize::mib(64) } else { ByteSize::gib(1) };
        ByteSize(with_margin.next_multiple_of(step.0.into()).try_into().unwrap_or(u64::MAX))
    }
}

impl Invocations {
    /// Returns each pool's totals, over the actions of every instance that have been in progress since `since_ms`.
    pub async fn pool_usage(&self, since_ms: u64) -> Result<BTreeMap<Arc<str>, PoolUsage>, StoreError> {
        let add = move |pools: &mut BTreeMap<_, PoolUsage>, row: &Row| {
            if !row.pool.is_empty() && (row.ended_at_ms >= since_ms || row.state.is_in_progress()) {
                pools.entry(row.pool.clone()).or_default().add(row);
            }
        };
        self.fold(BTreeMap::new(), add).await
    }
}
