//! One lease from start to finish: stage the inputs, run the command, upload the outputs, report.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, SystemTime},
};

use headroom_proto::{
    ByteSize, Digest, DigestFunction,
    cas::Cas,
    command::Command,
    connect::Connection,
    reapi::{ActionResult, ExecutedActionMetadata},
    startup::dirs,
    v1::{self, finished::Outcome},
    wire,
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    devices::{Devices, Held},
    disk::blocking,
    environment::{self, Temporary},
    failure::{Failure, patiently},
    inputs::Inputs,
    logs,
    memory::Symptoms,
    outputs::{self, Collected},
    run::Launch,
    sandbox::{self, Sandbox},
    slot::{Ran, Slot},
};

/// A command that fails with less than this free is taken to have failed for that.
const FULL_DISK: ByteSize = ByteSize::mib(4);
/// A cleaner of old files can make staging fail, or cost an action its first run.
const MOST_TRIES: u32 = 4;
/// Slurm and systemd signal every process of a job, and an action may get its signal before the worker.
const STOP_SIGNAL_CODES: [i32; 3] = [128 + libc::SIGHUP, 128 + libc::SIGINT, 128 + libc::SIGTERM];
const STOP_SIGNAL_WAIT: Duration = Duration::from_secs(1);

pub struct Executor {
    pub name: String,
    pub connection: Connection,
    pub inputs: Arc<Inputs>,
    /// The site's variables, beneath those of each command.
    pub environment: BTreeMap<String, String>,
    pub devices: Devices,
    /// The work directory is on tmpfs, so what actions write takes memory.
    pub writes_to_memory: bool,
    pub sandbox: Option<Arc<Sandbox>>,
    /// The worker has its stream to the server.
    pub is_joined: Arc<AtomicBool>,
}

/// One lease in progress.
struct Attempt<'a> {
    executor: &'a Executor,
    slot: &'a mut Slot,
    lease: &'a v1::Lease,
    cancel: &'a CancellationToken,
    times: ExecutedActionMetadata,
    usage: v1::Usage,
}

impl Executor {
    /// After `cancel`, the report means nothing. Either way the slot is left clean.
    pub async fn execute(
        &self,
        slot: &mut Slot,
        lease: &v1::Lease,
        cancel: &CancellationToken,
    ) -> v1::Finished {
        let times = ExecutedActionMetadata {
            worker: self.name.clone(),
            worker_start_timestamp: now(),
            ..Default::default()
        };
        let mut attempt = Attempt { executor: self, slot, lease, cancel, times, usage: v1::Usage::default() };
        let ended = |status: &Status| {
            Outcome::Completed(v1::Completed { result: None, status: Some(wire::embedded_status(status)) })
        };
        let outcome = attempt.carry_out().await.unwrap_or_else(|failure| match failure {
            Failure::Refused(status) => ended(&status),
            Failure::Missing(digests) => Outcome::MissingInputs(v1::MissingInputs {
                digests: digests.iter().map(Digest::to_wire).collect(),
            }),
            // Bazel runs the action again on these two codes.
            Failure::Full(why) => {
                ended(&Status::resource_exhausted(format!("its outputs cannot be stored: {why}")))
            }
            Failure::Outage(why) => ended(&Status::unavailable(why)),
            Failure::Unreachable(why) | Failure::Fault(why) => Outcome::Fault(why),
        });
        let (operation, invocation) = (lease.operation.as_str(), lease.invocation.as_str());
        match &outcome {
            Outcome::Fault(why) if !cancel.is_cancelled() => {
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
}

impl Attempt<'_> {
    async fn carry_out(&mut self) -> Result<Outcome, Failure> {
        let function = DigestFunction::from_wire(self.lease.digest_function)?;
        let cas = Cas::new(self.executor.connection.clone(), self.lease.instance.parse()?, function);
        let command = function.parse(self.lease.command.as_ref(), "command")?;
        let input_root = function.parse(self.lease.input_root.as_ref(), "input_root")?;
        let inputs = &self.executor.inputs;
        self.times.input_fetch_start_timestamp = now();
        let encoded = self.transfer(|| async { Ok(cas.read(command).await?) });
        let (encoded, tree) = tokio::try_join!(encoded, self.transfer(|| inputs.fetch(&cas, input_root)))?;
        let (command, mut fetched) = (Arc::new(Command::parse(&encoded)?), Some(tree));

        let (mut private, mut last_failure) = (false, None);
        for _ in 0..MOST_TRIES {
            let tree = match fetched.take() {
                Some(tree) => tree,
                None => self.transfer(|| inputs.fetch(&cas, input_root)).await?,
            };
            let staged = match inputs.stage(tree, private).await {
                Ok(staged) => staged,
                Err(failure) => {
                    last_failure = Some(failure);
                    continue;
                }
            };
            let outcome = self.run_in(staged.path(), private, &command, &cas).await.transpose();
            self.slot.clear().await;
            let trusted = inputs.take_back(staged).await;
            let why = match outcome {
                Some(outcome) if trusted || matches!(outcome, Ok(Outcome::OutOfMemory(_))) => return outcome,
                Some(_) => "an input changed",
                None => "its overlay refused a rename",
            };
            tracing::info!(
                operation = self.lease.operation,
                invocation = self.lease.invocation,
                "{why} while {:?} ran; running it again with copies of its own",
                command.arguments[0]
            );
            private = true;
        }
        Err(last_failure.unwrap_or_else(|| Failure::Fault("its inputs kept changing".into())))
    }

    /// Returns `None` if the command failed in a way that only its overlay may have caused.
    async fn run_in(
        &mut self,
        root: &Path,
        private: bool,
        command: &Arc<Command>,
        cas: &Cas,
    ) -> Result<Option<Outcome>, Failure> {
        let (shared, user) = (command.clone(), self.slot.user());
        let stage =
            self.slot.prepare(root, private, move |root| outputs::prepare(root, &shared, user)).await?;
        let root = stage.for_worker;
        self.times.input_fetch_completed_timestamp = now();

        let sandbox = self.executor.sandbox.clone();
        let devices =
            self.unless_cancelled(self.executor.devices.take(self.lease, sandbox.is_some())).await?;
        let mut launch = self.launch(&root, command, &devices).await;
        if let Some(sandbox) = sandbox {
            let (slot, nodes) = (self.slot.dir().clone(), devices.nodes.clone());
            launch.wrapper = Some(blocking(move || sandbox.wrap(&stage.for_helper, &slot, &nodes)).await?);
        }
        let timeout = Duration::from_millis(self.lease.timeout_ms);
        let (logs, mut flooded) = (self.slot.logs(), false);
        let abort = async {
            flooded = self.cancel.run_until_cancelled(logs::flood(&logs)).await.is_some();
        };
        let files = self.files_in_memory(&root, command);
        self.times.execution_start_timestamp = now();
        let ran = self.slot.run(self.lease.id.unwrap_or_default(), launch, files, timeout, abort).await;
        drop(devices);
        let ran = ran.map_err(|error| Failure::Fault(format!("cannot run the command: {error}")))?;
        self.times.execution_completed_timestamp = now();
        self.usage = ran.usage;
        if let Some(kill) = ran.observed.killed {
            return Ok(Some(Outcome::OutOfMemory(kill)));
        }
        if ran.exit.code != 0 && !ran.stopped && self.overlay_refused_a_rename().await? {
            return Ok(None);
        }
        let is_signalled = !ran.stopped && STOP_SIGNAL_CODES.contains(&ran.exit.code);
        let pause = async {
            if is_signalled {
                tokio::time::sleep(STOP_SIGNAL_WAIT).await;
            }
            Ok(())
        };
        self.unless_cancelled(pause).await?;

        let name = &self.executor.name;
        let stopped = ran.stopped.then(|| {
            if flooded {
                Status::failed_precondition(format!(
                    "it printed over {} on {name}. Have it print less",
                    logs::FLOOD
                ))
            } else {
                Status::deadline_exceeded(format!("it ran for its whole timeout of {timeout:?} on {name}"))
            }
        });
        self.hand_in(root, command, cas, &ran, stopped).await.map(Some)
    }

    /// An overlay that an ordinary user mounts answers EXDEV to the renaming of an input directory. `mv` then
    /// copies it, but most other programs fail.
    async fn overlay_refused_a_rename(&self) -> io::Result<bool> {
        if !self.slot.is_mounted() {
            return Ok(false);
        }
        let logs = self.slot.logs();
        blocking(move || {
            let said = logs::tails(logs.each_ref().map(PathBuf::as_path)).to_ascii_lowercase();
            Ok(said.contains("cross-device link"))
        })
        .await
    }

    /// Uploads what a run left. `stopped` says why it did not end by itself.
    async fn hand_in(
        &mut self,
        root: PathBuf,
        command: &Arc<Command>,
        cas: &Cas,
        &Ran { exit, observed, .. }: &Ran,
        stopped: Option<Status>,
    ) -> Result<Outcome, Failure> {
        self.times.output_upload_start_timestamp = now();
        let (shared, logs, function, cancel) =
            (command.clone(), self.slot.logs(), cas.function(), self.cancel.clone());
        let capacity =
            ByteSize(Some(self.lease.max_output_bytes).filter(|most| *most > 0).unwrap_or(u64::MAX));
        let in_doubt = stopped.is_none() && (observed.was_tight || observed.stray_kill == Some(true));
        let collected = blocking(move || {
            let logs = logs.each_ref().map(PathBuf::as_path);
            if in_doubt && Symptoms::read(exit.code, logs).suggest_shortage(&observed) {
                return Ok(None);
            }
            if exit.code != 0
                && dirs::free_space(&root).is_ok_and(|(free, inodes)| free < FULL_DISK || inodes < 16)
            {
                return Err(io::Error::from(io::ErrorKind::StorageFull).into());
            }
            logs.into_iter().try_for_each(logs::shorten)?;
            let collected = Collected::gather(&root, &shared, logs, function, capacity, cancel)?;
            // An overlay goes with its helper, and then the outputs only seem to be absent.
            if root.starts_with("/proc") {
                std::fs::metadata(&root)?;
            }
            Ok::<_, Failure>(Some(collected))
        });
        // Why it was stopped matters more than that its output is too large to store.
        let blame = |failure| match (failure, &stopped) {
            (Failure::Refused(_) | Failure::Full(_), Some(why)) => Failure::Refused(why.clone()),
            (failure, _) => failure,
        };
        let Some(collected) = collected.await.map_err(blame)? else {
            return Ok(Outcome::OutOfMemory(observed.suspicion));
        };
        self.transfer(|| collected.upload(cas)).await.map_err(blame)?;
        self.times.output_upload_completed_timestamp = now();
        self.times.worker_completed_timestamp = now();

        let result = ActionResult {
            exit_code: exit.code,
            execution_metadata: Some(self.times.clone()),
            ..collected.result
        };
        Ok(Outcome::Completed(v1::Completed {
            result: Some(result),
            status: stopped.as_ref().map(wire::embedded_status),
        }))
    }

    async fn launch(&self, root: &Path, command: &Command, devices: &Held) -> Launch {
        let (kind, slots_own) =
            (self.executor.sandbox.as_ref().map(|sandbox| sandbox.kind), self.slot.temporary_dir());
        let (root, temporary) = match kind {
            Some(kind) if kind.has_mounts() => (Path::new(sandbox::ROOT), Temporary::Mounted),
            Some(_) => (root, Temporary::Only(&slots_own)),
            None => (root, Temporary::Default(&slots_own)),
        };
        let mut environment =
            environment::merge(&self.executor.environment, &command.environment, temporary).await;
        environment.extend(devices.environment.clone());
        let [stdout, stderr] = self.slot.logs();
        Launch {
            arguments: command.arguments.clone(),
            environment,
            directory: root.join(&command.working_directory),
            stdout,
            stderr,
            wrapper: None,
        }
    }

    fn files_in_memory(&self, root: &Path, command: &Command) -> Vec<PathBuf> {
        let outputs = command.outputs.iter().map(|output| root.join(&output.path));
        if self.executor.writes_to_memory {
            outputs.chain([self.slot.dir().clone()]).collect()
        } else {
            Vec::new()
        }
    }

    async fn transfer<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        transfer: impl FnMut() -> F,
    ) -> Result<T, Failure> {
        self.unless_cancelled(patiently(&self.executor.is_joined, transfer)).await
    }

    async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.cancel
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(Failure::Fault("the lease was cancelled".into())))
    }
}

#[allow(clippy::unnecessary_wraps, reason = "the type of every field that takes it")]
fn now() -> Option<headroom_proto::google::protobuf::Timestamp> {
    Some(wire::timestamp(SystemTime::now()))
}
