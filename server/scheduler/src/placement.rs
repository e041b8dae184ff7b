//! This module decides which queued job starts on which worker.

use std::{cmp::Reverse, collections::BinaryHeap};

use headroom_proto::PoolName;

use crate::{
    backfill::{BackfillReservation, Reservations},
    events::Effect,
    ids::{JobId, WorkerId},
    request::ResourceRequest,
    resources::Devices,
    state::{
        MAX_RESERVATIONS, MAX_SKIPPED_JOBS, PoolState, Scheduler,
        job::{Job, JobState},
        run::Run,
        worker::Worker,
    },
};

/// The number of workers of each class that are considered for one job, apart from those that are reserved. They are
/// the workers with the most memory available.
const MAX_CANDIDATES_PER_CLASS: usize = 4;

enum Placement {
    Start(WorkerId, ResourceRequest),
    Reserve(WorkerId, BackfillReservation),
    Skip,
}

impl Scheduler {
    /// Starts every job that can start in the pool `name`, in the order of fair share and then of rank.
    ///
    /// A job that does not fit reserves a worker, which later jobs may use only if they will not delay it. The
    /// reservations are worked out afresh in each dispatch. Parked runs come before all queued jobs, and reserve their
    /// own workers in the same way.
    pub(crate) fn dispatch(&mut self, name: &PoolName) {
        let mut reservations = self.resume_parked_runs(name);
        self.start_queued_jobs(name, &mut reservations);
        self.prefetch_inputs(name);
        // Starting a job marks its pool for another dispatch, which is needless because it frees nothing.
        self.pools_to_dispatch.remove(name);
    }

    fn start_queued_jobs(&mut self, name: &PoolName, reservations: &mut Reservations) {
        let Some(pool) = self.pool_states.get(name).filter(|pool| pool.worker_index.has_available_worker())
        else {
            return;
        };
        let mut previous = None;
        let heads = pool.queue.heads().map(|(user, rank)| {
            // The subqueues of one user come one after another, so each user's share is computed once.
            previous = previous.filter(|(previous_user, _)| *previous_user == user);
            let (_, fair_share) = *previous.get_or_insert_with(|| {
                (user, self.accounts.fair_share_rank(user, pool.worker_index.allocations()))
            });
            (fair_share, rank, 0)
        });
        let mut candidates: BinaryHeap<_> = heads.map(Reverse).collect();
        let (lease_before_dispatch, max_reservations) =
            (self.last_lease, reservations.len() + MAX_RESERVATIONS);
        while let Some(Reverse((fair_share, rank, mut skipped))) = candidates.pop() {
            let (Some(pool), Some(job)) = (self.pool_states.get(name), self.jobs.get(&rank.job)) else {
                break;
            };
            let JobState::Queued(entry) = &job.state else { continue };
            if !pool.worker_index.has_available_worker() {
                break;
            }
            // A user only moves back in the order, as the user's other jobs start. It is therefore enough to check a
            // candidate when it comes first, and to put it back if it has moved.
            if self.last_lease != lease_before_dispatch {
                let current = self.accounts.fair_share_rank(&job.spec.user, pool.worker_index.allocations());
                if current != fair_share {
                    candidates.push(Reverse((current, rank, skipped)));
                    continue;
                }
            }
            let next = pool.queue.next_after(entry);
            match self.place(pool, job, reservations, reservations.len() < max_reservations) {
                Placement::Start(id, request) => {
                    if let (Some(reservation), Some(worker)) =
                        (reservations.get_mut(&id), self.workers.get(&id))
                    {
                        reservation.record_backfill(&request, worker, self.now);
                    }
                    self.start_run(rank.job, id, request);
                }
                Placement::Reserve(id, reservation) => _ = reservations.insert(id, reservation),
                Placement::Skip => skipped += 1,
            }
            candidates.extend(
                next.filter(|_| skipped < MAX_SKIPPED_JOBS).map(|rank| Reverse((fair_share, rank, skipped))),
            );
        }
    }

    /// Chooses a worker on which `job` starts now, or else, if it `may_reserve` one, the worker on which it is likely to start soonest.
    fn place(
        &self,
        pool: &PoolState,
        job: &Job,
        reservations: &Reservations,
        may_reserve: bool,
    ) -> Placement {
        let Some(request) = self.resource_request(pool, job) else { return Placement::Skip };
        // A job that needs devices considers every worker, since free memory says nothing of free devices.
        let max_candidates = if request.devices == Devices::default() {
            MAX_CANDIDATES_PER_CLASS + reservations.len()
        } else {
            usize::MAX
        };
        let avoided = self.avoided_workers(pool, job);
        let is_usable = |id, worker: &Worker| {
            worker.has_time_for(request.time_needed, self.now) && !avoided.contains(&id)
        };
        // The smallest workers come first, which keeps the large ones for large jobs.
        let candidates = || {
            (pool.worker_index.matching_classes(&job.spec.constraints))
                .filter(|class| class.max_budget().is_some_and(|budget| budget >= request.min_budget))
                .flat_map(|class| {
                    class
                        .available_workers()
                        .filter_map(|id| Some((id, self.workers.get(&id)?)))
                        .filter(|(id, worker)| is_usable(*id, worker))
                        .take(max_candidates)
                })
                .filter(|(_, worker)| worker.budget >= request.min_budget)
        };
        let fits = |id: WorkerId, worker: &Worker| {
            request.fits_now(worker, self.now)
                && reservations
                    .get(&id)
                    .is_none_or(|reservation| reservation.allows_backfill(&request, worker, self.now))
        };
        if let Some(first_fit) = candidates().find(|(id, worker)| fits(*id, worker)) {
            let can_start = |id, worker: &Worker| {
                is_usable(id, worker) && worker.budget >= request.min_budget && fits(id, worker)
            };
            return Placement::Start(self.warmest_worker(job, first_fit, can_start), request);
        }
        if !may_reserve {
            return Placement::Skip;
        }
        (candidates().filter(|(id, _)| !reservations.contains_key(id)))
            .map(|(id, worker)| (id, BackfillReservation::plan(&request, worker, self.now)))
            .min_by_key(|(_, reservation)| reservation.likely_start)
            .map_or(Placement::Skip, |(id, reservation)| Placement::Reserve(id, reservation))
    }

    fn start_run(&mut self, id: JobId, worker: WorkerId, request: ResourceRequest) {
        self.last_lease.serial += 1;
        let (lease, now) = (self.last_lease, self.now);
        self.dequeue(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.attempts += 1;
        job.state = JobState::Running { worker, lease };
        let may_park = job.spec.is_parkable;
        self.cached_inputs.add(worker, job.spec.large_inputs.iter().map(|input| input.id));
        self.accounts.record_start(&job.spec.user);
        let account_index = self.accounts.index_of(&job.spec.user);
        self.update_worker(worker, |worker| {
            let compute = request.compute_on(worker);
            let mut run = Run::new(lease, id, account_index, now, request.duration, request.memory, compute);
            run.exclusive = request.exclusive;
            worker.runs.push(run);
        });
        self.effects.push(Effect::Start { worker, lease, job: id, reserved: request.memory, may_park });
    }
}
