//! Carries a lease out, and turns whatever comes of it into a report.

mod attempt;
mod devices;
mod environment;
mod outputs;
mod slot;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use headroom_client::connect::Connection;
use headroom_proto::{
    ByteSize, Digest,
    v1::{self, finished::Outcome},
    wire,
};
use headroom_support::blocking;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use attempt::Attempt;
pub use devices::Devices;
pub use slot::Slot;

use crate::{failure::Failure, host_files::HostFiles, inputs::Inputs, sandbox::Sandbox, watchdog::Bounds};

pub struct Executor {
    pub name: String,
    pub connection: Connection,
    pub inputs: Arc<Inputs>,
    pub host_files: Arc<HostFiles>,
    pub bounds: Arc<Bounds>,
    /// The site's variables, beneath those of each command.
    pub environment: BTreeMap<String, String>,
    pub devices: Devices,
    /// The work directory is on tmpfs, so what actions write takes memory.
    pub writes_to_memory: bool,
    pub sandbox: Option<Arc<Sandbox>>,
    /// The worker has its stream to the server.
    pub is_joined: Arc<AtomicBool>,
}

impl Executor {
    /// After `cancel`, the report means nothing. Either way the slot is left clean.
    pub async fn execute(
        &self,
        slot: &mut Slot,
        lease: &v1::Lease,
        cancel: &CancellationToken,
    ) -> v1::Finished {
        let mut attempt = Attempt::new(self, slot, lease, cancel);
        let ended = |status: &Status| {
            Outcome::Completed(v1::Completed {
                status: Some(wire::embedded_status(status)),
                ..Default::default()
            })
        };
        let outcome =
            self.blame_the_disk(attempt.carry_out().await).await.unwrap_or_else(|failure| match failure {
                Failure::Refused(status) => ended(&status),
                Failure::Missing(digests) => Outcome::MissingInputs(v1::MissingInputs {
                    digests: digests.iter().map(Digest::to_wire).collect(),
                }),
                // Bazel runs the action again on these two codes.
                Failure::Full(why) => {
                    ended(&Status::resource_exhausted(format!("its outputs cannot be stored: {why}")))
                }
                Failure::Outage(why) => ended(&Status::unavailable(why)),
                Failure::DiskFull(full) => Outcome::DiskFull(full),
                Failure::Unreachable(why) | Failure::Fault(why) => Outcome::Fault(why),
            });
        let (operation, invocation) = (lease.operation.as_str(), lease.invocation.as_str());
        match &outcome {
            Outcome::Fault(why) | Outcome::DiskFull(v1::DiskFull { message: why, .. })
                if !cancel.is_cancelled() =>
            {
                tracing::warn!(operation, invocation, "an action was given back: {why}");
            }
            Outcome::OutOfMemory(_) => {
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

    /// Takes any fault for a full disk while the disk is full, and then frees what space the worker can.
    async fn blame_the_disk(&self, outcome: Result<Outcome, Failure>) -> Result<Outcome, Failure> {
        let (Err(Failure::Fault(_) | Failure::DiskFull(_)), bounds, inputs) =
            (&outcome, self.bounds.clone(), self.inputs.clone())
        else {
            return outcome;
        };
        let look = blocking(move || bounds.fullness().inspect(|_| inputs.shed()));
        match (outcome, look.await?) {
            (Err(Failure::Fault(_)), Some(full)) => Err(Failure::DiskFull(full)),
            (outcome, _) => outcome,
        }
    }
}
