//! Carries out the [`Effect`]s that the scheduler returns.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use headroom_proto::{
    PoolName,
    reapi::ExecuteResponse,
    v1::{self, server_message::Kind},
    wire,
};
use headroom_scheduler::{Effect, Ending, JobId, RunningLease, WorkerId, estimator::Observation};
use headroom_store::Table;
use headroom_support::clock;
use tokio::task::JoinHandle;
use tonic::Code;

use super::Driver;
use crate::execution::{
    journal::{Record, write_with_retry},
    operations::Progress,
    responses::failure,
};

impl Driver {
    /// Carries out `effects` in order. If they end an action that is finished or cancelled, its clients get `response`.
    pub(super) fn apply_effects(&mut self, effects: Vec<Effect>, mut response: Option<ExecuteResponse>) {
        if effects.iter().any(|effect| matches!(effect, Effect::PoolChanged(_))) {
            self.published_pools.send_replace(Arc::new(self.scheduler.pools().clone()));
        }
        let mut orphaned_followers = Vec::new();
        for effect in effects {
            match effect {
                Effect::Start { worker, lease, job, reserved, may_park } => {
                    self.start_run(
                        job,
                        RunningLease { worker, lease, started: self.now(), reserved, may_park },
                    );
                }
                Effect::Prefetch { worker, job } => {
                    if let Some(action) = self.operations.action(job).filter(|_| !self.is_own_worker(worker))
                    {
                        let request = v1::Prefetch {
                            instance: action.signature.instance.as_str().into(),
                            digest_function: action.digest.function.to_wire(),
                            input_root: Some(action.input_root.to_wire()),
                        };
                        self.connections.queue(worker, Kind::Prefetch(request));
                    }
                }
                Effect::Parked { job, size } => {
                    if let Some(action) = self.operations.action(job) {
                        self.recorder.parked(action, size);
                    }
                }
                Effect::Resume { worker, lease, job } => {
                    if let Some(action) = self.operations.action(job) {
                        self.recorder.resumed(action);
                    }
                    self.connections.queue(worker, Kind::Resume(lease.into()));
                }
                Effect::Drain { worker, timeout } => {
                    self.connections
                        .queue(worker, Kind::Drain(v1::Drain { timeout_ms: timeout.map(wire::millis) }));
                }
                Effect::Stop { worker, lease } => self.connections.queue(worker, Kind::Cancel(lease.into())),
                Effect::Waited { job, waits } => {
                    if let Some(action) = self.operations.action(job) {
                        self.recorder.waited(action, waits);
                    }
                }
                Effect::Evicted { job, peak } => {
                    if let Some(action) = self.operations.action(job) {
                        self.recorder.evicted(action, peak);
                        let (history, signature) = (self.history.clone(), action.signature.clone());
                        tokio::spawn(
                            async move { history.record(&signature, Observation::Evicted(peak)).await },
                        );
                    }
                }
                Effect::Requeued { job, why } => {
                    if let Some(action) = self.operations.action(job) {
                        self.journal.remove(action.id);
                        let note = format!("a run of {} {why}; it was queued again", action.signature.label);
                        self.recorder.requeued(action, &why);
                        self.operations.requeued(job, note);
                    }
                }
                Effect::Ended { job, ending } => {
                    let response = match &ending {
                        Ending::Completed => response.take().unwrap_or_default(),
                        // Bazel takes this code as final if it has no details. It would retry most other codes.
                        Ending::Failed(message) => failure(Code::FailedPrecondition, message),
                        Ending::Abandoned => response.take().unwrap_or_else(|| {
                            failure(Code::Cancelled, "the action was stopped, since no client waited for it")
                        }),
                    };
                    if let Some(action) = self.operations.action(job) {
                        self.journal.remove(action.id);
                        self.recorder.ended(action, &ending, &response);
                    }
                    orphaned_followers.extend(self.end_followers(job, &ending, &response));
                    self.operations.end(job, response, self.now());
                }
                Effect::WorkerRemoved { worker } => self.connections.close(worker),
                Effect::PoolChanged(pool) => _ = self.unsaved_pools.insert(pool),
            }
        }
        self.save_pools();
        for job in orphaned_followers {
            self.start_again(job);
        }
    }

    fn start_run(&mut self, job: JobId, run: RunningLease) {
        let Some(action) = self.operations.action(job) else { return };
        let worker = self.scheduler.worker(run.worker);
        let record = v1::RunRecord {
            worker: worker.map(|spec| spec.name.clone()).unwrap_or_default(),
            slots: worker.map_or(0, |spec| spec.slots),
            capacity_bytes: worker.map_or(0, |spec| spec.capacity.0),
            started_at_ms: clock::now_ms(),
            reserved_bytes: run.reserved.0,
            budget_bytes: self.scheduler.budget_of(run.worker).unwrap_or_default().0,
            ..Default::default()
        };
        self.recorder.started(action, record);
        let recheck_cache = action.recheck_cache.lock().take();
        if recheck_cache.is_none_or(|recheck| recheck.send((job, run)).is_err()) {
            self.send_lease(job, &run);
        }
    }

    /// Queues a lease for the journal, and after that for its worker.
    pub(super) fn send_lease(&mut self, job: JobId, run: &RunningLease) {
        let Some(action) = self.operations.action(job) else { return };
        let lease = v1::Lease {
            id: Some(run.lease.into()),
            instance: action.signature.instance.as_str().into(),
            digest_function: action.digest.function.to_wire(),
            command: Some(action.command.to_wire()),
            input_root: Some(action.input_root.to_wire()),
            timeout_ms: wire::millis(action.timeout),
            gpus: action.devices.gpus,
            tpu_chips: action.devices.tpu_chips,
            max_output_bytes: self.store.max_blob_size(&action.signature.instance),
            operation: action.id.to_string(),
            invocation: action.context.invocation.to_string(),
            had_suspect_run: action.had_suspect_run.load(Relaxed),
            may_park: run.may_park,
            is_compile: action.is_compile,
            saves_bandwidth: !self.is_own_worker(run.worker),
            image: action.image.as_ref().map(|image| image.record.clone()),
            image_constraints: action.image.iter().flat_map(|image| image.constraints.clone()).collect(),
            input_mounts: action.input_mounts.clone(),
        };
        // The worker of `headroom up` ends with the server, so a restart has none of its runs to wait for.
        if !self.is_own_worker(run.worker) {
            let record = self.recorder.invocations.in_memory(action.id).unwrap_or_default();
            self.journal.insert(action.id, Record::new(action, lease.clone(), run, record));
        }
        self.connections.queue(run.worker, Kind::Lease(lease));
        self.operations.set_progress(job, &Progress::Running);
    }

    /// Returns whether `worker` runs in this process, as in `headroom up`.
    fn is_own_worker(&self, worker: WorkerId) -> bool {
        self.own_worker.as_ref().is_some_and(|own| own.id == worker)
    }

    /// Begins to store the pools that have changed, and returns true if all of them are stored already. Only one write
    /// is under way at a time, so that an older record cannot replace a newer one.
    pub(super) fn save_pools(&mut self) -> bool {
        let is_idle = self.saving_pools.as_ref().is_none_or(JoinHandle::is_finished);
        if self.unsaved_pools.is_empty() || !is_idle {
            return is_idle;
        }
        let record = |pool: PoolName| (pool.as_str().into(), self.scheduler.pools().record(&pool));
        let records = std::mem::take(&mut self.unsaved_pools).into_iter().map(record).collect();
        let store = self.store.clone();
        self.saving_pools = Some(tokio::spawn(async move {
            if let Err(error) = write_with_retry(&store, Table::Pools, records).await {
                tracing::warn!("cannot store what is known of the pools: {error}");
            }
        }));
        false
    }
}
