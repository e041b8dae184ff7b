//! An action that the server has accepted.

use std::{
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::{Duration, SystemTime},
};

use headroom_proto::{ByteSize, Digest, Instance, platform::Requirements, reapi, v1};
use headroom_scheduler::{
    Devices, Estimate, GroupId, JobId, JobSpec, LargeInput, RunningLease, User, estimator::Signature,
};
use headroom_store::{InputTree, Pin};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::active_instances::ActiveAction;
use crate::{images::Image, invocations::RequestContext};

/// The container image that an action runs in.
pub struct ActionImage {
    pub record: v1::Image,
    /// The image must have these facts.
    pub constraints: Vec<reapi::platform::Property>,
    /// This keeps the layers in the store. An action from the journal has none, since its worker has the image.
    pub _in_use: Option<Arc<Image>>,
}

/// An action that has been checked. Its inputs stay in the store for as long as this value lives.
pub struct Action {
    /// This is the id of the action's operation. It is partly random, so that no name recurs after a restart.
    pub id: uuid::Uuid,
    pub digest: Digest,
    pub command: Digest,
    pub input_root: Digest,
    pub timeout: Duration,
    pub do_not_cache: bool,
    pub properties: Vec<reapi::platform::Property>,
    pub devices: Devices,
    pub image: Option<ActionImage>,
    pub input_mounts: Vec<String>,
    /// This says whether the action is a compile or a link, which a pause cannot change the outputs of.
    pub is_compile: bool,
    /// The action's instance shares its results with this group. It is `None` if the action must not be cached.
    pub sharing_group: Option<Instance>,
    pub signature: Signature,
    pub queued_at: SystemTime,
    /// This is the context of the first request for the action. Others may have joined it since.
    pub context: RequestContext,
    pub priority: i32,
    /// The tree pins the inputs. It is set from the start, unless the action comes from the journal.
    pub inputs: OnceLock<Arc<InputTree>>,
    /// This is set if the action has a cached result, but no worker was connected to check that result's host files.
    /// The driver then sends the first lease to this channel, so that the cache is tried again before the action runs.
    pub recheck_cache: Mutex<Option<oneshot::Sender<(JobId, RunningLease)>>>,
    /// An earlier run only seemed to have met a full disk, so the next run's result is final.
    pub had_suspect_run: AtomicBool,
    /// This pins the Action and Command messages.
    pub _pin: Pin,
    /// This lets the pool's workers reach the instance's blobs.
    pub _active: ActiveAction,
}

impl Action {
    /// Returns the digest of the action's image, which is empty if it has none.
    pub fn image_digest(&self) -> &str {
        self.image.as_ref().map_or("", |image| &image.record.digest)
    }

    /// Describes the action to the scheduler. It also writes the memory estimate, and its basis, in `record`.
    pub fn job_spec(
        &self,
        weight: u32,
        wanted: Requirements,
        (mut estimate, basis): (Estimate, &str),
        is_parkable: bool,
        record: &mut v1::ActionRecord,
    ) -> JobSpec {
        record.estimate_bytes = estimate.memory.max(wanted.memory).0;
        record.estimate_basis =
            if wanted.memory > estimate.memory { "its `memory` property" } else { basis }.into();
        estimate.cpus = wanted.cpus.unwrap_or(1).max(estimate.cpus);
        JobSpec {
            devices: self.devices,
            label: self.signature.label.clone(),
            pool: self.signature.pool.clone(),
            constraints: Arc::new(wanted.constraints),
            user: User { name: self.context.user.clone(), weight },
            priority: self.priority,
            declared_memory: wanted.memory,
            estimate,
            group: self.signature.group().map(GroupId),
            is_parkable,
            large_inputs: (self.inputs.get().iter().flat_map(|tree| tree.large_parts()))
                .map(|&(id, bytes)| LargeInput { id, size: ByteSize(bytes) })
                .collect(),
        }
    }
}
