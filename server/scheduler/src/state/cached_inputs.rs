//! This module remembers which large inputs each worker has been given. A worker may have evicted one since, which only
//! costs it a download.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use headroom_proto::{ByteSize, limits::MAX_CACHED_INPUTS};

use crate::{ids::WorkerId, spec::LargeInput};

#[derive(Default)]
pub struct CachedInputs {
    /// Each input's id, with each worker that has the input.
    holders: BTreeSet<(u64, WorkerId)>,
    /// The ids of each worker's inputs, the least recently used first.
    by_worker: BTreeMap<WorkerId, VecDeque<u64>>,
}

impl CachedInputs {
    pub fn add(&mut self, worker: WorkerId, inputs: impl IntoIterator<Item = u64>) {
        for input in inputs {
            let recent = self.by_worker.entry(worker).or_default();
            if !self.holders.insert((input, worker)) {
                recent.retain(|other| *other != input);
            }
            recent.push_back(input);
            if recent.len() > MAX_CACHED_INPUTS
                && let Some(oldest) = recent.pop_front()
            {
                self.holders.remove(&(oldest, worker));
            }
        }
    }

    pub fn remove_worker(&mut self, worker: WorkerId) {
        for input in self.by_worker.remove(&worker).unwrap_or_default() {
            self.holders.remove(&(input, worker));
        }
    }

    pub fn holders_of(&self, input: u64) -> impl Iterator<Item = WorkerId> {
        self.holders.range((input, WorkerId(0))..=(input, WorkerId(u128::MAX))).map(|(_, worker)| *worker)
    }

    /// Returns the size of those of `inputs` that `worker` would have to fetch.
    pub fn lacking(&self, worker: WorkerId, inputs: &[LargeInput]) -> ByteSize {
        inputs
            .iter()
            .filter(|input| !self.holders.contains(&(input.id, worker)))
            .map(|input| input.size)
            .sum()
    }
}
