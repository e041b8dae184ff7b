//! Tracks one action through the phases of parking, and carries out the governor's decisions on it.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use headroom_park::Error;
use headroom_proto::ByteSize;
use tokio::sync::watch;

use super::{
    controller::{ProcessController, Usage},
    governor::Phase,
    parker::{Command, Parker, ParkingSite, Progress},
};

pub struct Parking {
    /// This is `None` if the action must not be frozen.
    site: Option<Arc<ParkingSite>>,
    parker: Option<Parker>,
    progress: Arc<Progress>,
    pub phase: Phase,
    /// The time at which the phase began.
    pub since: Instant,
    /// The memory that the action had when it was last frozen.
    pub size: ByteSize,
    pub parks: u32,
    /// This says whether the server has ordered the parked action to be resumed.
    pub is_resume_wanted: bool,
    /// The reason why the action turned out not to be parkable. The action is unharmed.
    pub refusal: Option<String>,
    /// The reason why parking has killed the action.
    pub failure: Option<String>,
    /// The time for which the action has been frozen in all, until it was last thawed.
    pub frozen_time: Duration,
    frozen_at: Instant,
    is_frozen: watch::Sender<bool>,
}

impl Parking {
    /// Returns the state of a running action, and a receiver of whether the action is frozen.
    pub fn new(site: Option<ParkingSite>) -> (Self, watch::Receiver<bool>) {
        let ((is_frozen, receiver), now) = (watch::channel(false), Instant::now());
        let parking = Self {
            site: site.map(Arc::new),
            parker: None,
            progress: Arc::default(),
            phase: Phase::Running,
            since: now,
            size: ByteSize::ZERO,
            parks: 0,
            is_resume_wanted: false,
            refusal: None,
            failure: None,
            frozen_time: Duration::ZERO,
            frozen_at: now,
            is_frozen,
        };
        (parking, receiver)
    }

    pub fn is_allowed(&self) -> bool {
        self.site.is_some()
    }

    /// Returns the part of `usage` that counts against the budget. What a parked action has in swap does not count, and
    /// its file does if that is on tmpfs.
    pub fn charged(&self, usage: Usage) -> Usage {
        let is_on_tmpfs = self.site.as_ref().is_some_and(|site| site.is_on_tmpfs);
        let file = ByteSize(if is_on_tmpfs { self.progress.file_bytes.load(SeqCst) } else { 0 });
        match self.phase {
            Phase::Parking | Phase::Parked => {
                Usage { resident: usage.resident + file, swapped: ByteSize::ZERO }
            }
            _ => usage,
        }
    }

    /// Freezes the running action, which has `usage`, through `controller`.
    pub fn pause(&mut self, usage: ByteSize, controller: Box<dyn ProcessController>) {
        let Some(site) = self.site.clone().filter(|_| self.phase == Phase::Running) else { return };
        match Parker::start(controller, site, self.progress.clone()) {
            Ok(parker) => {
                (self.parker, self.size, self.frozen_at) = (Some(parker), usage, Instant::now());
                self.is_frozen.send_replace(true);
                self.enter(Phase::Paused);
            }
            Err(error) => {
                (self.site, self.refusal) = (None, Some(format!("no thread could be started: {error}")));
            }
        }
    }

    /// Begins to write the paused action's memory out.
    pub fn park(&mut self) {
        if let Some(parker) = self.parker.as_ref().filter(|_| self.phase == Phase::Paused) {
            parker.send(Command::WriteOut);
            self.enter(Phase::Parking);
        }
    }

    /// Begins to resume the paused or parked action.
    pub fn resume(&mut self) {
        if let Some(parker) =
            self.parker.as_ref().filter(|_| matches!(self.phase, Phase::Paused | Phase::Parked))
        {
            parker.send(Command::Thaw);
            self.enter(Phase::Resuming);
        }
    }

    /// Takes note of what the parker has done, given that the action's processes now have `usage`.
    pub fn update(&mut self, usage: ByteSize) {
        if matches!(self.phase, Phase::Paused | Phase::Parking) {
            self.size = self.size.max(usage);
        }
        if self.parker.as_ref().is_some_and(Parker::has_ended) {
            self.finish();
        } else if self.phase == Phase::Parking && self.progress.is_parked.load(SeqCst) {
            self.parks += 1;
            self.enter(Phase::Parked);
        }
    }

    /// Waits for the parker, which kills the action if that is still frozen.
    pub fn finish(&mut self) {
        let Some(parker) = self.parker.take() else { return };
        match parker.join() {
            Ok(true) => self.frozen_time += self.frozen_at.elapsed(),
            Ok(false) => {}
            Err(Error::Refused(reason)) => (self.site, self.refusal) = (None, Some(reason)),
            Err(Error::Aborted(reason)) => (self.site, self.failure) = (None, Some(reason)),
        }
        self.progress.is_parked.store(false, SeqCst);
        self.progress.file_bytes.store(0, SeqCst);
        self.is_frozen.send_replace(false);
        self.enter(Phase::Running);
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since, self.is_resume_wanted) = (phase, Instant::now(), false);
    }
}
