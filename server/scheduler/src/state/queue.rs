//! This module keeps a pool's waiting jobs in order.
//!
//! The queue is divided into subqueues, each of which holds the jobs of one user that need similar resources. Placement
//! looks only at the front of each subqueue, so its cost does not grow with the length of the queue.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use headroom_proto::{ByteSize, platform::Constraints};

use crate::{
    ids::JobId,
    resources::Devices,
    spec::User,
    time::Time,
    wait_time::{WaitTimer, WaitTimes},
};

/// A job's position among the jobs of its user. The lowest rank goes first, and the fields are compared in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: i32,
    pub urgency: Urgency,
    pub job: JobId,
}

/// The order among jobs of equal priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The job has waited so long that it goes first.
    Aged,
    /// The job and those that need its outputs are expected to take this long. The longest path goes first.
    Critical(Reverse<Duration>),
    Normal,
}

/// The properties that the jobs of one subqueue have in common. Each bucket stands for a range of similar amounts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubqueueKey {
    pub user: User,
    pub constraints: Arc<Constraints>,
    pub min_memory: ByteSize,
    pub memory_bucket: u32,
    pub preferred_budget_bucket: u32,
    pub duration_bucket: Option<u32>,
    pub cpus_bucket: u32,
    pub devices: Devices,
    pub exclusive: bool,
}

/// The queued jobs that have the same [`SubqueueKey`]. A subqueue is never empty.
#[derive(Default)]
pub struct Subqueue {
    pub ranks: BTreeSet<Rank>,
    /// The time since which no connected worker could run these jobs.
    pub unschedulable_since: Option<Time>,
    pub wait_timer: WaitTimer,
}

/// The handle with which a job is found in the queue again.
#[derive(Debug, Clone)]
pub struct QueueEntry {
    pub key: SubqueueKey,
    rank: Rank,
    /// The reading of the subqueue's timer when the job was queued.
    initial_waits: WaitTimes,
    memory: ByteSize,
}

#[derive(Default)]
pub struct Queue {
    pub subqueues: BTreeMap<SubqueueKey, Subqueue>,
    /// The sum of the memory that the jobs were to reserve when they were queued. No sum of sizes overflows a `u128`.
    pub total_bytes: u128,
}

impl Queue {
    /// Adds a job. Its subqueue takes over `unschedulable_since`, unless the subqueue has such a time already.
    pub fn push(
        &mut self,
        key: SubqueueKey,
        rank: Rank,
        memory: ByteSize,
        unschedulable_since: Option<Time>,
        now: Time,
    ) -> QueueEntry {
        let subqueue = self.subqueues.entry(key.clone()).or_default();
        subqueue.unschedulable_since = subqueue.unschedulable_since.or(unschedulable_since);
        subqueue.ranks.insert(rank);
        self.total_bytes += u128::from(memory.0);
        QueueEntry { key, rank, initial_waits: subqueue.wait_timer.read(now), memory }
    }

    /// Removes a job, and returns how long it waited.
    pub fn remove(&mut self, entry: &QueueEntry, now: Time) -> WaitTimes {
        let Some(subqueue) = self.subqueues.get_mut(&entry.key) else { return WaitTimes::default() };
        let final_waits = subqueue.wait_timer.read(now);
        subqueue.ranks.remove(&entry.rank);
        self.total_bytes -= u128::from(entry.memory.0);
        if subqueue.ranks.is_empty() {
            self.subqueues.remove(&entry.key);
        }
        std::array::from_fn(|cause| final_waits[cause].saturating_sub(entry.initial_waits[cause]))
    }

    /// Returns how many jobs of the same user rank before `entry`, and how many jobs other users have.
    pub fn ahead_of(&self, entry: &QueueEntry) -> (usize, usize) {
        self.subqueues.iter().fold((0, 0), |(own, others), (key, subqueue)| {
            if key.user == entry.key.user {
                (own + subqueue.ranks.range(..entry.rank).count(), others)
            } else {
                (own, others + subqueue.ranks.len())
            }
        })
    }

    /// Returns the first job of each subqueue. The subqueues of one user come one after another.
    pub fn heads(&self) -> impl Iterator<Item = (&User, Rank)> {
        self.subqueues.iter().filter_map(|(key, subqueue)| Some((&key.user, *subqueue.ranks.first()?)))
    }

    /// Returns the job that follows `entry` in its subqueue.
    pub fn next_after(&self, entry: &QueueEntry) -> Option<Rank> {
        let ranks = &self.subqueues.get(&entry.key)?.ranks;
        ranks.range((Bound::Excluded(entry.rank), Bound::Unbounded)).next().copied()
    }

    /// Returns whether `entry` is among the first `count` jobs of its subqueue.
    pub fn is_among_first(&self, count: usize, entry: &QueueEntry) -> bool {
        self.subqueues
            .get(&entry.key)
            .is_some_and(|subqueue| subqueue.ranks.iter().take(count).any(|rank| *rank == entry.rank))
    }

    pub fn is_empty(&self) -> bool {
        self.subqueues.is_empty()
    }

    pub fn len(&self) -> usize {
        self.subqueues.values().map(|subqueue| subqueue.ranks.len()).sum()
    }
}
