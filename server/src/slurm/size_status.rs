//! Tracks how the jobs of one size have fared lately: how they fail, and how much memory they really get.

use std::time::Duration;

use headroom_proto::ByteSize;
use tokio::time::Instant;

use super::{failure::Failure, plan::Health};

const MAX_BACKOFF: Duration = Duration::from_mins(2);
/// After this many failures in a row, a permanent failure fails the actions that wait.
const MAX_ATTEMPTS: u32 = 3;
/// A size that has not been tried for this long starts afresh.
const FORGET_AFTER: Duration = Duration::from_mins(30);

/// The consecutive failures of one size.
struct FailureStreak {
    /// The latest failure.
    failure: Failure,
    count: u32,
    /// The time at which `count` last rose.
    counted_at: Instant,
}

impl FailureStreak {
    /// Returns when the next job may be submitted. The delay starts at one second, and doubles with each failure.
    fn retry_at(&self) -> Instant {
        self.counted_at + Duration::from_secs(1 << (self.count.clamp(1, 16) - 1)).min(MAX_BACKOFF)
    }
}

/// What the autoscaler has learned about one size.
#[derive(Default)]
pub struct SizeStatus {
    streak: Option<FailureStreak>,
    /// The largest budget among this size's workers when any was last connected, and the time of that.
    observed_capacity: Option<(ByteSize, Instant)>,
}

impl SizeStatus {
    /// Forgets failures and capacities that are older than [`FORGET_AFTER`].
    pub fn expire(&mut self) {
        let now = Instant::now();
        self.streak.take_if(|streak| streak.retry_at() + FORGET_AFTER <= now);
        self.observed_capacity.take_if(|(_, observed_at)| *observed_at + FORGET_AFTER <= now);
    }

    /// Returns the memory that the next worker can be expected to have for actions. A site's plugin, a flag or a
    /// crowded node can leave a job less than it `requested`.
    pub fn capacity(&self, requested: ByteSize) -> ByteSize {
        self.observed_capacity.map_or(requested, |(observed, _)| observed.min(requested))
    }

    pub fn record_capacity(&mut self, budget: ByteSize) {
        self.observed_capacity = Some((budget, Instant::now()));
    }

    pub fn health(&self) -> Health {
        let Some(streak) = &self.streak else { return Health::Ready };
        match (streak.count >= MAX_ATTEMPTS, streak.retry_at() <= Instant::now()) {
            (true, is_retry_due) => Health::Failing { is_retry_due },
            (false, true) => Health::Ready,
            (false, false) => Health::BackingOff,
        }
    }

    /// Returns when this size last failed, and why.
    pub fn last_failure(&self) -> Option<(Instant, &str)> {
        self.streak.as_ref().map(|streak| (streak.counted_at, &*streak.failure.message))
    }

    pub fn record_success(&mut self) {
        self.streak = None;
    }

    /// Records the failure of an attempt that began at `tried_at`, and returns whether to give up. Jobs that were in
    /// the queue together count once, since one cause may end them all.
    pub fn record_failure(&mut self, failure: Failure, tried_at: Instant) -> bool {
        let (count, counted_at) = match self.streak.take() {
            Some(earlier) if tried_at < earlier.counted_at => (earlier.count, earlier.counted_at),
            earlier => (earlier.map_or(1, |earlier| earlier.count.saturating_add(1)), Instant::now()),
        };
        let gives_up = failure.is_permanent && count >= MAX_ATTEMPTS;
        self.streak = Some(FailureStreak { failure, count, counted_at });
        gives_up
    }
}
