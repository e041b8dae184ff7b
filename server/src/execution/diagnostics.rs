//! Explains why an action waits, how it ended, and why the cache did not have it.

use headroom_proto::{ByteSize, DigestFunction, Instance, quoted, v1};
use headroom_support::{clock, text};
use uuid::Uuid;

use super::{ExecutionError, ExecutionService, command::DriverCommand, operations};
use crate::{
    auth::Grant,
    invocations::{ActionDefinition, Outcome, State, compare, plain_text},
};

/// A reply explains this many actions, unless the caller asks for another number.
const DEFAULT_LIMIT: usize = 5;
const MAX_LIMIT: usize = 50;
/// An explanation shows this much of the end of a failed action's output.
const LAST_LINES: usize = 10;
const LAST_BYTES: u64 = 2000;
/// A command that one of these signals ends has its number plus 128 as its exit code, on every worker's architecture.
const SIGNALS: [(i32, &str); 13] = [
    (1, "SIGHUP"),
    (2, "SIGINT"),
    (3, "SIGQUIT"),
    (4, "SIGILL"),
    (5, "SIGTRAP"),
    (6, "SIGABRT"),
    (7, "SIGBUS"),
    (8, "SIGFPE"),
    (9, "SIGKILL"),
    (11, "SIGSEGV"),
    (13, "SIGPIPE"),
    (14, "SIGALRM"),
    (15, "SIGTERM"),
];

impl ExecutionService {
    /// Explains the actions of `instance` that match `query`.
    pub async fn explain_all(
        &self,
        caller: &Grant,
        instance: &Instance,
        query: &str,
        limit: u32,
    ) -> Result<v1::ExplainResponse, ExecutionError> {
        let found = self.invocations().find(instance.as_str(), self.invocations().query(query)?).await?;
        let limit = if limit == 0 { DEFAULT_LIMIT } else { MAX_LIMIT.min(limit as usize) };
        let mut actions = Vec::new();
        for id in found.iter().take(limit) {
            if let Some(record) = self.invocations().action(*id).await? {
                actions.push(self.explain_one(caller, *id, record).await?);
            }
        }
        if actions.is_empty() {
            return Err(ExecutionError::NotFound(format!(
                "no action of instance {} that is on record matches {}. Check --instance. An action leaves no record \
                 if it hits the cache, or if Bazel runs it locally and uploads nothing",
                quoted(instance.as_str()),
                quoted(query)
            )));
        }
        Ok(v1::ExplainResponse { actions, more: found.len().saturating_sub(limit) as u64 })
    }

    /// Explains one action, with only what `caller` may know.
    pub async fn explain_one(
        &self,
        caller: &Grant,
        id: Uuid,
        mut record: v1::ActionRecord,
    ) -> Result<v1::Explanation, ExecutionError> {
        let mut explanation = self.explain_miss(caller, id, &record).await?;
        let operation = operations::name(&record.instance.parse()?, id);
        let waiting = match State::of(&record) {
            State::Queued => self.driver.call(|reply| DriverCommand::WhyWaiting { operation, reply }).await?,
            _ => None,
        };
        explanation.verdict = waiting.unwrap_or_else(|| verdict(&record));
        if State::of(&record) == State::Failed {
            explanation.last_output = self.last_output(&record).await.unwrap_or_default();
        }
        caller.redact_action(&mut record);
        Ok(v1::Explanation { action: Some(record), ..explanation })
    }

    /// Explains a cache miss by comparing the action with the most similar of the earlier actions for its output.
    async fn explain_miss(
        &self,
        caller: &Grant,
        id: Uuid,
        record: &v1::ActionRecord,
    ) -> Result<v1::Explanation, ExecutionError> {
        let explanation =
            |cache_miss: &str| v1::Explanation { cache_miss: cache_miss.into(), ..Default::default() };
        let own = ActionDefinition::of(&self.store, record).await;
        if own.as_ref().is_some_and(|own| own.action.do_not_cache) {
            return Ok(explanation(
                "The client forbids caching it, as Bazel does for the tags no-cache and no-remote-cache.",
            ));
        }
        let (instance, mut compared) = (record.instance.parse()?, Vec::new());
        for row in self.invocations().predecessors(id).await? {
            let Some(earlier) = self.invocations().action(row.id).await? else { continue };
            let changes = match ActionDefinition::of(&self.store, &earlier).await.zip(own.as_ref()) {
                Some((before, after)) => Some(compare(&self.store, &instance, &before, after).await),
                None => None,
            };
            compared.push((compared.is_empty(), earlier, changes));
        }
        let closest = compared.into_iter().min_by_key(|(.., changes)| {
            changes.as_ref().map_or((true, usize::MAX), |changes| (changes.has_more, changes.listed.len()))
        });
        let Some((is_last, earlier, changes)) = closest else {
            return Ok(explanation("No earlier action with this output is on record."));
        };
        let gap = text::duration(record.queued_at_ms.saturating_sub(earlier.queued_at_ms));
        let cache_miss = if earlier.digest != record.digest {
            let how = match changes.as_ref().map(|changes| changes.listed.last()) {
                None => ", but the store no longer has both to compare",
                Some(None) => ", but only in how the client encoded it",
                Some(Some(change)) if change.name == "./" => {
                    ". The store lacks its inputs, which Bazel uploads only to execute an action"
                }
                Some(_) => "",
            };
            let which = if is_last { "last" } else { "most similar recent" };
            format!("It differs from the {which} action with this output, {gap} before{how}.")
        } else if matches!(State::of(&earlier), State::Succeeded | State::Uploaded) {
            format!(
                "The same action succeeded {gap} before. Its result has been evicted, deleted or retired by a change to the pool, \
                 or else the client skipped the cache, as for --nocache_test_results or --noremote_accept_cached."
            )
        } else {
            format!(
                "The same action was asked for {gap} before, but did not succeed, and only successes are cached."
            )
        };
        let (mut changes, more_changes) = changes.map(|all| (all.listed, all.has_more)).unwrap_or_default();
        for change in changes.iter_mut().filter(|change| change.kind == "variable") {
            for (value, action) in [(&mut change.before, &earlier), (&mut change.after, record)] {
                value
                    .iter_mut()
                    .filter(|_| !caller.may_see_values(action))
                    .for_each(|value| *value = text::HIDDEN.into());
            }
        }
        Ok(v1::Explanation { cache_miss, previous: earlier.id, changes, more_changes, ..Default::default() })
    }

    async fn last_output(&self, record: &v1::ActionRecord) -> Option<String> {
        let function = DigestFunction::from_wire(record.digest_function).ok()?;
        let digest = [&record.stderr_digest, &record.stdout_digest]
            .into_iter()
            .find_map(|log| function.parse_text(log))?;
        let reader = self.store.reader(&record.instance.parse().ok()?, digest).await.ok()??;
        let length = digest.size.min(LAST_BYTES);
        let end = plain_text(&reader.read_at(digest.size - length, length.try_into().ok()?).await.ok()?);
        let lines: Vec<_> = end.trim_end().lines().collect();
        Some(lines[lines.len().saturating_sub(LAST_LINES)..].join("\n"))
    }
}

/// Returns a sentence or two on what an action is doing, or on how it ended.
fn verdict(record: &v1::ActionRecord) -> String {
    let last = record.runs.last().cloned().unwrap_or_default();
    let (worker, peak) = (&last.worker, ByteSize(last.peak_bytes));
    let took = text::duration(last.ended_at_ms.saturating_sub(last.started_at_ms));
    // A brief run can end between two samples.
    let using = if peak == ByteSize::ZERO { String::new() } else { format!(", using up to {peak}") };
    let how = match (State::of(record), record.exit_code) {
        (State::Queued, _) => "It is about to start.".into(),
        (State::Running, _) if last.parked_at_ms > 0 => {
            return format!(
                "It has been parked on {worker} for {}{using}. It goes on from where it stopped once there is room.",
                text::duration(clock::now_ms().saturating_sub(last.parked_at_ms))
            );
        }
        (State::Running, _) => {
            format!(
                "It has been running on {worker} for {}{using}.",
                text::duration(clock::now_ms().saturating_sub(last.started_at_ms))
            )
        }
        (State::Succeeded, _) => format!("It succeeded on {worker} in {took}{using}."),
        (State::Uploaded, _) => "The client ran it, and uploaded its result.".into(),
        (State::Cancelled, _) => return "It was stopped, since no client wanted it any more.".into(),
        (State::Lost, _) => {
            return "The server stopped while it was in progress, and its build has not asked for it again."
                .into();
        }
        (State::Failed, Some(code)) if record.runs.is_empty() => {
            format!("It failed with exit code {code}, in a run for another instance.")
        }
        (State::Failed, Some(0)) => format!("It ran on {worker} for {took}{using}, but left an output out."),
        (State::Failed, Some(code)) => {
            let signal = SIGNALS.iter().find(|(number, _)| 128 + number == code);
            let signal = signal.map(|(_, name)| format!(" ({name})")).unwrap_or_default();
            format!("It failed with exit code {code}{signal} on {worker} after {took}{using}.")
        }
        (State::Failed, None) => "It failed.".into(),
    };
    let how = match last.parks {
        0 => how,
        parks => format!(
            "{how} It was parked {} to make room, for {}, and kept its work.",
            text::times(parks.into()),
            text::duration(last.parked_ms)
        ),
    };
    let earlier = record.runs.split_last().map_or(&[][..], |(_, earlier)| earlier);
    match earlier.iter().filter(|run| Outcome::of(run) == Outcome::Evicted).count() {
        0 => how,
        count => format!(
            "{how} Before that it was stopped for memory {}, and queued again.",
            text::times(count as u64)
        ),
    }
}
