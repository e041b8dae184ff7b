//! This module reserves a worker for a job that does not fit yet, and decides which jobs may backfill it meanwhile.
//!
//! As in Slurm's backfill scheduler, a later job may use the worker only if it will not delay the reserving job.

use std::{cmp::Reverse, collections::BTreeMap};

use headroom_proto::ByteSize;

use crate::{
    ids::WorkerId,
    request::ResourceRequest,
    resources::ComputeResources,
    state::{run::Run, worker::Worker},
    time::Time,
};

/// The reservation of each worker that has one.
pub type Reservations = BTreeMap<WorkerId, BackfillReservation>;

/// A waiting job's claim on one worker.
pub struct BackfillReservation {
    /// A guess at when the reserving job will start, for choosing which worker to reserve.
    pub likely_start: Time,
    /// The time before which the reserving job will not start. A run that ends by then cannot delay it.
    pub earliest_start: Time,
    /// The memory that the reserving job will leave free when it starts.
    spare_memory: ByteSize,
    /// The slots and devices that the reserving job will leave free when it starts.
    spare_compute: ComputeResources,
}

impl BackfillReservation {
    /// Plans a reservation, by working out which runs of `worker` must end before `request` fits there.
    pub fn plan(request: &ResourceRequest, worker: &Worker, now: Time) -> Self {
        let (compute, threshold) = (request.compute_on(worker), worker.eviction_threshold());
        let (mut reserved, mut free_compute) = (worker.reserved(), worker.free_compute());
        let lacks_only_devices = !request.exclusive
            && !compute.devices.fit_in(free_compute.devices)
            && request.memory <= worker.available_memory()
            && compute.slots <= free_compute.slots;
        if lacks_only_devices {
            // Whichever run frees the devices, everything else that the job leaves is spare.
            let (spare_memory, spare_compute) =
                (worker.available_memory() - request.memory, free_compute - compute);
            return Self { likely_start: now, earliest_start: now, spare_memory, spare_compute };
        }
        let end = |run: &Run| run.expected_end.filter(|end| *end > now);
        // Some runs keep the job from starting by themselves, whatever else ends.
        let blocks = |run: &Run| {
            request.exclusive
                || run.reserved + request.memory > threshold
                || !(run.compute + compute).fit_in(worker.compute)
        };
        let mut runs: Vec<_> = worker.active_runs().collect();
        runs.sort_by_key(|run| (!blocks(run), end(run).is_none(), end(run), Reverse(run.started)));

        let (mut earliest_start, mut likely_start, mut is_predictable) = (now, now, !request.exclusive);
        for run in runs {
            let fits = reserved + request.memory <= threshold && compute.fit_in(free_compute);
            if fits && !blocks(run) && end(run).is_none_or(|end| end > earliest_start) {
                break;
            }
            reserved = reserved - run.reserved;
            free_compute = free_compute + run.compute;
            earliest_start = earliest_start.max(end(run).unwrap_or(now));
            // A run of unknown length is assumed to be halfway through.
            likely_start = likely_start.max(end(run).unwrap_or(now + run.age(now)));
            // If the end of any of several runs of unknown length would do, nothing is known to be spare.
            is_predictable &= blocks(run) || end(run).is_some();
        }
        let (spare_memory, spare_compute) = if is_predictable {
            (threshold - reserved - request.memory, free_compute - compute)
        } else {
            (ByteSize::ZERO, ComputeResources::default())
        };
        Self { likely_start, earliest_start, spare_memory, spare_compute }
    }

    /// Returns whether `request` can run on the reserved worker without delaying the reserving job.
    pub fn allows_backfill(&self, request: &ResourceRequest, worker: &Worker, now: Time) -> bool {
        self.ends_in_time(request, now)
            || (!request.exclusive
                && request.memory <= self.spare_memory
                && request.compute_on(worker).fit_in(self.spare_compute))
    }

    /// Deducts a job that [`Self::allows_backfill`] has let in from what is spare.
    pub fn record_backfill(&mut self, request: &ResourceRequest, worker: &Worker, now: Time) {
        if !self.ends_in_time(request, now) {
            self.spare_memory = self.spare_memory - request.memory;
            self.spare_compute = self.spare_compute - request.compute_on(worker);
        }
    }

    fn ends_in_time(&self, request: &ResourceRequest, now: Time) -> bool {
        request.duration.is_some_and(|duration| now + duration < self.earliest_start)
    }
}
