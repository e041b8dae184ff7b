//! Measures actions' memory, and holds them to the worker's budget.
//!
//! The monitor's thread samples each action through a `ProcessController`, asks the governor which actions to evict,
//! and kills those through the same controller.

mod capacity;
mod cgroup;
mod cgroup_controller;
mod controller;
pub mod governor;
mod monitor;
mod oom_signs;
mod proc_controller;

use std::str::FromStr;

use headroom_proto::{Invalid, invalid, quoted};

pub use cgroup::{action_members, leave as leave_cgroup, remove_groups};
pub use monitor::{MemoryReport, Monitor, NewAction};
pub use oom_signs::OomSigns;

/// The operator's choice of how memory is measured.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BackendChoice {
    /// The worker uses cgroups if it may make them, and otherwise /proc.
    #[default]
    Auto,
    Cgroup(cgroup::Version),
    Proc,
}

impl FromStr for BackendChoice {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.to_ascii_lowercase().replace([' ', '-', '_', '/', 'v'], "").as_str() {
            "auto" => Ok(Self::Auto),
            "cgroup2" => Ok(Self::Cgroup(cgroup::Version::V2)),
            "cgroup1" => Ok(Self::Cgroup(cgroup::Version::V1)),
            "proc" => Ok(Self::Proc),
            _ => {
                Err(invalid!("{} is not a memory backend; use auto, cgroup2, cgroup1 or proc", quoted(text)))
            }
        }
    }
}
