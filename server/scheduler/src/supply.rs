//! Pools that hire their workers: what the queue asks for, and what is on offer.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, PoolName, platform::Facts, v1};
use headroom_support::text;

use super::{Pool, Scheduler, WorkerId, WorkerSpec, job::Job, placement::Need};

/// How much of a queue is looked at: of each lane, and in all.
const WANTS_OF_A_LANE: usize = 2048;
const MAX_WANTS: usize = 20_000;
const MAX_KINDS: usize = 16;
/// A worker that is already there will often be free within this.
const BRIEF_WAIT: Duration = Duration::from_secs(2);

/// What the config promises of a pool's hired workers.
#[derive(Debug, Clone, Copy)]
pub struct ProvisioningLimits {
    pub largest: ByteSize,
    /// The longest action that a new one is sure to take.
    pub lasts: Duration,
    /// How long an action waits for one.
    pub max_wait: Duration,
}

/// How the hiring goes.
#[derive(Debug, Clone, Default)]
pub struct ProvisioningOffer {
    /// The greatest capacity that can be had now. `None` if nothing can.
    pub largest: Option<ByteSize>,
    /// An attempt has just failed for good, so it is no use waiting for more than that.
    pub gave_up: bool,
    pub status: v1::SlurmStatus,
}

/// What one waiting action needs of a worker that is yet to start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkerRequest {
    pub capacity: ByteSize,
    /// As much of that as is no guess.
    pub floor: ByteSize,
    pub memory: ByteSize,
    pub cpus: u32,
    pub gpus: u32,
    /// A worker that is there could run it, in time.
    pub is_served: bool,
}

#[derive(Debug, Clone)]
pub struct ProvisionedWorker {
    pub worker: WorkerId,
    pub job: String,
    pub budget: ByteSize,
    pub runs: usize,
    pub is_draining: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Demand {
    pub wants: Vec<WorkerRequest>,
    pub workers: Vec<ProvisionedWorker>,
}

#[derive(Default)]
pub struct Supply {
    offer: Option<ProvisioningOffer>,
    /// The facts of the latest hired workers. A pool may have others too, which no job would bring.
    kinds: VecDeque<Arc<Facts>>,
}

impl Supply {
    pub fn note(&mut self, worker: &WorkerSpec) {
        if !worker.slurm_job.is_empty() && !self.kinds.contains(&worker.platform.facts) {
            self.kinds.truncate(MAX_KINDS - 1);
            self.kinds.push_front(worker.platform.facts.clone());
        }
    }

    pub fn shown(&self) -> Option<v1::SlurmStatus> {
        self.offer.as_ref().map(|offer| offer.status.clone())
    }

    /// A sentence on where things stand.
    pub fn progress(&self) -> String {
        text::slurm_progress(&self.shown().unwrap_or_default())
    }
}

impl Scheduler {
    pub(super) fn offered(&mut self, name: &PoolName, offer: ProvisioningOffer) {
        let (largest, gave_up) = (offer.largest, offer.gave_up);
        self.pools.entry(name.clone()).or_default().supply.offer = Some(offer);
        let Some(pool) = self.pools.get(name).filter(|_| gave_up) else { return };
        let queued = pool.queue.lanes.values().flat_map(|lane| &lane.ranks);
        let hopeless =
            queued.filter_map(|rank| Some((rank.job, self.jobs.get(&rank.job)?))).filter(|(_, job)| {
                largest.is_none_or(|largest| largest < job.floor) && self.is_stranded(pool, job)
            });
        let progress = pool.supply.progress();
        let message = |job: &Job| {
            format!(
                "{} has no worker in pool \"{name}\". {progress} Check [pools.{name}.slurm] in the server's config.",
                job.spec.label
            )
        };
        self.fail_all(hopeless.map(|(id, job)| (id, message(job))).collect());
    }

    /// Set if a worker could be hired that would run `job`.
    pub(super) fn hiring_for(&self, pool: &Pool, job: &Job) -> Option<ProvisioningLimits> {
        let kinds = &pool.supply.kinds;
        self.known.hiring(&job.spec.pool).filter(|hiring| {
            job.floor <= hiring.largest
                && job.least_time() <= hiring.lasts
                && (kinds.is_empty() || kinds.iter().any(|facts| job.spec.constraints.met_by(facts)))
        })
    }

    /// What it asks of the connected workers. `None` if none of them will do: it is too large for
    /// them, or is expected to be and a larger one is on its way. A guess holds it up for only so long.
    pub(super) fn need_in(&self, pool: &Pool, job: &Job) -> Option<Need> {
        let (ceiling, guess) = (pool.fleet.ceiling(&job.spec.constraints)?, self.groups.memory_for(job));
        let on_offer = pool.supply.offer.as_ref().and_then(|offer| offer.largest);
        // Workers that are meant to be equal differ by a little.
        let awaits_larger = guess > ceiling
            && on_offer.is_some_and(|largest| largest > ceiling.percent(110))
            && self
                .hiring_for(pool, job)
                .is_some_and(|hiring| self.now < job.waiting_since + hiring.max_wait);
        Need::of(job, guess, ceiling).filter(|_| !awaits_larger)
    }

    pub fn demand(&self, name: &PoolName) -> Demand {
        let Some(pool) = self.pools.get(name) else { return Demand::default() };
        let want = |job: &Job| {
            let need = Need::of(job, self.groups.memory_for(job), self.hiring_for(pool, job)?.largest)?;
            let is_served = !self.is_stranded(pool, job) && self.need_in(pool, job).is_some();
            (!is_served || job.waiting_since + BRIEF_WAIT <= self.now).then_some(WorkerRequest {
                capacity: need.least_budget,
                floor: job.floor,
                memory: if need.alone { ByteSize(u64::MAX) } else { need.memory },
                cpus: need.cpus,
                gpus: need.devices.gpus,
                is_served,
            })
        };
        let depth = (MAX_WANTS / pool.queue.lanes.len().max(1)).clamp(1, WANTS_OF_A_LANE);
        let queued = pool.queue.lanes.values().flat_map(|lane| lane.ranks.iter().take(depth));
        let hired = self.workers.iter().filter(|(_, worker)| {
            worker.spec.pool == *name && worker.connected && !worker.spec.slurm_job.is_empty()
        });
        let workers = hired.map(|(id, worker)| ProvisionedWorker {
            worker: *id,
            job: worker.spec.slurm_job.clone(),
            budget: worker.budget,
            runs: worker.runs.len(),
            is_draining: worker.drain.is_some(),
        });
        Demand {
            wants: queued.filter_map(|rank| want(self.jobs.get(&rank.job)?)).collect(),
            workers: workers.collect(),
        }
    }
}
