//! This module holds what the scheduler knows about one job.

use std::{cmp::Reverse, time::Duration};

use headroom_proto::ByteSize;

use super::queue::{QueueEntry, Rank, SubqueueKey, Urgency};
use crate::{
    events::Ending,
    ids::{JobId, LeaseId, WorkerId},
    messages::failure_message,
    reasons::FailureReason,
    spec::{Estimate, JobSpec},
    time::Time,
};

/// The time after which a job goes ahead of all newer jobs of its priority.
const AGING_THRESHOLD: Duration = Duration::from_mins(10);
/// The expected duration from which a job starts ahead of shorter jobs, even if nothing is known to wait for it.
const LONG_JOB_THRESHOLD: Duration = Duration::from_mins(1);

pub struct Job {
    pub spec: JobSpec,
    /// The time of submission, which a requeue does not change.
    pub submitted: Time,
    /// The time at which the job was submitted or last requeued.
    pub waiting_since: Time,
    /// A copy of the subqueue's `unschedulable_since`, which the job takes along to its next subqueue.
    pub unschedulable_since: Option<Time>,
    pub state: JobState,
    /// The memory to reserve. This amount is a guess, so it never keeps the job from running.
    pub memory: ByteSize,
    /// The smallest budget that is worth trying. The action declared it, or proved it by running out of memory with a
    /// worker to itself.
    pub min_memory: ByteSize,
    /// The budget to look for, if the pool has a worker that large.
    pub preferred_budget: ByteSize,
    /// This says whether the job must have a worker to itself.
    pub exclusive: bool,
    /// The duration of the longest run that a stopping worker handed back. A whole run takes at least this long.
    pub longest_interrupted_run: Duration,
    /// The number of runs that have started.
    pub attempts: u32,
    pub evictions: u32,
    pub lost_runs: u32,
    /// This says whether a worker has been chosen to fetch the job's inputs early.
    pub is_prefetched: bool,
    pub full_disks: FullDiskHistory,
    /// The time at which the job ends unless a client returns to it.
    pub abandon_at: Option<Time>,
    /// The peak and the worker's name from the last time that the job ran out of memory with a worker to itself.
    pub last_eviction_alone: Option<(ByteSize, String)>,
}

pub enum JobState {
    Queued(QueueEntry),
    Running {
        worker: WorkerId,
        lease: LeaseId,
    },
    /// The job was running on this worker before a restart, and the worker has not reconnected yet.
    AwaitingWorker(WorkerId),
    /// The job is between two of the other states. No job stays in this state after an event has been handled.
    Detached,
}

/// The full disks that a job has met.
#[derive(Default)]
pub struct FullDiskHistory {
    /// The workers whose disks the job has found full in the current round.
    pub workers: Vec<WorkerId>,
    /// The number of finished rounds. A round ends when the job has tried every worker that could run it.
    pub rounds: u32,
    /// The number of times that the job has filled a disk itself.
    pub own_fills: u32,
}

impl Job {
    pub fn new(spec: JobSpec, now: Time) -> Self {
        Self {
            submitted: now,
            waiting_since: now,
            unschedulable_since: None,
            state: JobState::Detached,
            memory: spec.estimate.memory.max(spec.declared_memory),
            min_memory: spec.declared_memory,
            preferred_budget: ByteSize::ZERO,
            exclusive: false,
            longest_interrupted_run: Duration::ZERO,
            attempts: 0,
            evictions: 0,
            lost_runs: 0,
            is_prefetched: false,
            full_disks: FullDiskHistory::default(),
            abandon_at: None,
            last_eviction_alone: None,
            spec,
        }
    }

    /// Returns the peak that a run of the same file has shown, or zero. The job may reserve less, but its worker must
    /// be able to give this much.
    pub fn known_memory(&self) -> ByteSize {
        if self.spec.estimate.duration.is_some() { self.spec.estimate.memory } else { ByteSize::ZERO }
    }

    /// Returns how much time a worker must have left to take the job.
    pub fn time_needed(&self) -> Duration {
        let expected = self.spec.estimate.duration.unwrap_or_default().max(self.longest_interrupted_run);
        expected.saturating_add(expected / 10)
    }

    /// Returns whether the job's expected duration comes from another action: one with other flags, or one of another
    /// instance.
    pub fn has_guessed_duration(&self) -> bool {
        !self.spec.estimate.measured
            && self.spec.estimate.duration.is_some_and(|guess| guess > self.longest_interrupted_run)
    }

    /// Returns the time from which the job goes ahead of newer jobs.
    pub fn ages_at(&self) -> Time {
        self.submitted + AGING_THRESHOLD
    }

    /// Returns the ending that tells the job's client of `reason`.
    pub fn failed_with(&self, reason: FailureReason) -> Ending {
        Ending::Failed(failure_message(&self.spec.label, &self.spec.pool, reason))
    }

    /// Returns the position that the job takes among its user's jobs if it is queued at `now`.
    pub fn rank(&self, id: JobId, now: Time) -> Rank {
        let Estimate { duration, downstream, .. } = self.spec.estimate;
        let urgency = match duration {
            _ if self.ages_at() <= now => Urgency::Aged,
            Some(duration) if duration >= LONG_JOB_THRESHOLD || !downstream.is_zero() => {
                Urgency::Critical(Reverse(duration.saturating_add(downstream)))
            }
            _ => Urgency::Normal,
        };
        Rank { priority: self.spec.priority, urgency, job: id }
    }

    /// Returns the key of the subqueue in which the job belongs.
    pub fn subqueue_key(&self) -> SubqueueKey {
        let spec = &self.spec;
        SubqueueKey {
            user: spec.user.clone(),
            constraints: spec.constraints.clone(),
            min_memory: self.min_memory,
            memory_bucket: log2_bucket(self.memory.0 >> 27),
            preferred_budget_bucket: log2_bucket(self.preferred_budget.0 >> 30),
            duration_bucket: spec.estimate.duration.map(|duration| log2_bucket(duration.as_secs() >> 3) / 2),
            cpus_bucket: log2_bucket(spec.estimate.cpus.into()),
            devices: spec.devices,
            exclusive: self.exclusive,
        }
    }
}

/// Returns the number of bits in `amount`. Amounts with the same result are within a factor of two of each other.
fn log2_bucket(amount: u64) -> u32 {
    u64::BITS - amount.leading_zeros()
}
