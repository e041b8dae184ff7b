//! This module indexes a pool's connected workers, so that placement need not look at each of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use headroom_proto::{
    ByteSize,
    platform::{Constraints, Facts},
};

use super::{fairness::PoolAllocations, worker::Worker};
use crate::ids::WorkerId;

/// A pool's connected workers, by class. A worker must be removed before it changes, and inserted again afterwards.
#[derive(Default)]
pub struct WorkerIndex {
    /// The classes by capacity and facts, the smallest first.
    classes: BTreeMap<(ByteSize, Arc<Facts>), WorkerClass>,
    allocations: PoolAllocations,
    with_parked_runs: BTreeSet<WorkerId>,
    unable_to_park: BTreeSet<WorkerId>,
}

/// The connected workers that have the same capacity and facts.
#[derive(Default)]
pub struct WorkerClass {
    by_budget: BTreeSet<(ByteSize, WorkerId)>,
    /// The workers that could take one more run, by their available memory.
    available: BTreeSet<(ByteSize, WorkerId)>,
}

impl WorkerClass {
    pub fn max_budget(&self) -> Option<ByteSize> {
        self.by_budget.last().map(|(budget, _)| *budget)
    }

    /// Returns the workers that could take one more run, beginning with the one that has the most memory available.
    pub fn available_workers(&self) -> impl Iterator<Item = WorkerId> {
        self.available.iter().rev().map(|(_, id)| *id)
    }
}

impl WorkerIndex {
    pub fn insert(&mut self, id: WorkerId, worker: &Worker) {
        if worker.connected {
            self.allocations.add_worker(worker);
            self.with_parked_runs.extend(worker.runs.iter().any(|run| run.parked.is_some()).then_some(id));
            self.unable_to_park.extend((!worker.spec.can_park).then_some(id));
            let class =
                self.classes.entry((worker.spec.capacity, worker.spec.platform.facts.clone())).or_default();
            class.by_budget.insert((worker.budget, id));
            class.available.extend(worker.is_available().then(|| (worker.available_memory(), id)));
        }
    }

    pub fn remove(&mut self, id: WorkerId, worker: &Worker) {
        if worker.connected {
            self.allocations.remove_worker(worker);
            self.with_parked_runs.remove(&id);
            self.unable_to_park.remove(&id);
        }
        let key = (worker.spec.capacity, worker.spec.platform.facts.clone());
        if let Some(class) = self.classes.get_mut(&key) {
            class.by_budget.remove(&(worker.budget, id));
            class.available.remove(&(worker.available_memory(), id));
            if class.by_budget.is_empty() {
                self.classes.remove(&key);
            }
        }
    }

    pub fn allocations(&self) -> &PoolAllocations {
        &self.allocations
    }

    /// Returns the classes that meet `constraints`, the smallest capacity first.
    pub fn matching_classes(&self, constraints: &Constraints) -> impl Iterator<Item = &WorkerClass> {
        self.classes.iter().filter(|((_, facts), _)| constraints.met_by(facts)).map(|(_, class)| class)
    }

    /// Returns the workers that meet `constraints`, whether or not they are busy.
    pub fn matching_workers(&self, constraints: &Constraints) -> impl Iterator<Item = WorkerId> {
        self.matching_classes(constraints).flat_map(|class| class.by_budget.iter().map(|(_, id)| *id))
    }

    /// Returns the greatest budget among the workers that meet `constraints`.
    pub fn max_budget(&self, constraints: &Constraints) -> Option<ByteSize> {
        self.matching_classes(constraints).filter_map(WorkerClass::max_budget).max()
    }

    pub fn has_parked_runs(&self) -> bool {
        !self.with_parked_runs.is_empty()
    }

    pub fn workers_with_parked_runs(&self) -> Vec<WorkerId> {
        self.with_parked_runs.iter().copied().collect()
    }

    pub fn can_all_park(&self) -> bool {
        self.unable_to_park.is_empty()
    }

    pub fn has_available_worker(&self) -> bool {
        self.classes.values().any(|class| !class.available.is_empty())
    }
}
