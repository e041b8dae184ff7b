//! This module runs a build on simulated hosts in steps of time, and tells a [`Strategy`] what real workers would.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName};
use headroom_scheduler::{
    Effect, Ending, Event, JobId, Outcome, Platform, Time, WorkerId, WorkerSpec, estimator::FileId,
};
use headroom_worker::governor::{Decision, RunningAction};

use crate::{
    client::Client,
    host::{Host, Run, govern},
    trace::{Action, Trace},
};

const STEP: Duration = Duration::from_millis(100);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// The time after which a build is taken to be stuck.
const MAX_BUILD_TIME: Duration = Duration::from_hours(200);

/// A way of scheduling a farm: Headroom, or one of the baselines.
pub trait Strategy {
    /// Submits `action` as `job`, and returns the effects.
    fn submit(&mut self, job: JobId, action: &Action, now: Time) -> Vec<Effect>;
    /// Handles an event from a host or the clock, and returns the effects.
    fn handle(&mut self, event: Event, now: Time) -> Vec<Effect>;
    /// Returns what a host with `budget` does to which of the actions in `running`.
    fn govern(&self, budget: ByteSize, running: &[RunningAction]) -> Vec<(usize, Decision)>;
    /// Records that `action` has made `output` from `inputs`.
    fn learn_dependencies(&mut self, _action: &Action, _inputs: &[FileId], _output: FileId) {}
    /// Records that a run of `action` reached `peak`, and either finished or was stopped there.
    fn learn(&mut self, action: &Action, peak: ByteSize, finished: bool);
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub makespan: Duration,
    pub useful_cpu: Duration,
    pub wasted_cpu: Duration,
    /// The CPU time that went to parking and resuming runs.
    pub parking_cpu: Duration,
    /// The number of times that runs were parked.
    pub parks: u32,
    /// The number of runs that were killed.
    pub kills: u32,
    /// The number of actions for which the client got an error.
    pub failures: u32,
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
            can_park: true,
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

impl Simulation<'_> {
    fn step(&mut self) {
        while let Some((job, action)) = self.client.submit() {
            let effects = self.strategy.submit(job, action, self.now);
            self.apply_effects(effects);
        }
        self.now = self.now + STEP;
        let is_heartbeat_due = self.now.0.as_millis().is_multiple_of(HEARTBEAT_INTERVAL.as_millis());
        for run in self.hosts.iter_mut().flat_map(|(_, runs)| runs) {
            run.advance(STEP);
        }
        for host in 0..self.hosts.len() {
            let (spec, runs) = &mut self.hosts[host];
            let ended = govern(*spec, runs, |running| self.strategy.govern(spec.memory, running));
            // A worker sends its usage before each report too.
            if is_heartbeat_due || !ended.is_empty() {
                let (Host { memory, .. }, runs) = &self.hosts[host];
                let leases = runs.iter().map(Run::usage).collect();
                self.send_event(Event::Heartbeat { worker: worker_id(host), budget: *memory, leases });
            }
            for (run, outcome) in ended {
                self.record_run(&run, matches!(outcome, Outcome::Completed));
                self.send_event(Event::Finished {
                    worker: worker_id(host),
                    lease: run.lease,
                    peak: run.size,
                    outcome,
                });
            }
        }
        if is_heartbeat_due {
            self.send_event(Event::Tick);
        }
    }

    fn record_run(&mut self, run: &Run, finished: bool) {
        let cpu = run.progress;
        self.totals.parking_cpu += run.parking_time;
        self.totals.parks += run.parks;
        if finished {
            self.totals.useful_cpu += cpu;
            self.strategy.learn(run.action, run.size, true);
            let (inputs, output) = self.client.files(run.job);
            self.strategy.learn_dependencies(run.action, &inputs, output);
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
                Effect::Start { worker, lease, job, may_park, .. } => {
                    self.hosts[host_index(worker)].1.push(Run::new(
                        lease,
                        job,
                        self.client.action(job),
                        may_park,
                    ));
                }
                Effect::Resume { worker, lease, .. } => {
                    for run in self.hosts[host_index(worker)].1.iter_mut().filter(|run| run.lease == lease) {
                        run.is_resume_wanted = true;
                    }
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
}

fn worker_id(host: usize) -> WorkerId {
    WorkerId(host as u128)
}

fn host_index(worker: WorkerId) -> usize {
    worker.0.try_into().unwrap_or(usize::MAX)
}
