//! What becomes of a job whose run came to nothing. Every path here is bounded: it
//! ends in a run that answers, or in one message.

use std::time::Duration;

use headroom_proto::ByteSize;

use super::{
    Effect, Ending, JobId, LeaseId, MemoryKill, Scheduler, WorkerId,
    job::{Job, Place},
};

/// An evicted action that got past this may be as large as its siblings.
const SUBSTANTIAL: ByteSize = ByteSize::mib(512);
/// An evicted action that got past this goes to a worker several times its size.
const LARGE: ByteSize = ByteSize::gib(1);
const LARGE_FACTOR: u64 = 4;
/// An action that passes this, its estimate and half of its worker while young moves to a larger one.
const MOVE_SIZE: ByteSize = ByteSize::gib(2);
const MOVE_AGE: Duration = Duration::from_mins(3);
const EVICTIONS_BEFORE_ALONE: u32 = 8;
const MAX_EVICTIONS: u32 = 16;

pub enum Setback {
    OutOfMemory {
        peak: ByteSize,
        kill: MemoryKill,
    },
    /// Stopped by the scheduler, to start again where it has room to grow.
    Moved {
        peak: ByteSize,
    },
    /// The text says how.
    Lost(String),
    /// Its worker stopped on purpose.
    HandedBack,
}

impl Scheduler {
    /// Ends a run that gave no answer, and requeues or fails its job.
    pub(super) fn set_back(&mut self, worker: WorkerId, lease: LeaseId, setback: Setback) {
        let run = self.workers.get(&worker).and_then(|host| host.runs.iter().find(|run| run.lease == lease));
        let lasted = run.map(|run| self.now.since(run.started)).unwrap_or_default();
        let Some(id) = self.release(worker, lease) else { return };
        if let (Setback::HandedBack, Some(job)) = (&setback, self.jobs.get_mut(&id)) {
            job.outlasted = job.outlasted.max(lasted);
        }
        let name = self.workers.get(&worker).map(|worker| worker.spec.name.clone()).unwrap_or_default();
        let verdict = match setback {
            Setback::OutOfMemory { peak, kill } => self.evicted(id, &name, peak, Some(kill)),
            Setback::Moved { peak } => self.evicted(id, &name, peak, None),
            Setback::Lost(how) => self.lost(id, &name, &how),
            Setback::HandedBack => Some(Ok(format!("on {name} was handed back when that worker stopped"))),
        };
        match verdict {
            Some(Ok(why)) => self.requeue(id, why),
            Some(Err(message)) => self.end(id, Ending::Failed(message)),
            None => {}
        }
    }

    pub(super) fn requeue(&mut self, id: JobId, why: String) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.waiting_since = self.now;
            self.effects.push(Effect::Requeued { job: id, why });
            self.enqueue(id);
        }
    }

    /// `Ok` says why the job is requeued, and `Err` why it fails.
    fn lost(&mut self, id: JobId, worker: &str, how: &str) -> Option<Result<String, String>> {
        let job = self.jobs.get_mut(&id)?;
        self.counts.lost += 1;
        job.lost_runs += 1;
        if job.lost_runs < self.policy.max_lost_runs {
            return Some(Ok(format!("on {worker} was lost: {how}")));
        }
        Some(Err(format!(
            "{} was lost {} times in pool \"{}\", last on {worker}: {how}. \
             Look at that worker's log, and check whether this action brings workers down.",
            job.spec.label, job.lost_runs, job.spec.pool
        )))
    }

    /// As [`Self::lost`]. There is no `kill` if the scheduler itself stopped the run.
    fn evicted(
        &mut self,
        id: JobId,
        worker: &str,
        peak: ByteSize,
        kill: Option<MemoryKill>,
    ) -> Option<Result<String, String>> {
        self.note_peak(id, peak);
        let largest = self.largest_for(self.jobs.get(&id)?);
        let job = self.jobs.get_mut(&id)?;
        self.counts.evicted += 1;
        self.effects.push(Effect::Outgrew { job: id, peak });
        job.evictions += 1;
        job.memory = job.memory.max(peak.percent(110));
        if peak > SUBSTANTIAL && !job.spec.estimate.measured {
            job.memory = job.memory.max(self.groups.peak(job.spec.group));
        }
        // An action that was evicted short of its measured peak was only in the way.
        if peak > LARGE && (!job.spec.estimate.measured || peak > job.spec.estimate.memory) {
            job.wanted_budget = job.wanted_budget.max(peak.percent(100 * LARGE_FACTOR));
        }
        job.alone |= kill.is_some_and(|kill| kill.suspected) || job.evictions >= EVICTIONS_BEFORE_ALONE;

        let (label, pool) = (&job.spec.label, &job.spec.pool);
        if let Some(MemoryKill { alone: true, budget, .. }) = kill {
            if budget >= largest {
                return Some(Err(format!(
                    "{label} needs more memory than pool \"{pool}\" has: it reached {peak} alone on {worker} \
                     ({largest}, the pool's largest). {}",
                    remedy(label)
                )));
            }
            job.floor = job.floor.max(peak.max(budget + ByteSize(1)).min(largest));
            job.died_alone = Some((peak, worker.to_owned()));
        }
        if job.evictions >= MAX_EVICTIONS {
            return Some(Err(format!(
                "{label} was stopped for memory {} times, even with a worker to itself, last at {peak} on {worker} \
                 (the largest in pool \"{pool}\" has {largest}). Look for other programs that take memory there.",
                job.evictions
            )));
        }
        let how = if kill.is_some() { "was stopped for memory" } else { "was moved to a larger worker" };
        let wait = match kill {
            Some(MemoryKill { alone: true, budget, .. }) => {
                format!(", alone, and needs a worker with more than {budget} to give")
            }
            _ => String::new(),
        };
        Some(Ok(format!("on {worker} {how} at {peak}{wait}")))
    }

    fn note_peak(&mut self, id: JobId, peak: ByteSize) {
        if let Some(job) = self.jobs.get(&id) {
            self.groups.note(job.spec.group, peak);
        }
    }

    /// Takes in a running job's peak so far, and moves the job while that is still cheap if it looks
    /// set to outgrow its worker.
    pub(super) fn grew(&mut self, id: JobId, peak: ByteSize) {
        self.note_peak(id, peak);
        // An edit moves a peak a little, and an action that is just past its last one is nearly done.
        let surprises =
            |job: &&Job| peak > job.memory.max(job.spec.estimate.memory.percent(110)).max(MOVE_SIZE);
        let Some(job) = self.jobs.get(&id).filter(surprises) else { return };
        let Place::Running { worker, lease } = job.place else { return };
        let Some(host) = self.workers.get(&worker) else { return };
        let young = host.runs.iter().any(|run| run.lease == lease && self.now.since(run.started) <= MOVE_AGE);
        let ceiling =
            self.pools.get(&job.spec.pool).and_then(|pool| pool.fleet.ceiling(&job.spec.constraints));
        // Hosts that are meant to be equal differ by a little.
        let has_larger = ceiling.is_some_and(|ceiling| ceiling > host.spec.capacity.percent(110));
        if young
            && has_larger
            && peak > host.spec.capacity.percent(50)
            && job.evictions < EVICTIONS_BEFORE_ALONE
        {
            self.effects.push(Effect::Stop { worker, lease });
            self.set_back(worker, lease, Setback::Moved { peak });
        }
    }

    pub(super) fn largest_for(&self, job: &Job) -> ByteSize {
        let connected =
            self.pools.get(&job.spec.pool).and_then(|pool| pool.fleet.ceiling(&job.spec.constraints));
        self.known.largest(&job.spec.pool, &job.spec.constraints, self.now).max(connected).unwrap_or_default()
    }
}

pub fn remedy(label: &str) -> &'static str {
    let is_compile =
        label.rsplit_once('.').is_some_and(|(_, suffix)| ["c", "cc", "cpp", "cxx", "cu"].contains(&suffix));
    if is_compile {
        "Add a larger worker, or compile it without -g."
    } else {
        "Add a larger worker, or split the action."
    }
}
