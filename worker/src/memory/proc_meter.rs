//! Adds up an action's memory from /proc, counting each page once and only if the kernel cannot reclaim it.
//!
//! The resident set size is cheap to read, but counts a shared page in every process that maps it, and counts pages
//! that were given back with `MADV_FREE`. The exact figure takes the kernel about 10 ms for each GiB. So the meter
//! reads the cheap figure each time, and subtracts the excess that the last exact figure showed.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use headroom_proto::ByteSize;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use super::controller::Usage;
use crate::sys::processes::{self, field};

/// A change or an excess below this is not worth an exact measurement.
const MIN_SIGNIFICANT: ByteSize = ByteSize::mib(16);
/// The share by which the cheap figure may change before the exact one is taken again.
const MAX_DRIFT_PERCENT: u64 = 10;
/// While there is an excess, the exact figure is taken again after this many times as long as it took. Writing to a
/// shared or freed page takes memory, and does not change the cheap figure.
const REFRESH_FACTOR: u32 = 5;
/// The most files on tmpfs that one sample counts.
const MAX_TMPFS_FILES: usize = 2000;
/// The names with which mappings of shared memory begin, other than those of System V.
const SHARED_MEMORY_PREFIXES: [&str; 3] = ["/dev/shm/", "/dev/zero", "/memfd:"];

pub struct ProcMeter {
    /// The paths where the action writes, if those are on tmpfs.
    tmpfs_paths: Vec<PathBuf>,
    /// The large forks that had not called `exec` at the last sample.
    known_forks: HashSet<u32>,
    /// The cheap figure when the exact one was last taken, and by how much it was too high.
    calibration: (Usage, Usage),
    refresh_at: Instant,
}

impl ProcMeter {
    pub fn new(tmpfs_paths: Vec<PathBuf>) -> Self {
        Self {
            tmpfs_paths,
            known_forks: HashSet::new(),
            calibration: Default::default(),
            refresh_at: Instant::now(),
        }
    }

    /// Returns the usage of the processes that `list` returns, and of the action's files on tmpfs.
    pub fn measure(&mut self, list: impl Fn() -> Vec<u32>, exact: bool) -> Usage {
        let all = list();
        let (pids, cheap) = self.sum_resident_sets(&all);
        let (then, excess) = (self.calibration.0.total(), self.calibration.1.total());
        let has_drifted =
            cheap.total().0.abs_diff(then.0) > then.percent(MAX_DRIFT_PERCENT).max(MIN_SIGNIFICANT).0;
        let is_stale = excess > MIN_SIGNIFICANT && Instant::now() >= self.refresh_at;
        if has_drifted || is_stale || (exact && cheap.total() > ByteSize::ZERO) {
            let began = Instant::now();
            let sum = || pids.iter().filter_map(|pid| self.proportional_usage(*pid)).sum::<Usage>();
            let mut measured = sum();
            // A page counts for more in each process that is read after another has stopped sharing it.
            if list() != all {
                measured = std::cmp::min_by_key(measured, sum(), |usage| usage.total());
            }
            self.calibration = (cheap, cheap - measured);
            self.refresh_at = Instant::now() + REFRESH_FACTOR * began.elapsed().max(Duration::from_millis(2));
        }
        let mut allowance = MAX_TMPFS_FILES;
        let in_files = self.tmpfs_paths.iter().map(|path| file_bytes(path, &mut allowance)).sum();
        let usage = cheap - self.calibration.1;
        Usage { resident: usage.resident + in_files, ..usage }
    }

    /// Returns the processes among `all` that count, and the sum of their resident set sizes.
    fn sum_resident_sets(&mut self, all: &[u32]) -> (Vec<u32>, Usage) {
        let mut each: Vec<_> = all.iter().filter_map(|&pid| Some((pid, resident_set(pid)?))).collect();
        let is_large_fork = |(pid, usage): &&(u32, Usage)| {
            usage.total() > MIN_SIGNIFICANT
                && processes::stat(*pid).is_some_and(|stat| stat.is_fork_without_exec)
        };
        let forks: HashSet<_> = each.iter().filter(is_large_fork).map(|(pid, _)| *pid).collect();
        // A child of `vfork` shows all of its parent's memory as its own, and calls `exec` before the next sample.
        each.retain(|(pid, _)| !forks.contains(pid) || self.known_forks.contains(pid));
        self.known_forks = forks;
        (each.iter().map(|(pid, _)| *pid).collect(), each.into_iter().map(|(_, usage)| usage).sum())
    }

    /// Measures a process with each page split between the processes that map it.
    fn proportional_usage(&self, pid: u32) -> Option<Usage> {
        let from_summary = || {
            let text = processes::read(pid, "smaps_rollup").filter(|_| self.tmpfs_paths.is_empty())?;
            let size = |name| field(&text, name).map(ByteSize::kib);
            let resident = size("Pss_Anon:")? + size("Pss_Shmem:")? - size("LazyFree:")?;
            Some(Usage { resident, swapped: size("SwapPss:")? })
        };
        // The summary has these fields from Linux 5.3, and cannot leave out mapped files that are counted as files.
        let from_mappings = || {
            let mappings = Process::new(pid.cast_signed()).ok()?.smaps().ok()?;
            Some(mappings.iter().map(|mapping| self.mapping_usage(mapping)).sum())
        };
        from_summary().or_else(from_mappings).or_else(|| resident_set(pid))
    }

    fn mapping_usage(&self, mapping: &MemoryMap) -> Usage {
        let field = |name: &str| mapping.extension.map.get(name).copied().map(ByteSize);
        let size = |name| field(name).unwrap_or_default();
        let is_shared_memory = match &mapping.pathname {
            MMapPath::Path(path) => {
                SHARED_MEMORY_PREFIXES.iter().any(|prefix| path.to_string_lossy().starts_with(prefix))
                    && !self.tmpfs_paths.iter().any(|counted| path.starts_with(counted))
            }
            _ => mapping.perms.contains(MMPermissions::SHARED),
        };
        let resident = if is_shared_memory { size("Pss") } else { size("Pss").min(size("Anonymous")) };
        Usage { resident: resident - size("LazyFree"), swapped: field("SwapPss").unwrap_or(size("Swap")) }
    }
}

/// Measures a process by its resident set size, which counts each shared page in full.
fn resident_set(pid: u32) -> Option<Usage> {
    let text = processes::read(pid, "status")?;
    let size = |name| field(&text, name).map(ByteSize::kib);
    // Old kernels give only the total, which includes mapped files.
    let resident =
        size("RssAnon:").map(|bytes| bytes + size("RssShmem:").unwrap_or_default()).or(size("VmRSS:"))?;
    Some(Usage { resident, swapped: size("VmSwap:").unwrap_or_default() })
}

fn file_bytes(path: &Path, allowance: &mut usize) -> ByteSize {
    let (mut pending, mut total) = (vec![path.to_owned()], 0);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
        if metadata.is_dir() {
            let before = pending.len();
            pending.extend(
                fs::read_dir(path).into_iter().flatten().flatten().take(*allowance).map(|entry| entry.path()),
            );
            *allowance -= pending.len() - before;
        } else if metadata.nlink() == 1 {
            total += metadata.blocks() * 512;
        }
    }
    ByteSize(total)
}
