//! Stops an action that takes too much of the worker's disk or too many processes, and notices a disk that was full
//! while an action ran.
//!
//! An ordinary user can set no quota. So a thread polls the free space, which is cheap, and measures the actions only
//! when space is low or the operator has set a limit.

mod usage;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, v1};
use headroom_support::dirs;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use usage::DiskSpace;

use crate::run::logs;

/// The time between polls of the free space. A fast disk writes about [`MAX_RESERVE`] in this time.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The number of polls from one probe to the next. A probe tries a write and counts processes.
const POLLS_PER_PROBE: u32 = 10;
/// The upper bound on the reserve, which is otherwise a fiftieth of the disk. A disk with less than its reserve free
/// counts as full, since it may have been full between two polls.
const MAX_RESERVE: DiskSpace = DiskSpace { bytes: ByteSize::mib(64), inodes: 256 };
/// The upper bound on the low-water mark, which is otherwise a tenth of the disk. Below that mark, the action that took
/// the space is stopped.
const MAX_LOW_WATER: DiskSpace = DiskSpace { bytes: ByteSize::gib(1), inodes: 8192 };
/// The most space that a program is assumed to allocate in one call. A linker allocates its whole output at once, and
/// so can be refused while this much is free.
const MAX_ALLOCATION: ByteSize = ByteSize::gib(4);

/// The operator's limits for one action.
#[derive(Debug, Clone, Copy, Default)]
pub struct ActionLimits {
    pub disk: Option<ByteSize>,
    pub processes: Option<u64>,
}

/// The reason why a run's result must be discarded.
#[derive(Clone)]
pub enum Violation {
    /// The action went over a limit. The text completes "it ...".
    OverLimit(String),
    DiskFull(v1::DiskFull),
}

/// Watches the disk and the process counts of all running actions from one thread.
pub struct Watchdog {
    dir: PathBuf,
    is_on_network: bool,
    reserve: DiskSpace,
    low_water: DiskSpace,
    max_disk: Option<ByteSize>,
    pub max_processes: u64,
    /// The running actions, by their helpers' process ids.
    watched: Mutex<BTreeMap<u32, WatchedAction>>,
    thread: std::sync::OnceLock<thread::Thread>,
}

#[derive(Clone)]
struct WatchedAction {
    dirs: Vec<PathBuf>,
    free_at_start: DiskSpace,
    min_free: ByteSize,
    violation: Option<Violation>,
    stop: CancellationToken,
}

impl Watchdog {
    /// Starts watching the disk of the work directory `dir`. This blocks.
    pub fn start(dir: &Path, limits: ActionLimits) -> io::Result<Arc<Self>> {
        let total = DiskSpace::total(dir)?;
        let share = |percent, max: DiskSpace| DiskSpace {
            bytes: total.bytes.percent(percent).min(max.bytes),
            inodes: (total.inodes / 100 * percent).min(max.inodes),
        };
        let watchdog = Arc::new(Self {
            dir: dir.into(),
            is_on_network: dirs::network_file_system(dir).is_some(),
            reserve: share(2, MAX_RESERVE),
            low_water: share(10, MAX_LOW_WATER),
            max_disk: limits.disk,
            max_processes: limits.processes.unwrap_or_else(usage::default_max_processes),
            watched: Mutex::default(),
            thread: std::sync::OnceLock::new(),
        });
        let weak = Arc::downgrade(&watchdog);
        let thread = thread::Builder::new().name("bounds".into()).spawn(move || run_poll_loop(&weak))?;
        _ = watchdog.thread.set(thread.thread().clone());
        Ok(watchdog)
    }

    /// Starts watching the action beneath `helper`, which writes in `dirs`. Returns a token that is cancelled if the
    /// action must stop. This blocks.
    pub fn watch(&self, helper: u32, dirs: Vec<PathBuf>) -> CancellationToken {
        let (free, stop) = (DiskSpace::free(&self.dir), CancellationToken::new());
        let mut watched = WatchedAction {
            dirs,
            free_at_start: free,
            min_free: free.bytes,
            violation: None,
            stop: stop.clone(),
        };
        if free.is_below(self.reserve) {
            watched.abort(Violation::DiskFull(self.describe(free, false)));
        }
        self.watched.lock().insert(helper, watched);
        self.thread.get().map(thread::Thread::unpark);
        stop
    }

    /// Stops watching an action that has ended, and returns its violation, if any. The action's files and `logs` must
    /// still exist. This blocks.
    pub fn finish(&self, helper: u32, logs: [&Path; 2], has_failed: bool) -> Option<Violation> {
        // This action may have filled the disk since the last poll, and the other running actions must be marked too.
        self.check_disk(true, |measured| measured == helper);
        let WatchedAction { violation, min_free, .. } = self.watched.lock().remove(&helper)?;
        let was_low_on_space = min_free < MAX_ALLOCATION;
        if violation.is_some() || !(was_low_on_space || has_failed) {
            return violation;
        }
        let output = logs::tails(logs).to_ascii_lowercase();
        (output.contains("disk quota exceeded")
            || was_low_on_space && output.contains("no space left on device"))
        .then(|| {
            let message =
                format!("it said that the disk was full, though {} had {min_free} free", self.dir.display());
            Violation::DiskFull(v1::DiskFull { message, is_own: false, is_suspected: true })
        })
    }

    /// Describes the disk if it is full now. This blocks.
    pub fn describe_if_full(&self) -> Option<v1::DiskFull> {
        let free = DiskSpace::free(&self.dir);
        (free.is_below(self.reserve) || self.write_probe_fails()).then(|| self.describe(free, false))
    }

    fn write_probe_fails(&self) -> bool {
        usage::write_probe_fails(
            &self.dir.join(format!("probe-{:?}", thread::current().id())),
            self.is_on_network,
        )
    }

    fn describe(&self, free: DiskSpace, is_own: bool) -> v1::DiskFull {
        let left = match free {
            _ if free.inodes < self.low_water.inodes => format!("room for {} more files", free.inodes),
            _ if free.is_below(self.low_water) => format!("{} free", free.bytes),
            _ => format!("{} free, but refused a write", free.bytes),
        };
        v1::DiskFull {
            message: format!("the disk of {} had {left}", self.dir.display()),
            is_own,
            is_suspected: false,
        }
    }

    /// Stops the actions that are over their disk limit, that took most of a low disk, or that ran while the disk was
    /// full. If the disk is not full, only the actions whose helpers `may_measure` accepts are measured.
    fn check_disk(&self, with_write_probe: bool, may_measure: impl Fn(u32) -> bool) {
        let free = DiskSpace::free(&self.dir);
        let is_full = free.is_below(self.reserve) || (with_write_probe && self.write_probe_fails());
        let is_low = free.is_below(self.low_water);
        let mut running = Vec::new();
        for (helper, run) in self.watched.lock().iter_mut().filter(|(_, run)| run.violation.is_none()) {
            run.min_free = run.min_free.min(free.bytes);
            if is_full {
                // The run is marked at once, since it may end while it is being measured. It is stopped afterwards.
                run.violation = Some(Violation::DiskFull(self.describe(free, false)));
            }
            if is_full || (may_measure(*helper) && (is_low || self.max_disk.is_some())) {
                running.push((*helper, run.clone()));
            }
        }
        for (helper, run) in running {
            let written = DiskSpace::written(&run.dirs, helper);
            let is_main_consumer = |written: u64, before: u64, left: u64, low: u64| {
                left < low && written > left && written > before.saturating_sub(left) / 2
            };
            let (before, low) = (run.free_at_start, self.low_water);
            let violation = if let Some(limit) = self.max_disk.filter(|limit| written.bytes > *limit) {
                Violation::OverLimit(format!(
                    "wrote {}, and may write {limit}. Raise the worker's --action-disk",
                    written.bytes
                ))
            } else if is_main_consumer(written.bytes.0, before.bytes.0, free.bytes.0, low.bytes.0)
                || is_main_consumer(written.inodes, before.inodes, free.inodes, low.inodes)
            {
                // The action is to blame only if the disk had ample space at its start. Any action would fill a disk
                // that was nearly full already.
                let mut full = self.describe(
                    free,
                    before.bytes > DiskSpace::total(&self.dir).unwrap_or_default().bytes.percent(25),
                );
                full.message = format!(
                    "{}, after the action wrote {} in {} files",
                    full.message, written.bytes, written.inodes
                );
                Violation::DiskFull(full)
            } else if let Some(violation) = run.violation {
                violation
            } else {
                continue;
            };
            self.stop(helper, &run.stop, violation);
        }
    }

    fn check_process_counts(&self) {
        if usage::host_threads() <= self.max_processes {
            return;
        }
        let running: Vec<_> =
            self.watched.lock().iter().map(|(helper, run)| (*helper, run.stop.clone())).collect();
        for (helper, stop) in
            running.into_iter().filter(|(helper, _)| usage::threads_beneath(*helper) > self.max_processes)
        {
            let reason = format!(
                "had over {} processes and threads. Raise the worker's --action-processes",
                self.max_processes
            );
            self.stop(helper, &stop, Violation::OverLimit(reason));
        }
    }

    /// Stops the action that has the token `stop`. Does nothing if its helper has gone on to another action.
    fn stop(&self, helper: u32, stop: &CancellationToken, violation: Violation) {
        if let Some(run) = self.watched.lock().get_mut(&helper).filter(|run| run.stop == *stop) {
            run.abort(violation);
        }
    }
}

impl WatchedAction {
    fn abort(&mut self, violation: Violation) {
        self.violation = Some(violation);
        self.stop.cancel();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.thread.get().map(thread::Thread::unpark);
    }
}

fn run_poll_loop(watchdog: &Weak<Watchdog>) {
    let mut may_measure_at = Instant::now();
    for poll in (0..POLLS_PER_PROBE).cycle() {
        thread::sleep(POLL_INTERVAL);
        let Some(watchdog) = watchdog.upgrade() else { return };
        if watchdog.watched.lock().is_empty() {
            drop(watchdog);
            thread::park();
            continue;
        }
        let started_at = Instant::now();
        let may_measure = started_at >= may_measure_at;
        watchdog.check_disk(poll == 0, |_| may_measure);
        if may_measure {
            if poll == 0 {
                watchdog.check_process_counts();
            }
            // Measuring must not take more than a fifth of a core.
            may_measure_at = started_at + 5 * started_at.elapsed();
        }
    }
}
