//! What queued jobs wait for, and how long they have waited for each thing.
//!
//! The jobs of a lane are alike, so each tick looks only at its first, and the lane keeps the time.

use std::time::Duration;

use headroom_proto::{ByteSize, wire};
use headroom_support::text;

use super::{
    Devices, JobId, Pool, Scheduler, Time,
    job::{Job, Place},
    placement::Need,
    stranded,
    worker::Worker,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum WaitCause {
    /// A slot is free, but too little memory is.
    Memory,
    #[default]
    Cores,
    /// GPUs or TPU chips.
    Devices,
    /// None that could run it takes work.
    Worker,
}

impl WaitCause {
    pub const ALL: [Self; 4] = [Self::Memory, Self::Cores, Self::Devices, Self::Worker];

    pub fn name(self) -> &'static str {
        ["memory", "cores", "devices", "worker"][self as usize]
    }
}

/// A time for each of [`WaitCause::ALL`].
pub type Waits = [Duration; 4];

/// How long a lane has waited since it was made.
#[derive(Default)]
pub struct Stopwatch {
    pub cause: WaitCause,
    since: Time,
    before: Waits,
}

impl Stopwatch {
    pub fn read(&self, now: Time) -> Waits {
        let mut waits = self.before;
        waits[self.cause as usize] += now.since(self.since);
        waits
    }

    fn switch(&mut self, cause: WaitCause, now: Time) {
        *self = Self { cause, since: now, before: self.read(now) };
    }
}

enum Obstacle<'a> {
    NoWorker,
    /// None that is connected will do, but one can be hired.
    ProvisioningLimits,
    /// It would outlast those that are connected.
    TooLong,
    /// Those that are connected are draining or quarantined.
    NoneAtWork,
    /// It must have more than the greatest budget, which is this.
    TooLarge(ByteSize),
    Devices,
    Slots,
    /// This is the worker with most room, of those with a slot for it.
    Room(Need, &'a Worker),
    /// It fits here, but would delay a job that is ahead of it.
    Held(&'a Worker),
}

impl Obstacle<'_> {
    fn cause(&self) -> Option<WaitCause> {
        match self {
            Self::NoWorker | Self::ProvisioningLimits | Self::TooLong | Self::NoneAtWork => {
                Some(WaitCause::Worker)
            }
            Self::TooLarge(_) | Self::Room(..) => Some(WaitCause::Memory),
            Self::Devices => Some(WaitCause::Devices),
            Self::Slots => Some(WaitCause::Cores),
            Self::Held(_) => None,
        }
    }
}

impl Scheduler {
    pub(super) fn time_waits(&mut self) {
        let causes_in = |pool: &Pool| {
            let fronts = pool.queue.fronts().map(|(_, rank)| self.jobs.get(&rank.job));
            let causes: Vec<_> = fronts.map(|job| self.obstacle(job?, pool).cause()).collect();
            // A job behind a hold waits for what the holder does.
            let held =
                if causes.contains(&Some(WaitCause::Memory)) { WaitCause::Memory } else { WaitCause::Cores };
            causes.into_iter().map(move |cause| cause.unwrap_or(held))
        };
        let causes: Vec<_> = self.pools.values().flat_map(causes_in).collect();
        for (lane, cause) in
            self.pools.values_mut().flat_map(|pool| pool.queue.lanes.values_mut()).zip(causes)
        {
            lane.stopwatch.switch(cause, self.now);
        }
    }

    /// A new lane need not wait for the next tick to know its cause.
    pub(super) fn start_stopwatches(&mut self) {
        while let Some(id) = self.pioneers.pop() {
            let Some(job @ Job { place: Place::Queued(ticket), .. }) = self.jobs.get(&id) else { continue };
            let cause = self.pools.get(&job.spec.pool).and_then(|pool| self.obstacle(job, pool).cause());
            if let Some(lane) =
                self.pools.get_mut(&job.spec.pool).and_then(|pool| pool.queue.lanes.get_mut(&ticket.lane))
            {
                lane.stopwatch.switch(cause.unwrap_or(WaitCause::Memory), self.now);
            }
        }
    }

    fn obstacle(&self, job: &Job, pool: &Pool) -> Obstacle<'_> {
        let constraints = &job.spec.constraints;
        let need = self.need_in(pool, job);
        let Some(need) = need.filter(|_| !self.is_stranded(pool, job)) else {
            return match pool.fleet.ceiling(constraints) {
                _ if self.hiring_for(pool, job).is_some() => Obstacle::ProvisioningLimits,
                None => Obstacle::NoWorker,
                Some(_) if need.is_some() => Obstacle::TooLong,
                Some(ceiling) => Obstacle::TooLarge(ceiling),
            };
        };
        let at_work = || {
            let all = pool.fleet.all(constraints).filter_map(|id| self.workers.get(&id));
            all.filter(|worker| worker.drain.is_none() && worker.quarantine.is_none())
        };
        if at_work().next().is_none() {
            return Obstacle::NoneAtWork;
        }
        if need.devices != Devices::default()
            && !at_work().any(|worker| need.devices.fit_in(worker.free_seats().devices))
        {
            return Obstacle::Devices;
        }
        let avoided = self.avoided_by(job, pool);
        let has_seats = |id| {
            self.workers.get(&id).filter(|_| !avoided.contains(&id)).filter(|worker| {
                need.seats_on(worker).fit_in(worker.free_seats()) && worker.lasts(need.least_time, self.now)
            })
        };
        let roomiest = pool.fleet.open(constraints).filter_map(|mut class| class.find_map(has_seats));
        match roomiest.max_by_key(|worker| (worker.budget >= need.least_budget, worker.room())) {
            None => Obstacle::Slots,
            Some(worker) if worker.budget >= need.least_budget && need.fits_now(worker, self.now) => {
                Obstacle::Held(worker)
            }
            Some(worker) => Obstacle::Room(need, worker),
        }
    }

    /// Says why a queued job has not started. It takes time in proportion to the queue.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let job = self.jobs.get(&id)?;
        let (Place::Queued(ticket), name) = (&job.place, &job.spec.pool) else { return None };
        let pool = self.pools.get(name)?;
        let stranded_since = pool.queue.lanes.get(&ticket.lane)?.stranded_since.unwrap_or(self.now);
        let left = (stranded_since.max(job.waiting_since) + self.patience(pool, job)).since(self.now);
        let deadline = format!("Unless that changes, it fails in {}.", text::duration(wire::millis(left)));
        let why = match self.obstacle(job, pool) {
            Obstacle::NoWorker => {
                let with = stranded::with(&job.spec.constraints);
                return Some(format!(
                    "It waits for a worker: none{with} is connected in pool \"{name}\". {deadline} \
                     Start one with `headroom worker --server URL --pool {name}`."
                ));
            }
            Obstacle::ProvisioningLimits => format!(
                "a worker: Slurm is to start one with {} for it in pool \"{name}\". {}",
                self.groups.memory_for(job).max(job.floor),
                pool.supply.progress()
            ),
            Obstacle::TooLong => format!(
                "a worker: it needs {}, and none in pool \"{name}\" that could run it has that long left. {deadline}",
                text::duration(wire::millis(job.least_time()))
            ),
            Obstacle::NoneAtWork => {
                format!("a worker: all in pool \"{name}\" that could run it are draining or quarantined.")
            }
            Obstacle::TooLarge(ceiling) => format!(
                "memory: it needs over {}, and no worker in pool \"{name}\" has more than {ceiling} to give. {deadline}",
                job.floor
            ),
            Obstacle::Devices => {
                let Devices { gpus, tpu_chips } = job.spec.devices;
                let wanted = if gpus > 0 {
                    text::counted(gpus.into(), "GPU")
                } else {
                    text::counted(tpu_chips.into(), "TPU chip")
                };
                format!("devices: it needs {wanted}, and no worker in pool \"{name}\" has that many free.")
            }
            Obstacle::Slots => format!(
                "cores: it needs {}, and no worker in pool \"{name}\" that could run it has that many free.",
                text::counted(job.spec.estimate.cpus.max(1).into(), "slot")
            ),
            Obstacle::Room(need, worker) if worker.budget < need.least_budget => format!(
                "memory: it needs a worker with {} or more, and those are busy. {} has a free slot, but only {}.",
                need.least_budget, worker.spec.name, worker.budget
            ),
            Obstacle::Room(need, _) if need.alone => {
                "memory: after being stopped for that, it must have a worker to itself, and none is empty."
                    .into()
            }
            Obstacle::Room(need, worker) => format!(
                "memory: it is expected to need {}. Of the workers with a free slot, {} has most left: {} of {}.",
                need.memory,
                worker.spec.name,
                worker.room(),
                worker.budget
            ),
            Obstacle::Held(worker) => format!(
                "its turn: it would fit on {}, but that is being kept for a larger action that is ahead of it.",
                worker.spec.name
            ),
        };
        let (own, others) = pool.queue.ahead_of(ticket);
        let own =
            (own > 0).then(|| format!(" Ahead of it in the queue: {}.", text::counted(own as u64, "action")));
        let others = (others > 0).then(|| {
            format!(" It takes turns with {} of other users.", text::counted(others as u64, "action"))
        });
        Some(format!("It waits for {why}{}{}", own.unwrap_or_default(), others.unwrap_or_default()))
    }
}
