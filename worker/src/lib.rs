//! Headroom's worker takes leases from a server, and runs their actions within a memory budget.
//!
//! Each module imports only from those below it in this map.
//!
//! | Module | Job |
//! |---|---|
//! | `commands` | The subcommands `worker` and `doctor` |
//! | `reexec` | The hidden modes in which the worker starts its own program again |
//! | `worker` | Building a [`Worker`] from the parts below, running it and stopping it |
//! | `config` | Flags, environment variables and the config file |
//! | `session` | The stream to the server, the leases that the worker holds, and draining |
//! | `executor` | One action from lease to report: its slot, devices, environment and outputs |
//! | `watchdog` | The limits on an action's disk space and processes, and noticing a full disk |
//! | `images` | The cache of unpacked container images |
//! | `inputs` | The local blob cache, and the input roots that are made from it |
//! | `host_files` | The state of the host's files that a cached result depends on |
//! | `sandbox` | Choosing a sandbox, and deciding what an action sees in it |
//! | `work_dir` | Claiming the work directory, and cleaning up after a worker that died |
//! | `memory` | Measuring actions' memory, and parking or killing actions when it runs short |
//! | `facts` | Detecting the host's compilers, libraries and accelerators |
//! | `run` | The helper process that confines, starts, traces and reaps a slot's commands |
//! | `backoff`, `failure` | Retrying calls to the server, and why an action gave no result |
//! | `sys` | Files, /proc and user ids |
//!
//! The first process in a sandbox is a separate small program, in `launcher/`.

#![warn(missing_docs)]

mod backoff;
mod commands;
mod config;
mod executor;
mod facts;
mod failure;
mod host_files;
mod images;
mod inputs;
mod memory;
mod reexec;
mod run;
mod sandbox;
mod session;
mod sys;
mod watchdog;
mod work_dir;
mod worker;

pub use commands::{doctor::DoctorCommand, worker::WorkerCommand};
pub use config::{WorkerArgs, WorkerConfig};
pub use executor::environment;
pub use memory::governor;
pub use reexec::run_helper_if_requested;
pub use worker::{ServerConnections, Worker};
