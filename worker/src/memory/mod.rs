//! Measures actions' memory, and holds them to the worker's budget.
//!
//! The monitor's thread samples each action through a `ProcessController`, and asks the governor which actions to
//! park or kill. Each action that is frozen has a thread of its own, the parker, which uses the crate `headroom-park`.

mod capacity;
mod cgroup;
mod cgroup_controller;
mod controller;
pub mod governor;
mod monitor;
mod oom_signs;
mod parker;
mod parking;
mod proc_controller;
mod proc_meter;
mod watched;

use std::str::FromStr;

use headroom_proto::{Invalid, invalid, quoted};

pub use cgroup::{action_members, leave as leave_cgroup, remove_groups};
pub use monitor::{Monitor, NewAction};
pub use oom_signs::OomSigns;
pub use parker::ParkingSite;
pub use watched::{MemoryReport, parking_failure};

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

/// Returns the warning for a host on which the probe of parking has failed with `error`.
pub fn cannot_park_message(error: &std::io::Error) -> String {
    format!(
        "actions cannot be parked here, so they are killed and run again when memory is short. A test process failed \
         to freeze: {error}. Allow this user ptrace, or pass --park=false."
    )
}
