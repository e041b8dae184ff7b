//! Defines the messages between the worker and a helper, each of which is one line of JSON.
//!
//! Both ends are the same executable, so the format is free to change.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    landlock::Permission,
    trace::{Trace, TraceConfig},
};
use crate::sys::user::ActionUser;

/// The first argument that makes this program a helper.
pub const HELPER_FLAG: &str = "--internal-action-helper";

/// A request from the worker to a helper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Run(Box<Launch>),
    /// Sends SIGTERM to the command's process group. This request and the next get no reply of their own.
    Terminate,
    /// Sends SIGKILL to every process of the command.
    Kill,
    /// Enters namespaces in which overlays can be mounted. This request must come first, if at all.
    Isolate,
    /// Enters a network namespace that has only loopback. This request must come second, if at all.
    UnshareNetwork,
    /// Has the kernel refuse more than this many processes and threads in the helper's user namespace.
    LimitProcesses(u64),
    /// Mounts an overlay of `lower` at [`OVERLAY_DIR`] in `dir`, which keeps what is written there apart from `lower`.
    Mount {
        lower: PathBuf,
        dir: PathBuf,
        user: Option<ActionUser>,
    },
    Unmount {
        dir: PathBuf,
    },
    /// Tries to freeze a process. This request must be the only one.
    ProbeParking,
}

/// The name of the overlay's mount point in a slot's directory.
pub const OVERLAY_DIR: &str = "root";

/// A step in building a sandbox's file system. The first path is the source on the host or a link's target, and the
/// second is the destination in the sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum MountStep {
    ReadOnly(PathBuf, PathBuf),
    Writable(PathBuf, PathBuf),
    Symlink(PathBuf, PathBuf),
    Device(PathBuf),
}

impl MountStep {
    /// Takes the first of `steps` off if it mounts a directory at `/`. Returns that directory, and the other steps.
    pub fn split_root(steps: &[Self]) -> (Option<&Path>, &[Self]) {
        match steps {
            [Self::Writable(source, destination), rest @ ..] if destination == Path::new("/") => {
                (Some(source), rest)
            }
            _ => (None, steps),
        }
    }

    /// Returns the source on the host or the link's target, and the destination in the sandbox.
    pub fn paths(&self) -> (&Path, &Path) {
        match self {
            Self::ReadOnly(source, destination)
            | Self::Writable(source, destination)
            | Self::Symlink(source, destination) => (source, destination),
            Self::Device(node) => (node, node),
        }
    }
}

/// The command line that starts the launcher in a sandbox. It gets none of the action's variables, which could
/// otherwise load code into it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wrapper {
    pub confinement: Confinement,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The user and the further groups that the launcher switches to before it starts the command.
    pub user: Option<(ActionUser, Vec<u32>)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Confinement {
    /// The wrapper's program is bubblewrap or Apptainer, and makes the sandbox itself.
    ByProgram,
    /// The helper applies `steps` to the empty directory `root`.
    Namespaces {
        root: PathBuf,
        steps: Vec<MountStep>,
    },
    Landlock(Vec<(PathBuf, Permission)>),
}

/// A command to run, with its sandbox and its trace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
    pub wrapper: Option<Wrapper>,
    pub trace_config: Option<TraceConfig>,
}

/// A helper's reply to [`Request::Run`], once every process of the command is gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exit {
    /// The exit code as a shell gives it: 128 plus the signal, 127 for no such program, 126 for one that cannot run.
    pub code: i32,
    pub cpu_ms: u64,
    pub trace: Option<Trace>,
}

pub type Reply = Result<Exit, String>;
