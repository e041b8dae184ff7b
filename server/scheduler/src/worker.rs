//! What the scheduler knows about one worker, and what it has set aside there.

use std::time::Duration;

use headroom_proto::{ByteSize, limits::memory_line};

use super::{Devices, JobId, LeaseId, LeaseUsage, Time, WorkerSpec, seats::Seats};

const MAX_QUARANTINE: Duration = Duration::from_mins(1);

pub struct Worker {
    pub spec: WorkerSpec,
    pub seats: Seats,
    pub budget: ByteSize,
    pub connected: bool,
    pub last_heard: Time,
    /// When its wall time is up.
    pub ends_at: Option<Time>,
    pub runs: Vec<Run>,
    /// Until when it takes no work, and the fault that caused that.
    pub quarantine: Option<(Time, String)>,
    pub drain: Option<Drain>,
    faults_in_a_row: u32,
    last_faulted: Option<JobId>,
}

/// Why a worker takes no more work.
#[derive(Clone, Copy)]
pub enum Drain {
    Own,
    Ordered { until: Option<Time> },
}

pub struct Run {
    pub lease: LeaseId,
    pub job: JobId,
    /// The number of its user's account.
    pub account: usize,
    pub started: Time,
    pub expected_end: Option<Time>,
    /// Rises as the action grows, and never falls.
    pub reserved: ByteSize,
    pub usage: ByteSize,
    pub seats: Seats,
    pub alone: bool,
}

impl Worker {
    pub fn new(spec: WorkerSpec) -> Self {
        let count = |name| spec.platform.facts.count(name);
        Self {
            seats: Seats {
                slots: spec.slots,
                devices: Devices { gpus: count("gpus"), tpu_chips: count("tpu-chips") },
            },
            budget: spec.capacity,
            spec,
            connected: false,
            last_heard: Time::default(),
            ends_at: None,
            runs: Vec::new(),
            quarantine: None,
            drain: None,
            faults_in_a_row: 0,
            last_faulted: None,
        }
    }

    pub fn line(&self) -> ByteSize {
        memory_line(self.budget)
    }

    pub fn reserved(&self) -> ByteSize {
        self.runs.iter().map(|run| run.reserved).sum()
    }

    /// The most that one more action could reserve.
    pub fn room(&self) -> ByteSize {
        if self.runs.is_empty() { self.budget } else { self.line() - self.reserved() }
    }

    pub fn free_seats(&self) -> Seats {
        self.seats - self.runs.iter().map(|run| run.seats).sum()
    }

    /// Whether it could take one more action, memory aside.
    pub fn is_open(&self) -> bool {
        self.connected
            && self.drain.is_none()
            && self.quarantine.is_none()
            && self.free_seats().slots > 0
            && !self.runs.iter().any(|run| run.alone)
    }

    pub fn lasts(&self, time: Duration, now: Time) -> bool {
        self.ends_at.is_none_or(|end| now + time <= end)
    }

    pub fn heard(&mut self, budget: ByteSize, now: Time) {
        self.budget = budget.min(self.spec.capacity);
        self.last_heard = now;
    }

    /// Returns the job that was measured, unless its lease is stale.
    pub fn measure(&mut self, usage: &LeaseUsage) -> Option<JobId> {
        let run = self.runs.iter_mut().find(|run| run.lease == usage.lease)?;
        run.usage = usage.usage;
        run.reserved = run.reserved.max(usage.usage);
        Some(run.job)
    }

    pub fn take(&mut self, lease: LeaseId) -> Option<Run> {
        let index = self.runs.iter().position(|run| run.lease == lease)?;
        Some(self.runs.remove(index))
    }

    pub fn succeeded(&mut self) {
        self.faults_in_a_row = 0;
    }

    /// Rests the worker, for twice as long at each fault. A broken worker fails fast, so it would
    /// otherwise use up the attempts of every action in the queue. One job's repeats count once, since
    /// the job may be to blame.
    pub fn faulted(&mut self, job: JobId, reason: &str, now: Time) {
        if self.last_faulted.replace(job) != Some(job) {
            self.faults_in_a_row = self.faults_in_a_row.saturating_add(1);
        }
        self.rest(reason, now);
    }

    /// Rests the worker for a full disk. The runs that one filling ends count once together.
    pub fn rest_for_disk(&mut self, reason: &str, now: Time) {
        if self.quarantine.is_none() {
            self.faults_in_a_row = self.faults_in_a_row.saturating_add(1);
            self.rest(reason, now);
        }
    }

    fn rest(&mut self, reason: &str, now: Time) {
        let rest = Duration::from_secs(1 << (self.faults_in_a_row.clamp(1, 16) - 1)).min(MAX_QUARANTINE);
        self.quarantine = Some((now + rest, reason.to_owned()));
    }
}
