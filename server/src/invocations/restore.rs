//! Brings the stored records back after a restart. What was in progress is lost, until the journal resumes it or its
//! build asks for it again.

use headroom_proto::{ByteSize, Digest, v1};
use uuid::Uuid;

use super::{
    BuildKey, Invocations, Outcome, RequestContext, State, Verdict, index::InvocationIndex, memory_curve,
};

impl InvocationIndex {
    pub fn restore_build(&mut self, mut build: v1::BuildRecord) {
        Verdict::break_off(&mut build);
        let (key, lost) =
            (BuildKey::new(&build.instance, &build.invocation), build.lost + build.queued + build.running);
        self.builds.insert(key, v1::BuildRecord { queued: 0, running: 0, lost, ..build });
    }

    /// Adds the row of an action that has ended, unless the action has one already.
    pub fn restore_action(&mut self, record: &v1::ActionRecord) {
        if let Some(id) = record.id.parse().ok().filter(|id| !self.rows.contains_key(id)) {
            let row = self.row_of(id, record);
            self.insert_row(row);
        }
    }

    /// Adds an action that was in progress, as lost. [`Self::restore_build`] counts it.
    pub fn restore_in_progress(&mut self, mut record: v1::ActionRecord) {
        let Ok(id) = record.id.parse() else { return };
        if record.is_auxiliary {
            return self.drop_lost(id, &record);
        }
        if let Some(run) = record.runs.last_mut().filter(|run| Outcome::of(run) == Outcome::Running) {
            (run.outcome, run.note) =
                (Outcome::Lost.name().into(), "The server stopped during the run.".into());
            (run.ended_at_ms, run.parked_at_ms) = (run.started_at_ms + run.curve_ms.last().unwrap_or(&0), 0);
        }
        record.ended_at_ms = record.runs.last().map_or(record.queued_at_ms, |run| run.ended_at_ms);
        record.state = State::Lost.name().into();
        self.restore_action(&record);
        self.records.insert(id, record);
        self.unsaved_actions.insert(id);
        self.stored_in_progress.insert(id);
    }

    /// Takes a lost action out of its builds' counts, and has the next save delete its stored record.
    fn drop_lost(&mut self, id: Uuid, record: &v1::ActionRecord) {
        for invocation in &record.invocations {
            if let Some(build) = self.builds.get_mut(&BuildKey::new(&record.instance, invocation)) {
                build.lost = build.lost.saturating_sub(1);
            }
        }
        self.stored_in_progress.insert(id);
        self.changed_actions.insert(id);
    }

    /// Adds an action that is still running, from the `record` that the journal has had since the run began.
    pub fn resume(&mut self, id: Uuid, mut record: v1::ActionRecord, now: u64) {
        if !State::of(&record).is_in_progress() {
            return;
        }
        let evictions =
            if self.rows.contains_key(&id) { 0 } else { self.row_of(id, &record).evictions() as u64 };
        let mut stored = self.take(id, now).unwrap_or_default();
        if let Some(run) = record.runs.last_mut() {
            if let Some(later) = stored.runs.pop().filter(|later| later.started_at_ms == run.started_at_ms) {
                *run = v1::RunRecord {
                    outcome: run.outcome.clone(),
                    note: String::new(),
                    ended_at_ms: 0,
                    ..later
                };
                record.invocations = stored.invocations;
            }
            // The time from this point to the next sample shows as a gap.
            if run.curve_ms.is_empty() {
                memory_curve::add(run, 0, ByteSize::ZERO);
            }
        }
        for invocation in &record.invocations {
            let build = self.builds.entry(BuildKey::new(&record.instance, invocation)).or_insert_with(|| {
                v1::BuildRecord {
                    invocation: invocation.clone(),
                    instance: record.instance.clone(),
                    first_at_ms: record.queued_at_ms,
                    ..Default::default()
                }
            });
            // The stored build includes the action's evictions, which `put` is about to count again.
            build.evictions = build.evictions.saturating_sub(evictions);
        }
        self.put(id, record, now);
    }
}

impl Invocations {
    /// Returns the lost action with this `digest` that the request's build had asked for, once. Give its id to
    /// [`Self::add`], so that the action goes on as the same one.
    pub async fn claim_lost(
        &self,
        context: &RequestContext,
        digest: Digest,
    ) -> Option<(Uuid, v1::ActionRecord)> {
        let id = self.index.lock().lost.remove(&(BuildKey::of(context)?, digest.hash))?;
        Some((id, self.action(id).await.ok()??))
    }
}
