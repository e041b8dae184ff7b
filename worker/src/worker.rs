//! Builds a worker from its parts, runs it, and stops it.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headroom_client::connect::Connection;
use headroom_proto::{Invalid, invalid, limits, platform::MOUNTS_FACT, v1};
use headroom_support::{
    blocking, dirs,
    process::{Signals, Stop},
};

use crate::{
    config::WorkerConfig,
    executor::{Devices, Executor, Slot},
    facts::HostInfo,
    host_files::HostFiles,
    images::Images,
    inputs::{CacheDir, Inputs},
    memory::{Monitor, cannot_park_message},
    run::{HelperClient, MountStep},
    sandbox,
    session::{Leases, Lifetime, Session},
    watchdog::Watchdog,
    work_dir::{self, WorkDir},
};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// The connections through which a worker reaches its server.
pub struct ServerConnections {
    /// The server's name in messages.
    pub name: String,
    /// The connection for the stream of leases, heartbeats and reports.
    pub control: Connection,
    /// The connection for blobs. It is separate from `control`, so that no heartbeat waits behind a large output.
    pub blobs: Connection,
}

/// A worker that has claimed its directory and started its helpers. End it with [`Worker::stop`].
pub struct Worker {
    session: Session,
    monitor: Arc<Monitor>,
    work_dir: WorkDir,
    drain_timeout: Duration,
}

impl Worker {
    /// Examines the host, chooses a sandbox and starts a helper for each slot, but does not contact the server yet. The
    /// program must have called [`crate::run_helper_if_requested`].
    pub async fn start(mut config: WorkerConfig, uplink: ServerConnections) -> Result<Self, Invalid> {
        // Actions must find the file modes of a checkout, whatever umask the worker was given. This is safe, since the
        // work directory is private.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let lifetime = Lifetime::new(config.idle_timeout, config.time_limit);
        let settings = config.clone();
        let prepared = blocking(move || {
            settings.sandbox.expose.iter().try_for_each(|path| sandbox::check_exposed(path))?;
            Ok::<_, Invalid>((
                WorkDir::claim(settings.work_dir.clone())?,
                choose_cache_dir(&settings),
                HostInfo::detect(settings.probe, &settings.facts)?,
            ))
        });
        let cannot_start = |error| invalid!("cannot start: {error}");
        let (mut work_dir, (cache_root, cache_dir), mut host_info) =
            prepared.await.map_err(cannot_start)??;
        config.sandbox.secrets.extend(cache_root);
        let setup = sandbox::set_up(&config.sandbox, &mut host_info, &mut work_dir).await?;
        for message in host_info
            .startup_problems()
            .into_iter()
            .map(|problem| problem.message)
            .chain(setup.warnings.clone())
        {
            tracing::warn!("{message}");
        }
        let has_overlay = setup.sandbox.as_ref().is_some_and(|sandbox| sandbox.has_overlay);
        let user = setup.sandbox.as_ref().and_then(|sandbox| sandbox.user);
        let dir = work_dir.path().to_owned();
        let prepared = blocking(move || {
            let unusable =
                |error| invalid!("cannot use {}: {error}. Choose another --work-dir", dir.display());
            let inputs =
                Inputs::new(&dir, cache_dir, config.cache_size, config.slots as usize, !has_overlay, user)
                    .map_err(unusable)?;
            let monitor = Monitor::start(config.memory_backend, config.memory)?;
            monitor
                .top_cgroup_dir()
                .map_or(Ok(()), |top| work_dir::record_cgroup(&dir, &top))
                .map_err(unusable)?;
            Ok::<_, Invalid>((
                memory_limit_mount(&monitor, &dir).map_err(unusable)?,
                Arc::new(monitor),
                Watchdog::start(&dir, config.limits).map_err(unusable)?,
                inputs,
                Images::new(&dir, config.image_cache_size).map_err(unusable)?,
                is_on_tmpfs(&dir),
            ))
        });
        let (memory_limit_mount, monitor, watchdog, inputs, images, is_on_tmpfs) =
            prepared.await.map_err(cannot_start)??;

        let new_slot = |number: u32| {
            Slot::new(
                number as usize,
                work_dir.path(),
                monitor.clone(),
                setup.sandbox.clone(),
                watchdog.clone(),
            )
        };
        let (slots, spare) = start_slots(config.slots, new_slot).await?;
        let devices = Devices::new(&host_info);
        let can_park = config.parks && probe_parking().await;
        let hello = v1::Hello { can_park, ..hello(&config, host_info, &monitor, &setup) };
        let host_files = HostFiles::new(setup.layout, setup.can_trace);
        let (checks, checked) = host_files.clone().start_checking();
        let executor = Executor {
            name: config.name,
            connection: uplink.blobs,
            inputs,
            images,
            arch: hello.facts.get("arch").cloned().unwrap_or_default(),
            host_files,
            watchdog,
            environment: config.probe.env,
            devices,
            is_on_tmpfs,
            sandbox: setup.sandbox,
            can_park,
            memory_limit_mount,
            is_joined: Arc::default(),
        };
        let is_joined = executor.is_joined.clone();
        let leases = Leases::new(executor, monitor.clone(), slots, spare);
        let session = Session {
            connection: uplink.control,
            server: uplink.name,
            hello,
            samples: monitor.samples(),
            leases,
            checks,
            checked,
            lifetime,
            stream: None,
            ready_file: config.ready_file,
            is_joined,
        };
        Ok(Self { session, monitor, work_dir, drain_timeout: config.drain_timeout })
    }

    /// Returns the worker's id, which is random, so no other process can guess it.
    pub fn id(&self) -> &str {
        &self.session.hello.id
    }

    /// Joins the server's pool, and retries until the server accepts the worker or refuses it.
    pub async fn join(&mut self) -> Result<(), Invalid> {
        self.session.join().await
    }

    /// Joins if need be, and runs leases until the worker has drained or is refused. SIGTERM starts a drain, and SIGINT
    /// or a second signal cuts it short. Returns true if there was a signal.
    pub async fn run(&mut self, signals: &mut Signals) -> Result<bool, Invalid> {
        let drain = self.session.leases.drain.clone();
        let lifetime = self.session.lifetime.watch(&drain, self.session.leases.is_busy.subscribe());
        let forced_stop = async {
            if signals.next().await == Stop::Graceful {
                tracing::info!(
                    "draining: actions have {:?} to finish. Another signal hands them back now",
                    self.drain_timeout
                );
                drain.begin(Some(self.drain_timeout), true);
                signals.next().await;
            }
            drain.begin(None, true);
        };
        tokio::select! {
            outcome = self.session.run() => outcome?,
            () = drain.deadline_passed() => {}
            () = forced_stop => {}
            () = lifetime => {}
        }
        Ok(drain.is_by_signal())
    }

    /// Hands back the running actions, and removes all that the worker made but the inputs that it keeps.
    pub async fn stop(self) {
        let Self { session, monitor, work_dir, .. } = self;
        session.leave().await;
        _ = blocking(move || drop((monitor, work_dir))).await;
    }
}

/// Makes `count` slots with their helpers, and the spare slots that take over while actions are parked.
async fn start_slots(count: u32, new_slot: impl Fn(u32) -> Slot) -> Result<(Vec<Slot>, Vec<Slot>), Invalid> {
    let spare = (count..limits::max_runs(count)).rev().map(&new_slot).collect();
    let slots = futures::future::join_all((0..count).map(new_slot).map(Slot::start)).await;
    let slots = slots.into_iter().collect::<io::Result<_>>();
    Ok((
        slots.map_err(|error| {
            invalid!("cannot start a helper process for each slot: {error}. Lower --slots")
        })?,
        spare,
    ))
}

/// Returns the root of the user's kept inputs, and this worker's directory there if it has one. Sandboxes must hide the
/// root in either case, since other workers may use it. This blocks.
fn choose_cache_dir(config: &WorkerConfig) -> (Option<PathBuf>, Option<CacheDir>) {
    let parent = config.cache_dir.clone().or(config.work_dir.clone()).or_else(|| dirs::default_base().ok());
    (parent.as_deref().map(CacheDir::root_in), parent.and_then(|parent| claim_cache_dir(config, &parent)))
}

/// Claims the directory in which inputs outlast the worker. Returns `None` if they are not to, or cannot. This blocks.
fn claim_cache_dir(config: &WorkerConfig, parent: &Path) -> Option<CacheDir> {
    // Files on tmpfs would go on taking the host's memory.
    if !config.keeps_inputs.unwrap_or_else(|| !is_on_tmpfs(parent)) {
        CacheDir::clear(parent);
        return None;
    }
    // The work directory has the same files, so only a directory apart from it needs this check.
    let is_open = |dir: &Path| dir.metadata().is_ok_and(|found| found.mode() & 0o1002 == 0o002);
    if config.cache_dir.as_deref().is_some_and(is_open) {
        tracing::warn!(
            "any user could swap the inputs in {}, so they will end with this worker. Choose another --cache-dir",
            parent.display()
        );
        return None;
    }
    let claimed = CacheDir::claim(parent);
    claimed
        .inspect_err(|error| {
            tracing::warn!("{error}. They will end with this worker. Choose another --cache-dir");
        })
        .ok()
}

/// Returns whether `path`, or else its nearest ancestor that exists, is on tmpfs. This blocks.
fn is_on_tmpfs(path: &Path) -> bool {
    path.ancestors()
        .find_map(|dir| rustix::fs::statfs(dir).ok())
        .is_some_and(|stat| stat.f_type == TMPFS_MAGIC)
}

/// Returns whether this host lets the worker park actions, and logs the reason if it does not.
async fn probe_parking() -> bool {
    let probed = HelperClient::probe_parking().await;
    probed.inspect_err(|error| tracing::warn!("{}", cannot_park_message(error))).is_ok()
}

/// Writes the capacity to a file in `dir`, and returns the mount that shows it to actions as their cgroup's limit.
/// Returns `None` if the real limit serves. This blocks.
fn memory_limit_mount(monitor: &Monitor, dir: &Path) -> io::Result<Option<MountStep>> {
    let (Some(destination), source) = (monitor.misleading_limit_file(), dir.join("memory-limit")) else {
        return Ok(None);
    };
    std::fs::write(&source, format!("{}\n", monitor.capacity().0))?;
    Ok(Some(MountStep::ReadOnly(source, destination)))
}

/// Builds the message with which the worker introduces itself to the server.
fn hello(config: &WorkerConfig, host_info: HostInfo, monitor: &Monitor, setup: &sandbox::Setup) -> v1::Hello {
    let mut facts = host_info.facts.as_map().clone();
    let has_mounts = setup.sandbox.as_ref().is_some_and(|sandbox| sandbox.kind.has_mounts());
    facts.extend(has_mounts.then(|| (MOUNTS_FACT.0.into(), MOUNTS_FACT.1.into())));
    v1::Hello {
        id: uuid::Uuid::new_v4().to_string(),
        name: config.name.clone(),
        pool: config.pool.to_string(),
        facts,
        toolset: Some(host_info.toolset),
        slots: config.slots,
        capacity_bytes: monitor.capacity().0,
        memory_backend: monitor.backend().into(),
        sandbox: setup.name().into(),
        version: env!("CARGO_PKG_VERSION").into(),
        slurm_job: std::env::var("SLURM_JOB_ID").unwrap_or_default().trim().into(),
        checks_host_files: true,
        ..Default::default()
    }
}
