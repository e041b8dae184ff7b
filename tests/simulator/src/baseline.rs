//! This module implements simpler schedulers to compare Headroom with.
//!
//! Each starts, in order of arrival, whatever fits on the emptiest host. A shortage of memory is left to the kernel,
//! which kills the largest process.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use headroom_proto::ByteSize;
use headroom_scheduler::{Effect, Ending, Event, JobId, LeaseId, Outcome, Time, WorkerId};
use headroom_worker::governor::{Decision, RunningAction};

use crate::{simulation::Strategy, trace::Action};

const DEFAULT_ESTIMATE: ByteSize = ByteSize::mib(256);

/// The way in which a baseline decides how much memory to reserve for an action.
pub enum Sizing {
    /// Every action reserves the same amount: nothing, or the worst case. A killed action fails.
    Fixed(ByteSize),
    /// Each action reserves the last peak of its command line. A killed action starts again, with a tenth more than it
    /// reached.
    LastPeak(HashMap<u64, ByteSize>),
}

pub struct Baseline {
    sizing: Sizing,
    /// The memory and the slots that each host has free.
    free: BTreeMap<WorkerId, (ByteSize, u32)>,
    max_capacity: ByteSize,
    waiting: BTreeSet<JobId>,
    /// The hash of each job's command line.
    commands: HashMap<JobId, u64>,
    running: HashMap<LeaseId, (JobId, ByteSize)>,
    last_lease_serial: u64,
}

impl Baseline {
    pub fn new(sizing: Sizing) -> Self {
        Self {
            sizing,
            free: BTreeMap::new(),
            max_capacity: ByteSize::ZERO,
            waiting: BTreeSet::new(),
            commands: HashMap::new(),
            running: HashMap::new(),
            last_lease_serial: 0,
        }
    }

    /// Returns the baseline as it is after a restart, which only the recorded peaks survive.
    pub fn restarted(self) -> Self {
        Self::new(self.sizing)
    }

    fn dispatch(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.waiting.retain(|&job| {
            let available = self.free.iter_mut().filter(|(_, (_, slots))| *slots > 0);
            let Some((&worker, (memory, slots))) = available.max_by_key(|(_, free)| **free) else {
                return true;
            };
            let reserved = match &self.sizing {
                Sizing::Fixed(size) => *size,
                Sizing::LastPeak(peaks) => *peaks.get(&self.commands[&job]).unwrap_or(&DEFAULT_ESTIMATE),
            };
            let reserved = reserved.min(self.max_capacity);
            if reserved > *memory {
                return true;
            }
            (*memory, *slots, self.last_lease_serial) =
                (*memory - reserved, *slots - 1, self.last_lease_serial + 1);
            let lease = LeaseId { epoch: 0, serial: self.last_lease_serial };
            self.running.insert(lease, (job, reserved));
            effects.push(Effect::Start { worker, lease, job, reserved, may_park: false });
            false
        });
        effects
    }

    fn record_peak(&mut self, job: JobId, peak: ByteSize) {
        if let Sizing::LastPeak(peaks) = &mut self.sizing {
            peaks.insert(self.commands[&job], peak);
        }
    }
}

impl Strategy for Baseline {
    fn submit(&mut self, job: JobId, action: &Action, _: Time) -> Vec<Effect> {
        self.commands.insert(job, action.signature.flags);
        self.waiting.insert(job);
        self.dispatch()
    }

    fn handle(&mut self, event: Event, _: Time) -> Vec<Effect> {
        match event {
            Event::Joined { worker, spec, .. } => {
                self.free.insert(worker, (spec.capacity, spec.slots));
                self.max_capacity = self.max_capacity.max(spec.capacity);
                Vec::new()
            }
            Event::Finished { worker, lease, peak, outcome } => {
                let Some((job, reserved)) = self.running.remove(&lease) else { return Vec::new() };
                self.free.entry(worker).and_modify(|free| *free = (free.0 + reserved, free.1 + 1));
                let ending = match (outcome, &self.sizing) {
                    (Outcome::Completed, _) => Some(Ending::Completed),
                    (_, Sizing::Fixed(_)) => Some(Ending::Failed("Killed".into())),
                    (_, Sizing::LastPeak(_)) => None,
                };
                if ending.is_some() {
                    self.record_peak(job, peak);
                } else {
                    self.record_peak(job, peak.percent(110).max(reserved));
                    self.waiting.insert(job);
                }
                let mut effects = self.dispatch();
                effects.extend(ending.map(|ending| Effect::Ended { job, ending }));
                effects
            }
            _ => Vec::new(),
        }
    }

    fn govern(&self, budget: ByteSize, running: &[RunningAction]) -> Vec<(usize, Decision)> {
        let is_over_budget = running.iter().map(|action| action.usage).sum::<ByteSize>() > budget;
        (0..running.len())
            .filter(|_| is_over_budget)
            .max_by_key(|&index| running[index].usage)
            .map(|index| (index, Decision::Kill { alone: running.len() == 1 }))
            .into_iter()
            .collect()
    }

    fn learn(&mut self, _: &Action, _: ByteSize, _: bool) {}
}
