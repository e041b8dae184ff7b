//! A pool's waiting jobs, in order, and sorted into lanes of one user's like needs.
//!
//! Placement looks only at the front of each lane, so its cost does not grow with the queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use headroom_proto::{ByteSize, platform::Constraints};

use super::{Devices, JobId, Time, User, Waits, job::Job, waiting::Stopwatch};

/// Actions that are expected to take this long start ahead of shorter ones.
const LONG: Duration = Duration::from_mins(1);

/// A job's place among its user's. The least goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: i32,
    urgency: Urgency,
    pub job: JobId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Aged,
    Long(std::cmp::Reverse<Duration>),
    Ordinary,
}

/// What the jobs of one lane have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneKey {
    pub user: User,
    pub constraints: Arc<Constraints>,
    pub floor: ByteSize,
    memory: u32,
    wanted_budget: u32,
    duration: Option<u32>,
    cpus: u32,
    devices: Devices,
    alone: bool,
}

#[derive(Default)]
pub struct Lane {
    pub ranks: BTreeSet<Rank>,
    /// Since when no connected worker could run these jobs.
    pub stranded_since: Option<Time>,
    pub stopwatch: Stopwatch,
}

/// Finds a job in the queue again.
#[derive(Debug, Clone)]
pub struct Ticket {
    pub lane: LaneKey,
    pub rank: Rank,
    /// What the lane's stopwatch read when it came.
    began: Waits,
    memory: ByteSize,
}

#[derive(Default)]
pub struct Queue {
    pub lanes: BTreeMap<LaneKey, Lane>,
    /// What its jobs were to reserve when they came. No sum of sizes overflows this.
    pub bytes: u128,
}

impl Queue {
    pub fn push(&mut self, id: JobId, job: &Job, now: Time) -> Ticket {
        let duration = job.spec.estimate.duration;
        let urgency = match duration {
            _ if job.ages_at() <= now => Urgency::Aged,
            Some(duration) if duration >= LONG => Urgency::Long(std::cmp::Reverse(duration)),
            _ => Urgency::Ordinary,
        };
        let rank = Rank { priority: job.spec.priority, urgency, job: id };
        let lane = LaneKey {
            user: job.spec.user.clone(),
            constraints: job.spec.constraints.clone(),
            floor: job.floor,
            memory: octave(job.memory.0 >> 27),
            wanted_budget: octave(job.wanted_budget.0 >> 30),
            duration: duration.map(|duration| octave(duration.as_secs() >> 3) / 2),
            cpus: octave(job.spec.estimate.cpus.into()),
            devices: job.spec.devices,
            alone: job.alone,
        };
        let Lane { ranks, stopwatch, stranded_since } = self.lanes.entry(lane.clone()).or_default();
        *stranded_since = stranded_since.or(job.stranded_since);
        ranks.insert(rank);
        self.bytes += u128::from(job.memory.0);
        Ticket { lane, rank, began: stopwatch.read(now), memory: job.memory }
    }

    /// Returns how long it waited.
    pub fn remove(&mut self, ticket: &Ticket, now: Time) -> Waits {
        let Some(lane) = self.lanes.get_mut(&ticket.lane) else { return Waits::default() };
        let ended = lane.stopwatch.read(now);
        lane.ranks.remove(&ticket.rank);
        self.bytes -= u128::from(ticket.memory.0);
        if lane.ranks.is_empty() {
            self.lanes.remove(&ticket.lane);
        }
        std::array::from_fn(|cause| ended[cause].saturating_sub(ticket.began[cause]))
    }

    /// How many of its user's jobs rank before this one, and how many jobs other users have.
    pub fn ahead_of(&self, ticket: &Ticket) -> (usize, usize) {
        self.lanes.iter().fold((0, 0), |(own, others), (key, lane)| {
            if key.user == ticket.lane.user {
                (own + lane.ranks.range(..ticket.rank).count(), others)
            } else {
                (own, others + lane.ranks.len())
            }
        })
    }

    pub fn fronts(&self) -> impl Iterator<Item = (&User, Rank)> {
        self.lanes.iter().filter_map(|(key, lane)| Some((&key.user, *lane.ranks.first()?)))
    }

    /// The job that follows this one in its lane.
    pub fn after(&self, ticket: &Ticket) -> Option<Rank> {
        self.lanes
            .get(&ticket.lane)?
            .ranks
            .range((Bound::Excluded(ticket.rank), Bound::Unbounded))
            .next()
            .copied()
    }

    /// Whether it is among the first `count` of its lane.
    pub fn is_within(&self, count: usize, ticket: &Ticket) -> bool {
        self.lanes
            .get(&ticket.lane)
            .is_some_and(|lane| lane.ranks.iter().take(count).any(|rank| *rank == ticket.rank))
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.lanes.values().map(|lane| lane.ranks.len()).sum()
    }
}

/// Equal for amounts within a factor of two.
fn octave(amount: u64) -> u32 {
    u64::BITS - amount.leading_zeros()
}
