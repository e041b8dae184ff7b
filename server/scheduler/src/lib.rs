//! The scheduler: a state machine with no I/O, locks or clock. The server, the tests and the
//! simulator all drive it through [`Scheduler::handle`].

pub mod estimator;
mod events;
mod fairness;
mod full_disk;
mod hold;
mod inspection;
mod job;
mod membership;
mod placement;
mod pools;
mod queue;
mod recovery;
mod seats;
mod status;
mod stranded;
mod supply;
mod waiting;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use headroom_proto::{ByteSize, PoolName, v1};

pub use events::*;
pub use fairness::User;
use fairness::Users;
pub use inspection::HostFileChecker;
use job::{Groups, Job, Place};
pub use membership::RunningLease;
use placement::Fleet;
pub use pools::{Platform, PoolConfig, PoolRecord, Pools};
use queue::Queue;
use recovery::Setback;
pub use seats::Devices;
use supply::Supply;
pub use supply::{Demand, ProvisionedWorker, ProvisioningLimits, ProvisioningOffer, WorkerRequest};
pub use waiting::{WaitCause, Waits};
use worker::{Drain, Worker};

/// How long the scheduler waits for things, and how often it tries.
#[derive(Debug, Clone)]
pub struct Policy {
    /// A worker that is silent for this long loses its leases.
    pub worker_timeout: Duration,
    /// How long an action waits while no connected worker could run it.
    pub pool_wait: Duration,
    /// How long an action lives with no client waiting for it.
    pub abandon_after: Duration,
    /// How many runs of one action may be lost with their workers.
    pub max_lost_runs: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            worker_timeout: Duration::from_secs(15),
            pool_wait: Duration::from_mins(5),
            abandon_after: Duration::from_secs(30),
            max_lost_runs: 5,
        }
    }
}

/// How often the pools' record of their connected workers is renewed.
const POOL_RENEWAL: Duration = Duration::from_hours(1);

/// One pool's waiting actions and connected workers.
#[derive(Default)]
struct Pool {
    queue: Queue,
    fleet: Fleet,
    supply: Supply,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// The action has waited long enough to go ahead of newer ones.
    Age,
    Abandon,
}

pub struct Scheduler {
    policy: Policy,
    known: Pools,
    pools: BTreeMap<PoolName, Pool>,
    workers: BTreeMap<WorkerId, Worker>,
    jobs: HashMap<JobId, Job>,
    groups: Groups,
    users: Users,
    /// The runs from before a restart whose workers have yet to come back, and how long they have.
    awaited: BTreeMap<(WorkerId, JobId), RunningLease>,
    awaited_until: Time,
    timers: BTreeSet<(Time, JobId, Timer)>,
    last_lease: LeaseId,
    renewed: Time,
    counts: v1::ActionCounts,
    /// The rest belong to the event being handled.
    now: Time,
    effects: Vec<Effect>,
    /// Pools in which something may have become placeable.
    stirred: BTreeSet<PoolName>,
    /// Jobs that have begun a lane.
    pioneers: Vec<JobId>,
}

impl Scheduler {
    /// `epoch` must differ from that of every earlier scheduler of this farm.
    pub fn new(policy: Policy, known: Pools, epoch: u64) -> Self {
        Self {
            policy,
            known,
            pools: BTreeMap::new(),
            workers: BTreeMap::new(),
            jobs: HashMap::new(),
            groups: Groups::default(),
            users: Users::default(),
            awaited: BTreeMap::new(),
            awaited_until: Time::default(),
            timers: BTreeSet::new(),
            last_lease: LeaseId { epoch, serial: 0 },
            renewed: Time::default(),
            counts: v1::ActionCounts::default(),
            now: Time::default(),
            effects: Vec::new(),
            stirred: BTreeSet::new(),
            pioneers: Vec::new(),
        }
    }

    pub fn pools(&self) -> &Pools {
        &self.known
    }

    pub fn worker(&self, id: WorkerId) -> Option<&WorkerSpec> {
        self.workers.get(&id).map(|worker| &worker.spec)
    }

    pub fn budget_of(&self, id: WorkerId) -> Option<ByteSize> {
        self.workers.get(&id).map(|worker| worker.budget)
    }

    pub fn workers_in(&self, pool: &PoolName) -> u32 {
        self.workers_where(|worker| worker.connected && worker.spec.pool == *pool)
            .len()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    pub fn queued_by(&self, user: &str) -> usize {
        self.users.queued(user)
    }

    /// The job that a lease runs, unless the lease is stale.
    pub fn job_of(&self, worker: WorkerId, lease: LeaseId) -> Option<JobId> {
        self.workers.get(&worker)?.runs.iter().find(|run| run.lease == lease).map(|run| run.job)
    }

    /// Takes in what happened, and returns what must be done, in order.
    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.now = self.now.max(now);
        match event {
            Event::Submit { job, spec } => {
                self.add_job(job, spec, self.now);
                self.enqueue(job);
            }
            Event::Adopt { job, spec, run } => self.adopt(job, spec, run),
            Event::Watched { job, watched } => self.set_watched(job, watched),
            Event::Reprioritize { job, priority, user } => self.reprioritize(job, priority, user),
            Event::Joined { worker, spec, budget, leases } => self.join(worker, spec, budget, &leases),
            Event::Disconnected { worker } => {
                _ = self.change_worker(worker, |worker| worker.connected = false);
            }
            Event::Drain { worker, timeout } => self.drain(worker, timeout),
            Event::Draining { worker } => {
                _ = self.change_worker(worker, |worker| _ = worker.drain.get_or_insert(Drain::Own));
            }
            Event::Left { worker } => self.remove_worker(worker, None),
            Event::Heartbeat { worker, budget, leases } => self.heartbeat(worker, budget, &leases),
            Event::Finished { worker, lease, peak, outcome } => self.finished(worker, lease, peak, outcome),
            Event::Offered { pool, offer } => self.offered(&pool, offer),
            Event::Tick => self.tick(),
        }
        while let Some(pool) = self.stirred.pop_first() {
            self.dispatch(&pool);
        }
        self.start_stopwatches();
        std::mem::take(&mut self.effects)
    }

    fn add_job(&mut self, id: JobId, spec: JobSpec, submitted: Time) -> &mut Job {
        let job = Job::new(spec, submitted);
        self.groups.join(job.spec.group);
        self.users.join(&job.spec.user);
        self.timers.insert((job.ages_at(), id, Timer::Age));
        self.jobs.entry(id).insert_entry(job).into_mut()
    }

    fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let queue = &mut self.pools.entry(job.spec.pool.clone()).or_default().queue;
        let lanes = queue.lanes.len();
        let ticket = queue.push(id, job, self.now);
        self.pioneers.extend((queue.lanes.len() > lanes).then_some(id));
        if queue.is_within(placement::LANE_DEPTH, &ticket) {
            self.stirred.insert(job.spec.pool.clone());
        }
        job.place = Place::Queued(ticket);
        self.users.change(&job.spec.user, |account| account.queued += 1);
    }

    /// Says whether it was in the queue.
    fn dequeue(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let Place::Queued(ticket) = &job.place else { return false };
        let queue = &mut self.pools.entry(job.spec.pool.clone()).or_default().queue;
        job.stranded_since = queue.lanes.get(&ticket.lane).and_then(|lane| lane.stranded_since);
        let waits = queue.remove(ticket, self.now);
        self.effects.extend((waits != Waits::default()).then_some(Effect::Waited { job: id, waits }));
        job.place = Place::Nowhere;
        self.users.change(&job.spec.user, |account| account.queued -= 1);
        // It may have been holding a worker.
        self.stirred.insert(job.spec.pool.clone());
        true
    }

    /// A waiting job goes to whichever of its users has fewer waiting, so that no one is held up by
    /// wanting what is deep in another's queue.
    fn reprioritize(&mut self, id: JobId, priority: i32, user: User) {
        let was_queued = self.dequeue(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.spec.priority = job.spec.priority.min(priority);
        if was_queued {
            if self.users.queued(&user.name) < self.users.queued(&job.spec.user.name) {
                self.users.join(&user);
                self.users.leave(&std::mem::replace(&mut job.spec.user, user));
            }
            self.enqueue(id);
        }
    }

    fn set_watched(&mut self, id: JobId, watched: bool) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(at) = job.abandon_at.take() {
            self.timers.remove(&(at, id, Timer::Abandon));
        }
        if !watched {
            let at = self.now + self.policy.abandon_after;
            job.abandon_at = Some(at);
            self.timers.insert((at, id, Timer::Abandon));
        }
    }

    /// The only way in which a job leaves the scheduler.
    fn end(&mut self, id: JobId, ending: Ending) {
        self.dequeue(id);
        let Some(job) = self.jobs.remove(&id) else { return };
        match &job.place {
            &Place::Awaited(worker) => _ = self.awaited.remove(&(worker, id)),
            &Place::Running { worker, lease } => {
                self.release(worker, lease);
                self.effects.push(Effect::Stop { worker, lease });
            }
            Place::Queued(_) | Place::Nowhere => {}
        }
        self.timers.remove(&(job.ages_at(), id, Timer::Age));
        self.timers.remove(&(job.abandon_at.unwrap_or_default(), id, Timer::Abandon));
        self.groups.leave(job.spec.group);
        self.users.leave(&job.spec.user);
        *match ending {
            Ending::Answered => &mut self.counts.executed,
            Ending::Failed(_) => &mut self.counts.failed,
            Ending::Abandoned => &mut self.counts.cancelled,
        } += 1;
        self.effects.push(Effect::Ended { job: id, ending });
    }

    /// Every change to a worker goes through here, which keeps its pool's index true.
    fn change_worker<T>(&mut self, id: WorkerId, change: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        let worker = self.workers.get_mut(&id)?;
        let pool = self.pools.entry(worker.spec.pool.clone()).or_default();
        pool.fleet.remove(id, worker);
        let result = change(worker);
        pool.fleet.insert(id, worker);
        if !pool.queue.is_empty() {
            self.stirred.insert(worker.spec.pool.clone());
        }
        Some(result)
    }

    /// Frees a lease's reservation. Returns its job, unless the lease is stale.
    fn release(&mut self, worker: WorkerId, lease: LeaseId) -> Option<JobId> {
        let id = self.change_worker(worker, |worker| worker.take(lease))??.job;
        if let Some(job) = self.jobs.get_mut(&id) {
            job.place = Place::Nowhere;
        }
        Some(id)
    }

    fn heartbeat(&mut self, id: WorkerId, budget: ByteSize, leases: &[LeaseUsage]) {
        let now = self.now;
        let measured = self.change_worker(id, |worker| {
            worker.heard(budget, now);
            leases.iter().filter_map(|usage| Some((worker.measure(usage)?, usage))).collect::<Vec<_>>()
        });
        for (job, usage) in measured.unwrap_or_default() {
            self.grew(job, usage.peak);
        }
    }

    fn finished(&mut self, worker: WorkerId, lease: LeaseId, peak: ByteSize, outcome: Outcome) {
        let now = self.now;
        let Some(job) = self.job_of(worker, lease) else { return };
        match outcome {
            Outcome::Answered => {
                self.change_worker(worker, Worker::succeeded);
                if let Some(id) = self.release(worker, lease) {
                    self.groups.note_finished(self.jobs.get(&id).and_then(|job| job.spec.group), peak);
                    self.end(id, Ending::Answered);
                }
            }
            Outcome::OutOfMemory(kill) => self.set_back(worker, lease, Setback::OutOfMemory { peak, kill }),
            Outcome::HandedBack => self.set_back(worker, lease, Setback::HandedBack),
            Outcome::DiskFull { reason, cause } => self.met_full_disk(worker, lease, &reason, cause),
            Outcome::Fault(reason) => {
                self.change_worker(worker, |worker| worker.faulted(job, &reason, now));
                self.set_back(worker, lease, Setback::Lost(reason));
            }
        }
    }

    fn tick(&mut self) {
        let now = self.now;
        while let Some(&(at, id, timer)) = self.timers.first()
            && at <= now
        {
            self.timers.pop_first();
            match timer {
                Timer::Age if self.dequeue(id) => self.enqueue(id),
                Timer::Age => {}
                Timer::Abandon => self.end(id, Ending::Abandoned),
            }
        }

        let timeout = self.policy.worker_timeout;
        let silent = self.workers_where(|worker| worker.last_heard + timeout <= now);
        for id in silent {
            self.remove_worker(
                id,
                Some(&format!("the worker was silent for {}", humantime::format_duration(timeout))),
            );
        }
        for id in
            self.workers_where(|worker| worker.quarantine.as_ref().is_some_and(|(until, _)| *until <= now))
        {
            self.change_worker(id, |worker| worker.quarantine = None);
        }
        self.give_up_on_absent_workers();
        self.fail_stranded();
        self.time_waits();

        if self.renewed + POOL_RENEWAL <= now {
            self.renewed = now;
            let mut changed = BTreeSet::new();
            for worker in self.workers.values() {
                self.known.note(&worker.spec, now);
                changed.insert(worker.spec.pool.clone());
            }
            self.effects.extend(changed.into_iter().map(Effect::PoolChanged));
        }
    }

    fn workers_where(&self, wanted: impl Fn(&Worker) -> bool) -> Vec<WorkerId> {
        self.workers.iter().filter(|(_, worker)| wanted(worker)).map(|(id, _)| *id).collect()
    }
}

#[cfg(test)]
mod tests;
