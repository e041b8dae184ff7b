//! Telling the records, the metrics and the log what happens to each action.

use std::sync::Arc;

use headroom_proto::{
    ByteSize, Digest, PoolName,
    command::Command,
    reapi::{ExecuteResponse, RequestMetadata},
    v1, wire,
};
use headroom_scheduler::{
    Ending, WaitCause, Waits,
    estimator::{Signature, primary_output},
};
use headroom_support::{clock, text};
use prost::Message;
use uuid::Uuid;

use super::Action;
use crate::{
    activity::{Activity, Asker, Outcome, State},
    metrics::Metrics,
};

const MAX_RUNS: usize = 24;
const MAX_OTHER_OUTPUTS: usize = 16;
const MAX_TEXT: usize = 300;
const MAX_DIAGNOSIS: usize = 2000;

/// Logs an event with the ids by which the action and its build can be found.
macro_rules! log {
    ($level:ident, $action:expr, $($message:tt)*) => {
        tracing::$level!(operation = %$action.id, invocation = &*$action.asker.invocation, $($message)*)
    };
}

#[derive(Clone)]
pub struct Witness {
    pub activity: Activity,
    pub metrics: Arc<Metrics>,
}

/// What is known of an action from its request alone.
pub fn describe(digest: Digest, asker: &Asker, signature: &Signature) -> v1::ActionRecord {
    v1::ActionRecord {
        instance: asker.instance.as_str().into(),
        user: asker.user.to_string(),
        digest: digest.to_string(),
        digest_function: digest.function.to_wire(),
        name: signature.label.to_string(),
        output: signature.output.clone(),
        target: signature.target.clone(),
        mnemonic: signature.tool.clone(),
        queued_at_ms: clock::now_ms(),
        ..Default::default()
    }
}

/// Puts the client's own names in place of those that history goes by.
pub fn named(record: v1::ActionRecord, command: &Command, metadata: &RequestMetadata) -> v1::ActionRecord {
    let fit = |name: &str| text::shortened(&text::one_line(name), MAX_TEXT).into_owned();
    let paths = || command.outputs.iter().map(|output| output.path.as_str());
    let output = paths().find(|path| path.ends_with("/test.log")).or_else(|| primary_output(command));
    let others = paths().filter(|path| Some(*path) != output && path.strip_suffix(".d").is_none());
    v1::ActionRecord {
        output: fit(output.unwrap_or_default()),
        other_outputs: others.take(MAX_OTHER_OUTPUTS).map(fit).collect(),
        target: fit(&metadata.target_id),
        ..record
    }
}

/// The record of an action that a client has run itself.
pub fn describe_upload(
    digest: Digest,
    asker: &Asker,
    command: &Command,
    metadata: &RequestMetadata,
) -> v1::ActionRecord {
    let signature = Signature::new(asker.instance.clone(), PoolName::default(), command, metadata);
    named(describe(digest, asker, &signature), command, metadata)
}

impl Witness {
    /// An action that ends without entering the queue.
    pub fn passed(&self, record: v1::ActionRecord, asker: &Asker, state: State, diagnosis: &str) {
        let (id, diagnosis) = (Uuid::now_v7(), text::shortened(diagnosis, MAX_DIAGNOSIS).into_owned());
        tracing::debug!(operation = %id, invocation = &*asker.invocation, "{} {}. {diagnosis}", record.name, state.name());
        self.metrics.ended("", state);
        self.activity.add(
            id,
            v1::ActionRecord {
                state: state.name().into(),
                ended_at_ms: clock::now_ms(),
                diagnosis,
                ..record
            },
            asker,
        );
    }

    pub(super) fn queued(&self, action: &Action, record: v1::ActionRecord) {
        log!(debug, action, "{} is queued in pool \"{}\"", record.name, action.signature.pool);
        let record = v1::ActionRecord {
            state: State::Queued.name().into(),
            pool: action.signature.pool.to_string(),
            queued_at_ms: wire::millis(clock::since_epoch(action.queued_at)),
            ..record
        };
        self.activity.add(action.id, record, &action.asker);
    }

    pub(super) fn waited(&self, action: &Action, waits: Waits) {
        self.metrics.waited(action.signature.pool.as_str(), waits);
        self.activity.change(action.id, |record| {
            for (cause, ms) in
                WaitCause::ALL.into_iter().zip(waits.map(wire::millis)).filter(|(_, ms)| *ms > 0)
            {
                *record.waited_ms.entry(cause.name().into()).or_default() += ms;
            }
        });
    }

    pub(super) fn started(&self, action: &Action, run: v1::RunRecord) {
        let reserved = ByteSize(run.reserved_bytes);
        log!(debug, action, "starting {} on {} with {reserved} reserved", action.signature.label, run.worker);
        self.activity.change(action.id, |record| {
            let since = record.runs.last().map_or(record.queued_at_ms, |last| last.ended_at_ms);
            self.metrics.started(&record.pool, run.started_at_ms.saturating_sub(since));
            if record.runs.len() >= MAX_RUNS {
                record.runs.remove(0);
            }
            record.runs.push(v1::RunRecord { outcome: Outcome::Running.name().into(), ..run });
            record.state = State::Running.name().into();
        });
    }

    pub(super) fn evicted(&self, action: &Action, peak: ByteSize) {
        self.activity.measure(action.id, None, peak);
        self.activity.change(action.id, |record| self.end_run(record, Outcome::Evicted));
    }

    /// `why` completes "a run ...".
    pub(super) fn requeued(&self, action: &Action, why: &str) {
        log!(info, action, "a run of {} {why}; it was queued again", action.signature.label);
        self.activity.change(action.id, |record| {
            self.end_run(record, Outcome::Lost);
            if let Some(run) = record.runs.last_mut() {
                run.note = format!("The run {}.", text::shortened(why, MAX_TEXT));
            }
            record.state = State::Queued.name().into();
        });
    }

    pub(super) fn ended(&self, action: &Action, ending: &Ending, answer: &ExecuteResponse) {
        let result = answer.result.as_ref();
        let (state, outcome) = match ending {
            Ending::Abandoned => (State::Cancelled, Outcome::Stopped),
            Ending::Failed(_) => (State::Failed, Outcome::Lost),
            Ending::Answered
                if answer.status.is_none() && result.is_some_and(|result| result.exit_code == 0) =>
            {
                (State::Succeeded, Outcome::Finished)
            }
            Ending::Answered => (State::Failed, Outcome::Finished),
        };
        if let Ending::Failed(message) = ending {
            log!(warn, action, "{message}");
        } else {
            log!(debug, action, "{} {}", action.signature.label, state.name());
        }
        self.metrics.ended(action.signature.pool.as_str(), state);
        let usage = result.and_then(|result| result.execution_metadata.as_ref()?.auxiliary_metadata.last());
        let usage = usage.and_then(|any| v1::Usage::decode(any.value.as_slice()).ok());
        let log = |digest: Option<_>| {
            let digest = action.digest.function.parse(digest, "log").ok();
            digest.filter(|digest| digest.size > 0).map(|digest| digest.to_string()).unwrap_or_default()
        };
        self.activity.change(action.id, |record| {
            self.end_run(record, outcome);
            if let Some((run, usage)) = record.runs.last_mut().zip(usage) {
                run.cpu_ms = usage.cpu_ms;
            }
            let diagnosis = answer.status.as_ref().map_or(&answer.message, |status| &status.message);
            record.diagnosis = text::shortened(diagnosis, MAX_DIAGNOSIS).into();
            record.exit_code = result.filter(|_| answer.status.is_none()).map(|result| result.exit_code);
            record.stdout_digest = log(result.and_then(|result| result.stdout_digest.as_ref()));
            record.stderr_digest = log(result.and_then(|result| result.stderr_digest.as_ref()));
            (record.state, record.ended_at_ms) = (state.name().into(), clock::now_ms());
        });
    }

    /// Unless it has ended already.
    fn end_run(&self, record: &mut v1::ActionRecord, outcome: Outcome) {
        if let Some(run) = record.runs.last_mut().filter(|run| Outcome::of(run) == Outcome::Running) {
            (run.outcome, run.ended_at_ms) = (outcome.name().into(), clock::now_ms());
            self.metrics.ran(&record.pool, outcome, run);
        }
    }
}
