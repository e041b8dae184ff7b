//! A place for one action at a time: its helper, its temporary directory and its logs.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::v1;
use headroom_support::{blocking, try_blocking};

use crate::{
    failure::Failure,
    memory::{Monitor, Observed, Subject},
    run::{Exit, Launch, OVERLAY, Order, Runner},
    sandbox::Sandbox,
    sys::{disk, user, user::ActionUser},
    watchdog::{Bounds, Breach},
};

pub struct Slot {
    number: usize,
    dir: PathBuf,
    monitor: Arc<Monitor>,
    sandbox: Option<Arc<Sandbox>>,
    bounds: Arc<Bounds>,
    is_mounted: bool,
    /// `None` after a failure, until the next action.
    runner: Option<Runner>,
}

/// An input root that is ready for its command.
pub struct Stage {
    pub for_worker: PathBuf,
    pub for_helper: PathBuf,
}

/// A command whose processes are all gone.
pub struct Ran {
    pub exit: Exit,
    /// Its timeout or the `abort` future ended it.
    pub stopped: bool,
    pub observed: Observed,
    pub usage: v1::Usage,
    pub breach: Option<Breach>,
}

impl Slot {
    pub async fn start(
        number: usize,
        dir: PathBuf,
        monitor: Arc<Monitor>,
        sandbox: Option<Arc<Sandbox>>,
        bounds: Arc<Bounds>,
    ) -> io::Result<Self> {
        let mut slot = Self { number, dir, monitor, sandbox, bounds, is_mounted: false, runner: None };
        slot.runner = Some(slot.start_runner().await?);
        Ok(slot)
    }

    pub fn dir(&self) -> &PathBuf {
        &self.dir
    }

    /// Returns the user that actions run as, if that is not the worker's.
    pub fn user(&self) -> Option<ActionUser> {
        self.sandbox.as_ref()?.user
    }

    /// Says whether the input root that was prepared last lies under an overlay.
    pub fn is_mounted(&self) -> bool {
        self.is_mounted
    }

    pub fn temporary_dir(&self) -> PathBuf {
        self.dir.join("tmp")
    }

    /// Standard output and standard error.
    pub fn logs(&self) -> [PathBuf; 2] {
        [self.dir.join("stdout"), self.dir.join("stderr")]
    }

    /// Gets ready for a command on the input root `root`, and has `furnish`, which may block, add to that.
    /// A `private` root gets no overlay.
    pub async fn prepare(
        &mut self,
        root: &Path,
        private: bool,
        furnish: impl FnOnce(&Path) -> Result<(), Failure> + Send + 'static,
    ) -> Result<Stage, Failure> {
        let (dir, temporary, user) = (self.dir.clone(), self.temporary_dir(), self.user());
        let empty = move || disk::make_empty(&dir).and_then(|()| user::create_dir_for(&temporary, user));
        if private || !self.sandbox.as_ref().is_some_and(|sandbox| sandbox.has_overlay) {
            let stage = Stage { for_worker: root.into(), for_helper: root.into() };
            return try_blocking(move || {
                empty()?;
                furnish(&stage.for_worker).map(|()| stage)
            })
            .await;
        }
        try_blocking(empty).await?;
        let mut runner = self.take_runner().await?;
        if let Err(error) = runner.ask(Order::Mount { lower: root.into(), dir: self.dir.clone(), user }).await
        {
            self.stop_runner(runner).await;
            return Err(error.into());
        }
        let for_helper = self.dir.join(OVERLAY);
        let for_worker = runner.path_to(&for_helper);
        (self.runner, self.is_mounted) = (Some(runner), true);
        try_blocking(move || furnish(&for_worker).map(|()| Stage { for_worker, for_helper })).await
    }

    /// Removes what the last action left. If that fails, so does the next [`Self::prepare`].
    pub async fn clear(&mut self) {
        if std::mem::take(&mut self.is_mounted)
            && let Some(mut runner) = self.runner.take()
        {
            match runner.ask(Order::Unmount { dir: self.dir.clone() }).await {
                Ok(()) => self.runner = Some(runner),
                Err(_) => self.stop_runner(runner).await,
            }
        }
        let dir = self.dir.clone();
        _ = try_blocking(move || disk::remove(&dir)).await;
    }

    /// Runs a command on the input root `root`, under the governor and within the bounds.
    pub async fn run(
        &mut self,
        lease: v1::LeaseId,
        root: &Path,
        launch: Launch,
        files_in_memory: Vec<PathBuf>,
        timeout: Duration,
        abort: impl Future<Output = ()>,
    ) -> io::Result<Ran> {
        let mut runner = self.take_runner().await?;
        let (monitor, bounds, slot, helper) =
            (self.monitor.clone(), self.bounds.clone(), self.number, runner.pid());
        let subject = Subject { lease, slot, helper, files_in_memory };
        // An overlay keeps what is written to it in the slot's directory.
        let written = [self.dir.clone()].into_iter().chain((!self.is_mounted).then(|| root.into())).collect();
        let watched = blocking(move || {
            monitor.watch(subject);
            (bounds.watch(helper, written), monitor, bounds)
        });
        let (breached, monitor, bounds) = watched.await?;
        let began = Instant::now();
        let outcome =
            runner.run(launch, timeout, async { _ = breached.run_until_cancelled(abort).await }).await;
        let wall_ms = headroom_proto::wire::millis(began.elapsed());
        let (has_failed, logs) = (outcome.as_ref().is_ok_and(|(exit, _)| exit.code != 0), self.logs());
        let finished = try_blocking(move || {
            let breach = bounds.finish(helper, logs.each_ref().map(PathBuf::as_path), has_failed);
            io::Result::Ok((
                monitor.finish(slot).ok_or(io::Error::other("the action was not measured"))?,
                breach,
            ))
        });
        let (observed, breach) = finished.await?;
        let (exit, stopped) = match outcome {
            Ok(outcome) => {
                self.runner = Some(runner);
                outcome
            }
            Err(error) => {
                self.stop_runner(runner).await;
                // The kernel may have taken the helper along with the action.
                observed.killed.ok_or(error)?;
                (Exit { code: 137, ..Exit::default() }, false)
            }
        };
        let usage = v1::Usage { peak_bytes: observed.peak.0, cpu_ms: exit.cpu_ms, wall_ms };
        Ok(Ran { exit, stopped, observed, usage, breach })
    }

    pub async fn stop(mut self) {
        if let Some(runner) = self.runner.take() {
            self.stop_runner(runner).await;
        }
    }

    async fn take_runner(&mut self) -> io::Result<Runner> {
        match self.runner.take() {
            Some(runner) => Ok(runner),
            None => self.start_runner().await,
        }
    }

    async fn start_runner(&self) -> io::Result<Runner> {
        let mut runner = Runner::start(self.monitor.slot_cgroup_dir(self.number).as_deref())?;
        let controller = self.monitor.controller(self.number, runner.pid());
        try_blocking(move || controller.attach_helper()).await?;
        if let Some(sandbox) = &self.sandbox {
            runner.isolate(sandbox.isolation()).await?;
            if sandbox.isolation().mounts {
                // The worker's own limit comes first, and gives a reason. This one holds a fork bomb until then.
                runner.ask(Order::LimitProcesses(self.bounds.max_processes.saturating_mul(2))).await?;
            }
        }
        Ok(runner)
    }

    async fn stop_runner(&self, runner: Runner) {
        let controller = self.monitor.controller(self.number, runner.pid());
        runner.stop().await;
        _ = blocking(move || controller.kill_orphans()).await;
    }
}
