//! Writes what happens to each action in its record, in the metrics, in the accounts and in the log.

use std::sync::Arc;

use headroom_proto::{
    ByteSize, Digest, PoolName,
    command::Command,
    google::protobuf::Timestamp,
    reapi::{ActionResult, ExecuteResponse, RequestMetadata},
    v1, wire,
};
use headroom_scheduler::{
    Ending, WaitCause, WaitTimes,
    estimator::{Signature, primary_output},
};
use headroom_support::{clock, text};
use uuid::Uuid;

use super::{action::Action, responses::is_success};
use crate::{
    invocations::{Invocations, Outcome, RequestContext, State},
    metrics::Metrics,
    usage::{Accounts, Hits, measured_usage},
};

const MAX_RUNS: usize = 24;
const MAX_OTHER_OUTPUTS: usize = 16;
const MAX_TEXT_CHARS: usize = 300;
const MAX_DIAGNOSIS_CHARS: usize = 2000;
/// A run ends when the server hears of it, unless that is over this long after its command has ended.
const MAX_REPORT_DELAY_MS: u64 = 2000;

/// Logs an event with the ids by which the action and its build can be found.
macro_rules! log {
    ($level:ident, $action:expr, $($message:tt)*) => {
        tracing::$level!(operation = %$action.id, invocation = &*$action.context.invocation, $($message)*)
    };
}

/// Has one method for each step in an action's life.
#[derive(Clone)]
pub struct ActionRecorder {
    pub invocations: Invocations,
    pub metrics: Arc<Metrics>,
    pub accounts: Accounts,
}

/// Begins an action's record with what its request alone tells.
pub fn describe(digest: Digest, context: &RequestContext, signature: &Signature) -> v1::ActionRecord {
    v1::ActionRecord {
        instance: context.instance.as_str().into(),
        user: context.user.to_string(),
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

/// Puts the client's own names for the outputs and the target in `record`, in place of those that the history uses.
pub fn with_client_names(
    record: v1::ActionRecord,
    command: &Command,
    metadata: &RequestMetadata,
) -> v1::ActionRecord {
    let printable = |name: &str| text::shortened(&text::one_line(name), MAX_TEXT_CHARS).into_owned();
    let paths = || command.outputs.iter().map(|output| output.path.as_str());
    let output = paths().find(|path| path.ends_with("/test.log")).or_else(|| primary_output(command));
    let others = paths().filter(|path| Some(*path) != output && path.strip_suffix(".d").is_none());
    let is_auxiliary =
        metadata.action_mnemonic == "TestRunner" && command.arguments[0].ends_with("/generate-xml.sh");
    v1::ActionRecord {
        is_auxiliary,
        name: if is_auxiliary {
            printable(&format!("test.xml of {}", metadata.target_id))
        } else {
            record.name
        },
        output: printable(output.unwrap_or_default()),
        other_outputs: others.take(MAX_OTHER_OUTPUTS).map(printable).collect(),
        target: printable(&metadata.target_id),
        ..record
    }
}

/// Returns the record of an action that a client has run itself.
pub fn describe_upload(
    digest: Digest,
    context: &RequestContext,
    command: &Command,
    metadata: &RequestMetadata,
) -> v1::ActionRecord {
    let signature = Signature::new(context.instance.clone(), PoolName::default(), command, &[], metadata);
    with_client_names(describe(digest, context, &signature), command, metadata)
}

impl ActionRecorder {
    /// Records an action that was refused, or that a client ran itself.
    pub fn ended_without_queueing(
        &self,
        record: v1::ActionRecord,
        context: &RequestContext,
        state: State,
        diagnosis: &str,
    ) {
        let (id, diagnosis) = (Uuid::now_v7(), text::shortened(diagnosis, MAX_DIAGNOSIS_CHARS).into_owned());
        tracing::debug!(operation = %id, invocation = &*context.invocation, "{} {}. {diagnosis}", record.name, state.name());
        self.metrics.count_action_end("", state);
        self.invocations.add(
            id,
            v1::ActionRecord {
                state: state.name().into(),
                ended_at_ms: clock::now_ms(),
                diagnosis,
                ..record
            },
            context,
        );
    }

    /// Records that `action` has been answered with the work of another instance.
    pub(super) fn shared(&self, action: &Action, result: Option<&ActionResult>) {
        log!(debug, action, "{} got the result of another instance", action.signature.label);
        self.invocations.count_shared_result(action.id, &action.context);
        self.metrics.count_lookups(1, 0);
        self.credit_hit(action, result);
    }

    pub(super) fn queued(&self, action: &Action, record: v1::ActionRecord) {
        log!(debug, action, "{} is queued in pool \"{}\"", record.name, action.signature.pool);
        let record = v1::ActionRecord {
            state: State::Queued.name().into(),
            pool: action.signature.pool.to_string(),
            queued_at_ms: wire::millis(clock::since_epoch(action.queued_at)),
            ..record
        };
        self.invocations.add(action.id, record, &action.context);
    }

    pub(super) fn waited(&self, action: &Action, waits: WaitTimes) {
        self.metrics.count_waits(action.signature.pool.as_str(), waits);
        self.invocations.update(action.id, |record| {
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
        self.invocations.update(action.id, |record| {
            let since = record.runs.last().map_or(record.queued_at_ms, |last| last.ended_at_ms);
            self.metrics.count_run_start(&record.pool, run.started_at_ms.saturating_sub(since));
            if record.runs.len() >= MAX_RUNS {
                record.runs.remove(0);
            }
            record.runs.push(v1::RunRecord { outcome: Outcome::Running.name().into(), ..run });
            record.state = State::Running.name().into();
        });
    }

    pub(super) fn parked(&self, action: &Action, size: ByteSize) {
        self.invocations.update(action.id, |record| {
            if let Some(run) = record.runs.last_mut().filter(|run| run.parked_at_ms == 0) {
                log!(
                    info,
                    action,
                    "{} was parked at {size} on {}, to make room",
                    action.signature.label,
                    run.worker
                );
                (run.parks, run.parked_at_ms) = (run.parks + 1, clock::now_ms());
                self.metrics.count_park(&record.pool);
            }
        });
    }

    pub(super) fn resumed(&self, action: &Action) {
        self.invocations.update(action.id, |record| {
            if let Some(ms) = self.end_parking(record) {
                log!(
                    info,
                    action,
                    "{} is being resumed, after {}",
                    action.signature.label,
                    text::duration(ms)
                );
            }
        });
    }

    pub(super) fn evicted(&self, action: &Action, peak: ByteSize) {
        self.invocations.record_memory(action.id, None, peak);
        self.invocations
            .update(action.id, |record| self.end_run(action, record, Outcome::Evicted, Measured::default()));
    }

    /// Records that a run was given up. `why` follows the words "a run" in a sentence.
    pub(super) fn requeued(&self, action: &Action, why: &str) {
        log!(info, action, "a run of {} {why}; it was queued again", action.signature.label);
        self.invocations.update(action.id, |record| {
            self.end_run(action, record, Outcome::Lost, Measured::default());
            if let Some(run) = record.runs.last_mut() {
                run.note = format!("The run {}.", text::shortened(why, MAX_TEXT_CHARS));
            }
            record.state = State::Queued.name().into();
        });
    }

    pub(super) fn ended(&self, action: &Action, ending: &Ending, response: &ExecuteResponse) {
        let result = response.result.as_ref();
        let (state, outcome) = match ending {
            Ending::Abandoned => (State::Cancelled, Outcome::Stopped),
            Ending::Failed(_) => (State::Failed, Outcome::Lost),
            Ending::Completed if is_success(response) => (State::Succeeded, Outcome::Finished),
            Ending::Completed => (State::Failed, Outcome::Finished),
        };
        if let Ending::Failed(message) = ending {
            log!(warn, action, "{message}");
        } else {
            log!(debug, action, "{} {}", action.signature.label, state.name());
        }
        self.metrics.count_action_end(action.signature.pool.as_str(), state);
        // A cached result that was confirmed only once the action had a worker holds the usage of an earlier run.
        let measured = if response.cached_result {
            self.credit_hit(action, result);
            Measured { cpu_ms: Some(0), length_ms: None }
        } else {
            result.map(Measured::of).unwrap_or_default()
        };
        let log = |digest: Option<_>| {
            let digest = action.digest.function.parse(digest, "log").ok();
            digest.filter(|digest| digest.size > 0).map(|digest| digest.to_string()).unwrap_or_default()
        };
        self.invocations.update(action.id, |record| {
            let ended_at_ms = self.end_run(action, record, outcome, measured);
            let diagnosis = response.status.as_ref().map_or(&response.message, |status| &status.message);
            record.diagnosis = text::shortened(diagnosis, MAX_DIAGNOSIS_CHARS).into();
            record.exit_code = result.filter(|_| response.status.is_none()).map(|result| result.exit_code);
            record.stdout_digest = log(result.and_then(|result| result.stdout_digest.as_ref()));
            record.stderr_digest = log(result.and_then(|result| result.stderr_digest.as_ref()));
            (record.state, record.ended_at_ms) = (state.name().into(), ended_at_ms);
        });
    }

    /// Records that the last run in `record` is no longer parked. Returns for how long it was, if it was.
    fn end_parking(&self, record: &mut v1::ActionRecord) -> Option<u64> {
        let run = record.runs.last_mut().filter(|run| run.parked_at_ms > 0)?;
        let ms = clock::now_ms().saturating_sub(std::mem::take(&mut run.parked_at_ms));
        run.parked_ms += ms;
        self.metrics.count_parked_time(&record.pool, ms);
        Some(ms)
    }

    fn credit_hit(&self, action: &Action, result: Option<&ActionResult>) {
        self.accounts.credit_hits(
            &action.context,
            action.signature.pool.as_str(),
            result.map(Hits::on).unwrap_or_default(),
        );
    }

    /// Ends the last run in `record` and charges for it, unless it has ended already. Returns the time of the end.
    fn end_run(
        &self,
        action: &Action,
        record: &mut v1::ActionRecord,
        outcome: Outcome,
        measured: Measured,
    ) -> u64 {
        self.end_parking(record);
        let now = clock::now_ms();
        let Some(run) = record.runs.last_mut().filter(|run| Outcome::of(run) == Outcome::Running) else {
            return now;
        };
        let measured_end = measured.length_ms.map(|length| run.started_at_ms.saturating_add(length));
        let end = measured_end.filter(|end| now.saturating_sub(*end) > MAX_REPORT_DELAY_MS).unwrap_or(now);
        (run.outcome, run.ended_at_ms, run.cpu_ms) =
            (outcome.name().into(), end, measured.cpu_ms.unwrap_or(0));
        self.metrics.count_run_end(&record.pool, outcome, run);
        self.accounts.charge_run(record, measured.cpu_ms, [action.devices.gpus, action.devices.tpu_chips]);
        end
    }
}

/// What a worker has measured of one run.
#[derive(Clone, Copy, Default)]
struct Measured {
    cpu_ms: Option<u64>,
    /// The time from the start of the run to the end of its command.
    length_ms: Option<u64>,
}

impl Measured {
    fn of(result: &ActionResult) -> Self {
        let ms = |time: Option<Timestamp>| {
            time.map(|time| time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into()))
        };
        // The upload is left out, since it waits for as long as the server is away.
        let length_ms = result.execution_metadata.as_ref().and_then(|times| {
            ms(times.execution_completed_timestamp)?
                .checked_sub(ms(times.worker_start_timestamp)?)?
                .try_into()
                .ok()
        });
        Self { cpu_ms: measured_usage(result).map(|usage| usage.cpu_ms), length_ms }
    }
}
