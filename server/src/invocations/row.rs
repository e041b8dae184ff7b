//! The part of an action's record that lists, searches and timelines need.

use std::sync::Arc;

use headroom_proto::{DigestFunction, v1};
use headroom_scheduler::WaitCause;
use uuid::Uuid;

use super::BuildKey;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Running,
    Queued,
    Failed,
    Cancelled,
    Succeeded,
    /// A client ran it, and stored its result.
    Uploaded,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Running, Self::Queued, Self::Failed, Self::Cancelled, Self::Succeeded, Self::Uploaded];

    pub fn name(self) -> &'static str {
        ["running", "queued", "failed", "cancelled", "succeeded", "uploaded"][self as usize]
    }

    pub fn of(record: &v1::ActionRecord) -> Self {
        Self::ALL.into_iter().find(|state| state.name() == record.state).unwrap_or(Self::Cancelled)
    }

    pub fn is_in_progress(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

/// How one run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Running,
    Finished,
    Evicted,
    Lost,
    Stopped,
}

impl Outcome {
    pub const ALL: [Self; 5] = [Self::Running, Self::Finished, Self::Evicted, Self::Lost, Self::Stopped];

    pub fn name(self) -> &'static str {
        ["running", "finished", "evicted", "lost", "stopped"][self as usize]
    }

    pub fn of(run: &v1::RunRecord) -> Self {
        Self::ALL.into_iter().find(|outcome| outcome.name() == run.outcome).unwrap_or(Self::Stopped)
    }
}

/// Its fields are as in the record.
#[derive(Clone)]
pub struct Row {
    pub id: Uuid,
    pub instance: Arc<str>,
    pub builds: Box<[BuildKey]>,
    pub hash: [u8; 32],
    pub name: Arc<str>,
    pub output: Arc<str>,
    pub other_outputs: Box<[Arc<str>]>,
    pub target: Arc<str>,
    pub pool: Arc<str>,
    pub state: State,
    pub queued_at_ms: u64,
    pub ended_at_ms: u64,
    /// For each of [`WaitCause::ALL`].
    pub waited_ms: [u64; 4],
    pub runs: Box<[Span]>,
    /// What it counts for against the limit.
    pub(super) bytes: u64,
}

#[derive(Clone)]
pub struct Span {
    pub worker: Arc<str>,
    pub outcome: Outcome,
    pub started_at_ms: u64,
    pub ended_at_ms: u64,
    pub reserved_bytes: u64,
    pub peak_bytes: u64,
}

impl Span {
    /// So far, if it still runs.
    pub fn length_ms(&self, now: u64) -> u64 {
        (if self.outcome == Outcome::Running { now } else { self.ended_at_ms })
            .saturating_sub(self.started_at_ms)
    }
}

impl Row {
    pub(super) fn new(id: Uuid, record: &v1::ActionRecord, mut share: impl FnMut(&str) -> Arc<str>) -> Self {
        let span = |run: &v1::RunRecord| Span {
            worker: share(&run.worker),
            outcome: Outcome::of(run),
            started_at_ms: run.started_at_ms,
            ended_at_ms: run.ended_at_ms,
            reserved_bytes: run.reserved_bytes,
            peak_bytes: run.peak_bytes,
        };
        Self {
            id,
            runs: record.runs.iter().map(span).collect(),
            instance: share(&record.instance),
            builds: record
                .invocations
                .iter()
                .map(|invocation| BuildKey::new(&record.instance, invocation))
                .collect(),
            hash: DigestFunction::default()
                .parse_text(&record.digest)
                .map(|digest| digest.hash)
                .unwrap_or_default(),
            name: share(&record.name),
            output: share(&record.output),
            other_outputs: record.other_outputs.iter().map(|output| share(output)).collect(),
            target: share(&record.target),
            pool: share(&record.pool),
            state: State::of(record),
            queued_at_ms: record.queued_at_ms,
            ended_at_ms: record.ended_at_ms,
            waited_ms: WaitCause::ALL.map(|cause| record.waited_ms.get(cause.name()).copied().unwrap_or(0)),
            bytes: 0,
        }
    }

    pub fn evictions(&self) -> usize {
        self.runs.iter().filter(|run| run.outcome == Outcome::Evicted).count()
    }

    pub fn peak_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.peak_bytes).max().unwrap_or(0)
    }

    /// What someone would most want to see sorts first: what is in progress, what went wrong, and then the latest.
    pub fn interest(&self) -> impl Ord + Send + use<> {
        (self.state.min(State::Cancelled), self.evictions() == 0, std::cmp::Reverse(self.id))
    }
}
