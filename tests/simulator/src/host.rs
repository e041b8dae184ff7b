//! This module simulates a worker: its runs use memory, are parked and resumed, and end.

use std::time::Duration;

use headroom_proto::ByteSize;
use headroom_scheduler::{JobId, LeaseId, LeaseUsage, MemoryKill, Outcome};
use headroom_worker::governor::{self, Decision, Phase, RunningAction};

use crate::trace::{Action, scaled};

/// The CPU time that it takes to park one GiB, and to resume it, as `make test-upstream-xla` has measured them.
const PARK_TIME_PER_GIB: Duration = Duration::from_millis(4500);
const RESUME_TIME_PER_GIB: Duration = Duration::from_millis(2300);

#[derive(Debug, Clone, Copy)]
pub struct Host {
    pub memory: ByteSize,
    pub cores: u32,
}

pub struct Run<'a> {
    pub lease: LeaseId,
    pub job: JobId,
    pub action: &'a Action,
    /// The time for which the run has worked.
    pub progress: Duration,
    /// The memory that the run has, in RAM or on disk.
    pub size: ByteSize,
    pub is_resume_wanted: bool,
    pub parks: u32,
    /// The CPU time that went to parking and resuming the run, during which the run holds its core.
    pub parking_time: Duration,
    may_park: bool,
    phase: Phase,
    /// The share of the run's memory that is on disk.
    on_disk: f64,
}

impl<'a> Run<'a> {
    pub fn new(lease: LeaseId, job: JobId, action: &'a Action, may_park: bool) -> Self {
        Self {
            lease,
            job,
            action,
            progress: Duration::ZERO,
            size: ByteSize::ZERO,
            is_resume_wanted: false,
            parks: 0,
            parking_time: Duration::ZERO,
            may_park,
            phase: Phase::Running,
            on_disk: 0.0,
        }
    }

    /// Lets `step` pass.
    pub fn advance(&mut self, step: Duration) {
        let mut moved = |per_gib: Duration| {
            self.parking_time += step;
            step.div_duration_f64(per_gib.mul_f64(self.size.0 as f64 / ByteSize::gib(1).0 as f64))
        };
        match self.phase {
            Phase::Running => {
                self.progress += step;
                self.size = self.action.usage_at(self.progress);
            }
            Phase::Parking => {
                self.on_disk = (self.on_disk + moved(PARK_TIME_PER_GIB)).min(1.0);
                if self.on_disk >= 1.0 {
                    (self.phase, self.parks) = (Phase::Parked, self.parks + 1);
                }
            }
            Phase::Resuming => {
                self.on_disk = (self.on_disk - moved(RESUME_TIME_PER_GIB)).max(0.0);
                if self.on_disk <= 0.0 {
                    self.phase = Phase::Running;
                }
            }
            Phase::Paused | Phase::Parked => {}
        }
    }

    pub fn usage(&self) -> LeaseUsage {
        let parked = (self.phase == Phase::Parked).then_some(self.size);
        LeaseUsage { lease: self.lease, usage: self.resident(), peak: self.size, parks: self.parks, parked }
    }

    fn resident(&self) -> ByteSize {
        if self.phase == Phase::Running { self.size } else { scaled(self.size, 1.0 - self.on_disk) }
    }

    fn for_governor(&self) -> RunningAction {
        let usage = if self.phase == Phase::Resuming { self.size } else { self.resident() };
        RunningAction {
            usage,
            cpu: self.progress,
            age: self.progress,
            phase: self.phase,
            is_parkable: self.may_park,
        }
    }
}

/// Carries out what `decide` wants done to the `runs` of `host`. Removes and returns the runs that are killed, and then
/// those that have finished.
pub fn govern<'a>(
    host: Host,
    runs: &mut Vec<Run<'a>>,
    decide: impl Fn(&[RunningAction]) -> Vec<(usize, Decision)>,
) -> Vec<(Run<'a>, Outcome)> {
    let actions = |runs: &[Run]| runs.iter().map(Run::for_governor).collect::<Vec<_>>();
    for index in 0..runs.len() {
        let run = &runs[index];
        if run.is_resume_wanted && governor::can_resume(host.memory, run.size, &actions(runs)) {
            (runs[index].phase, runs[index].is_resume_wanted) = (Phase::Resuming, false);
        }
    }
    let (mut decisions, mut ended) = (decide(&actions(runs)), Vec::new());
    decisions.sort_unstable_by_key(|(index, _)| *index);
    for (index, decision) in decisions.into_iter().rev() {
        match decision {
            Decision::Kill { alone } => {
                let kill = MemoryKill { alone, budget: host.memory, suspected: false };
                ended.push((runs.remove(index), Outcome::OutOfMemory(kill)));
            }
            Decision::Park => runs[index].phase = Phase::Parking,
            Decision::Pause => runs[index].phase = Phase::Paused,
            Decision::Unpause => runs[index].phase = Phase::Running,
        }
    }
    let finished =
        runs.extract_if(.., |run| run.phase == Phase::Running && run.progress >= run.action.duration);
    ended.extend(finished.map(|run| (run, Outcome::Completed)));
    ended
}
