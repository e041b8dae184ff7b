//! This module runs a build on simulated hosts in steps of time, and tells a [`Strategy`] what real workers would.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName};
use headroom_scheduler::{
    Effect, Ending, Event, JobId, LeaseId, LeaseUsage, MemoryKill, Outcome, Platform, Time, WorkerId,
    WorkerSpec,
};
use headroom_worker::governor::RunningAction;

use crate::{
    client::Client,
    trace::{Action, Trace},
};

const STEP: Duration = Duration::from_millis(100);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// The time after which a build is taken to be stuck.
const MAX_BUILD_TIME: Duration = Duration::from_hours(200);

#[derive(Debug, Clone, Copy)]
pub struct Host {
    pub memory: ByteSize,
    pub cores: u32,
}

/// A way of scheduling a farm: Headroom, or one of the baselines.
pub trait Strategy {
    /// Submits `action` as `job`, and returns the effects.
    fn submit(&mut self, job: JobId, action: &Action, now: Time) -> Vec<Effect>;
    /// Handles an event from a host or the clock, and returns the effects.
    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect>;
    /// Returns the indices of the actions in `running` that are killed on a host with `budget`.
    fn victims(&self, budget: ByteSize, running: &[RunningAction]) -> Vec<usize>;
    /// Records that a run of `action` reached `peak`, and either finished or was stopped there.
    fn learn(&mut self, action: &Action, peak: ByteSize, finished: bool);
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub makespan: Duration,
    pub useful_cpu: Duration,
    pub wasted_cpu: Duration,
    /// The number of runs that were stopped.
    pub kills: u32,
    /// The number of actions for which the client got an error.
    pub failures: u32,
}

struct Run<'a> {
    lease: LeaseId,
    action: &'a Action,
    started: Time,
    usage: ByteSize,
}

struct Simulation<'a> {
    hosts: Vec<(Host, Vec<Run<'a>>)>,
    client: Client<'a>,
    strategy: &'a mut dyn Strategy,
    now: Time,
    totals: Totals,
}

/// Runs the build of `trace` on `hosts` to its end.
pub fn build(trace: &Trace, hosts: &[Host], strategy: &mut dyn Strategy) -> anyhow::Result<Totals> {
    let mut simulation = Simulation {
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
        simulation.send_event(Event::Joined {
            worker: worker_id(index),
            spec,
            budget: host.memory,
            leases: Vec::new(),
        });
    }
    while !simulation.client.is_done() {
        anyhow::ensure!(simulation.now.0 < MAX_BUILD_TIME, "the build does not end");
        simulation.step();
    }
    Ok(Totals { makespan: simulation.now.0, ..simulation.totals })
}

impl<'a> Simulation<'a> {
    fn step(&mut self) {
        while let Some((job, action)) = self.client.submit() {
            let effects = self.strategy.submit(job, action, self.now);
            self.apply_effects(effects);
        }
        self.now = self.now + STEP;
        let is_heartbeat_due = self.now.0.as_millis().is_multiple_of(HEARTBEAT_INTERVAL.as_millis());
        for run in self.hosts.iter_mut().flat_map(|(_, runs)| runs) {
            run.usage = run.action.usage_at(self.now.since(run.started));
        }
        for host in 0..self.hosts.len() {
            let ended = self.take_ended_runs(host);
            // A worker sends its usage before each report too.
            if is_heartbeat_due || !ended.is_empty() {
                let (Host { memory, .. }, runs) = &self.hosts[host];
                let usage = |run: &Run| LeaseUsage { lease: run.lease, usage: run.usage, peak: run.usage };
                let leases = runs.iter().map(usage).collect();
                self.send_event(Event::Heartbeat { worker: worker_id(host), budget: *memory, leases });
            }
            for (run, outcome) in ended {
                self.record_run(&run, matches!(outcome, Outcome::Completed));
                self.send_event(Event::Finished {
                    worker: worker_id(host),
                    lease: run.lease,
                    peak: run.usage,
                    outcome,
                });
            }
        }
        if is_heartbeat_due {
            self.send_event(Event::Tick);
        }
    }

    fn record_run(&mut self, run: &Run, finished: bool) {
        let cpu = self.now.since(run.started);
        if finished {
            self.totals.useful_cpu += cpu;
            self.strategy.learn(run.action, run.usage, true);
        } else {
            self.totals.wasted_cpu += cpu;
            self.totals.kills += 1;
        }
    }

    fn send_event(&mut self, event: Event) {
        let effects = self.strategy.handle(event, self.now);
        self.apply_effects(effects);
    }

    fn apply_effects(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Start { worker, lease, job, .. } => {
                    let action = self.client.action(job);
                    let run = Run { lease, action, started: self.now, usage: ByteSize::ZERO };
                    self.hosts[host_index(worker)].1.push(run);
                }
                Effect::Stop { worker, lease } => {
                    let runs = &mut self.hosts[host_index(worker)].1;
                    if let Some(position) = runs.iter().position(|run| run.lease == lease) {
                        let run = runs.remove(position);
                        self.record_run(&run, false);
                    }
                }
                Effect::Evicted { job, peak } => self.strategy.learn(self.client.action(job), peak, false),
                Effect::Ended { job, ending } => {
                    self.totals.failures += u32::from(ending != Ending::Completed);
                    self.client.record_end(job);
                }
                _ => {}
            }
        }
    }

    /// Removes and returns the runs on `host` that are killed now, and then those that have finished.
    fn take_ended_runs(&mut self, host: usize) -> Vec<(Run<'a>, Outcome)> {
        let (now, (Host { memory, .. }, runs)) = (self.now, &mut self.hosts[host]);
        let contender = |run: &Run| {
            let age = now.since(run.started);
            RunningAction { usage: run.usage, cpu: age, age }
        };
        let mut victims = self.strategy.victims(*memory, &runs.iter().map(contender).collect::<Vec<_>>());
        victims.sort_unstable();
        let kill =
            Outcome::OutOfMemory(MemoryKill { alone: runs.len() == 1, budget: *memory, suspected: false });
        let mut ended: Vec<_> =
            victims.into_iter().rev().map(|victim| (runs.remove(victim), kill.clone())).collect();
        let finished = runs.extract_if(.., |run| now.since(run.started) >= run.action.duration);
        ended.extend(finished.map(|run| (run, Outcome::Completed)));
        ended
    }
}

fn worker_id(host: usize) -> WorkerId {
    WorkerId(host as u128)
}

fn host_index(worker: WorkerId) -> usize {
    worker.0.try_into().unwrap_or(usize::MAX)
}
