//! Holding a worker for a job that does not fit yet, and what may backfill it meanwhile.

use std::cmp::Reverse;

use headroom_proto::ByteSize;

use super::{
    Time,
    placement::Need,
    worker::{Run, Worker},
};

pub struct Hold {
    /// A guess, for choosing which worker to hold.
    pub likely_start: Time,
    /// The held job will not start before this, so what ends by then cannot delay it.
    earliest_start: Time,
    /// What the held job will leave free when it starts.
    spare_memory: ByteSize,
    spare_slots: u32,
}

impl Hold {
    /// Works out which of `worker`'s runs must end before `need` fits there.
    pub fn plan(need: &Need, worker: &Worker, now: Time) -> Self {
        let slots = need.slots_on(worker);
        let end = |run: &Run| run.expected_end.filter(|end| *end > now);
        // Some runs are in the way by themselves, whatever else ends.
        let blocks = |run: &Run| {
            need.alone || run.reserved + need.memory > worker.line() || run.slots + slots > worker.spec.slots
        };
        let mut runs: Vec<_> = worker.runs.iter().collect();
        runs.sort_by_key(|run| (!blocks(run), end(run).is_none(), end(run), Reverse(run.started)));

        let (mut reserved, mut free_slots) = (worker.reserved(), worker.free_slots());
        let (mut earliest_start, mut likely_start, mut foreseeable) = (now, now, !need.alone);
        for run in runs {
            let fits = reserved + need.memory <= worker.line() && slots <= free_slots;
            if fits && !blocks(run) && end(run).is_none_or(|end| end > earliest_start) {
                break;
            }
            reserved = reserved - run.reserved;
            free_slots += run.slots;
            earliest_start = earliest_start.max(end(run).unwrap_or(now));
            // With nothing else to go on, a run is halfway through.
            likely_start = likely_start.max(end(run).unwrap_or(now + now.since(run.started)));
            // If any of several runs of unknown length would do, nothing is known to be spare.
            foreseeable &= blocks(run) || end(run).is_some();
        }
        let (spare_memory, spare_slots) = if foreseeable {
            (worker.line() - reserved - need.memory, free_slots.saturating_sub(slots))
        } else {
            (ByteSize::ZERO, 0)
        };
        Self { likely_start, earliest_start, spare_memory, spare_slots }
    }

    /// Whether `need` can run on the held worker without delaying the held job.
    pub fn allows(&self, need: &Need, worker: &Worker, now: Time) -> bool {
        self.ends_in_time(need, now)
            || (!need.alone && need.memory <= self.spare_memory && need.slots_on(worker) <= self.spare_slots)
    }

    /// Accounts for a job that [`Self::allows`] let in.
    pub fn lend(&mut self, need: &Need, worker: &Worker, now: Time) {
        if !self.ends_in_time(need, now) {
            self.spare_memory = self.spare_memory - need.memory;
            self.spare_slots = self.spare_slots.saturating_sub(need.slots_on(worker));
        }
    }

    fn ends_in_time(&self, need: &Need, now: Time) -> bool {
        need.duration.is_some_and(|duration| now + duration < self.earliest_start)
    }
}
