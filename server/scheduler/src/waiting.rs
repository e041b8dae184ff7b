//! This module works out what each queued job is waiting for.
//!
//! The jobs of a subqueue are alike, so each tick looks only at the first of them, and the subqueue keeps the time.

use crate::{
    ids::JobId,
    reasons::{WaitReason, WaitReport},
    request::ResourceRequest,
    resources::Devices,
    state::{
        PoolState, Scheduler,
        job::{Job, JobState},
    },
    wait_time::WaitCause,
};

impl Scheduler {
    /// Explains to a user why a job has not started, or returns `None` if the job is not queued. The call takes time in
    /// proportion to the length of the queue.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let job = self.jobs.get(&id)?;
        let JobState::Queued(entry) = &job.state else { return None };
        let pool = self.pool_states.get(&job.spec.pool)?;
        let unschedulable_since =
            pool.queue.subqueues.get(&entry.key)?.unschedulable_since.unwrap_or(self.now);
        let fails_at = unschedulable_since.max(job.waiting_since) + self.unschedulable_timeout(pool, job);
        let (own_jobs_ahead, other_users_jobs) = pool.queue.ahead_of(entry);
        let report = WaitReport {
            pool: &job.spec.pool,
            reason: self.wait_reason(pool, job),
            fails_in: fails_at.since(self.now),
            own_jobs_ahead,
            other_users_jobs,
        };
        Some(report.to_string())
    }

    /// Sets the timer of every subqueue to what its first job waits for now.
    pub(crate) fn update_wait_causes(&mut self) {
        let causes_in = |pool: &PoolState| {
            let heads = pool.queue.heads().map(|(_, rank)| self.jobs.get(&rank.job));
            let causes: Vec<_> = heads.map(|job| wait_cause(&self.wait_reason(pool, job?))).collect();
            // A job that is kept back by a reservation waits for the same resource as the reserving job.
            let inherited =
                if causes.contains(&Some(WaitCause::Memory)) { WaitCause::Memory } else { WaitCause::Cores };
            causes.into_iter().map(move |cause| cause.unwrap_or(inherited))
        };
        let causes: Vec<_> = self.pool_states.values().flat_map(causes_in).collect();
        let subqueues = self.pool_states.values_mut().flat_map(|pool| pool.queue.subqueues.values_mut());
        for (subqueue, cause) in subqueues.zip(causes) {
            subqueue.wait_timer.set_cause(cause, self.now);
        }
    }

    /// Sets the timers of the subqueues that this event has opened, so that they need not wait for the next tick.
    pub(crate) fn set_initial_wait_causes(&mut self) {
        while let Some(id) = self.jobs_in_new_subqueues.pop() {
            let Some(job @ Job { state: JobState::Queued(entry), .. }) = self.jobs.get(&id) else { continue };
            let name = &job.spec.pool;
            let cause = self.pool_states.get(name).and_then(|pool| wait_cause(&self.wait_reason(pool, job)));
            if let Some(subqueue) =
                self.pool_states.get_mut(name).and_then(|pool| pool.queue.subqueues.get_mut(&entry.key))
            {
                subqueue.wait_timer.set_cause(cause.unwrap_or(WaitCause::Memory), self.now);
            }
        }
    }

    fn wait_reason<'a>(&'a self, pool: &'a PoolState, job: &'a Job) -> WaitReason<'a> {
        let request = self.resource_request(pool, job);
        if let Some(request) = request.filter(|_| !self.is_unschedulable(pool, job)) {
            return self.wait_reason_of_schedulable_job(pool, job, &request);
        }
        match pool.worker_index.max_budget(&job.spec.constraints) {
            _ if self.provisioning_for(pool, job).is_some() => WaitReason::Provisioning {
                memory: self.groups.expected_memory(job).max(job.min_memory),
                slurm: pool.provisioning.slurm_status(),
            },
            None => WaitReason::NoWorker { constraints: &job.spec.constraints },
            Some(_) if request.is_some() => {
                WaitReason::NoWorkerWithEnoughTime { time_needed: job.time_needed() }
            }
            Some(max_budget) => WaitReason::ExceedsMaxBudget { min_memory: job.min_memory, max_budget },
        }
    }

    /// Returns why `job` has not started, although some connected worker is large enough and has the time for it.
    fn wait_reason_of_schedulable_job(
        &self,
        pool: &PoolState,
        job: &Job,
        request: &ResourceRequest,
    ) -> WaitReason<'_> {
        let constraints = &job.spec.constraints;
        let active_workers = || {
            let matching =
                pool.worker_index.matching_workers(constraints).filter_map(|id| self.workers.get(&id));
            matching.filter(|worker| worker.is_active())
        };
        if active_workers().next().is_none() {
            return WaitReason::NoActiveWorker;
        }
        if request.devices != Devices::default()
            && !active_workers().any(|worker| request.devices.fit_in(worker.free_compute().devices))
        {
            return WaitReason::DevicesBusy(request.devices);
        }
        let avoided = self.avoided_workers(pool, job);
        let with_free_compute = |id| {
            self.workers.get(&id).filter(|_| !avoided.contains(&id)).filter(|worker| {
                request.compute_on(worker).fit_in(worker.free_compute())
                    && worker.has_time_for(request.time_needed, self.now)
            })
        };
        let best = (pool.worker_index.matching_classes(constraints))
            .filter_map(|class| class.available_workers().find_map(with_free_compute))
            .max_by_key(|worker| (worker.budget >= request.min_budget, worker.available_memory()));
        let Some(best) = best else { return WaitReason::SlotsBusy(request.cpus.max(1)) };
        let (worker, budget) = (best.spec.name.as_str(), best.budget);
        if budget < request.min_budget {
            WaitReason::LargeWorkersBusy { min_budget: request.min_budget, worker, budget }
        } else if request.fits_now(best, self.now) {
            WaitReason::WorkerReserved { worker }
        } else if request.exclusive {
            WaitReason::NoEmptyWorker
        } else {
            WaitReason::NotEnoughMemory {
                needed: request.memory,
                worker,
                available: best.available_memory(),
                budget,
            }
        }
    }
}

/// Returns the cause under which a wait for `reason` is counted, or `None` if that depends on another job.
fn wait_cause(reason: &WaitReason) -> Option<WaitCause> {
    match reason {
        WaitReason::NoWorker { .. }
        | WaitReason::Provisioning { .. }
        | WaitReason::NoWorkerWithEnoughTime { .. }
        | WaitReason::NoActiveWorker => Some(WaitCause::Worker),
        WaitReason::ExceedsMaxBudget { .. }
        | WaitReason::LargeWorkersBusy { .. }
        | WaitReason::NoEmptyWorker
        | WaitReason::NotEnoughMemory { .. } => Some(WaitCause::Memory),
        WaitReason::DevicesBusy(_) => Some(WaitCause::Devices),
        WaitReason::SlotsBusy(_) => Some(WaitCause::Cores),
        WaitReason::WorkerReserved { .. } => None,
    }
}
