//! This module joins the real scheduler, governor and estimator, as the server and the worker join them.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::{ByteSize, PoolName, wire};
use headroom_scheduler::{
    Devices, Effect, Estimate, Event, GroupId, JobId, JobSpec, Policy, Pools, Scheduler, Time, User,
    estimator::{DependencyGraph, Estimator, FileId, Key, Observation, Record, Tiers, learn},
};
use headroom_worker::governor::{self, Decision, RunningAction};

use crate::{simulation::Strategy, trace::Action};

pub struct Headroom {
    scheduler: Scheduler,
    /// The estimator's records. The oracle has none, and is told each action's true peak and duration instead.
    history: Option<HashMap<Key, Record>>,
    graph: DependencyGraph,
}

impl Headroom {
    pub fn without_history() -> Self {
        Self::new(Some(HashMap::new()))
    }

    /// Returns the oracle: Headroom's scheduler with perfect estimates, which reserves each peak and parks nothing.
    pub fn oracle() -> Self {
        Self::new(None)
    }

    /// Returns the strategy as it is after a restart, which only the history survives.
    pub fn restarted(self) -> Self {
        Self::new(self.history)
    }

    fn new(history: Option<HashMap<Key, Record>>) -> Self {
        Self {
            scheduler: Scheduler::new(Policy::default(), Pools::new(Vec::new(), Vec::new()), 1),
            history,
            graph: DependencyGraph::default(),
        }
    }
}

fn load_records(history: &HashMap<Key, Record>, action: &Action) -> Tiers<Record> {
    let keys = Tiers::of(&action.signature).into_array();
    Tiers::from_array(keys.map(|key| history.get(&key).cloned().unwrap_or_default()))
}

impl Strategy for Headroom {
    fn submit(&mut self, job: JobId, action: &Action, now: Time) -> Vec<Effect> {
        let estimate = match &self.history {
            Some(history) => {
                Estimator::default().estimate(&action.signature, &load_records(history, action)).0
            }
            None => {
                Estimate { duration: Some(action.duration), measured: true, ..Estimate::guess(action.peak) }
            }
        };
        let spec = JobSpec {
            user: User::default(),
            label: action.signature.label.clone(),
            pool: PoolName::default(),
            constraints: Arc::default(),
            priority: 0,
            declared_memory: ByteSize::ZERO,
            devices: Devices::default(),
            estimate,
            group: action.signature.group().map(GroupId),
            is_parkable: self.history.is_some(),
            large_inputs: Box::default(),
        };
        self.handle(Event::Submit { job, spec }, now)
    }

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.scheduler.handle(event, now)
    }

    fn govern(&self, budget: ByteSize, running: &[RunningAction]) -> Vec<(usize, Decision)> {
        governor::decide(budget, budget, running)
    }

    fn learn_dependencies(&mut self, action: &Action, inputs: &[FileId], output: FileId) {
        let Some(history) = &mut self.history else { return };
        let key = Tiers::of(&action.signature).output;
        for (key, downstream) in self.graph.add(key, action.duration, inputs, vec![output]) {
            history.entry(key).and_modify(|record| record.downstream_ms = wire::millis(downstream));
        }
    }

    fn learn(&mut self, action: &Action, peak: ByteSize, finished: bool) {
        let Some(history) = &mut self.history else { return };
        let observation = if finished {
            Observation::Succeeded { peak, wall: action.duration, cpu: action.duration }
        } else {
            Observation::Evicted(peak)
        };
        let mut records = load_records(history, action);
        learn(&action.signature, &mut records, observation, 1);
        history.extend(Tiers::of(&action.signature).into_array().into_iter().zip(records.into_array()));
    }
}
