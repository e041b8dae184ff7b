//! This module holds what the scheduler knows about one worker, and what it has reserved there.

use std::time::Duration;

use headroom_proto::{
    ByteSize,
    limits::{self, memory_threshold},
};

use super::run::Run;
use crate::{
    events::LeaseUsage,
    ids::{JobId, LeaseId},
    resources::{ComputeResources, Devices},
    spec::WorkerSpec,
    time::Time,
};

const MAX_QUARANTINE: Duration = Duration::from_mins(1);
/// A worker sends two heartbeats a second, and counts as silent after this long without one.
const SILENCE: Duration = Duration::from_secs(3);

pub struct Worker {
    pub spec: WorkerSpec,
    /// The slots and devices that the worker has in all.
    pub compute: ComputeResources,
    /// The memory that the worker can give to actions now.
    pub budget: ByteSize,
    pub connected: bool,
    pub last_heartbeat: Time,
    /// The time at which the worker reaches its time limit, if it has one.
    pub ends_at: Option<Time>,
    pub runs: Vec<Run>,
    pub quarantine: Option<Quarantine>,
    pub drain: Option<Drain>,
    consecutive_faults: u32,
    last_faulted_job: Option<JobId>,
}

/// A pause after a fault, during which a worker gets no new work.
pub struct Quarantine {
    pub until: Time,
    /// The worker's description of the fault.
    pub reason: String,
}

/// The reason why a worker takes no more work.
#[derive(Clone, Copy)]
pub enum Drain {
    ByWorker,
    ByOperator { deadline: Option<Time> },
}

impl Worker {
    pub fn new(spec: WorkerSpec) -> Self {
        let count = |name| spec.platform.facts.count(name);
        Self {
            compute: ComputeResources {
                slots: spec.slots,
                devices: Devices { gpus: count("gpus"), tpu_chips: count("tpu-chips") },
            },
            budget: spec.capacity,
            spec,
            connected: false,
            last_heartbeat: Time::default(),
            ends_at: None,
            runs: Vec::new(),
            quarantine: None,
            drain: None,
            consecutive_faults: 0,
            last_faulted_job: None,
        }
    }

    /// Returns the memory that several runs may take together. The worker evicts runs above this amount, and only a
    /// run that is alone may use the rest of the budget.
    pub fn eviction_threshold(&self) -> ByteSize {
        memory_threshold(self.budget)
    }

    pub fn reserved(&self) -> ByteSize {
        self.runs.iter().map(|run| run.reserved).sum()
    }

    /// Returns the most memory that one more run could reserve.
    pub fn available_memory(&self) -> ByteSize {
        if self.runs.is_empty() { self.budget } else { self.eviction_threshold() - self.reserved() }
    }

    pub fn free_compute(&self) -> ComputeResources {
        self.compute - self.runs.iter().map(|run| run.compute).sum()
    }

    /// Returns what a job with `cpus` and `devices` occupies here. A job never takes more slots than the worker has.
    pub fn compute_for(&self, cpus: u32, devices: Devices) -> ComputeResources {
        ComputeResources { slots: cpus.clamp(1, self.spec.slots.max(1)), devices }
    }

    /// Returns whether the worker is neither draining nor quarantined.
    pub fn is_active(&self) -> bool {
        self.drain.is_none() && self.quarantine.is_none()
    }

    /// Returns whether the worker could take one more run, if there were enough memory for it.
    pub fn is_available(&self) -> bool {
        self.connected
            && self.is_active()
            && self.free_compute().slots > 0
            && self.runs.len() < limits::max_runs(self.spec.slots) as usize
            && !self.runs.iter().any(|run| run.exclusive)
    }

    pub fn is_silent(&self, now: Time) -> bool {
        self.last_heartbeat + SILENCE <= now
    }

    pub fn has_time_for(&self, duration: Duration, now: Time) -> bool {
        self.ends_at.is_none_or(|end| now + duration <= end)
    }

    pub fn run(&self, lease: LeaseId) -> Option<&Run> {
        self.runs.iter().find(|run| run.lease == lease)
    }

    pub fn run_mut(&mut self, lease: LeaseId) -> Option<&mut Run> {
        self.runs.iter_mut().find(|run| run.lease == lease)
    }

    /// Returns the runs that are not parked.
    pub fn active_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| run.parked.is_none())
    }

    pub fn leases(&self) -> Vec<LeaseId> {
        self.runs.iter().map(|run| run.lease).collect()
    }

    pub fn remove_run(&mut self, lease: LeaseId) -> Option<Run> {
        let index = self.runs.iter().position(|run| run.lease == lease)?;
        Some(self.runs.remove(index))
    }

    pub fn record_heartbeat(&mut self, budget: ByteSize, now: Time) {
        self.budget = budget.min(self.spec.capacity);
        self.last_heartbeat = now;
    }

    /// Records the memory that a run uses. Returns the run's job, or `None` if the lease is stale.
    pub fn record_usage(&mut self, usage: &LeaseUsage) -> Option<JobId> {
        let run = self.run_mut(usage.lease)?;
        // A run that the worker has been told to resume counts in full, so that no short job borrows its memory.
        let is_resuming = run.parked.is_none() && usage.parks == run.parks;
        run.usage = usage.parked.filter(|_| is_resuming).unwrap_or(usage.usage);
        run.reserved = run.reserved.max(run.usage);
        Some(run.job)
    }

    pub fn record_success(&mut self) {
        self.consecutive_faults = 0;
    }

    /// Quarantines the worker, for twice as long at each fault. A broken worker fails fast, so it would otherwise use
    /// up the attempts of every job in the queue. Repeated faults of one job count once, since the job may be to blame.
    pub fn record_fault(&mut self, job: JobId, reason: &str, now: Time) {
        if self.last_faulted_job.replace(job) != Some(job) {
            self.consecutive_faults = self.consecutive_faults.saturating_add(1);
        }
        self.start_quarantine(reason, now);
    }

    /// Quarantines the worker for a full disk. All the runs that fail while it is quarantined count as one fault.
    pub fn record_full_disk(&mut self, reason: &str, now: Time) {
        if self.quarantine.is_none() {
            self.consecutive_faults = self.consecutive_faults.saturating_add(1);
            self.start_quarantine(reason, now);
        }
    }

    fn start_quarantine(&mut self, reason: &str, now: Time) {
        let duration =
            Duration::from_secs(1 << (self.consecutive_faults.clamp(1, 16) - 1)).min(MAX_QUARANTINE);
        self.quarantine = Some(Quarantine { until: now + duration, reason: reason.to_owned() });
    }
}
