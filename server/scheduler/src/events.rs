//! This module defines the events that go into the scheduler, and the effects that come out.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName, v1};

use crate::{
    ids::{JobId, LeaseId, WorkerId},
    spec::{JobSpec, User, WorkerSpec},
    time::Time,
    wait_time::WaitTimes,
};

/// An occurrence that the caller reports to [`Scheduler::handle`](crate::Scheduler::handle).
#[derive(Debug, Clone)]
pub enum Event {
    /// A client has submitted a new job, and waits for it.
    Submit {
        /// The id that the caller has given the job.
        job: JobId,
        /// The description of the job.
        spec: JobSpec,
    },
    /// A job was running when the previous scheduler stopped. No client waits for it yet.
    Adopt {
        /// The id that the caller has given the job.
        job: JobId,
        /// The description of the job.
        spec: JobSpec,
        /// The run that the previous scheduler started.
        run: RunningLease,
    },
    /// The first client has begun to wait for a job, or the last one has stopped.
    Watched {
        /// The job whose clients have changed.
        job: JobId,
        /// This says whether any client waits for the job now.
        watched: bool,
    },
    /// A user has cancelled a job.
    Cancel {
        /// The job to end.
        job: JobId,
    },
    /// Another client wants a job that exists already.
    Reprioritize {
        /// The job that the client wants.
        job: JobId,
        /// The priority that the client asks for.
        priority: i32,
        /// The client's user.
        user: User,
    },
    /// A worker that [`Scheduler::admit_worker`](crate::Scheduler::admit_worker) accepts has connected or reconnected.
    Joined {
        /// The worker that has connected.
        worker: WorkerId,
        /// The description of the worker.
        spec: WorkerSpec,
        /// The memory that the worker can give to actions now.
        budget: ByteSize,
        /// The leases that the worker holds from an earlier connection.
        leases: Vec<LeaseId>,
    },
    /// A worker's connection has broken. The worker may reconnect.
    Disconnected {
        /// The worker whose connection has broken.
        worker: WorkerId,
    },
    /// The operator wants a worker to finish its runs and exit.
    Drain {
        /// The worker to drain.
        worker: WorkerId,
        /// How long the worker has to finish, if there is a limit.
        timeout: Option<Duration>,
    },
    /// A worker says that it takes no more work.
    Draining {
        /// The worker that is draining.
        worker: WorkerId,
    },
    /// A worker has stopped on purpose.
    Left {
        /// The worker that has stopped.
        worker: WorkerId,
    },
    /// A worker has shown that it is alive, and has reported its memory.
    Heartbeat {
        /// The worker that reports.
        worker: WorkerId,
        /// The memory that the worker can give to actions now.
        budget: ByteSize,
        /// The memory that each of its runs uses.
        leases: Vec<LeaseUsage>,
    },
    /// A worker reports that a run has ended. A report under a stale lease is ignored.
    Finished {
        /// The worker that reports.
        worker: WorkerId,
        /// The lease of the run.
        lease: LeaseId,
        /// The most memory that the run used.
        peak: ByteSize,
        /// The way in which the run ended.
        outcome: Outcome,
    },
    /// The autoscaler reports which workers it can start for a pool.
    ProvisioningUpdated {
        /// The pool whose workers are started on demand.
        pool: PoolName,
        /// The autoscaler's report.
        offer: ProvisioningOffer,
    },
    /// Time has passed. The caller must send this event at least once a second.
    Tick,
}

/// A run that an earlier scheduler started.
#[derive(Debug, Clone, Copy)]
pub struct RunningLease {
    /// The worker that was given the run.
    pub worker: WorkerId,
    /// The lease of the run.
    pub lease: LeaseId,
    /// The time at which the run started.
    pub started: Time,
    /// The memory that was reserved for the run.
    pub reserved: ByteSize,
    /// This says whether the worker may park the run.
    pub may_park: bool,
}

/// The memory that one run uses, as a heartbeat reports it.
#[derive(Debug, Clone, Copy)]
pub struct LeaseUsage {
    /// The lease of the run.
    pub lease: LeaseId,
    /// The memory that the run uses now.
    pub usage: ByteSize,
    /// The most memory that the run has used so far.
    pub peak: ByteSize,
    /// The number of times that the run has been parked.
    pub parks: u32,
    /// If the run is parked now, the memory that it will have once it is resumed.
    pub parked: Option<ByteSize>,
}

/// The way in which a run ended.
#[derive(Debug, Clone)]
pub enum Outcome {
    /// The run has a result for the client, whatever its exit code.
    Completed,
    /// The run was stopped for memory.
    OutOfMemory(MemoryKill),
    /// The run was killed because parking it failed, or may have changed its result. The text says how.
    ParkingFailed(String),
    /// The worker failed for a reason of its own, which the text gives.
    Fault(String),
    /// The worker's disk was full.
    DiskFull {
        /// The worker's description of the full disk.
        reason: String,
        /// The cause of the full disk.
        cause: DiskCause,
    },
    /// The worker gave the run up because it is stopping.
    HandedBack,
}

/// The circumstances in which a run was stopped for memory.
#[derive(Debug, Clone, Copy)]
pub struct MemoryKill {
    /// This says whether the run had the worker to itself, which proves that it needs more than `budget`.
    pub alone: bool,
    /// The worker's budget when the run was stopped.
    pub budget: ByteSize,
    /// This says whether memory is only suspected to be the cause, because no counter confirms it.
    pub suspected: bool,
}

/// The reason why a run met a full disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskCause {
    /// The action filled the disk itself.
    Own,
    /// Something other than the action filled the disk.
    Other,
    /// Only the action's output says that the disk was full.
    Suspected,
}

/// The autoscaler's report on the workers that it can start for a pool.
#[derive(Debug, Clone, Default)]
pub struct ProvisioningOffer {
    /// The capacity of the largest worker that can be started now, or `None` if no worker can.
    pub max_capacity: Option<ByteSize>,
    /// This says whether an attempt has just failed for good, so that it is no use waiting for more than
    /// `max_capacity`.
    pub gave_up: bool,
    /// The pool's Slurm jobs and latest error, for the status and for messages.
    pub status: v1::SlurmStatus,
}

/// An instruction or a notice that the scheduler returns to its caller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// The caller must tell a worker to start a run.
    Start {
        /// The worker that runs the job.
        worker: WorkerId,
        /// The lease of the new run.
        lease: LeaseId,
        /// The job to run.
        job: JobId,
        /// The memory that is reserved for the run.
        reserved: ByteSize,
        /// This says whether the worker may park the run.
        may_park: bool,
    },
    /// A worker has parked a run.
    Parked {
        /// The job whose run is parked.
        job: JobId,
        /// The memory that the run had.
        size: ByteSize,
    },
    /// The caller must tell a worker to resume a run. The effect may be repeated, and the run may be running already.
    Resume {
        /// The worker that has the run.
        worker: WorkerId,
        /// The lease of the run.
        lease: LeaseId,
        /// The job of the run.
        job: JobId,
    },
    /// The caller must tell a worker to stop a run.
    Stop {
        /// The worker that has the run.
        worker: WorkerId,
        /// The lease of the run.
        lease: LeaseId,
    },
    /// The caller may have a worker fetch the inputs of a queued job, which is likely to start there.
    Prefetch {
        /// The worker that lacks the inputs.
        worker: WorkerId,
        /// The job that waits.
        job: JobId,
    },
    /// The caller must tell a worker to finish its runs and exit.
    Drain {
        /// The worker to drain.
        worker: WorkerId,
        /// How long the worker has to finish, if there is a limit.
        timeout: Option<Duration>,
    },
    /// A job has left its place in the queue.
    Waited {
        /// The job that waited.
        job: JobId,
        /// The time for which the job waited in that place.
        waits: WaitTimes,
    },
    /// A run was stopped for memory, so its action needs more than `peak`.
    Evicted {
        /// The job whose run was stopped.
        job: JobId,
        /// The most memory that the run used.
        peak: ByteSize,
    },
    /// A run ended without a result, and its job is queued again.
    Requeued {
        /// The job that is queued again.
        job: JobId,
        /// The reason, worded to complete the sentence "The run ...".
        why: String,
    },
    /// A job has left the scheduler. This effect comes exactly once for each job.
    Ended {
        /// The job that has ended.
        job: JobId,
        /// The way in which the job ended.
        ending: Ending,
    },
    /// The scheduler has removed a worker. The caller must close the worker's connection, if it has one.
    WorkerRemoved {
        /// The worker that was removed.
        worker: WorkerId,
    },
    /// The record of this pool has changed, and the caller should store it.
    PoolChanged(PoolName),
}

/// The way in which a job ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    /// The [`Event::Finished`] that is being handled carries the job's result.
    Completed,
    /// No run of the job will succeed. The text tells the user why, and what to do.
    Failed(String),
    /// No client wants the job any more.
    Abandoned,
}
