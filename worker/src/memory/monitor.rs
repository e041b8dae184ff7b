//! Runs the thread that samples every running action, and is the rest of the worker's interface to that thread.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use headroom_proto::{ByteSize, Invalid, invalid, limits, v1};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::{
    BackendChoice,
    capacity::HostMemory,
    cgroup::{Cgroup, CgroupTree, Version},
    cgroup_controller::CgroupController,
    controller::ProcessController,
    parker::ParkingSite,
    proc_controller::ProcController,
    watched::{IDLE_SAMPLE_INTERVAL, MemoryReport, WatchedAction, WatchedActions},
};

/// An action that is about to start.
pub struct NewAction {
    pub lease: v1::LeaseId,
    /// The paths where the action writes, if those are on tmpfs.
    pub tmpfs_paths: Vec<PathBuf>,
    /// This is `None` if the action must not be parked.
    pub parking_site: Option<ParkingSite>,
}

pub struct Monitor {
    shared: Arc<Shared>,
    thread: Option<thread::JoinHandle<()>>,
    groups: Option<CgroupTree>,
    /// The limit file of the worker's own cgroup, if that is what actions see and it does not show the capacity.
    misleading_limit_file: Option<PathBuf>,
}

struct Shared {
    state: Mutex<WatchedActions>,
    wake: Condvar,
    latest: watch::Sender<v1::Heartbeat>,
    capacity: ByteSize,
    /// The leases that the server has ordered to be resumed since the last sample. No sample holds this lock.
    resume_orders: Mutex<Vec<v1::LeaseId>>,
    /// This says whether the last sample found no action, so that the next is some way off.
    is_idle: AtomicBool,
    is_stopping: AtomicBool,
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
            state: Mutex::new(WatchedActions::new(host, budget)),
            capacity,
            resume_orders: Mutex::default(),
            is_idle: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            wake: Condvar::new(),
            latest: watch::Sender::new(v1::Heartbeat { budget_bytes: budget.0, ..Default::default() }),
        });
        let for_thread = shared.clone();
        let thread =
            thread::Builder::new().name("governor".into()).spawn(move || for_thread.run_sample_loop());
        let thread = Some(thread.map_err(|error| invalid!("cannot start a thread: {error}"))?);
        let own =
            own.first().filter(|own| groups.is_none() && own.limit().is_none_or(|limit| limit > hard_limit));
        let misleading_limit_file =
            own.map(Cgroup::limit_file).filter(|file| file.starts_with("/sys") && file.exists());
        let monitor = Self { shared, thread, groups, misleading_limit_file };
        tracing::info!("actions may use {capacity} ({source}), measured through {}", monitor.backend());
        Ok(monitor)
    }

    pub fn capacity(&self) -> ByteSize {
        self.shared.capacity
    }

    /// Returns the file from which a runtime that sizes itself would read a limit that is higher than the capacity.
    pub fn misleading_limit_file(&self) -> Option<PathBuf> {
        self.misleading_limit_file.clone()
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

    /// Puts the new `helper` of `slot` under the backend's control. This blocks.
    pub fn attach_helper(&self, slot: usize, helper: u32) -> io::Result<()> {
        self.groups.as_ref().map_or(Ok(()), |groups| groups.update_limits(slot))?;
        self.controller(slot, helper).attach_helper()
    }

    /// Starts watching the action beneath `helper`. Returns a receiver of whether the action is frozen. This blocks.
    pub fn watch(&self, slot: usize, helper: u32, action: NewAction) -> watch::Receiver<bool> {
        let mut controller = self.controller(slot, helper);
        controller.start_measuring(action.tmpfs_paths);
        let (watched, is_frozen) = WatchedAction::new(action.lease, controller, action.parking_site);
        let mut state = self.shared.state.lock();
        state.insert(slot, watched);
        // The thread needs waking only if it is idle, since otherwise it is sampling often already.
        if self.shared.is_idle.swap(false, Relaxed) {
            self.shared.wake.notify_one();
        }
        is_frozen
    }

    /// Has the parked action of `lease` resumed, as soon as there is room for it.
    pub fn resume(&self, lease: v1::LeaseId) {
        let mut orders = self.shared.resume_orders.lock();
        if orders.len() < limits::max_runs(limits::MAX_SLOTS) as usize {
            orders.push(lease);
        }
    }

    /// Stops watching an action whose helper has reported its end. This blocks.
    pub fn finish(&self, slot: usize) -> Option<MemoryReport> {
        let (run, kill) = self.shared.state.lock().remove(slot)?;
        _ = self.groups.as_ref().map(|groups| groups.update_limits(slot));
        Some(run.into_report(kill))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let state = self.shared.state.lock();
        self.shared.is_stopping.store(true, Relaxed);
        drop(state);
        self.shared.wake.notify_one();
        self.thread.take().map(thread::JoinHandle::join);
    }
}

impl Shared {
    fn run_sample_loop(&self) {
        let mut state = self.state.lock();
        let mut last_reported = v1::Heartbeat::default();
        while !self.is_stopping.load(Relaxed) {
            let started_at = Instant::now();
            let resume_orders = std::mem::take(&mut *self.resume_orders.lock());
            let pause = state.sample(&resume_orders);
            self.is_idle.store(state.is_empty(), Relaxed);
            let sample = state.heartbeat();
            let is_significant = differs_much(&last_reported, &sample, self.capacity.percent(2));
            if is_significant {
                last_reported.clone_from(&sample);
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

/// Returns whether the total usage or the budget has changed by more than `step`, or another run has been parked.
fn differs_much(before: &v1::Heartbeat, now: &v1::Heartbeat, step: ByteSize) -> bool {
    let total = |sample: &v1::Heartbeat| sample.leases.iter().map(|lease| lease.usage_bytes).sum::<u64>();
    let parks = |sample: &v1::Heartbeat| sample.leases.iter().map(|lease| lease.parks).sum::<u32>();
    total(before).abs_diff(total(now)) > step.0
        || before.budget_bytes.abs_diff(now.budget_bytes) > step.0
        || parks(before) != parks(now)
}
