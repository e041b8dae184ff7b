//! Simpler farms to compare with. Each starts, in order of arrival, whatever fits on the emptiest
//! host, and leaves a shortage to the kernel, which kills the largest process.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use headroom_proto::ByteSize;
use headroom_scheduler::{Effect, Ending, Event, JobId, LeaseId, Outcome, Time, WorkerId};
use headroom_worker::internals::governor::Contender;

use crate::{trace::Action, world::Strategy};

const FIRST_GUESS: ByteSize = ByteSize::mib(256);

pub enum Sizing {
    /// The same for every action: nothing, or the worst case. A killed action fails.
    Fixed(ByteSize),
    /// The last peak of each command line. A killed action starts again, with a tenth more than it reached.
    LastPeak(HashMap<u64, ByteSize>),
}

pub struct Baseline {
    sizing: Sizing,
    /// What each host has free: memory and slots.
    free: BTreeMap<WorkerId, (ByteSize, u32)>,
    largest: ByteSize,
    waiting: BTreeSet<JobId>,
    commands: HashMap<JobId, u64>,
    running: HashMap<LeaseId, (JobId, ByteSize)>,
    leases: u64,
}

impl Baseline {
    pub fn new(sizing: Sizing) -> Self {
        Self {
            sizing,
            free: BTreeMap::new(),
            largest: ByteSize::ZERO,
            waiting: BTreeSet::new(),
            commands: HashMap::new(),
            running: HashMap::new(),
            leases: 0,
        }
    }

    pub fn restarted(self) -> Self {
        Self::new(self.sizing)
    }

    fn dispatch(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.waiting.retain(|&job| {
            let open = self.free.iter_mut().filter(|(_, (_, slots))| *slots > 0);
            let Some((&worker, (memory, slots))) = open.max_by_key(|(_, free)| **free) else { return true };
            let reserved = match &self.sizing {
                Sizing::Fixed(size) => *size,
                Sizing::LastPeak(peaks) => *peaks.get(&self.commands[&job]).unwrap_or(&FIRST_GUESS),
            };
            let reserved = reserved.min(self.largest);
            if reserved > *memory {
                return true;
            }
            (*memory, *slots, self.leases) = (*memory - reserved, *slots - 1, self.leases + 1);
            let lease = LeaseId { epoch: 0, serial: self.leases };
            self.running.insert(lease, (job, reserved));
            effects.push(Effect::Start { worker, lease, job, reserved });
            false
        });
        effects
    }

    fn remember(&mut self, job: JobId, peak: ByteSize) {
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
                self.largest = self.largest.max(spec.capacity);
                Vec::new()
            }
            Event::Finished { worker, lease, peak, outcome } => {
                let Some((job, reserved)) = self.running.remove(&lease) else { return Vec::new() };
                self.free.entry(worker).and_modify(|free| *free = (free.0 + reserved, free.1 + 1));
                let ending = match (outcome, &self.sizing) {
                    (Outcome::Answered, _) => Some(Ending::Answered),
                    (_, Sizing::Fixed(_)) => Some(Ending::Failed("Killed".into())),
                    (_, Sizing::LastPeak(_)) => None,
                };
                if ending.is_some() {
                    self.remember(job, peak);
                } else {
                    self.remember(job, peak.percent(110).max(reserved));
                    self.waiting.insert(job);
                }
                let mut effects = self.dispatch();
                effects.extend(ending.map(|ending| Effect::Ended { job, ending }));
                effects
            }
            _ => Vec::new(),
        }
    }

    fn victims(&self, budget: ByteSize, running: &[Contender]) -> Vec<usize> {
        let over = running.iter().map(|action| action.usage).sum::<ByteSize>() > budget;
        (0..running.len()).filter(|_| over).max_by_key(|&index| running[index].usage).into_iter().collect()
    }

    fn learn(&mut self, _: &Action, _: ByteSize, _: bool) {}
}
