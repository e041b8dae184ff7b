//! Runs one lease from start to finish: it stages the inputs, runs the command, and uploads the outputs.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use headroom_client::cas::Cas;
use headroom_proto::{
    ByteSize, Digest, DigestFunction,
    command::Command,
    image::SURVEY_COMMAND,
    invalid,
    platform::Facts,
    reapi::{self, ActionResult, ExecutedActionMetadata},
    v1::{self, finished::Outcome},
    wire,
};
use headroom_support::{blocking, try_blocking};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    Executor,
    devices::DeviceLease,
    environment,
    environment::TempDir,
    outputs,
    outputs::CollectedOutputs,
    platform::{Platform, check_image_facts, require_mounts},
    slot::{CompletedRun, Slot},
};
use crate::{
    backoff::retry_transfer,
    failure::Failure,
    images::Image,
    inputs::{StagedRoot, Tree},
    memory::{NewAction, OomSigns, ParkingSite, parking_failure},
    run::{ExcusedInterruptions, Launch, Trace, TraceConfig, Wrapper, logs, native_flags},
    sandbox,
    watchdog::Violation,
};

/// The most times that one lease is staged and run. A cleaner of old files can make staging fail or spoil a run, and so
/// can the action's overlay or its trace.
const MAX_TRIES: u32 = 5;
/// The exit codes of a command that a stop signal ended.
const STOP_SIGNAL_CODES: [i32; 3] = [128 + libc::SIGHUP, 128 + libc::SIGINT, 128 + libc::SIGTERM];
/// The time to wait before such an exit is reported. Slurm and systemd signal every process of a job, and an action may
/// get its signal before the worker.
const STOP_SIGNAL_WAIT: Duration = Duration::from_secs(1);

/// The state of a lease that is being run.
pub struct Attempt<'a> {
    executor: &'a Executor,
    slot: &'a mut Slot,
    lease: &'a v1::Lease,
    cancel: &'a CancellationToken,
    times: ExecutedActionMetadata,
    pub usage: v1::Usage,
    /// This says whether the next run of the command is traced.
    is_traced: bool,
    /// The lease's image, once it has been unpacked.
    image: Option<Arc<Image>>,
}

/// The way in which one run of the command ended.
enum RunOutcome {
    Final(Box<Outcome>),
    /// The command failed in a way that only its overlay may have caused.
    OverlayRefused,
    /// The trace may have changed what the command did.
    TraceInterfered,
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
            worker_start_timestamp: timestamp_now(),
            ..Default::default()
        };
        Self {
            executor,
            slot,
            lease,
            cancel,
            times,
            usage: v1::Usage::default(),
            is_traced: true,
            image: None,
        }
    }

    /// Runs the lease.
    pub async fn run(&mut self) -> Result<Outcome, Failure> {
        let function = DigestFunction::from_wire(self.lease.digest_function)?;
        let cas = Cas::new(self.executor.connection.clone(), self.lease.instance.parse()?, function)
            .saving_bandwidth(self.lease.saves_bandwidth);
        let command = function.parse(self.lease.command.as_ref(), "command")?;
        let input_root = function.parse(self.lease.input_root.as_ref(), "input_root")?;
        let inputs = &self.executor.inputs;
        self.times.input_fetch_start_timestamp = timestamp_now();
        let encoded = self.transfer(|| async { Ok(cas.read(command).await?) });
        let (encoded, tree) = tokio::try_join!(encoded, self.transfer(|| inputs.fetch(&cas, input_root)))?;
        let command = Command::parse(&encoded)?;
        if let Some(record) = &self.lease.image
            && let Some(outcome) = Box::pin(self.prepare_image(record, &cas)).await?
        {
            return Ok(outcome);
        }
        self.run_command(command, &cas, input_root, Some(tree)).await
    }

    /// Unpacks the lease's image, and checks its facts if the lease has constraints on them. Returns the outcome of the
    /// survey that finds those facts if it did not succeed.
    async fn prepare_image(&mut self, record: &v1::Image, cas: &Cas) -> Result<Option<Outcome>, Failure> {
        let Executor { connection, images, sandbox, arch, .. } = self.executor;
        if record.arch != *arch {
            return Err(invalid!(
                "its image is for {}, and {} is {arch}. Run it again, now that the server knows the pool",
                record.arch,
                self.executor.name
            )
            .into());
        }
        let layers = Cas::new(connection.clone(), self.lease.instance.parse()?, DigestFunction::Sha256);
        let host = require_mounts(sandbox.as_ref())?;
        let image = self.transfer(|| images.get(record, &layers, host)).await?;
        self.image = Some(image.clone());
        if !self.lease.image_constraints.is_empty() && image.facts.get().is_none() {
            let survey = reapi::Command { arguments: vec![SURVEY_COMMAND.into()], ..Default::default() };
            let (survey, nothing) = (Command::parse(&survey.encode_to_vec())?, cas.function().digest(b""));
            let printed = match self.run_command(survey, cas, nothing, None).await? {
                Outcome::Completed(v1::Completed { result: Some(result), status: None, .. })
                    if result.exit_code == 0 =>
                {
                    cas.function().parse(result.stdout_digest.as_ref(), "log")?
                }
                outcome => return Ok(Some(outcome)),
            };
            let printed = self.transfer(|| async { Ok(cas.read(printed).await?) }).await?;
            let survey = v1::Survey::decode(printed.as_slice());
            let survey =
                survey.map_err(|error| invalid!("the facts of its image cannot be read: {error}"))?;
            _ = image.facts.set(Facts::parse(survey.facts)?);
        }
        image.facts.get().map_or(Ok(()), |facts| check_image_facts(self.lease, facts))?;
        Ok(None)
    }

    /// Runs `command` on the inputs at `input_root`, which may have been `fetched` already. The command runs again if
    /// its inputs changed, or if its overlay or trace may have affected it.
    async fn run_command(
        &mut self,
        command: Command,
        cas: &Cas,
        input_root: Digest,
        mut fetched: Option<Arc<Tree>>,
    ) -> Result<Outcome, Failure> {
        let (command, inputs) = (Arc::new(command), &self.executor.inputs);
        let (mut private, mut last_failure) = (false, None);
        for _ in 0..MAX_TRIES {
            let tree = match fetched.take() {
                Some(tree) => tree,
                None => self.transfer(|| inputs.fetch(cas, input_root)).await?,
            };
            let staged = match inputs.stage(tree, private).await {
                Ok(staged) => staged,
                Err(failure) => {
                    last_failure = Some(failure);
                    continue;
                }
            };
            let run_outcome = self.run_once(&staged, &command, cas).await;
            self.slot.clear().await;
            let trusted = inputs.unstage(staged).await;
            private |= !matches!(run_outcome, Ok(RunOutcome::TraceInterfered));
            let (reason, how) = match run_outcome {
                Ok(RunOutcome::Final(outcome)) if trusted || matches!(*outcome, Outcome::OutOfMemory(_)) => {
                    return Ok(*outcome);
                }
                Err(failure) if trusted || matches!(failure, Failure::DiskFull(_)) => return Err(failure),
                Ok(RunOutcome::TraceInterfered) => ("the trace got in the way", "untraced"),
                Ok(RunOutcome::OverlayRefused) => ("its overlay refused a rename", "with copies of its own"),
                _ => ("an input changed", "with copies of its own"),
            };
            tracing::info!(
                operation = self.lease.operation,
                invocation = self.lease.invocation,
                "{reason} while {:?} ran; running it again {how}",
                command.arguments[0]
            );
        }
        Err(last_failure.unwrap_or_else(|| Failure::Fault("its inputs kept changing".into())))
    }

    /// Runs the command once on the `staged` inputs, and uploads its outputs.
    async fn run_once(
        &mut self,
        staged: &StagedRoot,
        command: &Arc<Command>,
        cas: &Cas,
    ) -> Result<RunOutcome, Failure> {
        let (shared, user) = (command.clone(), self.slot.user());
        let create_output_dirs = move |root: &Path| outputs::create_output_dirs(root, &shared, user);
        let prepared = self.slot.prepare(staged.path(), staged.is_private(), create_output_dirs).await?;
        let root = prepared.for_worker;
        self.times.input_fetch_completed_timestamp = timestamp_now();

        let platform =
            Platform::choose(self.executor, self.lease, self.image.as_deref(), staged, &root).await?;
        let devices = self
            .unless_cancelled(self.executor.devices.acquire(self.lease, platform.sandbox.is_some()))
            .await?;
        let mut launch = self.build_launch(&root, command, &platform, &devices).await;
        let excused = ExcusedInterruptions(self.slot.dir().join("interruptions"));
        let trace_config =
            self.executor.host_files.trace_config(staged.has_links()).filter(|_| self.is_traced);
        launch.trace_config = trace_config
            .map(|config| platform.adapt_trace(TraceConfig { excused: excused.clone(), ..config }));
        launch.wrapper = self.wrap(prepared.for_helper, &platform, &devices).await?;
        let timeout = Duration::from_millis(self.lease.timeout_ms);
        let (logs, mut has_log_overflow) = (self.slot.logs(), false);
        let abort = async {
            has_log_overflow =
                self.cancel.run_until_cancelled(logs::wait_for_overflow(&logs)).await.is_some();
        };
        let action = NewAction {
            lease: self.lease.id.unwrap_or_default(),
            tmpfs_paths: self.tmpfs_paths(&root, command),
            parking_site: self.parking_site(excused),
        };
        let started_at = SystemTime::now();
        self.times.execution_start_timestamp = Some(wire::timestamp(started_at));
        let completed = self.slot.run(action, staged.path(), launch, timeout, abort).await;
        drop(devices);
        let mut completed =
            completed.map_err(|error| Failure::Fault(format!("cannot run the command: {error}")))?;
        self.times.execution_completed_timestamp = timestamp_now();
        self.usage = completed.usage;
        let name = &self.executor.name;
        // A test may print "no space left on device" on purpose. So on the second such run its result stands, though it
        // is not cached.
        let is_only_suspected =
            |violation: &mut Violation| matches!(violation, Violation::DiskFull(full) if full.is_suspected);
        let is_suspect =
            self.lease.had_suspect_run && completed.violation.take_if(is_only_suspected).is_some();
        match (completed.violation.take(), completed.memory_report.killed.take()) {
            (Some(Violation::OverLimit(what)), _) => {
                return Err(Failure::ActionError(Status::failed_precondition(format!(
                    "on {name} it {what}"
                ))));
            }
            (_, Some(kill)) => return Ok(RunOutcome::Final(Outcome::OutOfMemory(kill).into())),
            (Some(Violation::DiskFull(full)), _) => return Err(Failure::DiskFull(full)),
            (None, None) => {}
        }
        if !completed.stopped && completed.exit.trace.as_ref().is_some_and(|trace| trace.has_interfered) {
            self.is_traced = false;
            return Ok(RunOutcome::TraceInterfered);
        }
        if completed.exit.code != 0 && !completed.stopped && self.overlay_refused_a_rename().await? {
            return Ok(RunOutcome::OverlayRefused);
        }
        // The action may have had a deadline of its own, which the worker cannot see.
        if completed.exit.code != 0 && !completed.stopped && !completed.memory_report.frozen_time.is_zero() {
            let kill = parking_failure("it failed afterwards, perhaps because of the pause".into());
            return Ok(RunOutcome::Final(Outcome::OutOfMemory(kill).into()));
        }
        let is_signalled = !completed.stopped && STOP_SIGNAL_CODES.contains(&completed.exit.code);
        let pause = async {
            if is_signalled {
                tokio::time::sleep(STOP_SIGNAL_WAIT).await;
            }
            Ok(())
        };
        self.unless_cancelled(pause).await?;

        let stopped = completed.stopped.then(|| {
            if has_log_overflow {
                Status::failed_precondition(format!(
                    "it printed over {} on {name}. Have it print less",
                    logs::MAX_TOTAL_SIZE
                ))
            } else {
                Status::deadline_exceeded(format!("it ran for its whole timeout of {timeout:?} on {name}"))
            }
        });
        let succeeded = completed.exit.code == 0 && stopped.is_none();
        let trace = completed.exit.trace.take().map(|trace| platform.on_host(trace));
        let dependencies =
            succeeded.then(|| self.describe_host_dependencies(&root, command, trace, started_at));
        let dependencies = futures::future::OptionFuture::from(dependencies);
        let (outcome, dependencies) = tokio::join!(
            self.upload_outputs(root, platform, command, cas, &completed, stopped),
            dependencies
        );
        Ok(RunOutcome::Final(Box::new(match (outcome?, dependencies.transpose()?) {
            (Outcome::Completed(v1::Completed { result, status, .. }), Some(dependencies)) => {
                let is_uncacheable = dependencies.is_uncacheable || is_suspect;
                Outcome::Completed(v1::Completed { result, status, is_uncacheable, ..dependencies })
            }
            (outcome, _) => outcome,
        })))
    }

    /// Describes the host's files and processor as far as the result depends on them. The run began at `started_at`.
    fn describe_host_dependencies(
        &self,
        root: &Path,
        command: &Arc<Command>,
        trace: Option<Trace>,
        started_at: SystemTime,
    ) -> impl Future<Output = io::Result<v1::Completed>> + use<> {
        let (host_files, command) = (self.executor.host_files.clone(), command.clone());
        let (directory, worker_env) =
            (root.join(&command.working_directory), self.executor.environment.clone());
        blocking(move || {
            let args =
                command.arguments.iter().chain(command.environment.values()).chain(worker_env.values());
            let targets_own_processor = trace.as_ref().is_some_and(|trace| trace.targets_own_processor)
                || native_flags::has_native_flag(args.map(String::as_str), None, &directory);
            let host_files = host_files.describe(trace, started_at);
            v1::Completed {
                is_uncacheable: host_files.is_none(),
                host_files,
                targets_own_processor,
                ..Default::default()
            }
        })
    }

    /// Returns true if the logs show that the overlay refused a rename. An overlay that an ordinary user mounts answers
    /// EXDEV when an input directory is renamed. `mv` then copies the directory, but most other programs fail.
    async fn overlay_refused_a_rename(&self) -> io::Result<bool> {
        if !self.slot.is_mounted() {
            return Ok(false);
        }
        let logs = self.slot.logs();
        blocking(move || {
            let output = logs::tails(logs.each_ref().map(PathBuf::as_path)).to_ascii_lowercase();
            output.contains("cross-device link")
        })
        .await
    }

    /// Uploads a run's outputs and builds its result, unless the run seems to have run out of memory. `stopped` says
    /// why the command did not end by itself.
    async fn upload_outputs(
        &mut self,
        root: PathBuf,
        platform: Arc<Platform>,
        command: &Arc<Command>,
        cas: &Cas,
        completed: &CompletedRun,
        stopped: Option<Status>,
    ) -> Result<Outcome, Failure> {
        self.times.output_upload_start_timestamp = timestamp_now();
        let (code, memory_report) = (completed.exit.code, completed.memory_report.clone());
        let (shared, logs, function, cancel) =
            (command.clone(), self.slot.logs(), cas.function(), self.cancel.clone());
        let capacity = ByteSize(self.lease.max_output_bytes);
        let may_be_oom = stopped.is_none()
            && (memory_report.was_near_budget || memory_report.unattributed_kill == Some(true));
        let collected = try_blocking(move || {
            let logs = logs.each_ref().map(PathBuf::as_path);
            if may_be_oom && OomSigns::read(code, logs).indicate_oom(&memory_report) {
                return Ok(None);
            }
            logs.into_iter().try_for_each(logs::truncate_middle)?;
            platform.placement.clean_up(&root)?;
            let collected = CollectedOutputs::collect(&root, &shared, logs, function, capacity, cancel)?;
            // An overlay disappears if its helper dies, and then the outputs only seem to be absent.
            if root.starts_with("/proc") {
                std::fs::metadata(&root)?;
            }
            Ok::<_, Failure>(Some(collected))
        });
        // The reason for stopping a command matters more than that its output is too large to store.
        let prefer_stop_reason = |failure| match (failure, &stopped) {
            (Failure::ActionError(_) | Failure::StoreFull(_), Some(reason)) => {
                Failure::ActionError(reason.clone())
            }
            (failure, _) => failure,
        };
        let Some(collected) = collected.await.map_err(prefer_stop_reason)? else {
            return Ok(Outcome::OutOfMemory(completed.memory_report.suspected_oom.clone()));
        };
        self.transfer(|| collected.upload(cas)).await.map_err(prefer_stop_reason)?;
        self.times.output_upload_completed_timestamp = timestamp_now();
        self.times.worker_completed_timestamp = timestamp_now();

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

    /// Builds the wrapper that starts the sandbox, if there is one. The helper finds the inputs at `root`.
    async fn wrap(
        &self,
        root: PathBuf,
        platform: &Arc<Platform>,
        devices: &DeviceLease,
    ) -> io::Result<Option<Wrapper>> {
        let Some(sandbox) = platform.sandbox.clone() else { return Ok(None) };
        let (slot, nodes, platform) = (self.slot.dir().clone(), devices.nodes.clone(), platform.clone());
        let limit = self.executor.memory_limit_mount.clone();
        try_blocking(move || {
            sandbox.wrap(&root, &platform.placement, &slot, &nodes, limit.as_ref()).map(Some)
        })
        .await
    }

    async fn build_launch(
        &self,
        root: &Path,
        command: &Command,
        platform: &Platform,
        devices: &DeviceLease,
    ) -> Launch {
        let (kind, slot_temp_dir) =
            (self.executor.sandbox.as_ref().map(|sandbox| sandbox.kind), self.slot.temp_dir());
        let (root, temp_dir) = match kind {
            Some(kind) if kind.has_mounts() => (Path::new(sandbox::ROOT), TempDir::Mounted),
            Some(_) => (root, TempDir::Only(&slot_temp_dir)),
            None => (root, TempDir::Default(&slot_temp_dir)),
        };
        let mut environment = environment::merge(&platform.environment, &command.environment, temp_dir).await;
        environment.extend(devices.environment.clone());
        let root = platform.placement.root_for(&command.working_directory).unwrap_or(root);
        let [stdout, stderr] = self.slot.logs();
        Launch {
            arguments: platform.arguments(command),
            environment,
            directory: root.join(&command.working_directory),
            stdout,
            stderr,
            wrapper: None,
            trace_config: None,
        }
    }

    /// Returns what parking needs to know, if both the server and this host allow the action to be parked.
    fn parking_site(&self, excused: ExcusedInterruptions) -> Option<ParkingSite> {
        (self.lease.may_park && self.executor.can_park).then(|| ParkingSite {
            dir: self.slot.dir().with_file_name(""),
            is_on_tmpfs: self.executor.is_on_tmpfs,
            launcher: self.executor.sandbox.as_ref().and_then(|sandbox| sandbox.launcher()),
            is_compile: self.lease.is_compile,
            excused,
        })
    }

    /// Lists where the action writes, if the work directory is on tmpfs.
    fn tmpfs_paths(&self, root: &Path, command: &Command) -> Vec<PathBuf> {
        let outputs = command.outputs.iter().map(|output| root.join(&output.path));
        if self.executor.is_on_tmpfs {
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
fn timestamp_now() -> Option<headroom_proto::google::protobuf::Timestamp> {
    Some(wire::timestamp(SystemTime::now()))
}
