//! Headroom's scheduler decides which action runs on which worker, and what happens when a run fails.
//!
//! The scheduler is a state machine with no I/O, locks or clock. The server, the tests and the simulator all drive it
//! in the same way: they pass an [`Event`] and the current [`Time`] to [`Scheduler::handle`], and carry out the
//! [`Effect`]s that it returns, in order. They also send [`Event::Tick`] at least once a second.
//!
//! # Which module decides what
//!
//! `handler.rs` receives every event and passes it on. `state/` holds the data that the decisions read and change.
//!
//! | Question | Module |
//! |---|---|
//! | Which pool does an action belong in? | `pools/resolve.rs` |
//! | How much memory and time will it need? | [`estimator`], and then `request.rs` |
//! | Which job is next? | `state/fairness.rs` between users, `state/queue.rs` for one user |
//! | On which worker does it start? | `placement.rs`, with `backfill.rs` |
//! | When is a **parked** run resumed, or moved? | `parking.rs` |
//! | Is a run that ran **out of memory**, or was lost, retried? | `retry.rs` |
//! | Is a run that met a full disk retried? | `full_disk.rs` |
//! | When does a job fail because no worker can run it? | `unschedulable.rs` |
//! | Which worker has a job's inputs, and which should fetch them early? | `locality.rs` |
//! | What is a queued job waiting for? | `waiting.rs` |
//! | Which workers should Slurm start? | `provisioning.rs` |
//! | May a worker join its pool? | `pools/admission.rs`, which the operator overrides in `pool_commands.rs` |
//! | What happens when a worker joins, drains or leaves? | `membership.rs` |
//! | What happens to runs from before a server restart? | `restart.rs` |
//! | What would other workers have saved? | [`replay`] |
//! | Which worker checks the host files of a cached result? | `host_files.rs` |
//!
//! The decisions give their reasons as the enums of `reasons.rs`, and `messages.rs` words them for users.
//!
//! # Terms
//!
//! - A *job* is an action that the scheduler has been asked to run. A *run* is one attempt at a job, on one worker,
//!   and a *lease* identifies that run.
//! - A worker's *capacity* is the most memory that it can give to actions. Its *budget* is what it can give now, which
//!   is less while other programs on its host use memory.
//! - A *parked* run is frozen on its worker, with its memory on disk. An *eviction* is a run that is killed for memory.

#![warn(missing_docs)]

mod backfill;
pub mod estimator;
mod events;
mod full_disk;
mod handler;
mod host_files;
mod ids;
mod locality;
mod membership;
mod messages;
mod parking;
mod placement;
mod policy;
mod pool_commands;
mod pools;
mod provisioning;
mod reasons;
pub mod replay;
mod request;
mod resources;
mod restart;
mod retry;
mod spec;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod time;
mod unschedulable;
mod wait_time;
mod waiting;

pub use events::{
    DiskCause, Effect, Ending, Event, LeaseUsage, MemoryKill, Outcome, ProvisioningOffer, RunningLease,
};
pub use host_files::HostFileChecker;
pub use ids::{GroupId, JobId, LeaseId, WorkerId};
pub use policy::Policy;
pub use pools::{PoolConfig, PoolRecord, Pools, ProvisioningLimits};
pub use provisioning::{Demand, ProvisionedWorker, WorkerRequest};
pub use resources::Devices;
pub use spec::{Estimate, JobSpec, LargeInput, Platform, User, WorkerSpec};
pub use state::Scheduler;
pub use time::Time;
pub use wait_time::{WaitCause, WaitTimes};
