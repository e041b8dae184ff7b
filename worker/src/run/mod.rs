//! Running an action's command.
//!
//! Each slot has a helper process, started with the worker, that spawns its commands. The helper
//! never writes an input, so no command inherits a handle that would make a tool "busy". It adopts
//! orphans, so every process of an action stays beneath it. And it kills them if the worker dies.
//! In a sandbox, a launcher stands between the helper and the command.

pub mod helper;
mod inheritance;
mod landlock;
pub mod launcher;
mod namespaces;
mod overlay;
pub mod refusal;
mod runner;
mod seccomp;
mod spawn;
mod start;
mod trace;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use landlock::Permission;
pub use namespaces::{DEVICES, mount_points};
pub use runner::{Isolation, Runner};
pub use trace::{Areas, Trace, Tracing, Use};

use crate::user::ActionUser;

/// Makes this program a helper, when it is the first argument.
const HELPER_FLAG: &str = "--internal-action-helper";

/// From the worker to a helper, as a line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Run(Box<Launch>),
    /// Sends SIGTERM to the command's process group. This order and the next get no reply of their own.
    Terminate,
    /// Sends SIGKILL to every process of the command.
    Kill,
    /// Enter namespaces in which overlays can be mounted. It must come first, if at all.
    Isolate,
    /// Enter a network namespace that has only loopback. It must come second, if at all.
    LeaveNetwork,
    /// Have the kernel refuse more than this many processes and threads in the helper's user namespace.
    LimitProcesses(u64),
    /// Show `lower` at [`OVERLAY`] in `dir`, and keep what is written there apart.
    Mount {
        lower: PathBuf,
        dir: PathBuf,
        user: Option<ActionUser>,
    },
    Unmount {
        dir: PathBuf,
    },
}

pub const OVERLAY: &str = "root";

/// One step in laying a sandbox out. Each has the path on the host first, or a link's target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Step {
    ReadOnly(PathBuf, PathBuf),
    Writable(PathBuf, PathBuf),
    Symlink(PathBuf, PathBuf),
    Device(PathBuf),
}

impl Step {
    /// Returns the path on the host or the link's target, and the place in the sandbox.
    pub fn paths(&self) -> (&Path, &Path) {
        match self {
            Self::ReadOnly(source, place) | Self::Writable(source, place) | Self::Symlink(source, place) => {
                (source, place)
            }
            Self::Device(node) => (node, node),
        }
    }
}

/// How the launcher is started in a sandbox. It gets none of the action's variables, which could otherwise load
/// code into it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wrapper {
    pub confinement: Confinement,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The launcher becomes this user, with these further groups, before it starts the command.
    pub user: Option<(ActionUser, Vec<u32>)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Confinement {
    /// The wrapper's program is bubblewrap or Apptainer, and makes the sandbox itself.
    ByProgram,
    /// The helper lays `steps` out on the empty directory `root`.
    Namespaces {
        root: PathBuf,
        steps: Vec<Step>,
    },
    Landlock(Vec<(PathBuf, Permission)>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
    pub wrapper: Option<Wrapper>,
    pub tracing: Option<Tracing>,
}

/// A helper's reply to [`Order::Run`], once every process of the command is gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal, 127 for no such program, 126 for one that cannot run.
    pub code: i32,
    pub cpu_ms: u64,
    pub trace: Option<Trace>,
}

type Reply = Result<Exit, String>;
