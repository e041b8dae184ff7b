//! This module holds the scheduler's state, and the basic changes that keep its parts consistent with each other.
//!
//! The modules that make decisions add their own `impl Scheduler` blocks.

pub mod absent_workers;
pub mod cached_inputs;
pub mod fairness;
pub mod groups;
pub mod job;
pub mod provisioning;
pub mod queue;
pub mod run;
pub mod worker;
pub mod worker_index;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use headroom_proto::{ByteSize, PoolName, v1};

use absent_workers::AbsentWorkers;
use cached_inputs::CachedInputs;
use fairness::Accounts;
use groups::Groups;
use job::{Job, JobState};
use provisioning::ProvisioningState;
use queue::Queue;
use worker::Worker;
use worker_index::WorkerIndex;

use crate::{
    events::{Effect, Ending, RunningLease},
    ids::{JobId, LeaseId, WorkerId},
    policy::Policy,
    pools::Pools,
    reasons::{FailureReason, RequeueReason},
    spec::{JobSpec, WorkerSpec},
    time::Time,
    wait_time::WaitTimes,
};

/// The number of backfill reservations that one dispatch may make.
pub const MAX_RESERVATIONS: usize = 16;
/// The number of jobs of one subqueue that one dispatch may skip, apart from those that reserve a worker.
pub const MAX_SKIPPED_JOBS: usize = 2;
/// How far into a subqueue a dispatch can look without starting anything. A job that is queued further back cannot
/// start, and so causes no dispatch.
const MAX_DISPATCH_DEPTH: usize = MAX_RESERVATIONS + MAX_SKIPPED_JOBS;

/// The state machine that assigns jobs to workers. The caller drives it through [`Scheduler::handle`].
pub struct Scheduler {
    pub(crate) policy: Policy,
    /// The configured and stored knowledge of each pool, which outlives the pool's workers.
    pub(crate) pools: Pools,
    pub(crate) pool_states: BTreeMap<PoolName, PoolState>,
    pub(crate) workers: BTreeMap<WorkerId, Worker>,
    pub(crate) absent_workers: AbsentWorkers,
    pub(crate) jobs: HashMap<JobId, Job>,
    pub(crate) groups: Groups,
    pub(crate) cached_inputs: CachedInputs,
    pub(crate) accounts: Accounts,
    /// The runs from before a restart whose workers have not reconnected yet.
    pub(crate) adopted_runs: BTreeMap<(WorkerId, JobId), RunningLease>,
    /// The time by which the workers of `adopted_runs` must reconnect.
    pub(crate) reconnect_deadline: Time,
    pub(crate) timers: BTreeSet<(Time, JobId, Timer)>,
    pub(crate) last_lease: LeaseId,
    /// The time at which the connected workers were last recorded in `pools`.
    pub(crate) pools_refreshed_at: Time,
    pub(crate) counts: v1::ActionCounts,

    // The remaining fields belong to the event that is being handled.
    pub(crate) now: Time,
    pub(crate) effects: Vec<Effect>,
    /// The pools in which a job may have become able to start.
    pub(crate) pools_to_dispatch: BTreeSet<PoolName>,
    /// The jobs that have opened a new subqueue, whose wait cause is not set yet.
    pub(crate) jobs_in_new_subqueues: Vec<JobId>,
}

/// The queued jobs and the connected workers of one pool.
#[derive(Default)]
pub struct PoolState {
    pub queue: Queue,
    pub worker_index: WorkerIndex,
    pub provisioning: ProvisioningState,
}

/// The change that is due to a job at a set time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The job has waited long enough to go ahead of newer ones.
    Age,
    /// The job has had no client for too long, and ends.
    Abandon,
}

impl Scheduler {
    /// Creates a scheduler with no jobs and no workers. `epoch` must differ from that of every earlier scheduler of
    /// this farm, since it keeps their leases apart.
    pub fn new(policy: Policy, pools: Pools, epoch: u64) -> Self {
        Self {
            policy,
            pools,
            pool_states: BTreeMap::new(),
            cached_inputs: CachedInputs::default(),
            workers: BTreeMap::new(),
            absent_workers: AbsentWorkers::default(),
            jobs: HashMap::new(),
            groups: Groups::default(),
            accounts: Accounts::default(),
            adopted_runs: BTreeMap::new(),
            reconnect_deadline: Time::default(),
            timers: BTreeSet::new(),
            last_lease: LeaseId { epoch, serial: 0 },
            pools_refreshed_at: Time::default(),
            counts: v1::ActionCounts::default(),
            now: Time::default(),
            effects: Vec::new(),
            pools_to_dispatch: BTreeSet::new(),
            jobs_in_new_subqueues: Vec::new(),
        }
    }

    /// Returns the settings by which the scheduler decides.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Returns the pools that the farm knows of.
    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// Returns the description of a worker, or `None` if the scheduler does not know the worker.
    pub fn worker(&self, id: WorkerId) -> Option<&WorkerSpec> {
        self.workers.get(&id).map(|worker| &worker.spec)
    }

    /// Returns the budget that a worker last reported, or `None` if the scheduler does not know the worker.
    pub fn budget_of(&self, id: WorkerId) -> Option<ByteSize> {
        self.workers.get(&id).map(|worker| worker.budget)
    }

    /// Returns the number of connected workers in `pool`.
    pub fn workers_in(&self, pool: &PoolName) -> u32 {
        self.workers_where(|worker| worker.connected && worker.spec.pool == *pool)
            .len()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    /// Returns the number of jobs that `user` has queued, in all pools.
    pub fn queued_by(&self, user: &str) -> usize {
        self.accounts.queued(user)
    }

    /// Returns the job that a lease runs, or `None` if the lease is stale.
    pub fn job_of(&self, worker: WorkerId, lease: LeaseId) -> Option<JobId> {
        Some(self.workers.get(&worker)?.run(lease)?.job)
    }

    /// Returns the worker and the lease of the run of `job`, if it is running on a worker that is not silent.
    pub fn answering_lease_of(&self, job: JobId) -> Option<(WorkerId, LeaseId)> {
        let job::JobState::Running { worker, lease } = self.jobs.get(&job)?.state else { return None };
        (!self.workers.get(&worker)?.is_silent(self.now)).then_some((worker, lease))
    }

    pub(crate) fn workers_where(&self, predicate: impl Fn(&Worker) -> bool) -> Vec<WorkerId> {
        self.workers.iter().filter(|(_, worker)| predicate(worker)).map(|(id, _)| *id).collect()
    }

    /// Returns the greatest budget among the connected workers that meet the constraints of `job`.
    pub(crate) fn max_budget_for(&self, job: &Job) -> Option<ByteSize> {
        self.pool_states.get(&job.spec.pool)?.worker_index.max_budget(&job.spec.constraints)
    }

    /// Returns the capacity of the largest worker that `job` can hope for, whether or not it is connected.
    pub(crate) fn max_capacity_for(&self, job: &Job) -> ByteSize {
        let known = self.pools.max_capacity(&job.spec.pool, &job.spec.constraints, self.now);
        known.max(self.max_budget_for(job)).unwrap_or_default()
    }

    /// Adds a job without queueing it.
    pub(crate) fn add_job(&mut self, id: JobId, spec: JobSpec, submitted: Time) -> &mut Job {
        let job = Job::new(spec, submitted);
        self.groups.add_job(job.spec.group);
        self.accounts.add_job(&job.spec.user);
        self.timers.insert((job.ages_at(), id, Timer::Age));
        self.jobs.entry(id).insert_entry(job).into_mut()
    }

    pub(crate) fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let queue = &mut self.pool_states.entry(job.spec.pool.clone()).or_default().queue;
        let subqueue_count = queue.subqueues.len();
        let (key, rank) = (job.subqueue_key(), job.rank(id, self.now));
        let entry = queue.push(key, rank, job.memory, job.unschedulable_since, self.now);
        self.jobs_in_new_subqueues.extend((queue.subqueues.len() > subqueue_count).then_some(id));
        if queue.is_among_first(MAX_DISPATCH_DEPTH, &entry) {
            self.pools_to_dispatch.insert(job.spec.pool.clone());
        }
        job.state = JobState::Queued(entry);
        self.accounts.update(&job.spec.user, |account| account.queued += 1);
    }

    /// Takes a job out of its queue. Returns false if the job was not queued.
    pub(crate) fn dequeue(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let JobState::Queued(entry) = &job.state else { return false };
        let queue = &mut self.pool_states.entry(job.spec.pool.clone()).or_default().queue;
        job.unschedulable_since =
            queue.subqueues.get(&entry.key).and_then(|subqueue| subqueue.unschedulable_since);
        let waits = queue.remove(entry, self.now);
        self.effects.extend((waits != WaitTimes::default()).then_some(Effect::Waited { job: id, waits }));
        job.state = JobState::Detached;
        self.accounts.update(&job.spec.user, |account| account.queued -= 1);
        // The job may have had a backfill reservation that kept other jobs from starting.
        self.pools_to_dispatch.insert(job.spec.pool.clone());
        true
    }

    /// Queues a job again after a run that gave no result.
    pub(crate) fn requeue(&mut self, id: JobId, reason: &RequeueReason) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.waiting_since = self.now;
            self.effects.push(Effect::Requeued { job: id, why: reason.to_string() });
            self.enqueue(id);
        }
    }

    /// Ends a job with a message for its client.
    pub(crate) fn fail_job(&mut self, id: JobId, reason: FailureReason) {
        if let Some(job) = self.jobs.get(&id) {
            self.end_job(id, job.failed_with(reason));
        }
    }

    /// Removes a job, and stops its run if it has one. No job leaves the scheduler in any other way.
    pub(crate) fn end_job(&mut self, id: JobId, ending: Ending) {
        self.dequeue(id);
        let Some(job) = self.jobs.remove(&id) else { return };
        match &job.state {
            &JobState::AwaitingWorker(worker) => _ = self.adopted_runs.remove(&(worker, id)),
            &JobState::Running { worker, lease } => {
                self.release_lease(worker, lease);
                self.effects.push(Effect::Stop { worker, lease });
            }
            JobState::Queued(_) | JobState::Detached => {}
        }
        self.timers.remove(&(job.ages_at(), id, Timer::Age));
        self.timers.remove(&(job.abandon_at.unwrap_or_default(), id, Timer::Abandon));
        self.groups.remove_job(job.spec.group);
        self.accounts.remove_job(&job.spec.user);
        *match ending {
            Ending::Completed => &mut self.counts.executed,
            Ending::Failed(_) => &mut self.counts.failed,
            Ending::Abandoned => &mut self.counts.cancelled,
        } += 1;
        self.effects.push(Effect::Ended { job: id, ending });
    }

    /// Applies `update` to a worker. Every change to a worker must go through here, which keeps the pool's
    /// [`WorkerIndex`] up to date.
    pub(crate) fn update_worker<T>(
        &mut self,
        id: WorkerId,
        update: impl FnOnce(&mut Worker) -> T,
    ) -> Option<T> {
        let worker = self.workers.get_mut(&id)?;
        let pool = self.pool_states.entry(worker.spec.pool.clone()).or_default();
        pool.worker_index.remove(id, worker);
        let result = update(worker);
        pool.worker_index.insert(id, worker);
        if !pool.queue.is_empty() || pool.worker_index.has_parked_runs() {
            self.pools_to_dispatch.insert(worker.spec.pool.clone());
        }
        Some(result)
    }

    /// Frees the resources of a lease. Returns its job, or `None` if the lease is stale.
    pub(crate) fn release_lease(&mut self, worker: WorkerId, lease: LeaseId) -> Option<JobId> {
        let id = self.update_worker(worker, |worker| worker.remove_run(lease))??.job;
        if let Some(job) = self.jobs.get_mut(&id) {
            job.state = JobState::Detached;
        }
        Some(id)
    }
}
