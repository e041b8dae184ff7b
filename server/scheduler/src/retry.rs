//! This module decides whether a job is retried after a run that ran out of memory, was lost or was handed back.
//!
//! [`Scheduler::decide_out_of_memory_retry`] makes the decision for memory, and sets how much the next run gets. Every
//! path here is bounded: a job ends with a result, or with one failure message. `full_disk.rs` handles full disks.

use std::time::Duration;

use headroom_proto::{ByteSize, limits::memory_threshold};

use crate::{
    events::{Effect, MemoryKill},
    ids::{JobId, LeaseId, WorkerId},
    reasons::{FailureReason, LossCause, RequeueReason},
    request::ResourceRequest,
    state::{
        PoolState, Scheduler,
        job::{Job, JobState},
    },
};

/// The peak above which an evicted job with no measured peak is taken to be as large as the largest of its group.
const GROUP_PEAK_THRESHOLD: ByteSize = ByteSize::mib(512);
/// The peak above which an evicted job prefers a worker with [`LARGE_WORKER_FACTOR`] times that peak.
const LARGE_WORKER_THRESHOLD: ByteSize = ByteSize::gib(1);
const LARGE_WORKER_FACTOR: u64 = 4;
/// The peak that a run must pass before it is moved to a larger worker.
const MIN_PEAK_TO_MOVE: ByteSize = ByteSize::gib(2);
/// The age up to which a run is moved to a larger worker. Moving an older run would waste too much work.
const MAX_AGE_TO_MOVE: Duration = Duration::from_mins(3);
/// The same for a run that can be parked, which loses its work only if it outgrows the whole worker.
const MAX_PARKABLE_AGE_TO_MOVE: Duration = Duration::from_secs(100);
/// The number of evictions after which a job gets a worker to itself.
const EVICTIONS_BEFORE_EXCLUSIVE: u32 = 8;
/// The number of evictions after which a job fails.
const MAX_EVICTIONS: u32 = 16;

/// The reason why a run ended without a result.
#[derive(Clone)]
pub enum RetryCause {
    /// The run was stopped for memory on its worker.
    OutOfMemory { peak: ByteSize, kill: MemoryKill },
    /// The scheduler stopped the run, to start it again on a larger worker.
    OutgrowingWorker { peak: ByteSize },
    /// The scheduler stopped the parked run, since a new run on another worker would end sooner.
    ParkedTooLong { peak: ByteSize },
    /// The worker killed the run because parking it failed, as the text says.
    ParkingFailed { peak: ByteSize, report: String },
    /// The run was lost with its worker, or to a fault of its worker.
    Lost(LossCause),
    /// The worker stopped on purpose.
    HandedBack,
}

enum RetryDecision {
    Retry(RequeueReason),
    Fail(FailureReason),
}

impl Scheduler {
    /// Ends a run that gave no result, and requeues or fails its job. Does nothing if the lease is stale.
    pub(crate) fn retry_or_fail(&mut self, worker_id: WorkerId, lease: LeaseId, cause: RetryCause) {
        let Some(worker) = self.workers.get(&worker_id) else { return };
        let run_time = worker.run(lease).map(|run| run.age(self.now)).unwrap_or_default();
        let worker = worker.spec.name.clone();
        let Some(id) = self.release_lease(worker_id, lease) else { return };
        let decision = match cause {
            RetryCause::OutOfMemory { peak, kill } => {
                let reason = if kill.alone {
                    RequeueReason::OutOfMemoryAlone { worker: worker.clone(), peak, budget: kill.budget }
                } else {
                    RequeueReason::OutOfMemory { worker: worker.clone(), peak }
                };
                self.decide_out_of_memory_retry(id, worker, peak, Some(kill), reason)
            }
            RetryCause::OutgrowingWorker { peak } => {
                let reason = RequeueReason::MovedToLargerWorker { worker: worker.clone(), peak };
                self.decide_out_of_memory_retry(id, worker, peak, None, reason)
            }
            RetryCause::ParkedTooLong { peak } => {
                let reason = RequeueReason::MovedWhileParked { worker: worker.clone(), peak };
                self.decide_out_of_memory_retry(id, worker, peak, None, reason)
            }
            RetryCause::ParkingFailed { peak, report } => {
                self.jobs.entry(id).and_modify(|job| job.spec.is_parkable = false);
                let reason = RequeueReason::ParkingFailed { worker: worker.clone(), peak, report };
                self.decide_out_of_memory_retry(id, worker, peak, None, reason)
            }
            RetryCause::Lost(cause) => self.decide_lost_run_retry(id, worker, cause),
            RetryCause::HandedBack => self.jobs.get_mut(&id).map(|job| {
                job.longest_interrupted_run = job.longest_interrupted_run.max(run_time);
                RetryDecision::Retry(RequeueReason::HandedBack { worker })
            }),
        };
        match decision {
            Some(RetryDecision::Retry(reason)) => self.requeue(id, &reason),
            Some(RetryDecision::Fail(reason)) => self.fail_job(id, reason),
            None => {}
        }
    }

    /// Decides whether a job is retried after its run was stopped for memory at `peak`, and raises what the job asks
    /// for. `kill` is `None` unless the worker killed the run to free memory. Returns `None` if the job no longer exists.
    ///
    /// The job fails if it had the pool's largest worker to itself, or after [`MAX_EVICTIONS`] evictions.
    fn decide_out_of_memory_retry(
        &mut self,
        id: JobId,
        worker: String,
        peak: ByteSize,
        kill: Option<MemoryKill>,
        retry_reason: RequeueReason,
    ) -> Option<RetryDecision> {
        let max_capacity = self.max_capacity_for(self.jobs.get(&id)?);
        let job = self.jobs.get_mut(&id)?;
        self.groups.record_peak(job.spec.group, peak);
        self.counts.evicted += 1;
        self.effects.push(Effect::Evicted { job: id, peak });
        job.evictions += 1;

        (job.memory, job.preferred_budget) = raised_request(job, peak, self.groups.peak(job.spec.group));
        job.exclusive |=
            kill.is_some_and(|kill| kill.suspected) || job.evictions >= EVICTIONS_BEFORE_EXCLUSIVE;

        if let Some(MemoryKill { alone: true, budget, .. }) = kill {
            if budget >= max_capacity {
                return Some(RetryDecision::Fail(FailureReason::TooLargeForPool {
                    worker,
                    peak,
                    max_capacity,
                }));
            }
            job.min_memory = job.min_memory.max(peak.max(budget + ByteSize(1)).min(max_capacity));
            job.last_eviction_alone = Some((peak, worker.clone()));
        }
        let evictions = job.evictions;
        if evictions >= MAX_EVICTIONS {
            let reason = FailureReason::TooManyEvictions { evictions, worker, peak, max_capacity };
            return Some(RetryDecision::Fail(reason));
        }
        Some(RetryDecision::Retry(retry_reason))
    }

    /// Returns what `job` would ask for if its run were killed at `peak`.
    pub(crate) fn request_after_eviction(
        &self,
        pool: &PoolState,
        job: &Job,
        peak: ByteSize,
    ) -> Option<ResourceRequest> {
        let max_budget = pool.worker_index.max_budget(&job.spec.constraints)?;
        let (memory, preferred_budget) = raised_request(job, peak, self.groups.peak(job.spec.group));
        let request = ResourceRequest::new(job, memory.max(self.groups.expected_memory(job)), max_budget)?;
        let min_budget = request.min_budget.max(preferred_budget.min(memory_threshold(max_budget)));
        Some(ResourceRequest { min_budget, ..request })
    }

    /// Decides whether a job is retried after its run was lost. Returns `None` if the job no longer exists.
    fn decide_lost_run_retry(
        &mut self,
        id: JobId,
        worker: String,
        cause: LossCause,
    ) -> Option<RetryDecision> {
        let job = self.jobs.get_mut(&id)?;
        self.counts.lost += 1;
        job.lost_runs += 1;
        Some(if job.lost_runs < self.policy.max_lost_runs {
            RetryDecision::Retry(RequeueReason::Lost { worker, cause })
        } else {
            RetryDecision::Fail(FailureReason::TooManyLostRuns { lost_runs: job.lost_runs, worker, cause })
        })
    }

    /// Moves a running job to a larger worker, while that is still cheap, if its `peak` so far suggests that it will
    /// outgrow its worker. The peak must exceed the job's estimate, [`MIN_PEAK_TO_MOVE`] and half of the worker.
    pub(crate) fn move_if_outgrowing_worker(&mut self, id: JobId, peak: ByteSize) {
        let Some(job) = self.jobs.get(&id) else { return };
        // The estimate gets a margin: an edit changes a peak a little, and a run that is just past its last peak is
        // nearly done.
        if peak <= job.memory.max(job.spec.estimate.memory.percent(110)).max(MIN_PEAK_TO_MOVE) {
            return;
        }
        let JobState::Running { worker: worker_id, lease } = job.state else { return };
        let Some(worker) = self.workers.get(&worker_id) else { return };
        let is_parkable = job.spec.is_parkable && worker.spec.can_park;
        let max_age = if is_parkable { MAX_PARKABLE_AGE_TO_MOVE } else { MAX_AGE_TO_MOVE };
        let started_recently = worker.run(lease).is_some_and(|run| run.age(self.now) <= max_age);
        // A worker must be clearly larger, because hosts that are meant to be equal differ by a little.
        let has_larger_worker =
            self.max_budget_for(job).is_some_and(|max_budget| max_budget > worker.spec.capacity.percent(110));
        if started_recently
            && has_larger_worker
            && peak > worker.spec.capacity.percent(50)
            && job.evictions < EVICTIONS_BEFORE_EXCLUSIVE
        {
            self.effects.push(Effect::Stop { worker: worker_id, lease });
            self.retry_or_fail(worker_id, lease, RetryCause::OutgrowingWorker { peak });
        }
    }
}

/// Returns the memory to reserve and the budget to look for, for a `job` whose run was killed at `peak`.
fn raised_request(job: &Job, peak: ByteSize, group_peak: ByteSize) -> (ByteSize, ByteSize) {
    let (mut memory, mut preferred_budget) = (job.memory.max(peak.percent(110)), job.preferred_budget);
    if peak > GROUP_PEAK_THRESHOLD && !job.spec.estimate.measured {
        memory = memory.max(group_peak);
    }
    // A job that was evicted below its measured peak only made way for others, and needs no larger worker.
    if peak > LARGE_WORKER_THRESHOLD && (!job.spec.estimate.measured || peak > job.spec.estimate.memory) {
        preferred_budget = preferred_budget.max(peak.percent(100 * LARGE_WORKER_FACTOR));
    }
    (memory, preferred_budget)
}
