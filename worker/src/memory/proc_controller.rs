//! Measures and controls an action process by process, through /proc. This works on every host.

use std::{io, path::PathBuf, time::Duration};

use super::{
    controller::{ProcessController, Usage},
    proc_meter::ProcMeter,
};
use crate::sys::{processes, processes::OomRank};

pub struct ProcController {
    helper: u32,
    /// The CPU time that the helper and its earlier actions had used when this action started.
    baseline_cpu: Duration,
    meter: ProcMeter,
}

impl ProcController {
    pub fn new(helper: u32) -> Self {
        Self { helper, baseline_cpu: Duration::ZERO, meter: ProcMeter::new(Vec::new()) }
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
        *self = Self { baseline_cpu, meter: ProcMeter::new(tmpfs_paths), helper: self.helper };
    }

    fn memory_usage(&mut self, exact: bool) -> Usage {
        self.meter.measure(|| processes::descendants(self.helper), exact)
    }

    fn duplicate(&self) -> Box<dyn ProcessController> {
        Box::new(Self::new(self.helper))
    }

    fn processes(&self) -> Vec<u32> {
        processes::descendants(self.helper)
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
