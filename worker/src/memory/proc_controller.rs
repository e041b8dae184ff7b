//! Measures and controls an action process by process, through /proc. This works on every host.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use headroom_proto::ByteSize;

use super::controller::{ProcessController, Usage};
use crate::sys::{
    processes,
    processes::{OomRank, field},
};

/// A process that uses less than this is not checked for shared pages, since the check costs more than it corrects.
const MIN_USAGE_FOR_PSS: ByteSize = ByteSize::mib(16);
/// The most files on tmpfs that one sample counts.
const MAX_TMPFS_FILES: usize = 2000;

pub struct ProcController {
    helper: u32,
    /// The CPU time that the helper and its earlier actions had used when this action started.
    baseline_cpu: Duration,
    tmpfs_paths: Vec<PathBuf>,
    /// The large forks that had not called `exec` at the last sample.
    known_forks: HashSet<u32>,
}

impl ProcController {
    pub fn new(helper: u32) -> Self {
        Self { helper, baseline_cpu: Duration::ZERO, tmpfs_paths: Vec::new(), known_forks: HashSet::new() }
    }

    pub fn helper(&self) -> u32 {
        self.helper
    }
}

impl ProcessController for ProcController {
    fn attach_helper(&self) -> io::Result<()> {
        Ok(())
    }

    fn start_measuring(&mut self, tmpfs_paths: Vec<PathBuf>) {
        let baseline_cpu = processes::stat(self.helper).map(|stat| stat.cpu).unwrap_or_default();
        *self = Self { baseline_cpu, tmpfs_paths, ..Self::new(self.helper) };
    }

    fn memory_usage(&mut self) -> Usage {
        let usage = sum_processes(&processes::descendants(self.helper), &mut self.known_forks);
        let mut allowance = MAX_TMPFS_FILES;
        let in_files = self.tmpfs_paths.iter().map(|path| file_bytes(path, &mut allowance)).sum();
        Usage { resident: usage.resident + in_files, ..usage }
    }

    fn cpu_time(&self) -> Duration {
        let all = processes::descendants(self.helper).into_iter().chain([self.helper]);
        let total: Duration = all.filter_map(processes::stat).map(|stat| stat.cpu).sum();
        total.saturating_sub(self.baseline_cpu)
    }

    fn was_oom_killed(&self) -> Option<bool> {
        None
    }

    fn set_oom_rank(&self, rank: OomRank) {
        for pid in processes::descendants(self.helper) {
            processes::set_oom_rank(pid, rank);
        }
    }

    fn kill(&self) -> bool {
        processes::kill(&processes::descendants(self.helper))
    }

    /// Does nothing, since /proc links no process to a helper that has been reaped.
    fn kill_orphans(&self) {}
}

fn sum_processes(pids: &[u32], known_forks: &mut HashSet<u32>) -> Usage {
    let mut each: Vec<_> = pids.iter().filter_map(|&pid| Some((pid, rss_usage(pid)?))).collect();
    let is_large_fork = |(pid, usage): &&(u32, Usage)| {
        usage.total() > MIN_USAGE_FOR_PSS
            && processes::stat(*pid).is_some_and(|stat| stat.is_fork_without_exec)
    };
    let forks: HashSet<_> = each.iter().filter(is_large_fork).map(|(pid, _)| *pid).collect();
    // A fork shows all of its parent's memory as its own, and most forks exec before the next sample.
    each.retain(|(pid, _)| !forks.contains(pid) || known_forks.contains(pid));
    if !forks.is_disjoint(known_forks) {
        for (pid, usage) in each.iter_mut().filter(|(_, usage)| usage.total() > MIN_USAGE_FOR_PSS) {
            *usage = pss_usage(*pid).unwrap_or(*usage);
        }
    }
    *known_forks = forks;
    Usage {
        resident: each.iter().map(|(_, usage)| usage.resident).sum(),
        swapped: each.iter().map(|(_, usage)| usage.swapped).sum(),
    }
}

/// Measures a process by its resident set size, which counts each shared page in full.
fn rss_usage(pid: u32) -> Option<Usage> {
    read_usage(pid, "status", ["RssAnon:", "RssShmem:", "VmRSS:", "VmSwap:"])
}

/// Measures a process by its proportional set size, which splits each page between the processes that map it. This is
/// slow, since the kernel walks all the pages.
fn pss_usage(pid: u32) -> Option<Usage> {
    read_usage(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:", "Pss:", "SwapPss:"])
}

/// Reads a process's usage from the named fields of `file` in its /proc directory.
fn read_usage(pid: u32, file: &str, [anonymous, shared, total, swap]: [&str; 4]) -> Option<Usage> {
    let text = processes::read(pid, file)?;
    let size = |name: &str| field(&text, name).map(ByteSize::kib);
    // Old kernels give only the total, which includes mapped files.
    let resident = size(anonymous).map(|bytes| bytes + size(shared).unwrap_or_default()).or(size(total))?;
    Some(Usage { resident, swapped: size(swap).unwrap_or_default() })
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
