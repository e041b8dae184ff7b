//! Measures and controls an action through its slot's memory cgroup.

use std::{io, path::PathBuf, time::Duration};

use procfs::{Current, Meminfo};

use super::{
    cgroup::Cgroup,
    controller::{ProcessController, Usage},
    proc_controller::ProcController,
};
use crate::sys::{processes, processes::OomRank};

const MAX_RECLAIM_ROUNDS: u32 = 4;

pub struct CgroupController {
    group: Cgroup,
    /// The controller for CPU time and signals. The cgroup cannot serve for those, since it has only the memory
    /// controller and holds the helper too.
    proc: ProcController,
    /// The memory that the cgroup held when this action started.
    baseline_usage: Usage,
    /// The cgroup's count of OOM kills when this action started.
    baseline_oom_kills: Option<u64>,
}

impl CgroupController {
    pub fn new(group: Cgroup, helper: u32) -> Self {
        let proc = ProcController::new(helper);
        Self { group, proc, baseline_usage: Usage::default(), baseline_oom_kills: None }
    }
}

impl ProcessController for CgroupController {
    fn attach_helper(&self) -> io::Result<()> {
        self.group.add_process(self.proc.helper())
    }

    /// Ignores the paths, since the kernel charges files on tmpfs to the cgroup.
    fn start_measuring(&mut self, _tmpfs_paths: Vec<PathBuf>) {
        self.baseline_usage = self.group.usage().unwrap_or_default();
        self.baseline_oom_kills = self.group.oom_kills();
        self.proc.start_measuring(Vec::new());
    }

    fn memory_usage(&mut self, _exact: bool) -> Usage {
        self.group.usage().unwrap_or_default() - self.baseline_usage
    }

    fn duplicate(&self) -> Box<dyn ProcessController> {
        Box::new(Self::new(self.group.clone(), self.proc.helper()))
    }

    fn processes(&self) -> Vec<u32> {
        self.proc.processes()
    }

    fn swap_out(&self) {
        let free_swap = Meminfo::current().map_or(0, |host| host.swap_free);
        let resident = || self.group.usage().unwrap_or_default().resident;
        let mut left = resident();
        // The kernel may take page cache in place of the processes' memory, so it is asked until it makes no progress.
        for _ in (0..MAX_RECLAIM_ROUNDS).take_while(|_| free_swap > 0) {
            _ = self.group.reclaim(left.percent(200));
            if std::mem::replace(&mut left, resident()) <= left {
                break;
            }
        }
    }

    fn cpu_time(&self) -> Duration {
        self.proc.cpu_time()
    }

    fn was_oom_killed(&self) -> Option<bool> {
        Some(self.group.oom_kills()? > self.baseline_oom_kills?)
    }

    fn set_oom_rank(&self, rank: OomRank) {
        self.proc.set_oom_rank(rank);
    }

    fn kill(&self) -> bool {
        self.proc.kill()
    }

    /// Kills all that is left in the cgroup, which also holds the processes that left the helper's session.
    fn kill_orphans(&self) {
        processes::kill(&self.group.members());
    }
}
