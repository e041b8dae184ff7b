//! Takes one sample of the running actions, and carries out the governor's decisions. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, v1};
use tokio::sync::watch;

use super::{
    capacity::HostMemory,
    controller::{ProcessController, Usage},
    governor::{self, Decision, Phase, RunningAction},
    parker::ParkingSite,
    parking::Parking,
};
use crate::sys::processes::{OomRank, field};

pub const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The share of the budget above which a shortage of memory is a likely cause of failure.
const NEAR_BUDGET_PERCENT: u64 = 80;
/// The time after which a worker that has only parked actions resumes one unasked, as when the server is down.
const MAX_IDLE_WHILE_PARKED: Duration = Duration::from_secs(5);

/// The monitor's measurements of one run.
#[derive(Debug, Clone, Default)]
pub struct MemoryReport {
    pub peak: ByteSize,
    /// The kill to report, if the governor or parking killed the action, or the kernel counted an OOM kill in it.
    pub killed: Option<v1::OutOfMemory>,
    /// The kill to report if the action's output shows signs of a shortage that nothing counted.
    pub suspected_oom: v1::OutOfMemory,
    /// This says whether the worker was near its budget at some time during the run.
    pub was_near_budget: bool,
    /// This says whether the kernel counts OOM kills for this action alone.
    pub has_oom_counter: bool,
    /// This says whether the OOM killer killed some process during the run, with nothing to say whose it was. This is
    /// `None` if the kernel does not count even that.
    pub unattributed_kill: Option<bool>,
    /// The time for which the action was frozen.
    pub frozen_time: Duration,
}

pub struct WatchedAction {
    lease: v1::LeaseId,
    controller: Box<dyn ProcessController>,
    started: Instant,
    /// The memory that counts against the budget.
    usage: Usage,
    peak: ByteSize,
    parking: Parking,
    killed: Option<v1::OutOfMemory>,
    was_near_budget: bool,
    is_protected: bool,
    host_oom_kills: Option<u64>,
}

impl WatchedAction {
    /// Returns the state of an action that is about to start, and a receiver of whether the action is frozen.
    pub fn new(
        lease: v1::LeaseId,
        controller: Box<dyn ProcessController>,
        site: Option<ParkingSite>,
    ) -> (Self, watch::Receiver<bool>) {
        let (parking, is_frozen) = Parking::new(site);
        let watched = Self {
            lease,
            host_oom_kills: controller.was_oom_killed().map_or_else(host_oom_kills, |_| None),
            controller,
            started: Instant::now(),
            usage: Usage::default(),
            peak: ByteSize::ZERO,
            parking,
            killed: None,
            was_near_budget: false,
            is_protected: false,
        };
        (watched, is_frozen)
    }

    /// Sums up a run that has ended. `kernel_kill` describes a kill by the kernel, in case there was one.
    pub fn into_report(mut self, kernel_kill: v1::OutOfMemory) -> MemoryReport {
        self.parking.finish();
        let counted = self.controller.was_oom_killed();
        let killed = self.killed.or((counted == Some(true)).then(|| kernel_kill.clone()));
        MemoryReport {
            peak: self.peak,
            killed: killed.or(self.parking.failure.map(parking_failure)),
            suspected_oom: v1::OutOfMemory { suspected: true, ..kernel_kill },
            was_near_budget: self.was_near_budget,
            has_oom_counter: counted.is_some(),
            unattributed_kill: counted
                .map(|_| false)
                .or_else(|| Some(host_oom_kills()? > self.host_oom_kills?)),
            frozen_time: self.parking.frozen_time,
        }
    }

    fn measure(&mut self, exact: bool) {
        let usage = self.controller.memory_usage(exact);
        self.parking.update(usage.total());
        self.usage = self.parking.charged(usage);
        if let Some(reason) = self.parking.failure.take_if(|_| self.killed.is_none()) {
            // Processes that were not frozen, or not yet, must not outlive the others.
            self.controller.kill();
            self.killed = Some(parking_failure(reason));
        }
    }

    /// Describes the action to the governor. Its CPU time is slow to read, and is left out unless it is `detailed`.
    fn describe(&self, detailed: bool) -> RunningAction {
        let (phase, usage) = (self.parking.phase, self.usage.total());
        RunningAction {
            usage: if phase == Phase::Resuming { usage.max(self.parking.size) } else { usage },
            cpu: if detailed { self.controller.cpu_time() } else { Duration::ZERO },
            age: self.started.elapsed(),
            phase,
            is_parkable: self.parking.is_allowed(),
        }
    }

    fn apply(&mut self, decision: Decision, budget: ByteSize) {
        match decision {
            Decision::Kill { alone } => {
                let parking_failure = self.parking.refusal.clone().filter(|_| !alone).unwrap_or_default();
                self.kill(v1::OutOfMemory {
                    alone,
                    budget_bytes: budget.0,
                    suspected: false,
                    parking_failure,
                });
            }
            Decision::Pause => self.parking.pause(self.usage.total(), self.controller.duplicate()),
            Decision::Park => {
                self.parking.pause(self.usage.total(), self.controller.duplicate());
                self.parking.park();
            }
            Decision::Unpause => self.parking.resume(),
        }
    }

    fn kill(&mut self, kill: v1::OutOfMemory) {
        // An action that has just ended by itself keeps its result.
        if self.controller.kill() {
            self.killed = Some(kill);
        }
    }
}

/// The running actions of a worker, by slot, and the memory that they may have.
pub struct WatchedActions {
    host: HostMemory,
    budget: ByteSize,
    by_slot: BTreeMap<usize, WatchedAction>,
    /// The time at which the kernel was last told which action to spare.
    ranked_at: Instant,
    /// The last time at which some action was not parked.
    active_at: Instant,
}

impl WatchedActions {
    pub fn new(host: HostMemory, budget: ByteSize) -> Self {
        Self { host, budget, by_slot: BTreeMap::new(), ranked_at: Instant::now(), active_at: Instant::now() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_slot.is_empty()
    }

    pub fn insert(&mut self, slot: usize, action: WatchedAction) {
        self.by_slot.insert(slot, action);
    }

    /// Removes an action. Returns it, and the description to use if the kernel has killed it.
    pub fn remove(&mut self, slot: usize) -> Option<(WatchedAction, v1::OutOfMemory)> {
        let kill = self.describe_kernel_kill(slot);
        Some((self.by_slot.remove(&slot)?, kill))
    }

    pub fn heartbeat(&self) -> v1::Heartbeat {
        let leases = self.by_slot.values().map(|run| v1::LeaseUsage {
            lease: Some(run.lease),
            usage_bytes: run.usage.total().0,
            peak_bytes: run.peak.0,
            parks: run.parking.parks,
            parked_bytes: (run.parking.phase == Phase::Parked).then_some(run.parking.size.0),
        });
        v1::Heartbeat { budget_bytes: self.budget.0, leases: leases.collect(), draining: false }
    }

    /// Measures every action, and parks, resumes or kills some if need be. Returns the time until the next sample.
    pub fn sample(&mut self, resume_orders: &[v1::LeaseId]) -> Duration {
        self.measure(false);
        // An action that lost a process to the OOM killer can give no sound result, so the rest of it is killed too.
        let oom_killed = self.not_killed().filter(|(_, run)| run.controller.was_oom_killed() == Some(true));
        for (slot, kill) in
            oom_killed.map(|(slot, _)| (*slot, self.describe_kernel_kill(*slot))).collect::<Vec<_>>()
        {
            self.by_slot.entry(slot).and_modify(|run| run.kill(kill));
        }

        let detailed = governor::needs_victim(self.budget, &self.describe(false));
        if detailed {
            self.measure(true);
        }
        let (budget, slots) = (self.budget, self.not_killed().map(|(slot, _)| *slot).collect::<Vec<_>>());
        let actions = self.describe(detailed);
        let (total, count) = (actions.iter().map(|action| action.usage).sum(), actions.len());
        for run in self.by_slot.values_mut() {
            run.peak = run.peak.max(run.usage.total());
            run.was_near_budget |= total > budget.percent(NEAR_BUDGET_PERCENT);
            run.parking.is_resume_wanted |=
                run.parking.phase == Phase::Parked && resume_orders.contains(&run.lease);
        }
        for (index, decision) in governor::decide(budget, self.host.capacity, &actions) {
            self.by_slot.entry(slots[index]).and_modify(|run| run.apply(decision, budget));
        }
        // An action can pass the capacity before it has stopped, and could then never be resumed.
        let is_too_large = |run: &&mut WatchedAction| {
            matches!(run.parking.phase, Phase::Parking | Phase::Parked)
                && run.parking.size > self.host.capacity
        };
        for run in self.by_slot.values_mut().filter(is_too_large).filter(|run| run.killed.is_none()) {
            run.apply(Decision::Kill { alone: true }, budget);
        }
        self.resume_one();
        if count > 1 && self.ranked_at.elapsed() >= IDLE_SAMPLE_INTERVAL {
            self.update_oom_ranks();
        }
        if self.is_empty() { IDLE_SAMPLE_INTERVAL } else { governor::next_sample_delay(budget, total, count) }
    }

    fn measure(&mut self, exact: bool) {
        self.by_slot.values_mut().for_each(|run| run.measure(exact));
        self.budget = self.host.budget(self.by_slot.values().map(|run| run.usage.resident).sum());
    }

    fn describe(&self, detailed: bool) -> Vec<RunningAction> {
        self.not_killed().map(|(_, run)| run.describe(detailed)).collect()
    }

    /// Resumes the action that has been parked longest, among those that are wanted and fit.
    fn resume_one(&mut self) {
        if self.by_slot.values().any(|run| run.parking.phase != Phase::Parked) {
            self.active_at = Instant::now();
        }
        let (actions, is_idle) = (self.describe(false), self.active_at.elapsed() >= MAX_IDLE_WHILE_PARKED);
        let is_due = |run: &&mut WatchedAction| {
            (run.killed.is_none() && run.parking.phase == Phase::Parked)
                && (run.parking.is_resume_wanted || is_idle)
                && governor::can_resume(self.budget, run.parking.size, &actions)
        };
        if let Some(run) = self.by_slot.values_mut().filter(is_due).min_by_key(|run| run.parking.since) {
            run.parking.resume();
        }
    }

    /// Tells the OOM killer to spare the action with the most CPU time, as the governor does. Otherwise, when memory
    /// grows faster than the governor can react, the kernel kills the largest process, usually the long compile.
    fn update_oom_ranks(&mut self) {
        self.ranked_at = Instant::now();
        let unparked = self.not_killed().filter(|(_, run)| run.parking.phase != Phase::Parked);
        let protected_slot = unparked.max_by_key(|(_, run)| run.controller.cpu_time()).map(|(slot, _)| *slot);
        for (slot, run) in &mut self.by_slot {
            // Killing a parked action would free nothing.
            let should_protect = protected_slot == Some(*slot) || run.parking.phase == Phase::Parked;
            if should_protect || run.is_protected {
                run.controller.set_oom_rank(if should_protect { OomRank::Last } else { OomRank::First });
                run.is_protected = should_protect;
            }
        }
    }

    /// Lists the actions that have not been killed. The others' memory is being freed.
    fn not_killed(&self) -> impl Iterator<Item = (&usize, &WatchedAction)> {
        self.by_slot.iter().filter(|(_, run)| run.killed.is_none())
    }

    /// Describes a kill in `slot` that was not the governor's. The kill proves the budget too small only if the action
    /// had come near it and nothing else ran.
    fn describe_kernel_kill(&self, slot: usize) -> v1::OutOfMemory {
        let is_near = |run: &WatchedAction| run.peak > self.budget.percent(NEAR_BUDGET_PERCENT);
        let alone = self.by_slot.len() == 1 && self.by_slot.get(&slot).is_some_and(is_near);
        v1::OutOfMemory { alone, budget_bytes: self.budget.0, ..Default::default() }
    }
}

/// Describes a kill that parking caused, for `reason`.
pub fn parking_failure(reason: String) -> v1::OutOfMemory {
    v1::OutOfMemory { parking_failure: reason, ..Default::default() }
}

fn host_oom_kills() -> Option<u64> {
    field(&fs::read_to_string("/proc/vmstat").ok()?, "oom_kill")
}
