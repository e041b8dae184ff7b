//! Headroom's worker: it takes leases from a server, and runs them within a memory budget.

mod config;
mod devices;
mod disk;
mod doctor;
mod executor;
mod facts;
mod failure;
mod inputs;
mod leases;
mod logs;
mod memory;
mod outputs;
mod processes;
mod run;
mod session;
mod slot;
mod standalone;

use std::{io, sync::Arc};

use headroom_proto::{Invalid, connect::Connection, invalid, v1};

pub use config::{WorkerArgs, WorkerConfig};
pub use doctor::DoctorCommand;
pub use run::helper::become_helper_if_asked;
pub use standalone::WorkerCommand;

/// The pure core, for the simulator. It is no stable interface.
#[doc(hidden)]
pub mod internals {
    pub use crate::memory::governor;
}

const TMPFS: rustix::fs::FsWord = 0x0102_1994;

/// The way to a server.
pub struct Uplink {
    /// Names the server in messages.
    pub name: String,
    pub control: Connection,
    /// Apart from `control`, so that no heartbeat waits behind a large output.
    pub blobs: Connection,
}

/// A worker that has its directory and its helpers. End it with [`Worker::stop`].
pub struct Worker {
    session: session::Session,
    monitor: Arc<memory::Monitor>,
    work_dir: disk::WorkDir,
}

impl Worker {
    /// The program must have called [`become_helper_if_asked`].
    pub async fn start(config: WorkerConfig, uplink: Uplink) -> Result<Self, Invalid> {
        let settings = config.clone();
        let prepared = tokio::task::spawn_blocking(move || {
            if let Some(path) = settings.expose.iter().find(|path| !path.exists()) {
                return Err(invalid!("--expose {} does not exist on this host", path.display()));
            }
            let work_dir = disk::WorkDir::claim(settings.work_dir)?;
            let survey = facts::Survey::take(settings.probe, &settings.facts)?;
            for problem in survey.evident_problems() {
                tracing::warn!("{}", problem.message);
            }
            let inputs = inputs::Inputs::new(work_dir.path(), settings.cache_size, settings.slots as usize)
                .map_err(|error| {
                invalid!("cannot use {}: {error}. Choose another --work-dir", work_dir.path().display())
            })?;
            let on_tmpfs = rustix::fs::statfs(work_dir.path()).is_ok_and(|found| found.f_type == TMPFS);
            Ok((
                memory::Monitor::start(settings.memory_backend, settings.memory)?,
                inputs,
                on_tmpfs,
                work_dir,
                survey,
            ))
        });
        let (monitor, inputs, writes_to_memory, work_dir, survey) =
            prepared.await.map_err(|error| invalid!("cannot start: {error}"))??;
        let monitor = Arc::new(monitor);

        let slots = (0..config.slots as usize).map(|number| {
            slot::Slot::start(number, work_dir.path().join(format!("slot-{number}")), monitor.clone())
        });
        let slots = futures::future::join_all(slots).await.into_iter().collect::<io::Result<_>>();
        let slots = slots.map_err(|error| {
            invalid!("cannot start a helper process for each slot: {error}. Lower --slots")
        })?;
        let devices = devices::Devices::new(&survey);
        let hello = v1::Hello {
            id: uuid::Uuid::new_v4().to_string(),
            name: config.name.clone(),
            pool: config.pool.to_string(),
            facts: survey.facts.as_map().clone(),
            toolset: Some(survey.toolset),
            slots: config.slots,
            capacity_bytes: monitor.capacity().0,
            memory_backend: monitor.backend().into(),
            sandbox: "none".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        let executor = executor::Executor {
            name: config.name,
            connection: uplink.blobs,
            inputs,
            environment: config.probe.env,
            devices,
            writes_to_memory,
        };
        let leases = leases::Leases::new(executor, slots);
        let session = session::Session {
            connection: uplink.control,
            server: uplink.name,
            hello,
            samples: monitor.samples(),
            leases,
            link: None,
        };
        Ok(Self { session, monitor, work_dir })
    }

    /// It is this process's own, and no other can guess it.
    pub fn id(&self) -> &str {
        &self.session.hello.id
    }

    /// Tries until the server takes the worker, or refuses it.
    pub async fn join(&mut self) -> Result<(), Invalid> {
        self.session.join().await
    }

    /// Joins if need be, and works. It ends only with an error, such as the server's refusal.
    pub async fn work(&mut self) -> Invalid {
        self.session.work().await
    }

    /// Hands back the running actions, and removes all that the worker made.
    pub async fn stop(self) {
        let Self { session, monitor, work_dir } = self;
        session.leave().await;
        _ = tokio::task::spawn_blocking(move || drop((monitor, work_dir))).await;
    }
}
