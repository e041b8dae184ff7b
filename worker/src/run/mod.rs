//! Running an action's command.
//!
//! Each slot has a helper process, started with the worker, that spawns its commands. The helper
//! never writes an input, so no command inherits a handle that would make a tool "busy". It adopts
//! orphans, so every process of an action stays beneath it. And it kills them if the worker dies.

pub mod helper;
mod runner;

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

pub use runner::Runner;

/// Makes this program a helper, when it is the first argument.
const HELPER_FLAG: &str = "--internal-action-helper";

/// From the worker to a helper, as a line of JSON.
#[derive(Debug, Serialize, Deserialize)]
enum Order {
    Run(Launch),
    Kill,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

/// A helper's reply to [`Order::Run`], once every process of the command is gone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal, 127 for no such program, 126 for one that cannot run.
    pub code: i32,
    pub cpu_ms: u64,
}

type Reply = Result<Exit, String>;
