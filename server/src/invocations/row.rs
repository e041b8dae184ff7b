//! Defines the part of an action's record that lists, searches and timelines need.

use std::sync::Arc;

use headroom_proto::{DigestFunction, v1};
use headroom_scheduler::WaitCause;
use strum::{EnumString, IntoStaticStr, VariantArray};
use uuid::Uuid;

use super::context::BuildKey;

/// The state of an action. Its name is stored, and lists show the states in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Running,
    Queued,
    Failed,
    /// The server stopped while the action was in progress.
    Lost,
    Cancelled,
    Succeeded,
    /// A client ran the action itself, and uploaded its result.
    Uploaded,
}

impl State {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the state in `record`. An unknown name counts as cancelled.
    pub fn of(record: &v1::ActionRecord) -> Self {
        record.state.parse().unwrap_or(Self::Cancelled)
    }

    pub fn is_in_progress(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

/// The way in which one run ended. Its name is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Running,
    Finished,
    /// The run was stopped for memory.
    Evicted,
    /// The run was given up, as when its worker disconnects.
    Lost,
    /// The run was stopped because no client waited for it any more.
    Stopped,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the outcome in `run`. An unknown name counts as stopped.
    pub fn of(run: &v1::RunRecord) -> Self {
        run.outcome.parse().unwrap_or(Self::Stopped)
    }
}

/// A summary of an action's record. A field means the same as the record's field of that name.
#[derive(Clone)]
pub struct Row {
    pub id: Uuid,
    pub instance: Arc<str>,
    pub builds: Box<[BuildKey]>,
    /// The hash in the action's digest.
    pub hash: [u8; 32],
    pub name: Arc<str>,
    pub output: Arc<str>,
    pub other_outputs: Box<[Arc<str>]>,
    pub target: Arc<str>,
    pub pool: Arc<str>,
    pub state: State,
    pub queued_at_ms: u64,
    pub ended_at_ms: u64,
    /// The time that the action has waited for each of [`WaitCause::ALL`].
    pub waited_ms: [u64; 4],
    pub declared_bytes: u64,
    pub runs: Box<[RunSummary]>,
    /// The size that the record counts for against the limit. It is zero while the action is in progress.
    pub(super) bytes: u64,
}

/// A summary of one run's record.
#[derive(Clone)]
pub struct RunSummary {
    pub worker: Arc<str>,
    pub outcome: Outcome,
    pub started_at_ms: u64,
    pub ended_at_ms: u64,
    pub parked_ms: u64,
    pub peak_bytes: u64,
    pub slots: u32,
    pub capacity_bytes: u64,
}

impl RunSummary {
    /// Returns how long the run took, or has taken until `now` if it is still running.
    pub fn length_ms(&self, now: u64) -> u64 {
        (if self.outcome == Outcome::Running { now } else { self.ended_at_ms })
            .saturating_sub(self.started_at_ms)
    }
}

impl Row {
    /// Summarizes `record`. `intern` returns the shared copy of a text.
    pub(super) fn new(id: Uuid, record: &v1::ActionRecord, mut intern: impl FnMut(&str) -> Arc<str>) -> Self {
        let summarize = |run: &v1::RunRecord| RunSummary {
            worker: intern(&run.worker),
            outcome: Outcome::of(run),
            started_at_ms: run.started_at_ms,
            ended_at_ms: run.ended_at_ms,
            parked_ms: run.parked_ms,
            slots: run.slots,
            capacity_bytes: run.capacity_bytes,
            peak_bytes: run.peak_bytes,
        };
        Self {
            id,
            runs: record.runs.iter().map(summarize).collect(),
            instance: intern(&record.instance),
            builds: record
                .invocations
                .iter()
                .map(|invocation| BuildKey::new(&record.instance, invocation))
                .collect(),
            hash: DigestFunction::default()
                .parse_text(&record.digest)
                .map(|digest| digest.hash)
                .unwrap_or_default(),
            name: intern(&record.name),
            output: intern(&record.output),
            other_outputs: record.other_outputs.iter().map(|output| intern(output)).collect(),
            target: intern(&record.target),
            pool: intern(&record.pool),
            state: State::of(record),
            queued_at_ms: record.queued_at_ms,
            ended_at_ms: record.ended_at_ms,
            waited_ms: WaitCause::ALL.map(|cause| record.waited_ms.get(cause.name()).copied().unwrap_or(0)),
            declared_bytes: record.declared_bytes,
            bytes: 0,
        }
    }

    pub fn evictions(&self) -> usize {
        self.runs.iter().filter(|run| run.outcome == Outcome::Evicted).count()
    }

    pub fn peak_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.peak_bytes).max().unwrap_or(0)
    }

    /// Returns a sort key that puts first what a reader most wants to see: actions in progress, then those that went
    /// wrong, and then the latest.
    pub fn relevance(&self) -> impl Ord + Send + use<> {
        (self.state.min(State::Cancelled), self.evictions() == 0, std::cmp::Reverse(self.id))
    }
}
