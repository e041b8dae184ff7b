//! This module works out what a job asks of a worker, and whether that fits on a given worker now.

use std::time::Duration;

use headroom_proto::{ByteSize, limits::memory_threshold};

use crate::{
    resources::{ComputeResources, Devices},
    state::{PoolState, Scheduler, job::Job, run::Run, worker::Worker},
    time::Time,
};

/// The longest expected duration with which a job may overcommit a worker's memory.
const MAX_OVERCOMMIT_DURATION: Duration = Duration::from_mins(2);
/// The largest share of a worker's budget with which a job may overcommit that worker's memory.
const MAX_OVERCOMMIT_PERCENT: u64 = 20;

/// The resources that a job asks of a worker, adjusted to the workers that are there.
#[derive(Clone, Copy)]
pub struct ResourceRequest {
    /// The memory to reserve.
    pub memory: ByteSize,
    /// The expected duration of the run.
    pub duration: Option<Duration>,
    /// This says whether the job must have the worker to itself.
    pub exclusive: bool,
    /// The budget that the worker must have.
    pub min_budget: ByteSize,
    /// The time that the worker must have left.
    pub time_needed: Duration,
    pub cpus: u32,
    pub devices: Devices,
}

impl ResourceRequest {
    /// Returns the request of `job` on workers of up to `max_budget`, or `None` if the job's minimum exceeds that.
    /// `expected_memory` is only a guess, so it is capped and never makes the job impossible.
    pub fn new(job: &Job, expected_memory: ByteSize, max_budget: ByteSize) -> Option<Self> {
        let cap = memory_threshold(max_budget);
        let memory = expected_memory.min(cap).max(job.min_memory);
        (job.min_memory <= max_budget).then_some(Self {
            memory,
            duration: job.spec.estimate.duration,
            exclusive: job.exclusive,
            min_budget: memory.max(job.preferred_budget.max(job.known_memory()).min(cap)),
            time_needed: job.time_needed(),
            cpus: job.spec.estimate.cpus,
            devices: job.spec.devices,
        })
    }

    /// Returns the slots and devices that the job would occupy on `worker`.
    pub fn compute_on(&self, worker: &Worker) -> ComputeResources {
        worker.compute_for(self.cpus, self.devices)
    }

    pub fn fits_now(&self, worker: &Worker, now: Time) -> bool {
        self.compute_on(worker).fit_in(worker.free_compute())
            && (!self.exclusive || worker.runs.is_empty())
            && (self.memory <= worker.available_memory() || self.can_overcommit(worker, now))
    }

    /// Returns whether the job is small and short enough to borrow memory that other runs have reserved but will not
    /// reach before it ends.
    fn can_overcommit(&self, worker: &Worker, now: Time) -> bool {
        let Some(duration) = self.duration.filter(|duration| *duration <= MAX_OVERCOMMIT_DURATION) else {
            return false;
        };
        // Each run is expected to keep growing at twice its rate so far.
        let expected_usage = |run: &Run| match run.age(now) {
            age if age < duration.max(Duration::from_secs(1)) => run.reserved,
            age => ByteSize::percent(run.usage, 100 + (200 * duration.as_secs()) / age.as_secs())
                .min(run.reserved),
        };
        self.memory <= worker.budget.percent(MAX_OVERCOMMIT_PERCENT)
            && worker.runs.iter().map(expected_usage).sum::<ByteSize>() + self.memory
                <= worker.eviction_threshold()
    }
}

impl Scheduler {
    /// Returns the memory to reserve for `job` now. A guess is bold if every worker of the pool could park the job.
    pub(crate) fn expected_memory(&self, pool: &PoolState, job: &Job) -> ByteSize {
        if job.spec.is_parkable && job.evictions == 0 && pool.worker_index.can_all_park() {
            self.groups.bold_memory(job).max(job.spec.declared_memory)
        } else {
            self.groups.expected_memory(job)
        }
    }

    /// Returns what `job` asks of the connected workers, or `None` if none of them will do. A job will not take them
    /// if it is too large for them, or if it is expected to be and Slurm can start a larger worker. Such a guess delays
    /// the job by no more than the pool's `max_wait`.
    pub(crate) fn resource_request(&self, pool: &PoolState, job: &Job) -> Option<ResourceRequest> {
        let max_budget = pool.worker_index.max_budget(&job.spec.constraints)?;
        let expected_memory = self.expected_memory(pool, job);
        let offered_capacity = pool.provisioning.offer.as_ref().and_then(|offer| offer.max_capacity);
        // A new worker must be clearly larger, because workers that are meant to be equal differ by a little.
        let awaits_larger_worker = self.groups.expected_memory(job) > max_budget
            && offered_capacity.is_some_and(|capacity| capacity > max_budget.percent(110))
            && self
                .provisioning_for(pool, job)
                .is_some_and(|limits| self.now < job.waiting_since + limits.max_wait);
        ResourceRequest::new(job, expected_memory, max_budget).filter(|_| !awaits_larger_worker)
    }
}
