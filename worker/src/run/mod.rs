//! Runs an action's command.
//!
//! Each slot has a helper process, started with the worker, that spawns its commands. The helper never writes an input,
//! so no command inherits a handle that would make a tool "busy". It adopts orphans, so every process of an action
//! stays beneath it, and it kills them if the worker dies. In a sandbox, a launcher stands between the helper and the
//! command.

mod client;
pub mod helper;
mod landlock;
pub mod launcher;
pub mod logs;
mod namespaces;
pub mod native_flags;
mod overlay;
mod parking_probe;
mod process_state;
mod protocol;
mod seccomp;
mod spawn;
pub mod spawn_error;
mod start;
mod trace;

pub use client::{HelperClient, Isolation};
pub use landlock::Permission;
pub use namespaces::{DEVICES, mount_points};
pub use protocol::{Confinement, Exit, HELPER_FLAG, Launch, MountStep, OVERLAY_DIR, Request, Wrapper};
pub use trace::{ExcusedInterruptions, FileAccess, PathOwnership, Trace, TraceConfig, traced_calls};
