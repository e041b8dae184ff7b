//! This module remembers the workers that were lost or refused, so that they do not vanish from the status.

use std::{collections::VecDeque, time::Duration};

use headroom_proto::v1;

use crate::{spec::WorkerSpec, time::Time};

const MAX_LISTED: usize = 50;
const LISTED_FOR: Duration = Duration::from_hours(1);

/// The absent workers, each with the time of its loss or refusal. The latest comes first.
#[derive(Default)]
pub struct AbsentWorkers(VecDeque<(Time, v1::AbsentWorker)>);

impl AbsentWorkers {
    pub fn add(&mut self, spec: &WorkerSpec, state: &str, reason: String, now: Time) {
        self.remove(spec);
        let (name, pool) = (spec.name.clone(), spec.pool.to_string());
        self.0.push_front((now, v1::AbsentWorker { name, pool, state: state.into(), reason, seconds: 0 }));
        self.0.truncate(MAX_LISTED);
    }

    pub fn remove(&mut self, spec: &WorkerSpec) {
        self.0.retain(|(_, worker)| worker.name != spec.name || worker.pool != spec.pool.as_str());
    }

    pub fn list(&self, now: Time) -> Vec<v1::AbsentWorker> {
        let recent = self.0.iter().take_while(|(at, _)| now.since(*at) < LISTED_FOR);
        recent
            .map(|(at, worker)| v1::AbsentWorker { seconds: now.since(*at).as_secs(), ..worker.clone() })
            .collect()
    }
}
