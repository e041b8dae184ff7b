//! What each pool's actions have waited for lately, and how large a worker would have spared them that.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use headroom_proto::{ByteSize, limits::memory_line};
use headroom_scheduler::WaitCause;
use headroom_store::StoreError;

use super::{Invocations, Outcome, Row};

#[derive(Default)]
pub struct Demand {
    pub actions: u64,
    /// Summed over the actions, for each of [`WaitCause::ALL`].
    pub waited_ms: [u64; 4],
    pub evictions: u64,
    /// What the evicted runs had lasted.
    pub wasted_ms: u64,
    /// Those that failed with an eviction, so that their true needs are unknown.
    pub too_large: u64,
    /// The most that any run for each output has reserved or used.
    needs: HashMap<(Arc<str>, Arc<str>), u64>,
}

impl Demand {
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
        let need = self.needs.entry((row.output.clone(), row.name.clone())).or_default();
        *need = row.peak_bytes().max(last.map_or(0, |run| run.reserved_bytes)).max(*need);
    }

    pub fn waited_for(&self, cause: WaitCause) -> u64 {
        self.waited_ms[cause as usize]
    }

    /// The memory with which a worker could fill all of its `slots` with the heaviest actions at once.
    pub fn size_for(&self, slots: u32) -> ByteSize {
        let mut needs: Vec<_> = self.needs.values().copied().collect();
        needs.sort_unstable();
        let sum: ByteSize = needs.into_iter().rev().take(slots as usize).map(ByteSize).sum();
        // The next estimates will have their margin, and must fit under the line.
        let wanted = u128::from(sum.percent(102).0) * 100 / u128::from(memory_line(ByteSize(100)).0);
        let step = if sum < ByteSize::gib(4) { ByteSize::mib(64) } else { ByteSize::gib(1) };
        ByteSize(wanted.next_multiple_of(step.0.into()).try_into().unwrap_or(u64::MAX))
    }
}

impl Invocations {
    /// By pool, over the actions of every instance that were in progress since `since_ms`.
    pub async fn demand(&self, since_ms: u64) -> Result<BTreeMap<Arc<str>, Demand>, StoreError> {
        let add = move |pools: &mut BTreeMap<_, Demand>, row: &Row| {
            if !row.pool.is_empty() && (row.ended_at_ms >= since_ms || row.state.is_in_progress()) {
                pools.entry(row.pool.clone()).or_default().add(row);
            }
        };
        self.fold(BTreeMap::new(), add).await
    }
}
