//! This module decides when a parked run is resumed, and when it is given up.
//!
//! A worker parks a run by itself, and resumes it when it is told to. A parked run goes before every queued job, and
//! reserves its worker as a queued job would. It cannot wait for ever, because a worker that has no other run resumes
//! any run that fits its budget. It cannot be parked again and again, because each time it waits for twice the room.

use std::{cmp::Reverse, time::Duration};

use headroom_proto::{ByteSize, PoolName};

use crate::{
    backfill::{BackfillReservation, Reservations},
    events::{Effect, LeaseUsage, MemoryKill},
    ids::{LeaseId, WorkerId},
    request::ResourceRequest,
    retry::RetryCause,
    state::{Scheduler, run::Run, worker::Worker},
    time::Time,
};

/// The room to grow that a run is resumed with, as a share of its size. The room doubles each time that it is parked.
const GROWTH_PERCENT: u64 = 4;
/// The shortest time for which a run is parked before it may be moved. A move stages the action's inputs again.
const MIN_WAIT_TO_MOVE: Duration = Duration::from_secs(10);

impl Scheduler {
    /// Takes note of whether a heartbeat shows a run as parked.
    pub(crate) fn record_parking(&mut self, worker: WorkerId, usage: &LeaseUsage) {
        let Some(run) = self.workers.get(&worker).and_then(|worker| worker.run(usage.lease)) else { return };
        let (job, now) = (run.job, self.now);
        // The worker goes on reporting a run as parked until it has acted on the order to resume it.
        let is_parked_anew = usage.parks > run.parks;
        let was_resumed = run.parked.filter(|_| usage.parked.is_none());
        self.counts.parked += u64::from(usage.parks.saturating_sub(run.parks));
        if let Some(size) = usage.parked.filter(|_| is_parked_anew) {
            self.update_run(worker, usage.lease, |run| {
                run.parks = usage.parks;
                run.park(size, now);
            });
            self.effects.push(Effect::Parked { job, size });
        } else if is_parked_anew || was_resumed.is_some() {
            // The worker has resumed the run by itself.
            self.update_run(worker, usage.lease, |run| run.parks = usage.parks);
            if let Some(parked) = was_resumed {
                self.resume(worker, usage.lease, parked.reserved.max(parked.size));
            }
        }
    }

    /// Resumes the parked runs of the pool `name` that fit. Returns the reservations of those that do not.
    pub(crate) fn resume_parked_runs(&mut self, name: &PoolName) -> Reservations {
        let (mut reservations, now) = (Reservations::new(), self.now);
        let workers = self.pool_states.get(name).map(|pool| pool.worker_index.workers_with_parked_runs());
        for id in workers.unwrap_or_default() {
            for lease in self.workers.get(&id).map(|worker| parked_leases(worker, now)).unwrap_or_default() {
                let Some(worker) = self.workers.get(&id) else { break };
                let Some(run) = worker.run(lease) else { continue };
                let Some(request) = resume_request(run, worker) else { continue };
                let fits = worker.active_runs().next().is_none()
                    || (request.memory <= worker.available_memory()
                        && request.compute_on(worker).fit_in(worker.free_compute()));
                if fits {
                    if let Some(reservation) = reservations.get_mut(&id) {
                        reservation.record_backfill(&request, worker, now);
                    }
                    self.resume(id, lease, request.memory + run.reserved);
                } else if !reservations.contains_key(&id) && !waits_for_earlier_runs(run, &request, worker) {
                    reservations.insert(id, BackfillReservation::plan(&request, worker, now));
                }
            }
        }
        reservations
    }

    /// Tells a worker that has reconnected to resume its runs again, since it may not have received the order.
    pub(crate) fn repeat_resumes(&mut self, id: WorkerId) {
        let resumed =
            self.workers.get(&id).into_iter().flat_map(Worker::active_runs).filter(|run| run.parks > 0);
        self.effects.extend(resumed.map(|run| Effect::Resume { worker: id, lease: run.lease, job: run.job }));
    }

    /// Stops the parked runs that would end sooner if they started afresh elsewhere, and queues their jobs again.
    pub(crate) fn give_up_parked_runs(&mut self) {
        let pools = self.pool_states.values();
        for id in pools.flat_map(|pool| pool.worker_index.workers_with_parked_runs()).collect::<Vec<_>>() {
            let Some(worker) = self.workers.get(&id) else { continue };
            let mut causes = worker
                .runs
                .iter()
                .filter_map(|run| Some((run.lease, self.cause_to_give_up(id, worker, run)?)));
            // The job must have taken the room that it is moved for before another job is moved.
            if let Some((lease, cause)) = causes.next() {
                self.effects.push(Effect::Stop { worker: id, lease });
                return self.retry_or_fail(id, lease, cause);
            }
        }
    }

    fn cause_to_give_up(&self, id: WorkerId, worker: &Worker, run: &Run) -> Option<RetryCause> {
        let (parked, now) = (run.parked?, self.now);
        let (waited, peak) = (now.since(parked.since), parked.size);
        let expected_wait = match resume_request(run, worker) {
            // Other programs have taken the worker's memory, and have not given it back.
            None if waited >= self.policy.pool_wait => {
                let kill = MemoryKill { alone: true, budget: worker.budget, suspected: false };
                return Some(RetryCause::OutOfMemory { peak, kill });
            }
            // A wait of unknown length is taken to be halfway through.
            None => waited,
            Some(request) => {
                let plan = BackfillReservation::plan(&request, worker, now);
                plan.earliest_start.since(now).max(plan.likely_start.since(now).min(waited))
            }
        };
        // A new run has to repeat the work that this one has done, and then both have the same left to do.
        if waited < MIN_WAIT_TO_MOVE || expected_wait <= run.age(now) {
            return None;
        }
        let job = self.jobs.get(&run.job)?;
        let pool = self.pool_states.get(&job.spec.pool).filter(|pool| pool.queue.is_empty())?;
        let request = self.request_after_eviction(pool, job, peak)?;
        let has_room = |other: &Worker| {
            other.is_available()
                && other.runs.iter().all(|run| run.parked.is_none())
                && other.budget >= request.min_budget
                && other.has_time_for(request.time_needed, now)
                && request.fits_now(other, now)
        };
        let others = pool.worker_index.matching_workers(&job.spec.constraints).filter(|other| *other != id);
        others
            .filter_map(|other| self.workers.get(&other))
            .any(has_room)
            .then_some(RetryCause::ParkedTooLong { peak })
    }

    fn resume(&mut self, worker: WorkerId, lease: LeaseId, reserved: ByteSize) {
        let now = self.now;
        self.update_run(worker, lease, |run| run.resume(reserved, now));
        self.effects.extend(self.job_of(worker, lease).map(|job| Effect::Resume { worker, lease, job }));
    }

    fn update_run(&mut self, worker: WorkerId, lease: LeaseId, update: impl FnOnce(&mut Run)) {
        self.update_worker(worker, |worker| worker.run_mut(lease).map(update));
    }
}

/// Returns whether the runs that were on `worker` when `run` was parked leave too little memory for `request`. Until one
/// of those ends, new jobs may use the idle cores, and most of them are brief.
fn waits_for_earlier_runs(run: &Run, request: &ResourceRequest, worker: &Worker) -> bool {
    let is_earlier = |other: &&Run| run.parked.is_some_and(|parked| other.started <= parked.since);
    let reserved: ByteSize = worker.active_runs().filter(is_earlier).map(|other| other.reserved).sum();
    reserved + request.memory > worker.eviction_threshold()
}

/// Lists the parked runs of `worker` in the order in which they are resumed: the one that has worked longest first.
fn parked_leases(worker: &Worker, now: Time) -> Vec<LeaseId> {
    let mut runs: Vec<_> = worker.runs.iter().filter(|run| run.parked.is_some()).collect();
    runs.sort_by_key(|run| Reverse(run.age(now)));
    runs.into_iter().map(|run| run.lease).collect()
}

/// Returns what `run` needs to be resumed, beyond what it holds. Returns `None` if the run is not parked, or is larger
/// than its worker's budget.
fn resume_request(run: &Run, worker: &Worker) -> Option<ResourceRequest> {
    let parked = run.parked.filter(|parked| parked.size <= worker.budget)?;
    let with_room = parked.size.percent(100 + (GROWTH_PERCENT << (run.parks.clamp(1, 16) - 1)));
    let memory = with_room.max(parked.reserved).min(worker.eviction_threshold()).max(parked.size);
    Some(ResourceRequest {
        memory: memory - run.reserved,
        duration: run.expected_end.filter(|end| *end > parked.since).map(|end| end.since(parked.since)),
        exclusive: false,
        min_budget: parked.size,
        time_needed: Duration::ZERO,
        cpus: parked.compute.slots,
        devices: parked.compute.devices,
    })
}
