//! Deciding which waiting job starts on which worker.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{
    ByteSize, PoolName,
    limits::memory_line,
    platform::{Constraints, Facts},
};

use super::{
    Devices, Effect, JobId, Pool, Scheduler, Time, WorkerId,
    fairness::Holdings,
    hold::Hold,
    job::{Job, Place},
    seats::Seats,
    worker::{Run, Worker},
};

/// How many of a class's emptiest workers are weighed for one job, beside those that are held.
const WORKERS_WEIGHED: usize = 4;
/// How many jobs of one lane may be passed over in one dispatch, beside those that hold a worker.
const PASSED_OVER: usize = 2;
const MAX_HOLDS: usize = 16;
/// How far into a lane a dispatch can look without starting anything.
pub const LANE_DEPTH: usize = MAX_HOLDS + PASSED_OVER;
/// An action that takes no longer than this, and no more than this share of a worker, may borrow.
const BORROWER_TIME: Duration = Duration::from_mins(2);
const BORROWER_PERCENT: u64 = 20;

/// A pool's connected workers, indexed for placement.
#[derive(Default)]
pub struct Fleet {
    /// Smallest first.
    classes: BTreeMap<(ByteSize, Arc<Facts>), Class>,
    holdings: Holdings,
}

/// Workers of the same capacity and facts.
#[derive(Default)]
struct Class {
    by_budget: BTreeSet<(ByteSize, WorkerId)>,
    /// Those with a free slot.
    by_room: BTreeSet<(ByteSize, WorkerId)>,
}

impl Fleet {
    pub fn insert(&mut self, id: WorkerId, worker: &Worker) {
        if worker.connected {
            self.holdings.add(worker);
            let class =
                self.classes.entry((worker.spec.capacity, worker.spec.platform.facts.clone())).or_default();
            class.by_budget.insert((worker.budget, id));
            class.by_room.extend(worker.is_open().then(|| (worker.room(), id)));
        }
    }

    pub fn remove(&mut self, id: WorkerId, worker: &Worker) {
        if worker.connected {
            self.holdings.subtract(worker);
        }
        let key = (worker.spec.capacity, worker.spec.platform.facts.clone());
        if let Some(class) = self.classes.get_mut(&key) {
            class.by_budget.remove(&(worker.budget, id));
            class.by_room.remove(&(worker.room(), id));
            if class.by_budget.is_empty() {
                self.classes.remove(&key);
            }
        }
    }

    /// The greatest budget among the workers that meet `constraints`.
    pub fn ceiling(&self, constraints: &Constraints) -> Option<ByteSize> {
        self.meeting(constraints).filter_map(|class| Some(class.by_budget.last()?.0)).max()
    }

    pub fn all(&self, constraints: &Constraints) -> impl Iterator<Item = WorkerId> {
        self.meeting(constraints).flat_map(|class| class.by_budget.iter().map(|(_, id)| *id))
    }

    /// For each class, those with a free slot, the roomiest first.
    pub fn open(&self, constraints: &Constraints) -> impl Iterator<Item = impl Iterator<Item = WorkerId>> {
        self.meeting(constraints).map(|class| class.by_room.iter().rev().map(|(_, id)| *id))
    }

    fn meeting(&self, constraints: &Constraints) -> impl Iterator<Item = &Class> {
        self.classes.iter().filter(|((_, facts), _)| constraints.met_by(facts)).map(|(_, class)| class)
    }

    fn has_open_worker(&self) -> bool {
        self.classes.values().any(|class| !class.by_room.is_empty())
    }
}

/// What a job asks of a worker, given the workers that there are.
#[derive(Clone, Copy)]
pub struct Need {
    pub memory: ByteSize,
    pub duration: Option<Duration>,
    pub alone: bool,
    pub least_budget: ByteSize,
    pub least_time: Duration,
    pub cpus: u32,
    pub devices: Devices,
}

impl Need {
    /// `None` if the job cannot run within `ceiling`. A guess is capped, and so never causes that.
    pub fn of(job: &Job, guess: ByteSize, ceiling: ByteSize) -> Option<Self> {
        let cap = memory_line(ceiling);
        let memory = guess.min(cap).max(job.floor);
        (job.floor <= ceiling).then_some(Self {
            memory,
            duration: job.spec.estimate.duration,
            alone: job.alone,
            least_budget: memory.max(job.wanted_budget.min(cap)),
            least_time: job.least_time(),
            cpus: job.spec.estimate.cpus,
            devices: job.spec.devices,
        })
    }

    pub fn seats_on(&self, worker: &Worker) -> Seats {
        Seats { slots: self.cpus.clamp(1, worker.spec.slots.max(1)), devices: self.devices }
    }

    pub fn fits_now(&self, worker: &Worker, now: Time) -> bool {
        self.seats_on(worker).fit_in(worker.free_seats())
            && (!self.alone || worker.runs.is_empty())
            && (self.memory <= worker.room() || self.can_borrow(worker, now))
    }

    /// Whether it is small and short enough to use memory that others have reserved but not reached.
    fn can_borrow(&self, worker: &Worker, now: Time) -> bool {
        let Some(duration) = self.duration.filter(|duration| *duration <= BORROWER_TIME) else {
            return false;
        };
        // Expect a run to keep growing at twice its pace so far.
        let expected = |run: &Run| match now.since(run.started) {
            age if age < duration.max(Duration::from_secs(1)) => run.reserved,
            age => ByteSize::percent(run.usage, 100 + (200 * duration.as_secs()) / age.as_secs())
                .min(run.reserved),
        };
        self.memory <= worker.budget.percent(BORROWER_PERCENT)
            && worker.runs.iter().map(expected).sum::<ByteSize>() + self.memory <= worker.line()
    }
}

enum Decision {
    Start(WorkerId, Need),
    Hold(WorkerId, Hold),
    Wait,
}

impl Scheduler {
    /// Starts all that can start in `name`, in order. A job that does not fit holds a worker, which
    /// later jobs may use only if they will not delay it. Holds are worked out afresh each time.
    pub(super) fn dispatch(&mut self, name: &PoolName) {
        let Some(pool) = self.pools.get(name).filter(|pool| pool.fleet.has_open_worker()) else { return };
        let mut last = None;
        let fronts = pool.queue.fronts().map(|(user, rank)| {
            // A user's lanes come one after another.
            last = last.filter(|(earlier, _)| *earlier == user);
            let (_, standing) =
                *last.get_or_insert_with(|| (user, self.users.standing(user, &pool.fleet.holdings)));
            (standing, rank, 0)
        });
        let mut candidates: BinaryHeap<_> = fronts.map(Reverse).collect();
        let (mut holds, first_lease) = (BTreeMap::new(), self.last_lease);
        while let Some(Reverse((standing, rank, passed_over))) = candidates.pop() {
            let (Some(pool), Some(job)) = (self.pools.get(name), self.jobs.get(&rank.job)) else { break };
            let Place::Queued(ticket) = &job.place else { continue };
            if !pool.fleet.has_open_worker() {
                break;
            }
            // It only falls, as the user's other jobs start.
            let present = if self.last_lease == first_lease {
                standing
            } else {
                self.users.standing(&job.spec.user, &pool.fleet.holdings)
            };
            if present != standing {
                candidates.push(Reverse((present, rank, passed_over)));
                continue;
            }
            let next = pool.queue.after(ticket);
            let mut passed_over = passed_over;
            match self.decide(job, pool, &holds) {
                Decision::Start(worker, need) => {
                    if let (Some(hold), Some(held)) = (holds.get_mut(&worker), self.workers.get(&worker)) {
                        hold.lend(&need, held, self.now);
                    }
                    self.start(rank.job, worker, need);
                }
                Decision::Hold(worker, hold) => _ = holds.insert(worker, hold),
                Decision::Wait => passed_over += 1,
            }
            candidates.extend(
                next.filter(|_| passed_over < PASSED_OVER).map(|rank| Reverse((standing, rank, passed_over))),
            );
        }
        // Starting jobs makes no room for others.
        self.stirred.remove(name);
    }

    fn decide(&self, job: &Job, pool: &Pool, holds: &BTreeMap<WorkerId, Hold>) -> Decision {
        let (constraints, fleet) = (&job.spec.constraints, &pool.fleet);
        let Some(need) = self.need_in(pool, job) else { return Decision::Wait };
        // Free memory says nothing of free devices.
        let weighed =
            if need.devices == Devices::default() { WORKERS_WEIGHED + holds.len() } else { usize::MAX };
        let avoided = self.avoided_by(job, pool);
        // The smallest workers come first, which keeps the large ones for large actions.
        let suitable = || {
            (fleet.meeting(constraints))
                .filter(|class| {
                    class.by_budget.last().is_some_and(|(budget, _)| *budget >= need.least_budget)
                })
                .flat_map(|class| {
                    let open =
                        class.by_room.iter().rev().filter_map(|(_, id)| Some((*id, self.workers.get(id)?)));
                    open.filter(|(id, worker)| {
                        worker.lasts(need.least_time, self.now) && !avoided.contains(id)
                    })
                    .take(weighed)
                })
                .filter(|(_, worker)| worker.budget >= need.least_budget)
        };
        let free = suitable().find(|(id, worker)| {
            need.fits_now(worker, self.now)
                && holds.get(id).is_none_or(|hold| hold.allows(&need, worker, self.now))
        });
        if let Some((id, _)) = free {
            return Decision::Start(id, need);
        }
        if holds.len() >= MAX_HOLDS {
            return Decision::Wait;
        }
        (suitable().filter(|(id, _)| !holds.contains_key(id)))
            .map(|(id, worker)| (id, Hold::plan(&need, worker, self.now)))
            .min_by_key(|(_, hold)| hold.likely_start)
            .map_or(Decision::Wait, |(id, hold)| Decision::Hold(id, hold))
    }

    fn start(&mut self, id: JobId, worker: WorkerId, need: Need) {
        self.last_lease.serial += 1;
        let (lease, now) = (self.last_lease, self.now);
        self.dequeue(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.runs += 1;
        job.place = Place::Running { worker, lease };
        self.users.served(&job.spec.user);
        let account = self.users.number(&job.spec.user);
        self.change_worker(worker, |worker| {
            worker.runs.push(Run {
                lease,
                job: id,
                account,
                started: now,
                expected_end: need.duration.map(|duration| now + duration),
                reserved: need.memory,
                usage: ByteSize::ZERO,
                seats: need.seats_on(worker),
                alone: need.alone,
            });
        });
        self.effects.push(Effect::Start { worker, lease, job: id, reserved: need.memory });
    }
}
