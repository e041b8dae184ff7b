//! Manages a slot, which runs one action at a time and has a helper, a temporary directory and logs.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::{v1, wire};
use headroom_support::{blocking, try_blocking};

use crate::{
    failure::Failure,
    memory::{MemoryReport, Monitor, NewAction},
    run::{Exit, HelperClient, Launch, OVERLAY_DIR, Request},
    sandbox::Sandbox,
    sys::{disk, user, user::ActionUser},
    watchdog::{Violation, Watchdog},
};

pub struct Slot {
    number: usize,
    dir: PathBuf,
    monitor: Arc<Monitor>,
    sandbox: Option<Arc<Sandbox>>,
    watchdog: Arc<Watchdog>,
    is_mounted: bool,
    /// The slot's helper. This is `None` at first and after a failure, until the next action.
    helper: Option<HelperClient>,
}

/// An input root that is ready for its command, by the paths through which the worker and the helper reach it.
pub struct PreparedRoot {
    pub for_worker: PathBuf,
    pub for_helper: PathBuf,
}

/// A command whose processes are all gone.
pub struct CompletedRun {
    pub exit: Exit,
    /// This says whether the command's timeout or the `abort` future ended it.
    pub stopped: bool,
    pub memory_report: MemoryReport,
    pub usage: v1::Usage,
    pub violation: Option<Violation>,
}

impl Slot {
    /// Creates a slot in `work_dir`. Its helper starts with its first action.
    pub fn new(
        number: usize,
        work_dir: &Path,
        monitor: Arc<Monitor>,
        sandbox: Option<Arc<Sandbox>>,
        watchdog: Arc<Watchdog>,
    ) -> Self {
        let dir = work_dir.join(format!("slot-{number}"));
        Self { number, dir, monitor, sandbox, watchdog, is_mounted: false, helper: None }
    }

    /// Starts the slot's helper ahead of its first action.
    pub async fn start(mut self) -> io::Result<Self> {
        self.helper = Some(self.start_helper().await?);
        Ok(self)
    }

    pub fn dir(&self) -> &PathBuf {
        &self.dir
    }

    /// Returns the user that actions run as, if that is not the worker's.
    pub fn user(&self) -> Option<ActionUser> {
        self.sandbox.as_ref()?.user
    }

    /// Returns true if the input root that was prepared last lies under an overlay.
    pub fn is_mounted(&self) -> bool {
        self.is_mounted
    }

    pub fn temp_dir(&self) -> PathBuf {
        self.dir.join("tmp")
    }

    /// Returns the paths of standard output and standard error.
    pub fn logs(&self) -> [PathBuf; 2] {
        [self.dir.join("stdout"), self.dir.join("stderr")]
    }

    /// Prepares the slot for a command on the input root `root`, and calls `create_output_dirs` on that root from a
    /// thread that may block. A `private` root gets no overlay.
    pub async fn prepare(
        &mut self,
        root: &Path,
        private: bool,
        create_output_dirs: impl FnOnce(&Path) -> Result<(), Failure> + Send + 'static,
    ) -> Result<PreparedRoot, Failure> {
        let (dir, temp_dir, user) = (self.dir.clone(), self.temp_dir(), self.user());
        let empty = move || disk::make_empty(&dir).and_then(|()| user::create_dir_for(&temp_dir, user));
        if private || !self.sandbox.as_ref().is_some_and(|sandbox| sandbox.has_overlay) {
            let prepared = PreparedRoot { for_worker: root.into(), for_helper: root.into() };
            return try_blocking(move || {
                empty()?;
                create_output_dirs(&prepared.for_worker).map(|()| prepared)
            })
            .await;
        }
        try_blocking(empty).await?;
        let mut helper = self.take_helper().await?;
        if let Err(error) =
            helper.call(Request::Mount { lower: root.into(), dir: self.dir.clone(), user }).await
        {
            self.stop_helper(helper).await;
            return Err(error.into());
        }
        let for_helper = self.dir.join(OVERLAY_DIR);
        let for_worker = helper.path_to(&for_helper);
        (self.helper, self.is_mounted) = (Some(helper), true);
        try_blocking(move || {
            create_output_dirs(&for_worker).map(|()| PreparedRoot { for_worker, for_helper })
        })
        .await
    }

    /// Removes what the last action left. If that fails, so does the next [`Self::prepare`].
    pub async fn clear(&mut self) {
        if std::mem::take(&mut self.is_mounted)
            && let Some(mut helper) = self.helper.take()
        {
            match helper.call(Request::Unmount { dir: self.dir.clone() }).await {
                Ok(()) => self.helper = Some(helper),
                Err(_) => self.stop_helper(helper).await,
            }
        }
        let dir = self.dir.clone();
        _ = try_blocking(move || disk::remove(&dir)).await;
    }

    /// Runs a command on the input root `root`, under the memory monitor and the watchdog.
    pub async fn run(
        &mut self,
        action: NewAction,
        root: &Path,
        launch: Launch,
        timeout: Duration,
        abort: impl Future<Output = ()>,
    ) -> io::Result<CompletedRun> {
        let mut helper = self.take_helper().await?;
        let (monitor, watchdog, slot, helper_pid) =
            (self.monitor.clone(), self.watchdog.clone(), self.number, helper.pid());
        // An overlay keeps what is written to it in the slot's directory.
        let written = [self.dir.clone()].into_iter().chain((!self.is_mounted).then(|| root.into())).collect();
        let watched = blocking(move || {
            (monitor.watch(slot, helper_pid, action), watchdog.watch(helper_pid, written), monitor, watchdog)
        });
        let (is_frozen, violated, monitor, watchdog) = watched.await?;
        let started_at = Instant::now();
        let outcome = helper
            .run(launch, timeout, is_frozen, async { _ = violated.run_until_cancelled(abort).await })
            .await;
        let elapsed = started_at.elapsed();
        let (has_failed, logs) = (outcome.as_ref().is_ok_and(|(exit, _)| exit.code != 0), self.logs());
        let finished = try_blocking(move || {
            let violation = watchdog.finish(helper_pid, logs.each_ref().map(PathBuf::as_path), has_failed);
            io::Result::Ok((
                monitor.finish(slot).ok_or(io::Error::other("the action was not measured"))?,
                violation,
            ))
        });
        let (memory_report, violation) = finished.await?;
        let (exit, stopped) = match outcome {
            Ok(outcome) => {
                self.helper = Some(helper);
                outcome
            }
            Err(error) => {
                self.stop_helper(helper).await;
                // The OOM killer may have killed the helper along with the action.
                memory_report.killed.as_ref().ok_or(error)?;
                (Exit { code: 137, ..Exit::default() }, false)
            }
        };
        let usage = v1::Usage {
            peak_bytes: memory_report.peak.0,
            cpu_ms: exit.cpu_ms,
            wall_ms: wire::millis(elapsed.saturating_sub(memory_report.frozen_time)),
            frozen_ms: wire::millis(memory_report.frozen_time),
        };
        Ok(CompletedRun { exit, stopped, memory_report, usage, violation })
    }

    pub async fn stop(mut self) {
        if let Some(helper) = self.helper.take() {
            self.stop_helper(helper).await;
        }
    }

    async fn take_helper(&mut self) -> io::Result<HelperClient> {
        match self.helper.take() {
            Some(helper) => Ok(helper),
            None => self.start_helper().await,
        }
    }

    async fn start_helper(&self) -> io::Result<HelperClient> {
        let mut helper = HelperClient::start(self.monitor.slot_cgroup_dir(self.number).as_deref())?;
        let (monitor, slot, pid) = (self.monitor.clone(), self.number, helper.pid());
        try_blocking(move || monitor.attach_helper(slot, pid)).await?;
        if let Some(sandbox) = &self.sandbox {
            helper.isolate(sandbox.isolation()).await?;
            if sandbox.isolation().mounts {
                // The watchdog's limit is reached first, and gives a reason. The kernel's limit contains a fork bomb
                // until then.
                helper.call(Request::LimitProcesses(self.watchdog.max_processes.saturating_mul(2))).await?;
            }
        }
        Ok(helper)
    }

    async fn stop_helper(&self, helper: HelperClient) {
        let controller = self.monitor.controller(self.number, helper.pid());
        helper.stop().await;
        _ = blocking(move || controller.kill_orphans()).await;
    }
}
