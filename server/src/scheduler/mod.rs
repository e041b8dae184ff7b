//! The scheduler: a state machine with no I/O, locks or clock. The server, the tests and the
//! simulator all drive it through [`Scheduler::handle`].

mod events;
mod hold;
mod job;
mod placement;
mod pools;
mod queue;
mod recovery;
mod seats;
mod status;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use headroom_proto::{ByteSize, PoolName, v1};

pub use events::*;
use job::{Groups, Job, Place};
use placement::Fleet;
pub use pools::{Platform, PoolConfig, PoolRecord, Pools};
use queue::Queue;
use recovery::Setback;
pub use seats::Devices;
use worker::Worker;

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
    timers: BTreeSet<(Time, JobId, Timer)>,
    last_lease: LeaseId,
    renewed: Time,
    counts: v1::ActionCounts,
    /// These three belong to the event being handled.
    now: Time,
    effects: Vec<Effect>,
    /// Pools in which something may have become placeable.
    stirred: BTreeSet<PoolName>,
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
            timers: BTreeSet::new(),
            last_lease: LeaseId { epoch, serial: 0 },
            renewed: Time::default(),
            counts: v1::ActionCounts::default(),
            now: Time::default(),
            effects: Vec::new(),
            stirred: BTreeSet::new(),
        }
    }

    pub fn pools(&self) -> &Pools {
        &self.known
    }

    pub fn worker(&self, id: WorkerId) -> Option<&WorkerSpec> {
        self.workers.get(&id).map(|worker| &worker.spec)
    }

    pub fn workers_in(&self, pool: &PoolName) -> u32 {
        self.workers_where(|worker| worker.connected && worker.spec.pool == *pool)
            .len()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    /// The job that a lease runs, unless the lease is stale.
    pub fn job_of(&self, worker: WorkerId, lease: LeaseId) -> Option<JobId> {
        self.workers.get(&worker)?.runs.iter().find(|run| run.lease == lease).map(|run| run.job)
    }

    /// Takes in what happened, and returns what must be done, in order.
    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.now = self.now.max(now);
        match event {
            Event::Submit { job, spec } => self.submit(job, spec),
            Event::Watched { job, watched } => self.set_watched(job, watched),
            Event::Hurry { job, priority } => {
                self.rerank(job, |job| job.spec.priority = job.spec.priority.min(priority));
            }
            Event::Joined { worker, spec, budget, leases } => self.join(worker, spec, budget, &leases),
            Event::Disconnected { worker } => {
                _ = self.change_worker(worker, |worker| worker.connected = false);
            }
            Event::Left { worker } => self.remove_worker(worker, None),
            Event::Heartbeat { worker, budget, leases } => self.heartbeat(worker, budget, &leases),
            Event::Finished { worker, lease, peak, outcome } => self.finished(worker, lease, peak, outcome),
            Event::Tick => self.tick(),
        }
        while let Some(pool) = self.stirred.pop_first() {
            self.dispatch(&pool);
        }
        std::mem::take(&mut self.effects)
    }

    fn submit(&mut self, id: JobId, spec: JobSpec) {
        let job = Job::new(spec, self.now);
        self.groups.join(job.spec.group);
        self.timers.insert((job.ages_at(), id, Timer::Age));
        self.jobs.insert(id, job);
        self.enqueue(id);
    }

    fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let ticket = self.pools.entry(job.spec.pool.clone()).or_default().queue.push(id, job, self.now);
        job.place = Place::Queued(ticket);
        self.stirred.insert(job.spec.pool.clone());
    }

    /// Changes what decides a job's place in the queue.
    fn rerank(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        change(job);
        if let (Place::Queued(ticket), Some(pool)) = (&job.place, self.pools.get_mut(&job.spec.pool)) {
            pool.queue.remove(ticket);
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
        let Some(job) = self.jobs.remove(&id) else { return };
        match &job.place {
            Place::Queued(ticket) => {
                self.pools.entry(job.spec.pool.clone()).or_default().queue.remove(ticket);
                // It may have been holding a worker.
                self.stirred.insert(job.spec.pool.clone());
            }
            &Place::Running { worker, lease } => {
                self.release(worker, lease);
                self.effects.push(Effect::Stop { worker, lease });
            }
            Place::Nowhere => {}
        }
        self.timers.remove(&(job.ages_at(), id, Timer::Age));
        self.timers.remove(&(job.abandon_at.unwrap_or_default(), id, Timer::Abandon));
        self.groups.leave(job.spec.group);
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

    fn join(&mut self, id: WorkerId, spec: WorkerSpec, budget: ByteSize, held: &[LeaseId]) {
        let now = self.now;
        // Several workers on one host have one name by default. Only a departed one is replaced.
        self.known.forget_worker(&spec);
        let namesakes = self.workers.values().filter(|other| other.connected && other.spec.name == spec.name);
        for spec in namesakes.map(|other| &other.spec).chain([&spec]) {
            self.known.note(spec, now);
        }
        self.effects.push(Effect::PoolChanged(spec.pool.clone()));
        let worker = self.workers.entry(id).or_insert_with(|| Worker::new(spec));
        let granted: Vec<_> = worker.runs.iter().map(|run| run.lease).collect();
        self.change_worker(id, |worker| {
            worker.connected = true;
            worker.heard(budget, now);
        });
        for &lease in held.iter().filter(|lease| !granted.contains(lease)) {
            self.effects.push(Effect::Stop { worker: id, lease });
        }
        for &lease in granted.iter().filter(|lease| !held.contains(lease)) {
            self.set_back(
                id,
                lease,
                Setback::Lost("the connection broke before the worker received it".into()),
            );
        }
    }

    /// `fault` says why its runs are lost. With none, the worker handed them back.
    fn remove_worker(&mut self, id: WorkerId, fault: Option<&str>) {
        let leases = self.change_worker(id, |worker| {
            worker.connected = false;
            worker.runs.iter().map(|run| run.lease).collect::<Vec<_>>()
        });
        let Some(leases) = leases else { return };
        for lease in leases {
            self.set_back(id, lease, fault.map_or(Setback::HandedBack, |fault| Setback::Lost(fault.into())));
        }
        self.workers.remove(&id);
        self.effects.push(Effect::Forget { worker: id });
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
                Timer::Age => self.rerank(id, |_| ()),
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
        self.fail_stranded();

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
