//! One lease from start to finish: stage the inputs, run the command, and upload the outputs.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use headroom_client::cas::Cas;
use headroom_proto::{
    ByteSize, DigestFunction,
    command::Command,
    reapi::{ActionResult, ExecutedActionMetadata},
    v1::{self, finished::Outcome},
    wire,
};
use headroom_support::{blocking, try_blocking};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    Executor,
    devices::Held,
    environment,
    environment::Temporary,
    outputs,
    outputs::Collected,
    slot::{Ran, Slot},
};
use crate::{
    failure::Failure,
    inputs::Staged,
    memory::Symptoms,
    retry::retry_transfer,
    run::{Exit, Launch, Trace, logs, native_flags},
    sandbox,
    watchdog::Breach,
};

/// A cleaner of old files can make staging fail, or cost an action a run. So can its overlay, or its trace.
const MAX_TRIES: u32 = 5;
/// Slurm and systemd signal every process of a job, and an action may get its signal before the worker.
const STOP_SIGNAL_CODES: [i32; 3] = [128 + libc::SIGHUP, 128 + libc::SIGINT, 128 + libc::SIGTERM];
const STOP_SIGNAL_WAIT: Duration = Duration::from_secs(1);

/// One lease in progress.
pub struct Attempt<'a> {
    executor: &'a Executor,
    slot: &'a mut Slot,
    lease: &'a v1::Lease,
    cancel: &'a CancellationToken,
    times: ExecutedActionMetadata,
    pub usage: v1::Usage,
    /// The next run is to be traced.
    is_traced: bool,
}

/// How one run of the command ended.
enum Verdict {
    Final(Box<Outcome>),
    /// The command failed in a way that only its overlay may have caused.
    OverlayRefused,
    /// The trace may have changed what the command did.
    Disturbed,
}

impl<'a> Attempt<'a> {
    pub fn new(
        executor: &'a Executor,
        slot: &'a mut Slot,
        lease: &'a v1::Lease,
        cancel: &'a CancellationToken,
    ) -> Self {
        let times = ExecutedActionMetadata {
            worker: executor.name.clone(),
            worker_start_timestamp: now(),
            ..Default::default()
        };
        Self { executor, slot, lease, cancel, times, usage: v1::Usage::default(), is_traced: true }
    }

    pub async fn carry_out(&mut self) -> Result<Outcome, Failure> {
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
        for _ in 0..MAX_TRIES {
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
            let verdict = self.run_in(&staged, &command, &cas).await;
            self.slot.clear().await;
            let trusted = inputs.take_back(staged).await;
            private |= !matches!(verdict, Ok(Verdict::Disturbed));
            let (why, how) = match verdict {
                Ok(Verdict::Final(outcome)) if trusted || matches!(*outcome, Outcome::OutOfMemory(_)) => {
                    return Ok(*outcome);
                }
                Err(failure) if trusted || matches!(failure, Failure::DiskFull(_)) => return Err(failure),
                Ok(Verdict::Disturbed) => ("the trace got in the way", "untraced"),
                Ok(Verdict::OverlayRefused) => ("its overlay refused a rename", "with copies of its own"),
                _ => ("an input changed", "with copies of its own"),
            };
            tracing::info!(
                operation = self.lease.operation,
                invocation = self.lease.invocation,
                "{why} while {:?} ran; running it again {how}",
                command.arguments[0]
            );
        }
        Err(last_failure.unwrap_or_else(|| Failure::Fault("its inputs kept changing".into())))
    }

    async fn run_in(
        &mut self,
        staged: &Staged,
        command: &Arc<Command>,
        cas: &Cas,
    ) -> Result<Verdict, Failure> {
        let (shared, user) = (command.clone(), self.slot.user());
        let furnish = move |root: &Path| outputs::prepare(root, &shared, user);
        let stage = self.slot.prepare(staged.path(), staged.is_private(), furnish).await?;
        let root = stage.for_worker;
        self.times.input_fetch_completed_timestamp = now();

        let sandbox = self.executor.sandbox.clone();
        let devices =
            self.unless_cancelled(self.executor.devices.take(self.lease, sandbox.is_some())).await?;
        let mut launch = self.launch(&root, command, &devices).await;
        launch.tracing = self.executor.host_files.tracing(staged.has_links()).filter(|_| self.is_traced);
        if let Some(sandbox) = sandbox {
            let (slot, nodes) = (self.slot.dir().clone(), devices.nodes.clone());
            launch.wrapper =
                Some(try_blocking(move || sandbox.wrap(&stage.for_helper, &slot, &nodes)).await?);
        }
        let timeout = Duration::from_millis(self.lease.timeout_ms);
        let (logs, mut flooded) = (self.slot.logs(), false);
        let abort = async {
            flooded = self.cancel.run_until_cancelled(logs::flood(&logs)).await.is_some();
        };
        let files = self.files_in_memory(&root, command);
        let began = SystemTime::now();
        self.times.execution_start_timestamp = Some(wire::timestamp(began));
        let ran = self
            .slot
            .run(self.lease.id.unwrap_or_default(), staged.path(), launch, files, timeout, abort)
            .await;
        drop(devices);
        let mut ran = ran.map_err(|error| Failure::Fault(format!("cannot run the command: {error}")))?;
        self.times.execution_completed_timestamp = now();
        self.usage = ran.usage;
        let name = &self.executor.name;
        // A test may well print such a complaint. The second time its result stands, though it is not cached.
        let is_excused = |breach: &mut Breach| matches!(breach, Breach::DiskFull(full) if full.is_suspected);
        let is_in_doubt = self.lease.had_suspect_run && ran.breach.take_if(is_excused).is_some();
        match (ran.breach.take(), ran.observed.killed) {
            (Some(Breach::OverLimit(what)), _) => {
                return Err(Failure::Refused(Status::failed_precondition(format!("on {name} it {what}"))));
            }
            (_, Some(kill)) => return Ok(Verdict::Final(Outcome::OutOfMemory(kill).into())),
            (Some(Breach::DiskFull(full)), _) => return Err(Failure::DiskFull(full)),
            (None, None) => {}
        }
        if !ran.stopped && ran.exit.trace.as_ref().is_some_and(|trace| trace.is_disturbed) {
            self.is_traced = false;
            return Ok(Verdict::Disturbed);
        }
        if ran.exit.code != 0 && !ran.stopped && self.overlay_refused_a_rename().await? {
            return Ok(Verdict::OverlayRefused);
        }
        let is_signalled = !ran.stopped && STOP_SIGNAL_CODES.contains(&ran.exit.code);
        let pause = async {
            if is_signalled {
                tokio::time::sleep(STOP_SIGNAL_WAIT).await;
            }
            Ok(())
        };
        self.unless_cancelled(pause).await?;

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
        let succeeded = ran.exit.code == 0 && stopped.is_none();
        let described = succeeded.then(|| self.describe_host(&root, command, ran.exit.trace.take(), began));
        let described = futures::future::OptionFuture::from(described);
        let (outcome, described) = tokio::join!(self.hand_in(root, command, cas, &ran, stopped), described);
        Ok(Verdict::Final(Box::new(match (outcome?, described.transpose()?) {
            (Outcome::Completed(v1::Completed { result, status, .. }), Some(described)) => {
                let is_uncacheable = described.is_uncacheable || is_in_doubt;
                Outcome::Completed(v1::Completed { result, status, is_uncacheable, ..described })
            }
            (outcome, _) => outcome,
        })))
    }

    /// Says what the result of a run that began at `began` depends on, beside its inputs.
    fn describe_host(
        &self,
        root: &Path,
        command: &Arc<Command>,
        trace: Option<Trace>,
        began: SystemTime,
    ) -> impl Future<Output = io::Result<v1::Completed>> + use<> {
        let (host_files, command) = (self.executor.host_files.clone(), command.clone());
        let (directory, site) = (root.join(&command.working_directory), self.executor.environment.clone());
        blocking(move || {
            let words = command.arguments.iter().chain(command.environment.values()).chain(site.values());
            let targets_own_processor = trace.as_ref().is_some_and(|trace| trace.targets_own_processor)
                || native_flags::is_asked_for(words.map(String::as_str), None, &directory);
            let host_files = host_files.describe(trace, began);
            v1::Completed {
                is_uncacheable: host_files.is_none(),
                host_files,
                targets_own_processor,
                ..Default::default()
            }
        })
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
            said.contains("cross-device link")
        })
        .await
    }

    /// Uploads what a run left. `stopped` says why it did not end by itself.
    async fn hand_in(
        &mut self,
        root: PathBuf,
        command: &Arc<Command>,
        cas: &Cas,
        &Ran { exit: Exit { code, .. }, observed, .. }: &Ran,
        stopped: Option<Status>,
    ) -> Result<Outcome, Failure> {
        self.times.output_upload_start_timestamp = now();
        let (shared, logs, function, cancel) =
            (command.clone(), self.slot.logs(), cas.function(), self.cancel.clone());
        let capacity = ByteSize(self.lease.max_output_bytes);
        let in_doubt = stopped.is_none() && (observed.was_tight || observed.stray_kill == Some(true));
        let collected = try_blocking(move || {
            let logs = logs.each_ref().map(PathBuf::as_path);
            if in_doubt && Symptoms::read(code, logs).suggest_shortage(&observed) {
                return Ok(None);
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
            exit_code: code,
            execution_metadata: Some(self.times.clone()),
            ..collected.result
        };
        Ok(Outcome::Completed(v1::Completed {
            result: Some(result),
            status: stopped.as_ref().map(wire::embedded_status),
            ..Default::default()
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
            tracing: None,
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
        self.unless_cancelled(retry_transfer(&self.executor.is_joined, transfer)).await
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
