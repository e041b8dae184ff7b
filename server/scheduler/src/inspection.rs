//! Chooses the worker that checks whether a cached result still stands.

use std::time::Duration;

use headroom_proto::{PoolName, platform::Constraints};

use super::{Effect, Scheduler, WorkerId, worker::Worker};

/// A worker that has been silent for longer may be frozen, and is asked only if there is no other.
const PROMPT: Duration = Duration::from_secs(2);

pub enum HostFileChecker {
    By(WorkerId),
    /// The pool's workers do not have the processor that the result needs.
    OtherProcessor,
    NoWorker,
}

impl Scheduler {
    /// Chooses among the workers that could run the action. Unless `processor` is empty, the one that is chosen has
    /// it. If the result `targets` that processor, all must have it, since any of them may run what was compiled.
    pub fn host_file_checker(
        &self,
        pool: &PoolName,
        constraints: &Constraints,
        processor: &str,
        targets: bool,
    ) -> HostFileChecker {
        let workers = || {
            let ids = self.pools.get(pool).into_iter().flat_map(|pool| pool.fleet.all(constraints));
            ids.filter_map(|id| {
                Some((id, self.workers.get(&id).filter(|worker| worker.spec.checks_host_files)?))
            })
        };
        let suits = |(_, worker): &(WorkerId, &Worker)| {
            processor.is_empty() || worker.spec.platform.toolset.processor == processor
        };
        let is_prompt = |(_, worker): &(WorkerId, &Worker)| self.now.since(worker.last_heard) <= PROMPT;
        // The same worker is asked each time, since it knows the digests of the files already.
        let chosen = workers().filter(suits).find(is_prompt).or_else(|| workers().find(suits));
        match chosen {
            Some((id, _)) if !targets || workers().all(|worker| suits(&worker)) => HostFileChecker::By(id),
            _ if workers().next().is_none() => HostFileChecker::NoWorker,
            _ => HostFileChecker::OtherProcessor,
        }
    }

    /// Notes that files on the hosts of `pool` were found changed at the wall-clock time `at_ms`.
    pub fn note_host_change(&mut self, pool: &PoolName, at_ms: u64) -> Vec<Effect> {
        self.known.note_host_change(pool, at_ms);
        vec![Effect::PoolChanged(pool.clone())]
    }
}
