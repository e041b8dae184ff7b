//! Hosts that run a build in steps of time, and tell a [`Strategy`] what real workers would.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName};
use headroom_scheduler::{
    Effect, Ending, Event, JobId, LeaseId, LeaseUsage, MemoryKill, Outcome, Platform, Time, WorkerId,
    WorkerSpec,
};
use headroom_worker::internals::governor::Contender;

use crate::{
    client::Client,
    trace::{Action, Trace},
};

const STEP: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A build that takes longer is stuck.
const MAX_BUILD: Duration = Duration::from_hours(200);

#[derive(Debug, Clone, Copy)]
pub struct Host {
    pub memory: ByteSize,
    pub cores: u32,
}

/// A way of running a farm.
pub trait Strategy {
    fn submit(&mut self, job: JobId, action: &Action, now: Time) -> Vec<Effect>;
    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect>;
    /// Which of a host's actions are killed, if any.
    fn victims(&self, budget: ByteSize, running: &[Contender]) -> Vec<usize>;
    /// A run of `action` has finished, or else was stopped at `peak`.
    fn learn(&mut self, action: &Action, peak: ByteSize, finished: bool);
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub makespan: Duration,
    pub useful_cpu: Duration,
    pub wasted_cpu: Duration,
    /// Runs that were stopped.
    pub kills: u32,
    /// Actions for which the client got an error.
    pub failures: u32,
}

struct Run<'a> {
    lease: LeaseId,
    action: &'a Action,
    started: Time,
    usage: ByteSize,
}

struct World<'a> {
    hosts: Vec<(Host, Vec<Run<'a>>)>,
    client: Client<'a>,
    strategy: &'a mut dyn Strategy,
    now: Time,
    totals: Totals,
}

pub fn build(trace: &Trace, hosts: &[Host], strategy: &mut dyn Strategy) -> anyhow::Result<Totals> {
    let mut world = World {
        hosts: hosts.iter().map(|host| (*host, Vec::new())).collect(),
        client: Client::new(trace),
        strategy,
        now: Time::default(),
        totals: Totals::default(),
    };
    for (index, host) in hosts.iter().enumerate() {
        let spec = WorkerSpec {
            name: format!("host{index}"),
            pool: PoolName::default(),
            platform: Platform::default(),
            slots: host.cores,
            capacity: host.memory,
            ..WorkerSpec::default()
        };
        world.tell(Event::Joined { worker: id(index), spec, budget: host.memory, leases: Vec::new() });
    }
    while !world.client.is_done() {
        anyhow::ensure!(world.now.0 < MAX_BUILD, "the build does not end");
        world.step();
    }
    Ok(Totals { makespan: world.now.0, ..world.totals })
}

impl<'a> World<'a> {
    fn step(&mut self) {
        while let Some((job, action)) = self.client.submit() {
            let effects = self.strategy.submit(job, action, self.now);
            self.carry_out(effects);
        }
        self.now = self.now + STEP;
        let beats = self.now.0.as_millis().is_multiple_of(HEARTBEAT.as_millis());
        for run in self.hosts.iter_mut().flat_map(|(_, runs)| runs) {
            run.usage = run.action.usage_at(self.now.since(run.started));
        }
        for host in 0..self.hosts.len() {
            let ended = self.ended_on(host);
            // A worker sends its usage before each report too.
            if beats || !ended.is_empty() {
                let (Host { memory, .. }, runs) = &self.hosts[host];
                let usage = |run: &Run| LeaseUsage { lease: run.lease, usage: run.usage, peak: run.usage };
                let leases = runs.iter().map(usage).collect();
                self.tell(Event::Heartbeat { worker: id(host), budget: *memory, leases });
            }
            for (run, outcome) in ended {
                self.account(&run, matches!(outcome, Outcome::Answered));
                self.tell(Event::Finished { worker: id(host), lease: run.lease, peak: run.usage, outcome });
            }
        }
        if beats {
            self.tell(Event::Tick);
        }
    }

    fn account(&mut self, run: &Run, finished: bool) {
        let cpu = self.now.since(run.started);
        if finished {
            self.totals.useful_cpu += cpu;
            self.strategy.learn(run.action, run.usage, true);
        } else {
            self.totals.wasted_cpu += cpu;
            self.totals.kills += 1;
        }
    }

    fn tell(&mut self, event: Event) {
        let effects = self.strategy.handle(event, self.now);
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Start { worker, lease, job, .. } => {
                    let action = self.client.action(job);
                    let run = Run { lease, action, started: self.now, usage: ByteSize::ZERO };
                    self.hosts[index(worker)].1.push(run);
                }
                Effect::Stop { worker, lease } => {
                    let runs = &mut self.hosts[index(worker)].1;
                    if let Some(place) = runs.iter().position(|run| run.lease == lease) {
                        let run = runs.remove(place);
                        self.account(&run, false);
                    }
                }
                Effect::Outgrew { job, peak } => self.strategy.learn(self.client.action(job), peak, false),
                Effect::Ended { job, ending } => {
                    self.totals.failures += u32::from(ending != Ending::Answered);
                    self.client.ended(job);
                }
                _ => {}
            }
        }
    }

    /// Takes out the runs that are killed now, and then those that have had their time.
    fn ended_on(&mut self, host: usize) -> Vec<(Run<'a>, Outcome)> {
        let (now, (Host { memory, .. }, runs)) = (self.now, &mut self.hosts[host]);
        let contender = |run: &Run| {
            let age = now.since(run.started);
            Contender { usage: run.usage, cpu: age, age }
        };
        let mut victims = self.strategy.victims(*memory, &runs.iter().map(contender).collect::<Vec<_>>());
        victims.sort_unstable();
        let kill =
            Outcome::OutOfMemory(MemoryKill { alone: runs.len() == 1, budget: *memory, suspected: false });
        let mut ended: Vec<_> =
            victims.into_iter().rev().map(|index| (runs.remove(index), kill.clone())).collect();
        let finished = runs.extract_if(.., |run| now.since(run.started) >= run.action.duration);
        ended.extend(finished.map(|run| (run, Outcome::Answered)));
        ended
    }
}

fn id(index: usize) -> WorkerId {
    WorkerId(index as u128)
}

pub fn index(worker: WorkerId) -> usize {
    worker.0.try_into().unwrap_or(usize::MAX)
}
