//! This module defines what the caller tells the scheduler about a job and about a worker.

use std::{sync::Arc, time::Duration};

use headroom_proto::{
    ByteSize, PoolName,
    platform::{Constraints, Facts, Identity},
    v1,
};

use crate::{ids::GroupId, resources::Devices};

/// The description of a job.
#[derive(Debug, Clone)]
pub struct JobSpec {
    /// The name of the action in messages.
    pub label: Arc<str>,
    /// The pool that runs the job.
    pub pool: PoolName,
    /// The facts that a worker must have to run the job.
    pub constraints: Arc<Constraints>,
    /// The user whose fair share the job counts against.
    pub user: User,
    /// The job's priority among the jobs of its user. A lower value runs sooner.
    pub priority: i32,
    /// The minimum memory to run the job with, as the action's `memory` property gives it.
    pub declared_memory: ByteSize,
    /// The devices that the job leases.
    pub devices: Devices,
    /// The resources that the job is expected to use.
    pub estimate: Estimate,
    /// The group of the job's target, if the target is known.
    pub group: Option<GroupId>,
    /// This says whether a run of the job may be parked. A test has deadlines of its own, and a device has state.
    pub is_parkable: bool,
    /// The job's largest inputs, the largest first.
    pub large_inputs: Box<[LargeInput]>,
}

/// An input file or directory that takes a worker some time to fetch.
#[derive(Debug, Clone, Copy)]
pub struct LargeInput {
    /// The start of the input's hash.
    pub id: u64,
    /// The size of the input.
    pub size: ByteSize,
}

/// The resources that an action is expected to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Estimate {
    /// The expected peak of memory.
    pub memory: ByteSize,
    /// The memory to expect instead if the action can be parked, so that a guess that is too low costs little.
    pub bold_memory: ByteSize,
    /// The expected wall time, if an earlier run shows it.
    pub duration: Option<Duration>,
    /// The time that the longest chain of actions that needs this action's outputs is expected to take.
    pub downstream: Duration,
    /// The number of cores that the action is expected to keep busy.
    pub cpus: u32,
    /// This says whether `memory` comes from finished runs of this very file, rather than from a guess.
    pub measured: bool,
}

impl Estimate {
    /// Returns the estimate for an action of one core, of which nothing is known but a guess at its `memory`.
    pub fn guess(memory: ByteSize) -> Self {
        Self {
            memory,
            bold_memory: memory,
            duration: None,
            downstream: Duration::ZERO,
            cpus: 1,
            measured: false,
        }
    }
}

/// The user for whom an action runs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    /// The name that identifies the user.
    pub name: Arc<str>,
    /// The user's weight in fair sharing. While both have actions waiting, a user of weight 2 gets twice as much as a
    /// user of weight 1.
    pub weight: u32,
}

impl Default for User {
    fn default() -> Self {
        Self { name: Arc::default(), weight: 1 }
    }
}

/// The description that a worker gives of itself when it joins.
#[derive(Debug, Clone, Default)]
pub struct WorkerSpec {
    /// The name of the worker in messages. Several workers may have the same name.
    pub name: String,
    /// The pool that the worker joins.
    pub pool: PoolName,
    /// The worker's facts and tools.
    pub platform: Platform,
    /// The number of single-core actions that the worker can run at once.
    pub slots: u32,
    /// The most memory that the worker can give to actions.
    pub capacity: ByteSize,
    /// The name of the mechanism with which the worker measures and limits memory.
    pub memory_backend: String,
    /// The name of the sandbox in which the worker runs actions.
    pub sandbox: String,
    /// This says whether the worker can check the host files that a cached result depends on.
    pub checks_host_files: bool,
    /// This says whether the worker can park runs.
    pub can_park: bool,
    /// The ids of the large inputs that the worker has when it joins.
    pub cached_inputs: Vec<u64>,
    /// The Slurm job in which the worker runs, or an empty string if there is none.
    pub slurm_job: String,
    /// The time that the worker has left when it joins, if it has a time limit.
    pub time_left: Option<Duration>,
}

/// The facts and tools of one worker. A `Platform` is cheap to clone.
#[derive(Debug, Clone, Default)]
pub struct Platform {
    /// The facts against which an action's constraints are matched.
    pub facts: Arc<Facts>,
    /// The compilers and other tools that the worker has.
    pub toolset: Arc<v1::Toolset>,
    /// The hash of the facts and tools that all workers of a pool must have in common.
    pub fingerprint: Arc<str>,
}

impl Platform {
    /// Creates a platform, and computes its fingerprint.
    pub fn new(facts: Arc<Facts>, toolset: Arc<v1::Toolset>) -> Self {
        Self { fingerprint: Identity::of(&facts, &toolset).fingerprint().into(), facts, toolset }
    }

    pub(crate) fn differences_from(&self, expected: &Self) -> Vec<String> {
        Identity::of(&self.facts, &self.toolset)
            .differences_from(&Identity::of(&expected.facts, &expected.toolset))
    }
}
