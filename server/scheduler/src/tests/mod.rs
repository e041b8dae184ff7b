//! These tests drive the scheduler with a farm of imaginary workers. Sizes are in MiB.

mod fairness;
mod invariants;
mod locality;
mod parking;
mod placement;
mod provisioning;
mod restart;
mod retry;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{ByteSize, PoolName, v1};

use super::*;

/// A scheduler, and the state that its effects have produced.
struct TestFarm {
    scheduler: Scheduler,
    now: Time,
    labels: Vec<Arc<str>>,
    /// The budget of each worker that is alive.
    budgets: BTreeMap<WorkerId, ByteSize>,
    running: BTreeMap<JobId, (WorkerId, LeaseId)>,
    /// The number of times that each run has been parked.
    parks: BTreeMap<LeaseId, u32>,
    parked: BTreeSet<JobId>,
    endings: BTreeMap<JobId, Ending>,
}

/// Returns a job that has never run, so its memory is a guess and its duration is unknown.
fn guessed_job(label: &str, memory: u64) -> JobSpec {
    JobSpec {
        label: label.into(),
        pool: PoolName::default(),
        constraints: Arc::default(),
        user: User::default(),
        priority: 0,
        declared_memory: ByteSize::ZERO,
        devices: Devices::default(),
        estimate: Estimate::guess(ByteSize::mib(memory)),
        group: None,
        is_parkable: true,
        large_inputs: Box::default(),
    }
}

/// Returns a job whose memory and duration come from an earlier run.
fn measured_job(label: &str, memory: u64, seconds: u64) -> JobSpec {
    let mut spec = guessed_job(label, memory);
    spec.estimate.duration = Some(Duration::from_secs(seconds));
    spec.estimate.measured = true;
    spec
}

fn user(name: &str, weight: u32) -> User {
    User { name: name.into(), weight }
}

fn worker_spec(number: u128, capacity: u64, slots: u32) -> WorkerSpec {
    WorkerSpec {
        name: format!("node{number}"),
        pool: PoolName::default(),
        platform: Platform::default(),
        slots,
        capacity: ByteSize::mib(capacity),
        ..WorkerSpec::default()
    }
}

impl TestFarm {
    /// Creates a farm from the capacity and the slots of each worker. The workers are numbered from 0.
    fn new(workers: &[(u64, u32)]) -> Self {
        let mut farm = Self {
            scheduler: Scheduler::new(Policy::default(), Pools::new(Vec::new(), Vec::new()), 1),
            now: Time::default(),
            labels: Vec::new(),
            budgets: BTreeMap::new(),
            running: BTreeMap::new(),
            parks: BTreeMap::new(),
            parked: BTreeSet::new(),
            endings: BTreeMap::new(),
        };
        for (number, &(capacity, slots)) in (0..).zip(workers) {
            farm.join(number, capacity, slots);
        }
        farm
    }

    /// Handles `event`, and checks that no job runs twice at once or does anything after its end.
    fn handle(&mut self, event: Event) -> Vec<Effect> {
        let effects = self.scheduler.handle(event, self.now);
        for effect in &effects {
            match effect {
                &Effect::Start { worker, lease, job, .. } => {
                    assert!(!self.endings.contains_key(&job));
                    assert_eq!(self.running.insert(job, (worker, lease)), None);
                }
                Effect::Requeued { job, .. } => assert!(self.running.remove(job).is_some()),
                Effect::Ended { job, ending } => {
                    self.running.remove(job);
                    assert_eq!(self.endings.insert(*job, ending.clone()), None);
                }
                Effect::Parked { job, .. } => _ = self.parked.insert(*job),
                Effect::Resume { job, .. } => _ = self.parked.remove(job),
                Effect::WorkerRemoved { worker } => _ = self.budgets.remove(worker),
                _ => {}
            }
        }
        self.parked
            .retain(|job| self.running.get(job).is_some_and(|(_, lease)| self.parks.contains_key(lease)));
        effects
    }

    fn join(&mut self, number: u128, capacity: u64, slots: u32) {
        let (worker, spec) = (WorkerId(number), worker_spec(number, capacity, slots));
        self.budgets.insert(worker, spec.capacity);
        self.handle(Event::Joined { worker, budget: spec.capacity, spec, leases: Vec::new() });
    }

    fn submit(&mut self, spec: JobSpec) -> JobId {
        let job = JobId(self.labels.len() as u64);
        self.labels.push(spec.label.clone());
        self.handle(Event::Submit { job, spec });
        job
    }

    /// Lets time pass, with heartbeats from the workers that are alive.
    fn advance(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            for (worker, budget) in self.budgets.clone() {
                self.handle(Event::Heartbeat { worker, budget, leases: Vec::new() });
            }
            self.handle(Event::Tick);
        }
    }

    fn grow(&mut self, job: JobId, usage: u64) {
        let ((worker, lease), usage) = (self.running[&job], ByteSize::mib(usage));
        let leases = vec![LeaseUsage { lease, usage, peak: usage, parks: 0, parked: None }];
        self.handle(Event::Heartbeat { worker, budget: self.budgets[&worker], leases });
    }

    /// Reports, as its worker would, that `job` was parked at `size`.
    fn park(&mut self, job: JobId, size: u64) {
        let ((worker, lease), size) = (self.running[&job], ByteSize::mib(size));
        let parks = *self.parks.entry(lease).and_modify(|parks| *parks += 1).or_insert(1);
        let leases =
            vec![LeaseUsage { lease, usage: ByteSize::mib(1), peak: size, parks, parked: Some(size) }];
        self.handle(Event::Heartbeat { worker, budget: self.budgets[&worker], leases });
    }

    fn report(&mut self, job: JobId, peak: u64, outcome: Outcome) {
        let (worker, lease) = self.running[&job];
        self.handle(Event::Finished { worker, lease, peak: ByteSize::mib(peak), outcome });
    }

    fn finish(&mut self, job: JobId) {
        self.report(job, 1, Outcome::Completed);
    }

    /// Reports, as its worker would, that `job` was stopped for memory at `peak`.
    fn evict(&mut self, job: JobId, peak: u64) {
        let worker = self.running[&job].0;
        let alone = self.running.values().filter(|(other, _)| *other == worker).count() == 1;
        let kill = MemoryKill { alone, budget: self.budgets[&worker], suspected: false };
        self.report(job, peak, Outcome::OutOfMemory(kill));
    }

    /// Lists the running jobs as "label@worker", in the order of submission.
    fn placements(&self) -> String {
        let name = |(job, (worker, _)): (&JobId, &(WorkerId, _))| {
            format!("{}@{}", self.labels[usize::try_from(job.0).unwrap()], worker.0)
        };
        self.running.iter().map(name).collect::<Vec<_>>().join(" ")
    }

    fn reserved(&self, job: JobId) -> u64 {
        let runs = &self.scheduler.workers[&self.running[&job].0].runs;
        runs.iter().find(|run| run.job == job).unwrap().reserved.0 >> 20
    }

    fn failure(&self, job: JobId) -> &str {
        match self.endings.get(&job) {
            Some(Ending::Failed(message)) => message,
            other => panic!("{other:?}"),
        }
    }
}
