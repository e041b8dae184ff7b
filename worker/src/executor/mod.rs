//! Runs the action of a lease in a slot, and turns the outcome into a report for the server.

mod attempt;
mod devices;
pub mod environment;
mod outputs;
mod platform;
mod slot;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use headroom_client::{cas::Cas, connect::Connection};
use headroom_proto::{
    ByteSize, Digest, DigestFunction,
    v1::{self, finished::Outcome},
    wire,
};
use headroom_support::blocking;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use attempt::Attempt;
pub use devices::Devices;
pub use slot::Slot;

use crate::{
    failure::Failure, host_files::HostFiles, images::Images, inputs::Inputs, run::MountStep,
    sandbox::Sandbox, watchdog::Watchdog,
};

/// The parts of a worker that all of its slots share.
pub struct Executor {
    pub name: String,
    pub connection: Connection,
    pub inputs: Arc<Inputs>,
    pub images: Arc<Images>,
    /// The worker's architecture, as its fact `arch` gives it.
    pub arch: String,
    pub host_files: Arc<HostFiles>,
    pub watchdog: Arc<Watchdog>,
    /// The worker's `--env`. A command's own variables take precedence.
    pub environment: BTreeMap<String, String>,
    pub devices: Devices,
    /// This says whether the work directory is on tmpfs, so that what actions write takes memory.
    pub is_on_tmpfs: bool,
    pub sandbox: Option<Arc<Sandbox>>,
    /// This says whether the host and the operator let the worker park actions.
    pub can_park: bool,
    /// The mount that shows the worker's capacity as the limit of an action's cgroup, where the worker cannot set that.
    pub memory_limit_mount: Option<MountStep>,
    /// This says whether the worker has a stream to the server.
    pub is_joined: Arc<AtomicBool>,
}

impl Executor {
    /// Runs `lease` in `slot` and returns its report. The report is meaningless if `cancel` was cancelled. The slot is
    /// left clean in either case.
    pub async fn execute(
        &self,
        slot: &mut Slot,
        lease: &v1::Lease,
        cancel: &CancellationToken,
    ) -> v1::Finished {
        let mut attempt = Attempt::new(self, slot, lease, cancel);
        let completed_with = |status: &Status| {
            Outcome::Completed(v1::Completed {
                status: Some(wire::embedded_status(status)),
                ..Default::default()
            })
        };
        let outcome =
            self.attribute_to_full_disk(attempt.run().await).await.unwrap_or_else(|failure| match failure {
                Failure::ActionError(status) => completed_with(&status),
                Failure::MissingBlobs(digests) => Outcome::MissingInputs(v1::MissingInputs {
                    digests: digests.iter().map(Digest::to_wire).collect(),
                }),
                // Bazel runs the action again on these two codes.
                Failure::StoreFull(reason) => completed_with(&Status::resource_exhausted(format!(
                    "its outputs cannot be stored: {reason}"
                ))),
                Failure::StoreUnavailable(reason) => completed_with(&Status::unavailable(reason)),
                Failure::DiskFull(full) => Outcome::DiskFull(full),
                Failure::Unreachable(reason) | Failure::Fault(reason) => Outcome::Fault(reason),
            });
        let (operation, invocation) = (lease.operation.as_str(), lease.invocation.as_str());
        match &outcome {
            Outcome::Fault(reason) | Outcome::DiskFull(v1::DiskFull { message: reason, .. })
                if !cancel.is_cancelled() =>
            {
                tracing::warn!(operation, invocation, "an action was given back: {reason}");
            }
            Outcome::OutOfMemory(_) if !cancel.is_cancelled() => {
                tracing::info!(
                    operation,
                    invocation,
                    "an action was stopped for memory at {}",
                    ByteSize(attempt.usage.peak_bytes)
                );
            }
            _ => tracing::debug!(operation, invocation, "an action ended after {} ms", attempt.usage.wall_ms),
        }
        v1::Finished { lease: lease.id, usage: Some(attempt.usage), outcome: Some(outcome) }
    }

    /// Downloads the inputs that `request` names into the cache.
    pub async fn prefetch(&self, request: &v1::Prefetch) -> Result<(), Failure> {
        let function = DigestFunction::from_wire(request.digest_function)?;
        let cas =
            Cas::new(self.connection.clone(), request.instance.parse()?, function).saving_bandwidth(true);
        self.inputs.fetch(&cas, function.parse(request.input_root.as_ref(), "input_root")?).await.map(drop)
    }

    /// Reports any fault of the worker as a full disk while the disk is full, and then frees what space the worker can.
    async fn attribute_to_full_disk(&self, outcome: Result<Outcome, Failure>) -> Result<Outcome, Failure> {
        let (Err(Failure::Fault(_) | Failure::DiskFull(_)), watchdog, inputs) =
            (&outcome, self.watchdog.clone(), self.inputs.clone())
        else {
            return outcome;
        };
        let images = self.images.clone();
        let evict = move |_: &v1::DiskFull| {
            inputs.evict_unused();
            images.evict_unused();
        };
        let disk_check = blocking(move || watchdog.describe_if_full().inspect(evict));
        match (outcome, disk_check.await?) {
            (Err(Failure::Fault(_)), Some(full)) => Err(Failure::DiskFull(full)),
            (outcome, _) => outcome,
        }
    }
}
