//! Keeps one action from taking the worker's disk or processes, and notices a disk that was full while an action ran.
//!
//! An ordinary user can set no quota. So a thread watches the free space, which costs little, and measures the
//! actions only when that gives cause.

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

use usage::Space;

use crate::run::logs;

/// In this time a fast disk takes about as much as [`MAX_RESERVE`].
const LOOK: Duration = Duration::from_millis(10);
/// The thread tries a write, and counts processes, at every so many looks.
const LOOKS_PER_PROBE: u32 = 10;
/// A disk with less than a fiftieth free, or than this if that is less, may have been full between two looks.
const MAX_RESERVE: Space = Space { bytes: ByteSize::mib(64), inodes: 256 };
/// With less than a tenth free, or than this if that is less, the action that took the space is stopped.
const MAX_LOW_WATER: Space = Space { bytes: ByteSize::gib(1), inodes: 8192 };
/// A linker asks for all of its output's space at once, and so can be refused while this much is free.
const MAX_REQUEST: ByteSize = ByteSize::gib(4);

/// The operator's limits for one action.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub disk: Option<ByteSize>,
    pub processes: Option<u64>,
}

/// Why a run cannot stand.
#[derive(Clone)]
pub enum Breach {
    /// The action went over a limit. The text completes "it ...".
    OverLimit(String),
    DiskFull(v1::DiskFull),
}

pub struct Bounds {
    dir: PathBuf,
    is_on_network: bool,
    reserve: Space,
    low_water: Space,
    max_disk: Option<ByteSize>,
    pub max_processes: u64,
    /// By helper.
    watched: Mutex<BTreeMap<u32, Watched>>,
    thread: std::sync::OnceLock<thread::Thread>,
}

#[derive(Clone)]
struct Watched {
    dirs: Vec<PathBuf>,
    free_at_start: Space,
    least_free: ByteSize,
    breach: Option<Breach>,
    stop: CancellationToken,
}

impl Bounds {
    /// Starts watching the disk of the work directory `dir`. This blocks.
    pub fn start(dir: &Path, limits: Limits) -> io::Result<Arc<Self>> {
        let total = Space::total(dir)?;
        let share = |percent, most: Space| Space {
            bytes: total.bytes.percent(percent).min(most.bytes),
            inodes: (total.inodes / 100 * percent).min(most.inodes),
        };
        let bounds = Arc::new(Self {
            dir: dir.into(),
            is_on_network: dirs::network_file_system(dir).is_some(),
            reserve: share(2, MAX_RESERVE),
            low_water: share(10, MAX_LOW_WATER),
            max_disk: limits.disk,
            max_processes: limits.processes.unwrap_or_else(usage::default_max_processes),
            watched: Mutex::default(),
            thread: std::sync::OnceLock::new(),
        });
        let weak = Arc::downgrade(&bounds);
        let thread = thread::Builder::new().name("bounds".into()).spawn(move || keep_watch(&weak))?;
        _ = bounds.thread.set(thread.thread().clone());
        Ok(bounds)
    }

    /// Starts watching the action beneath `helper`, which writes in `dirs`. Returns a token that is cancelled if the
    /// action must stop. This blocks.
    pub fn watch(&self, helper: u32, dirs: Vec<PathBuf>) -> CancellationToken {
        let (free, stop) = (Space::free(&self.dir), CancellationToken::new());
        let mut watched =
            Watched { dirs, free_at_start: free, least_free: free.bytes, breach: None, stop: stop.clone() };
        if free.is_short_of(self.reserve) {
            watched.end(Breach::DiskFull(self.describe(free, false)));
        }
        self.watched.lock().insert(helper, watched);
        self.thread.get().map(thread::Thread::unpark);
        stop
    }

    /// Stops watching an action that has ended, and whose files and `logs` are still there. This blocks.
    pub fn finish(&self, helper: u32, logs: [&Path; 2], has_failed: bool) -> Option<Breach> {
        // This action may have filled the disk since the last look, and its neighbours must hear of that.
        self.look_at_disk(true, |measured| measured == helper);
        let Watched { breach, least_free, .. } = self.watched.lock().remove(&helper)?;
        let was_short = least_free < MAX_REQUEST;
        if breach.is_some() || !(was_short || has_failed) {
            return breach;
        }
        let said = logs::tails(logs).to_ascii_lowercase();
        (said.contains("disk quota exceeded") || was_short && said.contains("no space left on device")).then(
            || {
                let message = format!(
                    "it said that the disk was full, though {} had {least_free} free",
                    self.dir.display()
                );
                Breach::DiskFull(v1::DiskFull { message, is_own: false, is_suspected: true })
            },
        )
    }

    /// Describes the disk if it is full now. This blocks.
    pub fn fullness(&self) -> Option<v1::DiskFull> {
        let free = Space::free(&self.dir);
        (free.is_short_of(self.reserve) || self.refuses_writes()).then(|| self.describe(free, false))
    }

    fn refuses_writes(&self) -> bool {
        usage::refuses_writes(
            &self.dir.join(format!("probe-{:?}", thread::current().id())),
            self.is_on_network,
        )
    }

    fn describe(&self, free: Space, is_own: bool) -> v1::DiskFull {
        let left = match free {
            _ if free.inodes < self.low_water.inodes => format!("room for {} more files", free.inodes),
            _ if free.is_short_of(self.low_water) => format!("{} free", free.bytes),
            _ => format!("{} free, but refused a write", free.bytes),
        };
        v1::DiskFull {
            message: format!("the disk of {} had {left}", self.dir.display()),
            is_own,
            is_suspected: false,
        }
    }

    /// Stops the actions that the state of the disk condemns. Unless the disk is full, it measures only those
    /// beneath the helpers that `may_measure` allows.
    fn look_at_disk(&self, tries_a_write: bool, may_measure: impl Fn(u32) -> bool) {
        let free = Space::free(&self.dir);
        let is_full = free.is_short_of(self.reserve) || (tries_a_write && self.refuses_writes());
        let is_low = free.is_short_of(self.low_water);
        let mut running = Vec::new();
        for (helper, run) in self.watched.lock().iter_mut().filter(|(_, run)| run.breach.is_none()) {
            run.least_free = run.least_free.min(free.bytes);
            if is_full {
                // The run is marked at once, since it may end while it is being measured. It is stopped afterwards.
                run.breach = Some(Breach::DiskFull(self.describe(free, false)));
            }
            if is_full || (may_measure(*helper) && (is_low || self.max_disk.is_some())) {
                running.push((*helper, run.clone()));
            }
        }
        for (helper, run) in running {
            let written = Space::written(&run.dirs, helper);
            let took_most = |written: u64, before: u64, left: u64, low: u64| {
                left < low && written > left && written > before.saturating_sub(left) / 2
            };
            let (before, low) = (run.free_at_start, self.low_water);
            let breach = if let Some(limit) = self.max_disk.filter(|limit| written.bytes > *limit) {
                Breach::OverLimit(format!(
                    "wrote {}, and may write {limit}. Raise the worker's --action-disk",
                    written.bytes
                ))
            } else if took_most(written.bytes.0, before.bytes.0, free.bytes.0, low.bytes.0)
                || took_most(written.inodes, before.inodes, free.inodes, low.inodes)
            {
                // On a disk that was nearly full already, any action would have done so.
                let mut full = self.describe(
                    free,
                    before.bytes > Space::total(&self.dir).unwrap_or_default().bytes.percent(25),
                );
                full.message = format!(
                    "{}, after the action wrote {} in {} files",
                    full.message, written.bytes, written.inodes
                );
                Breach::DiskFull(full)
            } else if let Some(breach) = run.breach {
                breach
            } else {
                continue;
            };
            self.stop(helper, &run.stop, breach);
        }
    }

    fn count_processes(&self) {
        if usage::host_threads() <= self.max_processes {
            return;
        }
        let running: Vec<_> =
            self.watched.lock().iter().map(|(helper, run)| (*helper, run.stop.clone())).collect();
        for (helper, stop) in
            running.into_iter().filter(|(helper, _)| usage::threads_beneath(*helper) > self.max_processes)
        {
            let why = format!(
                "had over {} processes and threads. Raise the worker's --action-processes",
                self.max_processes
            );
            self.stop(helper, &stop, Breach::OverLimit(why));
        }
    }

    /// Stops the action that had the token `stop`, unless its helper has gone on to another.
    fn stop(&self, helper: u32, stop: &CancellationToken, breach: Breach) {
        if let Some(run) = self.watched.lock().get_mut(&helper).filter(|run| run.stop == *stop) {
            run.end(breach);
        }
    }
}

impl Watched {
    fn end(&mut self, breach: Breach) {
        self.breach = Some(breach);
        self.stop.cancel();
    }
}

impl Drop for Bounds {
    fn drop(&mut self) {
        self.thread.get().map(thread::Thread::unpark);
    }
}

fn keep_watch(bounds: &Weak<Bounds>) {
    let mut may_measure_at = Instant::now();
    for look in (0..LOOKS_PER_PROBE).cycle() {
        thread::sleep(LOOK);
        let Some(bounds) = bounds.upgrade() else { return };
        if bounds.watched.lock().is_empty() {
            drop(bounds);
            thread::park();
            continue;
        }
        let began = Instant::now();
        let may_measure = began >= may_measure_at;
        bounds.look_at_disk(look == 0, |_| may_measure);
        if may_measure {
            if look == 0 {
                bounds.count_processes();
            }
            // Measuring must not take more than a fifth of a core.
            may_measure_at = began + 5 * began.elapsed();
        }
    }
}
