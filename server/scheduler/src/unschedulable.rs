//! This module decides how long a job waits while no connected worker can run it, and why it then fails.

use std::time::Duration;

use crate::{
    reasons::FailureReason,
    state::{PoolState, Scheduler, job::Job},
};

impl Scheduler {
    /// Fails the jobs that have been unschedulable for as long as they may be.
    ///
    /// A guessed duration may make a job wait for a worker that Slurm can start, but never makes it fail: the guess is
    /// dropped instead.
    pub(crate) fn fail_unschedulable_jobs(&mut self) {
        let now = self.now;
        let (mut unschedulable_since, mut failures, mut guesses_to_drop) =
            (Vec::new(), Vec::new(), Vec::new());
        let subqueues = (self.pool_states.values())
            .flat_map(|pool| pool.queue.subqueues.values().map(move |subqueue| (pool, subqueue)));
        for (pool, subqueue) in subqueues {
            let jobs =
                || subqueue.ranks.iter().filter_map(|rank| Some((rank.job, self.jobs.get(&rank.job)?)));
            let front = jobs().next().filter(|(_, job)| self.is_unschedulable(pool, job));
            let since = front.map(|_| subqueue.unschedulable_since.unwrap_or(now));
            unschedulable_since.push(since);
            let Some(((_, front), since)) = front.zip(since) else { continue };
            let has_timed_out =
                |job: &Job| since.max(job.waiting_since) + self.unschedulable_timeout(pool, job) <= now;
            let has_workers = pool.worker_index.max_budget(&front.spec.constraints).is_some();
            // Waiting on a guess is useless if there are workers, and Slurm can start none with more time.
            let is_guess_useless = |job: &Job| {
                has_workers && job.has_guessed_duration() && self.provisioning_for(pool, job).is_none()
            };
            if since + self.unschedulable_timeout(pool, front) <= now || is_guess_useless(front) {
                for (id, job) in jobs().filter(|(_, job)| self.is_unschedulable(pool, job)) {
                    if job.has_guessed_duration() && (has_timed_out(job) || is_guess_useless(job)) {
                        guesses_to_drop.push(id);
                    } else if has_timed_out(job) {
                        failures.push((id, job.failed_with(self.unschedulable_reason(pool, job))));
                    }
                }
            }
        }
        let subqueues = self.pool_states.values_mut().flat_map(|pool| pool.queue.subqueues.values_mut());
        for (subqueue, since) in subqueues.zip(unschedulable_since) {
            subqueue.unschedulable_since = since;
        }
        for id in guesses_to_drop {
            if self.dequeue(id) {
                self.jobs.entry(id).and_modify(|job| job.spec.estimate.duration = None);
                self.enqueue(id);
            }
        }
        for (id, ending) in failures {
            self.end_job(id, ending);
        }
    }

    /// Returns whether no connected worker has the facts, the budget and the time for `job`, even when it is idle.
    pub(crate) fn is_unschedulable(&self, pool: &PoolState, job: &Job) -> bool {
        let (constraints, time_needed) = (&job.spec.constraints, job.time_needed());
        pool.worker_index.max_budget(constraints).is_none_or(|max_budget| max_budget < job.min_memory)
            || !(pool.worker_index.matching_workers(constraints).filter_map(|id| self.workers.get(&id)))
                .any(|worker| worker.budget >= job.min_memory && worker.has_time_for(time_needed, self.now))
    }

    /// Returns how long `job` may be unschedulable before it fails.
    pub(crate) fn unschedulable_timeout(&self, pool: &PoolState, job: &Job) -> Duration {
        if self.exceeds_slurm_time_limit(job) {
            return Duration::ZERO;
        }
        self.provisioning_for(pool, job).map_or(self.policy.pool_wait, |limits| limits.max_wait)
    }

    fn exceeds_slurm_time_limit(&self, job: &Job) -> bool {
        self.pools
            .provisioning_limits(&job.spec.pool)
            .is_some_and(|limits| job.time_needed() > limits.max_duration)
    }

    /// Returns the reason why `job`, which has been unschedulable for too long, fails.
    fn unschedulable_reason(&self, pool: &PoolState, job: &Job) -> FailureReason {
        let (waited, time_needed) = (self.unschedulable_timeout(pool, job), job.time_needed());
        if self.exceeds_slurm_time_limit(job) {
            return FailureReason::ExceedsSlurmTimeLimit { time_needed };
        }
        if self.provisioning_for(pool, job).is_some() {
            return FailureReason::ProvisioningTimedOut {
                waited,
                slurm: pool.provisioning.slurm_status().cloned(),
            };
        }
        match (pool.worker_index.max_budget(&job.spec.constraints), &job.last_eviction_alone) {
            (None, _) => FailureReason::NoWorker {
                waited,
                constraints: job.spec.constraints.clone(),
                known_facts: self.pools.known_fact_names(),
            },
            (Some(max_budget), _) if max_budget >= job.min_memory => {
                FailureReason::NoWorkerWithEnoughTime { waited, time_needed }
            }
            (Some(max_budget), Some((peak, worker))) => FailureReason::NoLargerWorker {
                waited,
                worker: worker.clone(),
                peak: *peak,
                max_budget,
                max_capacity: self.max_capacity_for(job),
            },
            (Some(max_budget), None) => {
                FailureReason::DeclaredMemoryUnavailable { waited, declared: job.min_memory, max_budget }
            }
        }
    }
}
