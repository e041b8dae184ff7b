//! Runs the thread that samples every running action and carries out the governor's evictions.

use std::{
    collections::BTreeMap,
    fs, io,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, Invalid, invalid, v1};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::{
    BackendChoice,
    capacity::HostMemory,
    cgroup::{Cgroup, CgroupTree, Version},
    cgroup_controller::CgroupController,
    controller::{ProcessController, Usage},
    governor::{self, RunningAction},
    proc_controller::ProcController,
};
use crate::sys::processes::{OomRank, field};

const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The share of the budget above which a shortage of memory is a likely cause of failure.
const NEAR_BUDGET_PERCENT: u64 = 80;

/// An action that is about to start.
pub struct NewAction {
    pub lease: v1::LeaseId,
    pub slot: usize,
    pub helper: u32,
    /// The paths where the action writes, if those are on tmpfs.
    pub tmpfs_paths: Vec<PathBuf>,
}

/// The monitor's measurements of one run.
#[derive(Debug, Clone, Copy)]
pub struct MemoryReport {
    pub peak: ByteSize,
    /// The kill to report, if the governor evicted the action or the kernel counted an OOM kill in it.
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
}

pub struct Monitor {
    shared: Arc<Shared>,
    thread: Option<thread::JoinHandle<()>>,
    groups: Option<CgroupTree>,
    capacity: ByteSize,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
    latest: watch::Sender<v1::Heartbeat>,
}

struct State {
    host: HostMemory,
    budget: ByteSize,
    /// The running actions, by slot.
    watched: BTreeMap<usize, WatchedAction>,
    /// The time at which the kernel was last told which action to spare.
    ranked_at: Instant,
    /// This says whether the last sample found no action, so that the next is some way off.
    is_idle: bool,
    stopping: bool,
}

struct WatchedAction {
    lease: v1::LeaseId,
    controller: Box<dyn ProcessController>,
    started: Instant,
    usage: Usage,
    peak: ByteSize,
    killed: Option<v1::OutOfMemory>,
    was_near_budget: bool,
    is_protected: bool,
    host_oom_kills: Option<u64>,
}

impl Monitor {
    /// Chooses a backend and finds the capacity. This blocks.
    pub fn start(choice: BackendChoice, configured: Option<ByteSize>) -> Result<Self, Invalid> {
        let own = Cgroup::own_and_ancestors();
        let mut host = HostMemory::detect(configured, own.clone());
        let (capacity, budget) = (host.capacity, host.budget(ByteSize::ZERO));
        // The kernel's limit is above the capacity, so that the governor acts first. The slack is for page tables, and
        // the page cache that compilers run from.
        let hard_limit = capacity.percent(101) + ByteSize::mib(64);
        let create = |wanted: Option<Version>| {
            let own = own.first().filter(|own| wanted.is_none_or(|version| version == own.version));
            CgroupTree::create(
                own.ok_or_else(|| io::Error::other("this host has no such memory cgroups"))?.clone(),
                hard_limit,
            )
        };
        let groups = match choice {
            BackendChoice::Proc => None,
            BackendChoice::Auto => create(None).inspect_err(|error| tracing::debug!("cannot use cgroups: {error}")).ok(),
            BackendChoice::Cgroup(version) => Some(create(Some(version)).map_err(|error| {
                invalid!("cannot use that --memory-backend: {error}. Start the worker alone in a cgroup delegated to it, or use auto or proc")
            })?),
        };
        let source = host.source;
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                host,
                budget,
                watched: BTreeMap::new(),
                ranked_at: Instant::now(),
                is_idle: false,
                stopping: false,
            }),
            wake: Condvar::new(),
            latest: watch::Sender::new(v1::Heartbeat { budget_bytes: budget.0, ..Default::default() }),
        });
        let for_thread = shared.clone();
        let thread =
            thread::Builder::new().name("governor".into()).spawn(move || for_thread.run_sample_loop());
        let thread = Some(thread.map_err(|error| invalid!("cannot start a thread: {error}"))?);
        let monitor = Self { shared, thread, groups, capacity };
        tracing::info!("actions may use {capacity} ({source}), measured through {}", monitor.backend());
        Ok(monitor)
    }

    pub fn capacity(&self) -> ByteSize {
        self.capacity
    }

    pub fn backend(&self) -> &'static str {
        match self.groups.as_ref().map(CgroupTree::version) {
            Some(Version::V2) => "cgroup2",
            Some(Version::V1) => "cgroup1",
            None => "proc",
        }
    }

    /// Returns the directory of the cgroup that holds all those that the worker has made.
    pub fn top_cgroup_dir(&self) -> Option<PathBuf> {
        self.groups.as_ref().map(|groups| groups.top().into())
    }

    /// Returns the directory of a slot's cgroup, if the backend uses cgroups.
    pub fn slot_cgroup_dir(&self, slot: usize) -> Option<PathBuf> {
        self.groups.as_ref().map(|groups| groups.slot(slot).path)
    }

    /// Returns the backend's controller for the processes beneath `helper`, which is the helper of `slot`.
    pub fn controller(&self, slot: usize, helper: u32) -> Box<dyn ProcessController> {
        match &self.groups {
            Some(groups) => Box::new(CgroupController::new(groups.slot(slot), helper)),
            None => Box::new(ProcController::new(helper)),
        }
    }

    /// Subscribes to the latest sample. It is marked as changed only when the scheduler should hear of it early.
    pub fn samples(&self) -> watch::Receiver<v1::Heartbeat> {
        self.shared.latest.subscribe()
    }

    /// Starts watching an action. This blocks.
    pub fn watch(&self, action: NewAction) {
        let mut controller = self.controller(action.slot, action.helper);
        controller.start_measuring(action.tmpfs_paths);
        let watched = WatchedAction {
            lease: action.lease,
            host_oom_kills: controller.was_oom_killed().map_or_else(host_oom_kills, |_| None),
            controller,
            started: Instant::now(),
            usage: Usage::default(),
            peak: ByteSize::ZERO,
            killed: None,
            was_near_budget: false,
            is_protected: false,
        };
        let mut state = self.shared.state.lock();
        state.watched.insert(action.slot, watched);
        // The thread needs waking only if it is idle, since otherwise it is sampling often already.
        if std::mem::take(&mut state.is_idle) {
            self.shared.wake.notify_one();
        }
    }

    /// Stops watching an action whose processes are gone. This blocks.
    pub fn finish(&self, slot: usize) -> Option<MemoryReport> {
        let mut state = self.shared.state.lock();
        let run = state.watched.remove(&slot)?;
        let kill = state.describe_kernel_kill(run.peak, 0);
        drop(state);
        _ = self.groups.as_ref().map(CgroupTree::update_limit);
        let counted = run.controller.was_oom_killed();
        Some(MemoryReport {
            peak: run.peak,
            killed: run.killed.or((counted == Some(true)).then_some(kill)),
            suspected_oom: v1::OutOfMemory { suspected: true, ..kill },
            was_near_budget: run.was_near_budget,
            has_oom_counter: counted.is_some(),
            unattributed_kill: counted
                .map(|_| false)
                .or_else(|| Some(host_oom_kills()? > run.host_oom_kills?)),
        })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.shared.state.lock().stopping = true;
        self.shared.wake.notify_one();
        self.thread.take().map(thread::JoinHandle::join);
    }
}

impl Shared {
    fn run_sample_loop(&self) {
        let mut state = self.state.lock();
        let mut last_reported = (ByteSize::ZERO, ByteSize::ZERO);
        while !state.stopping {
            let started_at = Instant::now();
            let (total, pause) = state.sample();
            state.is_idle = state.watched.is_empty();
            let leases = state.watched.values().map(|run| v1::LeaseUsage {
                lease: Some(run.lease),
                usage_bytes: run.usage.total().0,
                peak_bytes: run.peak.0,
            });
            let sample =
                v1::Heartbeat { budget_bytes: state.budget.0, leases: leases.collect(), draining: false };
            let step = state.host.capacity.percent(2).0;
            let is_significant = last_reported.0.0.abs_diff(total.0) > step
                || last_reported.1.0.abs_diff(state.budget.0) > step;
            if is_significant {
                last_reported = (total, state.budget);
            }
            self.latest.send_if_modified(|latest| {
                *latest = sample;
                is_significant
            });
            // With very many processes, sampling must not take a whole core.
            self.wake.wait_for(&mut state, pause.max((2 * started_at.elapsed()).min(IDLE_SAMPLE_INTERVAL)));
        }
    }
}

impl State {
    /// Measures every action, and evicts some if need be. Returns the total usage, and the time until the next sample.
    fn sample(&mut self) -> (ByteSize, Duration) {
        for run in self.watched.values_mut() {
            run.usage = run.controller.memory_usage();
            run.peak = run.peak.max(run.usage.total());
        }
        self.budget = self.host.budget(self.watched.values().map(|run| run.usage.resident).sum());
        let budget = self.budget;

        // An action that lost a process to the OOM killer can give no sound result, so the rest of it is killed too.
        let oom_killed = self.not_evicted().filter(|(_, run)| run.controller.was_oom_killed() == Some(true));
        let oom_killed: Vec<_> =
            oom_killed.map(|(slot, run)| (*slot, self.describe_kernel_kill(run.peak, 1))).collect();
        for (slot, kill) in oom_killed {
            self.evict(slot, kill);
        }

        let (total, count) =
            (self.not_evicted().map(|(_, run)| run.usage.total()).sum(), self.not_evicted().count());
        if total > budget.percent(NEAR_BUDGET_PERCENT) {
            self.watched.values_mut().for_each(|run| run.was_near_budget = true);
        }
        if governor::is_over_budget(budget, total, count) {
            let (slots, running): (Vec<_>, Vec<_>) = (self.not_evicted())
                .map(|(slot, run)| {
                    (
                        *slot,
                        RunningAction {
                            usage: run.usage.total(),
                            cpu: run.controller.cpu_time(),
                            age: run.started.elapsed(),
                        },
                    )
                })
                .unzip();
            for index in governor::victims(budget, &running) {
                self.evict(
                    slots[index],
                    v1::OutOfMemory { alone: count == 1, budget_bytes: budget.0, suspected: false },
                );
            }
        }
        if count > 1 && self.ranked_at.elapsed() >= IDLE_SAMPLE_INTERVAL {
            self.update_oom_ranks();
        }
        (
            total,
            if self.watched.is_empty() {
                IDLE_SAMPLE_INTERVAL
            } else {
                governor::next_sample_delay(budget, total, count)
            },
        )
    }

    /// Tells the OOM killer to spare the action with the most CPU time, as the governor does. Otherwise, when memory
    /// grows faster than the governor can react, the kernel kills the largest process, usually the long compile.
    fn update_oom_ranks(&mut self) {
        self.ranked_at = Instant::now();
        let protected_slot =
            self.not_evicted().max_by_key(|(_, run)| run.controller.cpu_time()).map(|(slot, _)| *slot);
        for (slot, run) in &mut self.watched {
            let should_protect = protected_slot == Some(*slot);
            if should_protect || run.is_protected {
                run.controller.set_oom_rank(if should_protect { OomRank::Last } else { OomRank::First });
                run.is_protected = should_protect;
            }
        }
    }

    /// Lists the actions that have not been evicted. The others' memory is being freed.
    fn not_evicted(&self) -> impl Iterator<Item = (&usize, &WatchedAction)> {
        self.watched.iter().filter(|(_, run)| run.killed.is_none())
    }

    fn evict(&mut self, slot: usize, kill: v1::OutOfMemory) {
        // An action that has just ended by itself keeps its result.
        if let Some(run) = self.watched.get_mut(&slot).filter(|run| run.controller.kill()) {
            run.killed = Some(kill);
        }
    }

    /// Describes a kill that was not the governor's. The kill proves the budget too small only if the action had come
    /// near it and nothing else ran. `own_count` is 1 if the action is still being watched, and otherwise 0.
    fn describe_kernel_kill(&self, peak: ByteSize, own_count: usize) -> v1::OutOfMemory {
        let alone = self.watched.len() == own_count && peak > self.budget.percent(NEAR_BUDGET_PERCENT);
        v1::OutOfMemory { alone, budget_bytes: self.budget.0, suspected: false }
    }
}

fn host_oom_kills() -> Option<u64> {
    field(&fs::read_to_string("/proc/vmstat").ok()?, "oom_kill")
}
