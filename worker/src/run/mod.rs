//! Running an action's command.
//!
//! Each slot has a helper process, started with the worker, that spawns its commands. The helper
//! never writes an input, so no command inherits a handle that would make a tool "busy". It adopts
//! orphans, so every process of an action stays beneath it. And it kills them if the worker dies.
//! In a sandbox, a launcher stands between the helper and the command.

pub mod helper;
mod inheritance;
pub mod launcher;
mod overlay;
pub mod refusal;
mod runner;
mod spawn;

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use serde::{Deserialize, Serialize};

pub use runner::Runner;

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
    /// Show `lower` at [`OVERLAY`] in `dir`, and keep what is written there apart.
    Mount {
        lower: PathBuf,
        dir: PathBuf,
    },
    Unmount {
        dir: PathBuf,
    },
}

pub const OVERLAY: &str = "root";

/// A program that starts the launcher in a sandbox. It gets none of the action's variables, which
/// could otherwise load code into it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wrapper {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
    pub wrapper: Option<Wrapper>,
}

/// A helper's reply to [`Order::Run`], once every process of the command is gone.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal, 127 for no such program, 126 for one that cannot run.
    pub code: i32,
    pub cpu_ms: u64,
}

type Reply = Result<Exit, String>;
