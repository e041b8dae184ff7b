//! What goes into the scheduler, and what comes out.

use std::{ops::Add, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, PoolName, platform::Constraints, v1};

use super::{Devices, Platform, ProvisioningOffer, RunningLease, User, Waits};

/// Time since 1970, from a clock that never goes back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Time {
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}

/// An action to run. Later submissions have greater ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

/// A worker's process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u128);

/// One run of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId {
    pub epoch: u64,
    pub serial: u64,
}

/// Actions of one target, which tend to be alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupId(pub u64);

/// What an action is expected to take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Estimate {
    pub memory: ByteSize,
    pub duration: Option<Duration>,
    pub cpus: u32,
    /// Whether `memory` comes from finished runs of this very file, rather than from a guess.
    pub measured: bool,
}

#[derive(Debug, Clone)]
pub struct JobSpec {
    /// Names the action in messages.
    pub label: Arc<str>,
    pub pool: PoolName,
    pub constraints: Arc<Constraints>,
    pub user: User,
    /// Lower runs sooner, among one user's actions.
    pub priority: i32,
    /// The least memory to run it with.
    pub declared_memory: ByteSize,
    pub devices: Devices,
    pub estimate: Estimate,
    pub group: Option<GroupId>,
}

#[derive(Debug, Clone, Default)]
pub struct WorkerSpec {
    pub name: String,
    pub pool: PoolName,
    pub platform: Platform,
    pub slots: u32,
    pub capacity: ByteSize,
    pub memory_backend: String,
    pub sandbox: String,
    pub checks_host_files: bool,
    /// Empty if it is in none.
    pub slurm_job: String,
    /// When it joins, if it has a wall time.
    pub time_left: Option<Duration>,
}

#[derive(Debug, Clone, Copy)]
pub struct LeaseUsage {
    pub lease: LeaseId,
    pub usage: ByteSize,
    pub peak: ByteSize,
}

/// How a run was stopped for memory.
#[derive(Debug, Clone, Copy)]
pub struct MemoryKill {
    /// It had the worker to itself, so it needs more than `budget`.
    pub alone: bool,
    pub budget: ByteSize,
    /// No counter confirms it.
    pub suspected: bool,
}

/// Why a run met a full disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskCause {
    /// The action filled the disk itself.
    Own,
    Other,
    /// Only the action's output says that the disk was full.
    Suspected,
}

#[derive(Debug, Clone)]
pub enum Outcome {
    /// There is something to tell the client, whatever the exit code.
    Answered,
    OutOfMemory(MemoryKill),
    /// The worker failed for reasons of its own.
    Fault(String),
    /// The worker's disk was full.
    DiskFull {
        reason: String,
        cause: DiskCause,
    },
    /// The worker is stopping.
    HandedBack,
}

#[derive(Debug, Clone)]
pub enum Event {
    /// A new job, with a client waiting for it.
    Submit {
        job: JobId,
        spec: JobSpec,
    },
    /// A job that was running when the last scheduler stopped. No client waits for it yet.
    Adopt {
        job: JobId,
        spec: JobSpec,
        run: RunningLease,
    },
    /// The job's first waiter came, or its last one went.
    Watched {
        job: JobId,
        watched: bool,
    },
    /// Another client wants the same job, at this priority.
    Reprioritize {
        job: JobId,
        priority: i32,
        user: User,
    },
    /// A worker that [`super::Scheduler::admit`] accepts has connected, or reconnected with `leases`.
    Joined {
        worker: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        leases: Vec<LeaseId>,
    },
    /// The worker's connection broke. It may be back.
    Disconnected {
        worker: WorkerId,
    },
    /// The operator wants the worker to finish, within `timeout` if there is one, and exit.
    Drain {
        worker: WorkerId,
        timeout: Option<Duration>,
    },
    /// The worker says that it takes no more work.
    Draining {
        worker: WorkerId,
    },
    /// The worker stopped on purpose.
    Left {
        worker: WorkerId,
    },
    Heartbeat {
        worker: WorkerId,
        budget: ByteSize,
        leases: Vec<LeaseUsage>,
    },
    Finished {
        worker: WorkerId,
        lease: LeaseId,
        peak: ByteSize,
        outcome: Outcome,
    },
    /// What can be had for a pool that hires its workers.
    Offered {
        pool: PoolName,
        offer: ProvisioningOffer,
    },
    /// Time has passed. Send at least one a second.
    Tick,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    /// By the report that is being handled.
    Answered,
    /// No run will succeed. The text says why, and what to do.
    Failed(String),
    /// No client waits for it any more.
    Abandoned,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    Start {
        worker: WorkerId,
        lease: LeaseId,
        job: JobId,
        reserved: ByteSize,
    },
    Stop {
        worker: WorkerId,
        lease: LeaseId,
    },
    Drain {
        worker: WorkerId,
        timeout: Option<Duration>,
    },
    /// The job has left its place in the queue, after this long.
    Waited {
        job: JobId,
        waits: Waits,
    },
    /// A run was stopped for memory, so the action needs more than `peak`.
    Outgrew {
        job: JobId,
        peak: ByteSize,
    },
    /// A run came to nothing, and the job waits again. `why` completes "The run ...".
    Requeued {
        job: JobId,
        why: String,
    },
    /// Comes exactly once for each job.
    Ended {
        job: JobId,
        ending: Ending,
    },
    /// The worker is gone. Close its connection, if it has one.
    Forget {
        worker: WorkerId,
    },
    /// What is known of this pool has changed, and should be stored.
    PoolChanged(PoolName),
}

impl From<LeaseId> for v1::LeaseId {
    fn from(LeaseId { epoch, serial }: LeaseId) -> Self {
        Self { epoch, serial }
    }
}

impl From<v1::LeaseId> for LeaseId {
    fn from(v1::LeaseId { epoch, serial }: v1::LeaseId) -> Self {
        Self { epoch, serial }
    }
}
