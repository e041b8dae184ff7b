//! The real scheduler, governor and estimator, joined as the server and the worker join them.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::{ByteSize, PoolName};
use headroom_scheduler::{
    Devices, Effect, Estimate, Event, GroupId, JobId, JobSpec, Policy, Pools, Scheduler, Time, User,
    estimator::{Estimator, Key, Observation, Record, Tiers, learn},
};
use headroom_worker::internals::governor::{self, Contender};

use crate::{trace::Action, world::Strategy};

pub struct Headroom {
    scheduler: Scheduler,
    /// The oracle has none, and is told each action's true peak and time instead.
    history: Option<HashMap<Key, Record>>,
}

impl Headroom {
    pub fn cold() -> Self {
        Self::with(Some(HashMap::new()))
    }

    pub fn oracle() -> Self {
        Self::with(None)
    }

    /// Only the history lives through a restart.
    pub fn restarted(self) -> Self {
        Self::with(self.history)
    }

    fn with(history: Option<HashMap<Key, Record>>) -> Self {
        Self { scheduler: Scheduler::new(Policy::default(), Pools::new(Vec::new(), Vec::new()), 1), history }
    }
}

fn records(history: &HashMap<Key, Record>, action: &Action) -> Tiers<Record> {
    let keys = Tiers::of(&action.signature).into_array();
    Tiers::from_array(keys.map(|key| history.get(&key).cloned().unwrap_or_default()))
}

impl Strategy for Headroom {
    fn submit(&mut self, job: JobId, action: &Action, now: Time) -> Vec<Effect> {
        let estimate = match &self.history {
            Some(history) => Estimator::default().estimate(&action.signature, &records(history, action)).0,
            None => {
                Estimate { memory: action.peak, duration: Some(action.duration), cpus: 1, measured: true }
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
        };
        self.handle(Event::Submit { job, spec }, now)
    }

    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.scheduler.handle(event, now)
    }

    fn victims(&self, budget: ByteSize, running: &[Contender]) -> Vec<usize> {
        let total = running.iter().map(|action| action.usage).sum();
        if governor::is_over(budget, total, running.len()) {
            governor::victims(budget, running)
        } else {
            Vec::new()
        }
    }

    fn learn(&mut self, action: &Action, peak: ByteSize, finished: bool) {
        let Some(history) = &mut self.history else { return };
        let seen = if finished {
            Observation::Succeeded { peak, wall: action.duration, cpu: action.duration }
        } else {
            Observation::Reached(peak)
        };
        let mut known = records(history, action);
        learn(&action.signature, &mut known, seen, 1);
        history.extend(Tiers::of(&action.signature).into_array().into_iter().zip(known.into_array()));
    }
}
