//! What the scheduler knows about one action, and about the target that it belongs to.

use std::{collections::HashMap, time::Duration};

use headroom_proto::ByteSize;

use super::{GroupId, JobSpec, LeaseId, Time, WorkerId, full_disk::FullDisks, queue::Ticket};

/// After this long, an action goes ahead of all newer ones of its priority.
const AGE: Duration = Duration::from_mins(10);

pub struct Job {
    pub spec: JobSpec,
    /// Kept when it is requeued.
    pub submitted: Time,
    /// When it last began to wait.
    pub waiting_since: Time,
    /// Its lane's, carried along when it changes its place in the queue.
    pub stranded_since: Option<Time>,
    pub place: Place,
    /// What to reserve. It is a guess, so it never keeps the job from running.
    pub memory: ByteSize,
    /// The least budget that is worth trying: declared, or proved by dying alone.
    pub floor: ByteSize,
    /// The budget to look for, if the pool has a worker that large.
    pub wanted_budget: ByteSize,
    pub alone: bool,
    /// Its longest run that was handed back.
    pub outlasted: Duration,
    pub runs: u32,
    pub evictions: u32,
    pub lost_runs: u32,
    pub full_disks: FullDisks,
    pub abandon_at: Option<Time>,
    /// The peak, and the worker's name, when it last died alone.
    pub died_alone: Option<(ByteSize, String)>,
}

pub enum Place {
    Queued(Ticket),
    Running {
        worker: WorkerId,
        lease: LeaseId,
    },
    /// It was running on this worker before a restart.
    Awaited(WorkerId),
    /// Only while an event is being handled.
    Nowhere,
}

impl Job {
    pub fn new(spec: JobSpec, now: Time) -> Self {
        Self {
            submitted: now,
            waiting_since: now,
            stranded_since: None,
            place: Place::Nowhere,
            memory: spec.estimate.memory.max(spec.declared_memory),
            floor: spec.declared_memory,
            wanted_budget: ByteSize::ZERO,
            alone: false,
            outlasted: Duration::ZERO,
            runs: 0,
            evictions: 0,
            lost_runs: 0,
            full_disks: FullDisks::default(),
            abandon_at: None,
            died_alone: None,
            spec,
        }
    }

    /// How long a worker must have left to take it.
    pub fn least_time(&self) -> Duration {
        let expected = self.spec.estimate.duration.unwrap_or_default().max(self.outlasted);
        expected.saturating_add(expected / 10)
    }

    /// Says whether its expected time comes from another action: one with other flags, or another instance's.
    pub fn has_guessed_time(&self) -> bool {
        !self.spec.estimate.measured
            && self.spec.estimate.duration.is_some_and(|guess| guess > self.outlasted)
    }

    pub fn ages_at(&self) -> Time {
        self.submitted + AGE
    }
}

/// The usage seen in each target, for as long as it has jobs.
#[derive(Default)]
pub struct Groups(HashMap<GroupId, Group>);

#[derive(Default)]
struct Group {
    jobs: usize,
    peak: ByteSize,
    /// How many have finished, and the sum of their peaks.
    finished: (u64, ByteSize),
}

impl Groups {
    pub fn join(&mut self, id: Option<GroupId>) {
        if let Some(id) = id {
            self.0.entry(id).or_default().jobs += 1;
        }
    }

    pub fn leave(&mut self, id: Option<GroupId>) {
        if let Some(id) = id
            && let Some(group) = self.0.get_mut(&id)
        {
            group.jobs -= 1;
            if group.jobs == 0 {
                self.0.remove(&id);
            }
        }
    }

    pub fn note(&mut self, id: Option<GroupId>, peak: ByteSize) {
        if let Some(group) = id.and_then(|id| self.0.get_mut(&id)) {
            group.peak = group.peak.max(peak);
        }
    }

    pub fn note_finished(&mut self, id: Option<GroupId>, peak: ByteSize) {
        self.note(id, peak);
        if let Some(Group { finished: (count, sum), .. }) = id.and_then(|id| self.0.get_mut(&id)) {
            (*count, *sum) = (*count + 1, *sum + peak);
        }
    }

    /// What to reserve for `job` now. A target's files tend to be submitted together, before any has
    /// taught the history anything, so one that is new takes the mean of those that have finished since.
    pub fn memory_for(&self, job: &Job) -> ByteSize {
        let group =
            job.spec.group.filter(|_| job.spec.estimate.duration.is_none()).and_then(|id| self.0.get(&id));
        let mean = group.and_then(|Group { finished: (count, sum), .. }| sum.0.checked_div(*count));
        job.memory.max(ByteSize(mean.unwrap_or(0)))
    }

    pub fn peak(&self, id: Option<GroupId>) -> ByteSize {
        id.and_then(|id| self.0.get(&id)).map(|group| group.peak).unwrap_or_default()
    }
}
