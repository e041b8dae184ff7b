//! What has become of one size's jobs lately: how they fail, and how much memory they really bring.

use std::time::Duration;

use headroom_proto::ByteSize;
use tokio::time::Instant;

use super::{commands::Failure, plan::Health};

const MAX_REST: Duration = Duration::from_mins(2);
/// After this many failures in a row, a lasting one fails the actions that wait.
const ATTEMPTS: u32 = 3;
/// A size that has not been tried for this long starts afresh.
const FORGIVEN: Duration = Duration::from_mins(30);

struct Trouble {
    failure: Failure,
    in_a_row: u32,
    counted_at: Instant,
}

impl Trouble {
    fn rest_until(&self) -> Instant {
        self.counted_at + Duration::from_secs(1 << (self.in_a_row.clamp(1, 16) - 1)).min(MAX_REST)
    }
}

#[derive(Default)]
pub struct Standing {
    trouble: Option<Trouble>,
    /// The most that one of its workers had for actions, when there last was one.
    brought: Option<(ByteSize, Instant)>,
}

impl Standing {
    pub fn forget_the_old(&mut self) {
        let now = Instant::now();
        self.trouble.take_if(|trouble| trouble.rest_until() + FORGIVEN <= now);
        self.brought.take_if(|(_, seen)| *seen + FORGIVEN <= now);
    }

    /// A site's plugin, a flag or a crowded node can leave a job less than it asked for.
    pub fn capacity(&self, asked: ByteSize) -> ByteSize {
        self.brought.map_or(asked, |(brought, _)| brought.min(asked))
    }

    pub fn brings(&mut self, budget: ByteSize) {
        self.brought = Some((budget, Instant::now()));
    }

    pub fn health(&self) -> Health {
        let Some(trouble) = &self.trouble else { return Health::Ready };
        match (trouble.in_a_row >= ATTEMPTS, trouble.rest_until() <= Instant::now()) {
            (true, is_due) => Health::Broken { is_due },
            (false, true) => Health::Ready,
            (false, false) => Health::Resting,
        }
    }

    /// When it last failed, and why.
    pub fn complaint(&self) -> Option<(Instant, &str)> {
        self.trouble.as_ref().map(|trouble| (trouble.counted_at, &*trouble.failure.message))
    }

    pub fn succeed(&mut self) {
        self.trouble = None;
    }

    /// Notes the failure of what was tried at `tried`, and says whether to give up. Jobs that were in the
    /// queue together count once, since one cause may end them all.
    pub fn fail(&mut self, failure: Failure, tried: Instant) -> bool {
        let (in_a_row, counted_at) = match self.trouble.take() {
            Some(earlier) if tried < earlier.counted_at => (earlier.in_a_row, earlier.counted_at),
            earlier => (earlier.map_or(1, |earlier| earlier.in_a_row.saturating_add(1)), Instant::now()),
        };
        let gives_up = failure.is_lasting && in_a_row >= ATTEMPTS;
        self.trouble = Some(Trouble { failure, in_a_row, counted_at });
        gives_up
    }
}
