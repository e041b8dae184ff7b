//! This module steers a job to a worker that has its large inputs, and has a waiting job's inputs fetched early.

use std::cmp::Reverse;

use headroom_proto::{ByteSize, PoolName};

use crate::{
    backfill::BackfillReservation,
    events::Effect,
    ids::{JobId, WorkerId},
    state::{PoolState, Scheduler, job::Job, worker::Worker},
};

/// A smaller download is over so soon that it is no reason to choose another worker, or to fetch early.
const MIN_NOTABLE_DOWNLOAD: ByteSize = ByteSize::mib(16);
/// The holders of this many of a job's largest inputs are considered.
const MAX_INPUTS_CONSIDERED: usize = 3;
/// This many workers are considered for each input, and for each early fetch.
const MAX_WORKERS_CONSIDERED: usize = 32;
/// The inputs of the first job of this many subqueues are fetched early.
const MAX_PREFETCHING_JOBS: usize = 8;
/// A worker counts as the same size as another if its capacity is at most this percentage of the other's.
const SAME_SIZE_PERCENT: u64 = 125;

impl Scheduler {
    /// Returns the worker that has the most of the job's inputs, among `chosen` and the others on which it `can_start`.
    ///
    /// Memory decides first. Another worker must be no larger than `chosen`, which keeps the large workers for large jobs.
    /// It must also have room for the job's whole estimate, since parking would cost more than a download.
    pub(crate) fn warmest_worker(
        &self,
        job: &Job,
        chosen: (WorkerId, &Worker),
        can_start: impl Fn(WorkerId, &Worker) -> bool,
    ) -> WorkerId {
        let inputs = &job.spec.large_inputs;
        let lacking = self.cached_inputs.lacking(chosen.0, inputs);
        if lacking < MIN_NOTABLE_DOWNLOAD || !self.policy.prefers_cached_inputs {
            return chosen.0;
        }
        let (max_capacity, memory) =
            (chosen.1.spec.capacity.percent(SAME_SIZE_PERCENT), self.groups.expected_memory(job));
        (inputs.iter().take(MAX_INPUTS_CONSIDERED))
            .flat_map(|input| self.cached_inputs.holders_of(input.id).take(MAX_WORKERS_CONSIDERED))
            .filter_map(|id| Some((id, self.workers.get(&id)?)))
            .filter(|(id, worker)| {
                worker.spec.pool == job.spec.pool
                    && worker.spec.capacity <= max_capacity
                    && worker.is_available()
                    && memory <= worker.available_memory()
                    && job.spec.constraints.met_by(&worker.spec.platform.facts)
                    && can_start(*id, worker)
            })
            .map(|(id, worker)| {
                (self.cached_inputs.lacking(id, inputs), Reverse(worker.available_memory()), id)
            })
            .min()
            .filter(|(least, ..)| *least + MIN_NOTABLE_DOWNLOAD <= lacking)
            .map_or(chosen.0, |(.., id)| id)
    }

    /// Has the inputs of the jobs that are next in the pool `name` fetched, once for each job.
    pub(crate) fn prefetch_inputs(&mut self, name: &PoolName) {
        let Some(pool) = self.pool_states.get(name).filter(|_| self.policy.prefers_cached_inputs) else {
            return;
        };
        let heads = pool
            .queue
            .heads()
            .take(MAX_PREFETCHING_JOBS)
            .filter_map(|(_, rank)| Some((rank.job, self.jobs.get(&rank.job)?)));
        let due: Vec<(JobId, WorkerId)> = heads
            .filter(|(_, job)| !job.is_prefetched && !job.spec.large_inputs.is_empty())
            .filter_map(|(id, job)| Some((id, self.likely_worker(pool, job)?)))
            .collect();
        for (id, worker) in due {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.is_prefetched = true;
            if self.cached_inputs.lacking(worker, &job.spec.large_inputs) >= MIN_NOTABLE_DOWNLOAD {
                self.cached_inputs.add(worker, job.spec.large_inputs.iter().map(|input| input.id));
                self.effects.push(Effect::Prefetch { worker, job: id });
            }
        }
    }

    /// Returns the worker on which the queued `job` is likely to start soonest.
    fn likely_worker(&self, pool: &PoolState, job: &Job) -> Option<WorkerId> {
        let request = self.resource_request(pool, job)?;
        (pool.worker_index.matching_workers(&job.spec.constraints))
            .filter_map(|id| Some((id, self.workers.get(&id)?)))
            .filter(|(_, worker)| worker.is_active() && worker.budget >= request.min_budget)
            .take(MAX_WORKERS_CONSIDERED)
            .min_by_key(|(_, worker)| BackfillReservation::plan(&request, worker, self.now).likely_start)
            .map(|(id, _)| id)
    }
}
