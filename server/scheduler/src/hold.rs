//! Holding a worker for a job that does not fit yet, and what may backfill it meanwhile.

use std::cmp::Reverse;

use headroom_proto::ByteSize;

use super::{
    Time,
    placement::Need,
    seats::Seats,
    worker::{Run, Worker},
};

pub struct Hold {
    /// A guess, for choosing which worker to hold.
    pub likely_start: Time,
    /// The held job will not start before this, so what ends by then cannot delay it.
    earliest_start: Time,
    /// What the held job will leave free when it starts.
    spare_memory: ByteSize,
    spare_seats: Seats,
}

impl Hold {
    /// Works out which of `worker`'s runs must end before `need` fits there.
    pub fn plan(need: &Need, worker: &Worker, now: Time) -> Self {
        let seats = need.seats_on(worker);
        let lacks_only_devices = !need.alone
            && !seats.devices.fit_in(worker.free_seats().devices)
            && need.memory <= worker.room()
            && seats.slots <= worker.free_seats().slots;
        if lacks_only_devices {
            // Whichever run frees them, all the rest is spare.
            let (spare_memory, spare_seats) = (worker.room() - need.memory, worker.free_seats() - seats);
            return Self { likely_start: now, earliest_start: now, spare_memory, spare_seats };
        }
        let end = |run: &Run| run.expected_end.filter(|end| *end > now);
        // Some runs are in the way by themselves, whatever else ends.
        let blocks = |run: &Run| {
            need.alone
                || run.reserved + need.memory > worker.line()
                || !(run.seats + seats).fit_in(worker.seats)
        };
        let mut runs: Vec<_> = worker.runs.iter().collect();
        runs.sort_by_key(|run| (!blocks(run), end(run).is_none(), end(run), Reverse(run.started)));

        let (mut reserved, mut free_seats) = (worker.reserved(), worker.free_seats());
        let (mut earliest_start, mut likely_start, mut foreseeable) = (now, now, !need.alone);
        for run in runs {
            let fits = reserved + need.memory <= worker.line() && seats.fit_in(free_seats);
            if fits && !blocks(run) && end(run).is_none_or(|end| end > earliest_start) {
                break;
            }
            reserved = reserved - run.reserved;
            free_seats = free_seats + run.seats;
            earliest_start = earliest_start.max(end(run).unwrap_or(now));
            // With nothing else to go on, a run is halfway through.
            likely_start = likely_start.max(end(run).unwrap_or(now + now.since(run.started)));
            // If any of several runs of unknown length would do, nothing is known to be spare.
            foreseeable &= blocks(run) || end(run).is_some();
        }
        let (spare_memory, spare_seats) = if foreseeable {
            (worker.line() - reserved - need.memory, free_seats - seats)
        } else {
            (ByteSize::ZERO, Seats::default())
        };
        Self { likely_start, earliest_start, spare_memory, spare_seats }
    }

    /// Whether `need` can run on the held worker without delaying the held job.
    pub fn allows(&self, need: &Need, worker: &Worker, now: Time) -> bool {
        self.ends_in_time(need, now)
            || (!need.alone
                && need.memory <= self.spare_memory
                && need.seats_on(worker).fit_in(self.spare_seats))
    }

    /// Accounts for a job that [`Self::allows`] let in.
    pub fn lend(&mut self, need: &Need, worker: &Worker, now: Time) {
        if !self.ends_in_time(need, now) {
            self.spare_memory = self.spare_memory - need.memory;
            self.spare_seats = self.spare_seats - need.seats_on(worker);
        }
    }

    fn ends_in_time(&self, need: &Need, now: Time) -> bool {
        need.duration.is_some_and(|duration| now + duration < self.earliest_start)
    }
}
