//! Defines the interface through which the worker measures and controls an action's processes.

use std::{io, iter::Sum, ops, path::PathBuf, time::Duration};

use headroom_proto::ByteSize;

use crate::sys::processes::OomRank;

/// The memory that some processes use. The page cache is never counted.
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

impl ops::Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { resident: self.resident - other.resident, swapped: self.swapped - other.swapped }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            resident: sum.resident + one.resident,
            swapped: sum.swapped + one.swapped,
        })
    }
}

/// Measures and controls the processes beneath one slot's helper, which are those of the slot's action.
///
/// This is a trait because hosts differ in what they allow. A worker that has a delegated cgroup gets exact figures
/// and a count of OOM kills from the kernel. A worker that has none, as in many Slurm jobs and containers, must add
/// up what /proc says of each process. The monitor and the slots see only this trait, so both kinds of host evict by
/// the same rules. A controller decides nothing: the governor does, and the monitor applies its decisions.
///
/// Every method blocks.
pub trait ProcessController: Send {
    /// Puts a new helper under this controller. The helper must not have started a command yet.
    fn attach_helper(&self) -> io::Result<()>;

    /// Starts measuring a new action, while the helper is still idle. `tmpfs_paths` lists where the action writes, if
    /// that is on tmpfs and so takes memory.
    fn start_measuring(&mut self, tmpfs_paths: Vec<PathBuf>);

    /// Returns the memory that the action uses now. Unless the figure must be `exact`, it may be somewhat too high.
    fn memory_usage(&mut self, exact: bool) -> Usage;

    /// Returns another controller for the same processes, which measures nothing.
    fn duplicate(&self) -> Box<dyn ProcessController>;

    /// Lists the action's processes, parents first.
    fn processes(&self) -> Vec<u32>;

    /// Has the kernel move the memory of a frozen action to swap, as far as the host allows that.
    fn swap_out(&self) {}

    /// Returns the CPU time that the action has used so far.
    fn cpu_time(&self) -> Duration;

    /// Returns whether the kernel's OOM killer has killed one of the action's processes, or `None` if nothing counts
    /// that for this action alone.
    fn was_oom_killed(&self) -> Option<bool>;

    /// Tells the kernel's OOM killer how soon to kill the action's processes.
    fn set_oom_rank(&self, rank: OomRank);

    /// Kills the action's processes, but not the helper. Returns false if there were none.
    fn kill(&self) -> bool;

    /// Kills the processes that outlived the helper, as far as the controller can still find them.
    fn kill_orphans(&self);
}
