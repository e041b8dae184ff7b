//! This module chooses the worker that checks whether the host files of a cached result are unchanged.

use std::time::Duration;

use headroom_proto::{PoolName, platform::Constraints};

use crate::{
    events::Effect,
    ids::WorkerId,
    state::{Scheduler, worker::Worker},
};

/// The longest silence after which a worker still counts as responsive. A worker that has been silent for longer may be
/// frozen, and is asked only if there is no other.
const MAX_RESPONSIVE_SILENCE: Duration = Duration::from_secs(2);

/// The worker that should check a cached result's host files, or the reason why there is none.
pub enum HostFileChecker {
    /// This worker should check the files.
    Worker(WorkerId),
    /// The pool's workers do not have the processor that the result needs.
    OtherProcessor,
    /// No connected worker meets the constraints and can check host files.
    NoWorker,
}

impl Scheduler {
    /// Chooses a worker to check a cached result, among the workers of `pool` that meet `constraints`.
    ///
    /// The chosen worker has `processor`, unless that is empty. If the result `targets_processor`, all of those workers
    /// must have it, since any of them may run what was compiled.
    pub fn host_file_checker(
        &self,
        pool: &PoolName,
        constraints: &Constraints,
        processor: &str,
        targets_processor: bool,
    ) -> HostFileChecker {
        let workers = || {
            let pool = self.pool_states.get(pool).into_iter();
            pool.flat_map(|pool| pool.worker_index.matching_workers(constraints)).filter_map(|id| {
                Some((id, self.workers.get(&id).filter(|worker| worker.spec.checks_host_files)?))
            })
        };
        let has_processor = |(_, worker): &(WorkerId, &Worker)| {
            processor.is_empty() || worker.spec.platform.toolset.processor == processor
        };
        let is_responsive = |(_, worker): &(WorkerId, &Worker)| {
            self.now.since(worker.last_heartbeat) <= MAX_RESPONSIVE_SILENCE
        };
        // The same worker is asked each time, since it knows the digests of the files already.
        let chosen =
            workers().filter(has_processor).find(is_responsive).or_else(|| workers().find(has_processor));
        match chosen {
            Some((id, _)) if !targets_processor || workers().all(|worker| has_processor(&worker)) => {
                HostFileChecker::Worker(id)
            }
            _ if workers().next().is_none() => HostFileChecker::NoWorker,
            _ => HostFileChecker::OtherProcessor,
        }
    }

    /// Records that files on the hosts of `pool` were found changed at the wall-clock time `at_ms`.
    pub fn record_host_change(&mut self, pool: &PoolName, at_ms: u64) -> Vec<Effect> {
        self.pools.record_host_change(pool, at_ms);
        vec![Effect::PoolChanged(pool.clone())]
    }
}
