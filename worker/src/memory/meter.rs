//! Measuring one action: through its cgroup, or process by process.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use headroom_proto::ByteSize;

use super::cgroup::Group;
use crate::processes::{self, OomRank, field};

/// Below this, it is not worth finding out whether a process shares its pages.
const WORTH_A_LOOK: ByteSize = ByteSize::mib(16);
/// The most files on tmpfs that one sample looks at.
const FILES_COUNTED: usize = 2000;

/// Never page cache.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub resident: ByteSize,
    pub swapped: ByteSize,
}

impl Usage {
    pub fn total(self) -> ByteSize {
        self.resident + self.swapped
    }
}

pub struct Meter {
    helper: u32,
    helper_cpu: Duration,
    source: Source,
}

enum Source {
    /// With what the group held, and had had killed, before this action.
    Cgroup { group: Group, before: Usage, kills: Option<u64> },
    /// With where the action writes, if that is on tmpfs, and the forks that the last sample saw.
    Proc { files: Vec<PathBuf>, forks: HashSet<u32> },
}

impl Meter {
    /// Starts measuring what runs beneath the idle process `helper`.
    pub fn new(helper: u32, group: Option<Group>, files_in_memory: Vec<PathBuf>) -> Self {
        let source = match group {
            Some(group) => {
                Source::Cgroup { before: group.usage().unwrap_or_default(), kills: group.kills(), group }
            }
            None => Source::Proc { files: files_in_memory, forks: HashSet::new() },
        };
        Self { helper, helper_cpu: processes::stat(helper).map(|stat| stat.cpu).unwrap_or_default(), source }
    }

    pub fn usage(&mut self) -> Usage {
        match &mut self.source {
            Source::Cgroup { group, before, .. } => {
                let now = group.usage().unwrap_or_default();
                Usage { resident: now.resident - before.resident, swapped: now.swapped - before.swapped }
            }
            Source::Proc { files, forks } => {
                let mut usage = sum_processes(&processes::descendants(self.helper), forks);
                let mut allowance = FILES_COUNTED;
                usage.resident =
                    usage.resident + files.iter().map(|path| file_bytes(path, &mut allowance)).sum();
                usage
            }
        }
    }

    /// Whether the kernel has killed one of the action's processes. `None` if nothing counts that.
    pub fn kernel_has_killed(&self) -> Option<bool> {
        let Source::Cgroup { group, kills, .. } = &self.source else { return None };
        Some(group.kills()? > (*kills)?)
    }

    pub fn cpu(&self) -> Duration {
        let all = processes::descendants(self.helper).into_iter().chain([self.helper]);
        all.filter_map(processes::stat).map(|stat| stat.cpu).sum::<Duration>().saturating_sub(self.helper_cpu)
    }

    pub fn set_oom_rank(&self, rank: OomRank) {
        for pid in processes::descendants(self.helper) {
            processes::set_oom_rank(pid, rank);
        }
    }

    /// Says whether there was anything left to kill.
    pub fn kill(&self) -> bool {
        processes::kill(&processes::descendants(self.helper))
    }
}

fn sum_processes(pids: &[u32], known_forks: &mut HashSet<u32>) -> Usage {
    let mut each: Vec<_> = pids.iter().filter_map(|&pid| Some((pid, counted_whole(pid)?))).collect();
    let is_large_fork = |(pid, usage): &&(u32, Usage)| {
        usage.total() > WORTH_A_LOOK && processes::stat(*pid).is_some_and(|stat| stat.is_bare_fork)
    };
    let forks: HashSet<_> = each.iter().filter(is_large_fork).map(|(pid, _)| *pid).collect();
    // A fork shows all of its parent's memory as its own, and most forks exec before the next sample.
    each.retain(|(pid, _)| !forks.contains(pid) || known_forks.contains(pid));
    if !forks.is_disjoint(known_forks) {
        for (pid, usage) in each.iter_mut().filter(|(_, usage)| usage.total() > WORTH_A_LOOK) {
            *usage = counted_by_share(*pid).unwrap_or(*usage);
        }
    }
    *known_forks = forks;
    Usage {
        resident: each.iter().map(|(_, usage)| usage.resident).sum(),
        swapped: each.iter().map(|(_, usage)| usage.swapped).sum(),
    }
}

fn counted_whole(pid: u32) -> Option<Usage> {
    let status = processes::read(pid, "status")?;
    let size = |name| field(&status, name).map(ByteSize::kib);
    // Old kernels do not tell mapped files from the rest.
    let resident = size("RssAnon:")
        .map(|anonymous| anonymous + size("RssShmem:").unwrap_or_default())
        .or(size("VmRSS:"))?;
    Some(Usage { resident, swapped: size("VmSwap:").unwrap_or_default() })
}

/// Splits each page between the processes that map it. The kernel walks them all to say, so it is slow.
fn counted_by_share(pid: u32) -> Option<Usage> {
    let rollup = processes::read(pid, "smaps_rollup")?;
    let size = |name| field(&rollup, name).map(ByteSize::kib);
    let resident = size("Pss_Anon:")
        .map(|anonymous| anonymous + size("Pss_Shmem:").unwrap_or_default())
        .or(size("Pss:"))?;
    Some(Usage { resident, swapped: size("SwapPss:").unwrap_or_default() })
}

fn file_bytes(path: &Path, allowance: &mut usize) -> ByteSize {
    let (mut pending, mut total) = (vec![path.to_owned()], 0);
    while let Some(path) = pending.pop() {
        let Ok(found) = fs::symlink_metadata(&path) else { continue };
        if found.is_dir() {
            let before = pending.len();
            pending.extend(
                fs::read_dir(path).into_iter().flatten().flatten().take(*allowance).map(|entry| entry.path()),
            );
            *allowance -= pending.len() - before;
        } else if found.nlink() == 1 {
            total += found.blocks() * 512;
        }
    }
    ByteSize(total)
}
