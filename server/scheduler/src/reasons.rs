//! This module lists the reasons for the scheduler's decisions, with the figures that a user needs to understand them.
//!
//! The code that decides returns these values and builds no sentences. `messages.rs` words them, and they become
//! strings where they leave the crate.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use globset::GlobMatcher;
use headroom_proto::{
    ByteSize, PoolName,
    platform::{Constraints, Facts, Requirements},
    v1,
};

use crate::resources::Devices;

/// The reason why a job is queued again. Each `worker` is the name of the worker that had the run.
pub enum RequeueReason {
    /// The run was stopped for memory, and is not known to have had the worker to itself.
    OutOfMemory { worker: String, peak: ByteSize },
    /// The run was stopped for memory with the worker to itself, so it needs more than `budget`.
    OutOfMemoryAlone { worker: String, peak: ByteSize, budget: ByteSize },
    /// The scheduler stopped the run, to start it again on a larger worker.
    MovedToLargerWorker { worker: String, peak: ByteSize },
    /// The scheduler stopped the parked run, since a new run on another worker would end sooner.
    MovedWhileParked { worker: String, peak: ByteSize },
    /// The worker killed the run because parking it failed, as `report` says.
    ParkingFailed { worker: String, peak: ByteSize, report: String },
    /// The run was lost for a reason other than memory.
    Lost { worker: String, cause: LossCause },
    /// The worker stopped on purpose, and gave the run up.
    HandedBack { worker: String },
    /// The run is from before a server restart, and its worker did not reconnect.
    WorkerAbsentAfterRestart,
}

/// The reason why a run was lost.
#[derive(Clone)]
pub enum LossCause {
    /// The worker reported a fault or a full disk, in these words.
    Reported(String),
    /// The worker was silent for this long.
    WorkerTimedOut(Duration),
    /// The worker reconnected without the lease.
    LeaseNotDelivered,
    /// The worker's connection broke, and a new worker has joined under its name.
    WorkerRestarted,
}

/// How a worker was lost, and what became of its jobs.
pub struct LossReport {
    /// The worker's connection was still open, as it is when the worker is frozen or its host has lost the network.
    pub was_connected: bool,
    pub timeout: Duration,
    pub requeued: usize,
    pub failed: usize,
}

/// The reason why a job fails for good. Each `worker` is the name of the worker that had the last run, and each
/// `max_capacity` is that of the pool's largest worker, connected or not.
pub enum FailureReason {
    /// The job ran out of memory with the pool's largest worker to itself.
    TooLargeForPool { worker: String, peak: ByteSize, max_capacity: ByteSize },
    /// The job was stopped for memory too often.
    TooManyEvictions { evictions: u32, worker: String, peak: ByteSize, max_capacity: ByteSize },
    /// Too many runs of the job were lost.
    TooManyLostRuns { lost_runs: u32, worker: String, cause: LossCause },
    /// The job filled a disk itself too often. `report` is the worker's description of the disk.
    FilledDisk { times: u32, worker: String, report: String },
    /// The job found the disk full on every worker that could run it, too often.
    AllDisksFull { worker: String, report: String },
    /// The job needs more time than any Slurm job of the pool has.
    ExceedsSlurmTimeLimit { time_needed: Duration },
    /// Slurm did not start a worker for the job in time.
    ProvisioningTimedOut { waited: Duration, slurm: Option<v1::SlurmStatus> },
    /// The autoscaler has given up starting a worker that is large enough.
    ProvisioningFailed { slurm: Option<v1::SlurmStatus> },
    /// No worker that meets the job's constraints connected. `known_facts` serves to suggest a spelling.
    NoWorker { waited: Duration, constraints: Arc<Constraints>, known_facts: BTreeSet<String> },
    /// Every worker that is large enough would reach its time limit before the job ends.
    NoWorkerWithEnoughTime { waited: Duration, time_needed: Duration },
    /// The job ran out of memory with a worker to itself, and no worker has had a large enough budget since.
    NoLargerWorker {
        waited: Duration,
        worker: String,
        peak: ByteSize,
        max_budget: ByteSize,
        max_capacity: ByteSize,
    },
    /// The job declares more memory than the budget of any connected worker.
    DeclaredMemoryUnavailable { waited: Duration, declared: ByteSize, max_budget: ByteSize },
}

/// The reason why a queued job has not started. Each `worker` is a worker's name.
pub enum WaitReason<'a> {
    /// No connected worker meets the job's constraints.
    NoWorker { constraints: &'a Constraints },
    /// No connected worker will do, but Slurm can start one that has `memory`.
    Provisioning { memory: ByteSize, slurm: Option<&'a v1::SlurmStatus> },
    /// The connected workers would reach their time limits before the job ends.
    NoWorkerWithEnoughTime { time_needed: Duration },
    /// The connected workers are all draining or quarantined.
    NoActiveWorker,
    /// The job must have more memory than the greatest budget.
    ExceedsMaxBudget { min_memory: ByteSize, max_budget: ByteSize },
    /// No worker has these devices free.
    DevicesBusy(Devices),
    /// No worker has this many slots free.
    SlotsBusy(u32),
    /// The workers with a budget of `min_budget` are busy, and the best worker with a free slot has only `budget`.
    LargeWorkersBusy { min_budget: ByteSize, worker: &'a str, budget: ByteSize },
    /// The job must have a worker to itself, and no worker is empty.
    NoEmptyWorker,
    /// Of the workers with a free slot, `worker` has the most memory available, which is too little.
    NotEnoughMemory { needed: ByteSize, worker: &'a str, available: ByteSize, budget: ByteSize },
    /// The job fits on `worker`, but would delay a job that is ahead of it and has reserved that worker.
    WorkerReserved { worker: &'a str },
}

/// The full answer to the question why a job waits.
pub struct WaitReport<'a> {
    pub pool: &'a PoolName,
    pub reason: WaitReason<'a>,
    /// The time until the job fails, which applies only while the job is unschedulable.
    pub fails_in: Duration,
    /// The number of jobs of the same user that are ahead in the queue.
    pub own_jobs_ahead: usize,
    /// The number of jobs that other users have in the queue.
    pub other_users_jobs: usize,
}

/// The reason why no pool can be chosen for an action.
pub enum ResolveError<'a> {
    /// The action declares more memory than the largest worker of its pool has.
    DeclaredMemoryTooLarge { declared: ByteSize, pool: &'a PoolName, max_capacity: ByteSize },
    /// No pool has what the action asks for. `known_facts` serves to suggest a spelling.
    NoMatch { wanted: &'a Requirements, pools: Vec<PoolSummary<'a>>, known_facts: BTreeSet<String> },
    /// Several pools have what the action asks for, and none of them takes precedence.
    Ambiguous { wanted: &'a Requirements, pools: Vec<&'a PoolName> },
    /// The client was set up when the pool had another fingerprint.
    StaleFingerprint { pool: &'a PoolName },
}

/// The facts and images that a pool offers, for comparison with what an action asks for.
pub struct PoolSummary<'a> {
    pub name: &'a PoolName,
    /// The facts of each type of worker in the pool.
    pub facts: Vec<&'a Facts>,
    pub images: &'a [GlobMatcher],
}

/// The reason why a worker may not join its pool. Each `worker` is the worker's name.
pub enum AdmissionError<'a> {
    /// The worker would create a new pool, and the farm has `max` pools already.
    TooManyPools { max: usize },
    /// The config declares the fact `name=value` for the pool, and the worker has `actual` instead.
    MissingDeclaredFact {
        worker: &'a str,
        pool: &'a PoolName,
        name: &'a str,
        value: &'a str,
        actual: Option<&'a str>,
    },
    /// The worker's fingerprint is not the pool's.
    FingerprintMismatch {
        worker: &'a str,
        pool: &'a PoolName,
        fingerprint: &'a str,
        differences: Vec<String>,
    },
}

/// The reason why an operator's command on pools or workers is refused.
pub enum CommandError {
    /// The farm has no pool of this name.
    UnknownPool { pool: PoolName, known: Vec<PoolName> },
    /// The pool has refused no worker, or none with `fingerprint`, so there is no fingerprint to accept.
    NoRefusedWorker { pool: PoolName, fingerprint: Option<String> },
    /// The pool has refused several fingerprints, and the operator named none.
    SeveralRefusedWorkers { pool: PoolName },
    /// The pool cannot be forgotten while it has workers.
    PoolHasWorkers { pool: PoolName },
    /// The selected pools have no worker of this name.
    UnknownWorker { name: String, known: Vec<String> },
    /// The selected pools have no workers at all.
    NoWorkers,
}

/// The source of the memory in an estimate.
#[derive(Clone, Copy)]
pub enum EstimateBasis {
    LastPeak,
    LastPeakWithOtherFlags,
    ConfigRule,
    SameSource,
    OtherInstance,
    Builtin,
    TargetPercentile,
    ToolPercentile,
    Default,
    UnfinishedRun,
    Minimum,
}
