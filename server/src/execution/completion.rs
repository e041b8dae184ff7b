//! Handles what workers report: that they have joined, that they are alive, and how each run ended.

use std::{collections::HashSet, sync::atomic::Ordering::Relaxed, time::Duration};

use headroom_proto::{
    ByteSize,
    command::Command,
    limits::MAX_MESSAGE_BYTES,
    reapi::{ActionResult, ExecuteResponse},
    v1::{self, finished::Outcome as Reported},
    wire,
};
use headroom_scheduler::{
    DiskCause, Event, LeaseId, MemoryKill, Outcome, WorkerId, WorkerSpec, estimator::Observation,
};
use headroom_store::{Origin, StoreError};
use headroom_support::{blocking, clock};
use tokio::sync::mpsc;
use tonic::Code;

use super::{
    ExecutionError, ExecutionService, Session,
    action::Action,
    command::DriverCommand,
    responses::{failure, missing_blobs},
};
use crate::explain::{RunEnvironment, Symptom};

/// This much of each end of a log is searched for the cause of a failure.
const LOG_END_BYTES: u64 = 32 * 1024;

impl ExecutionService {
    /// Admits a worker. Returns its session, and the messages to send to it.
    pub async fn join_worker(
        &self,
        worker: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        leases: Vec<LeaseId>,
    ) -> Result<(Session, mpsc::Receiver<v1::ServerMessage>), ExecutionError> {
        let joined = self.driver.call(|reply| DriverCommand::JoinWorker {
            worker,
            spec: Box::new(spec),
            budget,
            leases,
            reply,
        });
        joined.await?
    }

    /// Logs that a worker has been refused, and lists it in the status.
    pub async fn on_worker_refused(&self, spec: WorkerSpec, why: &str) {
        tracing::warn!("refused a worker: {why}");
        _ = self.driver.send(DriverCommand::WorkerRefused { spec: Box::new(spec), why: why.into() }).await;
    }

    /// Passes a worker's heartbeat, or the end of its session, to the scheduler.
    pub async fn on_worker_event(&self, session: Session, event: Event) -> Result<(), ExecutionError> {
        self.driver.send(DriverCommand::WorkerEvent { session, event: Box::new(event), response: None }).await
    }

    /// Handles a worker's report that a run has ended. It stores the result first, and only then has the driver answer
    /// the clients and acknowledge the report.
    pub async fn on_finished(&self, session: Session, report: v1::Finished) -> Result<(), ExecutionError> {
        let (worker, lease) = (session.worker, report.lease.unwrap_or_default().into());
        let usage = report.usage.unwrap_or_default();
        let action = self.driver.call(|reply| DriverCommand::FindLease { worker, lease, reply }).await?;
        let (outcome, response) = match (action, report.outcome) {
            (Some((action, spec)), Some(Reported::Completed(completed))) => {
                (Outcome::Completed, Some(self.complete(&action, &spec, completed, usage).await))
            }
            (Some((action, _)), Some(Reported::MissingInputs(missing))) => {
                match self.confirm_missing(&action, &missing).await {
                    Ok(answer) => (Outcome::Completed, Some(answer)),
                    Err(why) => (Outcome::Fault(why), None),
                }
            }
            (_, Some(Reported::OutOfMemory(kill))) if !kill.parking_failure.is_empty() => {
                (Outcome::ParkingFailed(kill.parking_failure.chars().take(1024).collect()), None)
            }
            (_, Some(Reported::OutOfMemory(v1::OutOfMemory { alone, budget_bytes, suspected, .. }))) => {
                (Outcome::OutOfMemory(MemoryKill { alone, budget: ByteSize(budget_bytes), suspected }), None)
            }
            (_, Some(Reported::HandedBack(_))) => (Outcome::HandedBack, None),
            (leased, Some(Reported::DiskFull(v1::DiskFull { message, is_own, is_suspected }))) => {
                let cause = match leased.filter(|_| is_suspected) {
                    Some((action, _)) if !action.had_suspect_run.swap(true, Relaxed) => DiskCause::Suspected,
                    _ if is_own => DiskCause::Own,
                    _ => DiskCause::Other,
                };
                (Outcome::DiskFull { reason: message.chars().take(1024).collect(), cause }, None)
            }
            (_, Some(Reported::Fault(why))) => (Outcome::Fault(why.chars().take(1024).collect()), None),
            // The scheduler ignores a stale lease, whatever its outcome.
            _ => (Outcome::Fault("the worker sent an outcome that this server does not know".into()), None),
        };
        let event = Event::Finished { worker, lease, peak: ByteSize(usage.peak_bytes), outcome };
        self.driver
            .send(DriverCommand::WorkerEvent {
                session,
                event: Box::new(event),
                response: response.map(Box::new),
            })
            .await
    }

    /// Caches the result of a run that has completed, teaches the history, and returns the response for the clients.
    async fn complete(
        &self,
        action: &Action,
        worker: &WorkerSpec,
        completed: v1::Completed,
        usage: v1::Usage,
    ) -> ExecuteResponse {
        let Action { signature, .. } = action;
        let mut status = completed.status.filter(|status| status.code != 0);
        if let Some(status) = &mut status {
            status.message = format!("{}: {}", signature.label, status.message);
        }
        let mut result = completed.result;
        if let Some(result) = &mut result {
            let metadata = result.execution_metadata.get_or_insert_default();
            metadata.queued_timestamp = Some(wire::timestamp(action.queued_at));
            metadata.auxiliary_metadata.push(wire::any("headroom.v1.Usage", &usage));
        } else if status.is_none() {
            return failure(Code::Internal, "the worker sent neither a result nor an error");
        }

        if let Some(result) = &result
            && let Err(StoreError::Missing(_)) =
                self.store.check_complete(&signature.instance, action.digest.function, result).await
        {
            // Bazel runs the action again when it gets this code.
            return failure(
                Code::ResourceExhausted,
                format!(
                    "{}: its outputs were evicted before its result was stored. Raise the server's --max-size, or the instance's quota",
                    signature.label
                ),
            );
        }

        let peak = ByteSize(usage.peak_bytes);
        let success = result.as_ref().filter(|result| result.exit_code == 0 && status.is_none());
        let seen = success.map_or(Observation::Reached(peak), |_| Observation::Succeeded {
            peak,
            wall: Duration::from_millis(usage.wall_ms),
            cpu: Duration::from_millis(usage.cpu_ms),
        });
        // With no trace, nothing shows whether some script compiled for the processor that it ran on.
        let is_untraced = completed.host_files.as_ref().is_some_and(|files| files.paths.is_empty());
        let may_target_processor = completed.targets_own_processor || is_untraced;
        let origin = Origin {
            pool: worker.pool.to_string(),
            fingerprint: worker.platform.fingerprint.to_string(),
            properties: action.properties.clone(),
            host_files: completed.host_files,
            processor: if may_target_processor {
                worker.platform.toolset.processor.clone()
            } else {
                String::new()
            },
            targets_processor: completed.targets_own_processor,
            made_at_ms: clock::now_ms(),
            image: action.image_digest().into(),
        };
        let missing_output = match success {
            Some(result) => self.describe_missing_output(action, result).await,
            None => None,
        };
        let is_cacheable = !action.do_not_cache && !completed.is_uncacheable && missing_output.is_none();
        let cache = async {
            let Some(result) = success.filter(|_| is_cacheable) else {
                return;
            };
            if action.sharing_group.is_some() {
                Box::pin(self.share_result(action, result, origin.clone())).await;
            }
            if let Err(error) =
                self.store.put_result(&signature.instance, action.digest, result.clone(), Some(origin)).await
            {
                tracing::warn!(operation = %action.id, invocation = &*action.context.invocation, "cannot cache the result of {}: {error}", signature.label);
            }
        };
        let learn = async {
            self.history.record(signature, seen).await;
            if let Some((result, inputs)) = success.zip(action.inputs.get()) {
                let outputs = result
                    .output_files
                    .iter()
                    .map(|file| action.digest.function.parse(file.digest.as_ref(), "output"));
                let duration = Duration::from_millis(usage.wall_ms);
                self.history
                    .record_dependencies(signature, duration, inputs.clone(), outputs.flatten().collect())
                    .await;
            }
        };
        tokio::join!(learn, cache);
        let message = match &result {
            Some(result) if result.exit_code != 0 && status.is_none() => {
                self.explain(action, worker, result).await
            }
            _ => missing_output,
        };
        ExecuteResponse { result, status, message: message.unwrap_or_default(), ..Default::default() }
    }

    /// Names an output that a genrule has not made, for which Bazel fails the build. Other kinds of action may leave some
    /// of their outputs out.
    async fn describe_missing_output(&self, action: &Action, result: &ActionResult) -> Option<String> {
        let signature = Some(&action.signature).filter(|signature| signature.tool == "Genrule")?;
        let encoded =
            self.store.read_message(&signature.instance, action.command, MAX_MESSAGE_BYTES, "the Command");
        let command = Command::parse(&encoded.await.ok()?).ok()?;
        let files = result.output_files.iter().map(|file| &file.path);
        let directories = result.output_directories.iter().map(|directory| &directory.path);
        #[allow(deprecated, reason = "Bazel 6 asks for these")]
        let links = result.output_file_symlinks.iter().chain(&result.output_directory_symlinks);
        let made: HashSet<_> = files.chain(directories).chain(links.map(|link| &link.path)).collect();
        let missing = command.outputs.iter().find(|output| !made.contains(&output.declared))?;
        Some(format!("{} did not make its output {}.", signature.label, missing.path))
    }

    /// Returns the reason why an action failed, if the start or the end of its output points to the platform.
    async fn explain(&self, action: &Action, worker: &WorkerSpec, result: &ActionResult) -> Option<String> {
        // The advice is about the pool's software, which an action in an image does not see.
        if action.image.is_some() {
            return None;
        }
        let mut output = Vec::new();
        // Bazel sends all that a test prints to standard output.
        for log in [&result.stderr_digest, &result.stdout_digest] {
            let Ok(digest) = action.digest.function.parse(log.as_ref(), "log") else { continue };
            let reader = self.store.reader(&action.signature.instance, digest).await.ok()??;
            let head = digest.size.min(LOG_END_BYTES);
            let tail = (digest.size - head).min(LOG_END_BYTES);
            for (offset, length) in [(0, head), (digest.size - tail, tail)] {
                output.extend(reader.read_at(offset, length.try_into().ok()?).await.ok()?);
            }
            output.push(b'\n');
        }
        let code = result.exit_code;
        let symptom = blocking(move || Symptom::find(code, &String::from_utf8_lossy(&output)));
        let symptom = symptom.await.ok()??;
        let pools = self.shared.pools.borrow().clone();
        let environment = RunEnvironment { worker, leased_gpus: action.devices.gpus, pools: &pools };
        Some(format!("{} {}", action.signature.label, environment.explain(&symptom)?))
    }

    /// Checks the inputs that a worker could not get. If they really are gone or corrupt, returns a response that makes
    /// the client upload them again. Otherwise the error describes the worker's fault.
    async fn confirm_missing(
        &self,
        action: &Action,
        missing: &v1::MissingInputs,
    ) -> Result<ExecuteResponse, String> {
        let digests = missing
            .digests
            .iter()
            .filter_map(|digest| action.digest.function.parse(Some(digest), "digest").ok());
        match self.store.verify(&action.signature.instance, digests.collect()).await {
            Ok(gone) if gone.is_empty() => {
                Err("inputs that are sound in the store reached the worker damaged".into())
            }
            Ok(gone) => Ok(ExecuteResponse { status: Some(missing_blobs(&gone)), ..Default::default() }),
            Err(error) => Err(error.to_string()),
        }
    }
}
