//! Adds the outcomes of targets and tests to a report. All are counted, and a bounded number are listed.

use headroom_proto::{
    bep::{self, build_event::Payload},
    resource::BlobName,
    v1,
};

use super::printable;

/// A report lists this many targets in each state, this many tests that have passed, and as many other tests.
const MAX_LISTED: usize = 200;
const MAX_ATTEMPTS: usize = 12;
/// Bazel aborts a target for these reasons if it cannot load it or analyse it.
const LOADING_AND_ANALYSIS_FAILURE: [i32; 2] = [5, 6];
const PASSED: &str = "passed";

pub fn add(report: &mut v1::BuildReport, id: bep::BuildEventId, payload: Payload) {
    let target = id.target_completed.or(id.target_configured).filter(|target| target.aspect.is_empty());
    match (payload, target, id.test_result, id.test_summary) {
        (Payload::Completed(completed), Some(target), ..) => {
            add_target(report, &target.label, if completed.success { "built" } else { "failed" });
        }
        (Payload::Aborted(aborted), Some(target), ..) => {
            let has_failed = LOADING_AND_ANALYSIS_FAILURE.contains(&aborted.reason);
            add_target(report, &target.label, if has_failed { "failed" } else { "skipped" });
        }
        (Payload::TestResult(result), _, Some(test), _) => add_attempt(report, &test, result),
        (Payload::TestSummary(summary), .., Some(test)) => {
            end_test(report, &test.label, status_name(summary.overall_status));
        }
        (Payload::Aborted(_), .., Some(test)) => end_test(report, &test.label, "skipped"),
        _ => {}
    }
}

fn add_target(report: &mut v1::BuildReport, label: &str, state: &str) {
    let count = report.target_counts.entry(state.into()).or_default();
    if *count >= MAX_LISTED as u64
        || report.targets.insert(printable(label), state.into()).is_none_or(|earlier| earlier != state)
    {
        *count += 1;
    }
}

/// Returns the entry of the test `label`, unless it has none and the list is full.
fn listed_test<'a>(report: &'a mut v1::BuildReport, label: &str) -> Option<&'a mut v1::TestReport> {
    let label = printable(label);
    (report.tests.len() < 2 * MAX_LISTED || report.tests.contains_key(&label))
        .then(|| report.tests.entry(label).or_default())
}

fn add_attempt(report: &mut v1::BuildReport, id: &bep::TestId, result: bep::TestResult) {
    let Some(test) = listed_test(report, &id.label) else { return };
    let digest_of = |name: &str| {
        let file = result.test_action_output.iter().find(|file| file.name == name)?;
        Some(BlobName::parse(file.uri.strip_prefix("bytestream://")?.split_once('/')?.1).ok()?.digest)
    };
    let (log, xml) = (digest_of("test.log"), digest_of("test.xml"));
    let (info, duration) =
        (result.execution_info.unwrap_or_default(), result.test_attempt_duration.unwrap_or_default());
    let ms = duration.seconds.saturating_mul(1000).saturating_add((duration.nanos / 1_000_000).into());
    test.attempts.push(v1::TestAttempt {
        shard: id.shard,
        attempt: id.attempt,
        run: id.run,
        status: status_name(result.status).into(),
        duration_ms: ms.try_into().unwrap_or(0),
        strategy: if result.cached_locally || info.cached_remotely {
            "cached".into()
        } else {
            printable(&format!("{:.40}", info.strategy))
        },
        log_digest: log.map(|digest| digest.to_string()).unwrap_or_default(),
        xml_digest: xml.map(|digest| digest.to_string()).unwrap_or_default(),
        digest_function: log.or(xml).map(|digest| digest.function.to_wire()).unwrap_or_default(),
    });
    if test.attempts.len() > MAX_ATTEMPTS {
        let least_telling = test.attempts.iter().rposition(|attempt| attempt.status == PASSED);
        test.attempts.remove(least_telling.unwrap_or(MAX_ATTEMPTS));
    }
}

fn end_test(report: &mut v1::BuildReport, label: &str, status: &str) {
    let count = report.test_counts.entry(status.into()).or_default();
    *count += 1;
    if status == PASSED && *count > MAX_LISTED as u64 {
        report.tests.remove(&printable(label));
    } else if let Some(test) = listed_test(report, label) {
        test.status = status.into();
    }
}

/// Names one of Bazel's numbers for the status of a test.
fn status_name(status: i32) -> &'static str {
    match status {
        1 => PASSED,
        2 => "flaky",
        3 => "timed out",
        4 | 6 => "failed",
        5 => "interrupted",
        7 => "failed to build",
        _ => "skipped",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_failure_is_listed_however_many_tests_have_passed() {
        let mut report = v1::BuildReport::default();
        for (number, status) in (0..5000).map(|number| (number, 1)).chain([(5000, 4)]) {
            let id = bep::TestId { label: format!("//:{number}"), ..Default::default() };
            for status in [1; 20].into_iter().chain([status]) {
                add_attempt(&mut report, &id, bep::TestResult { status, ..Default::default() });
            }
            add_target(&mut report, &id.label, "built");
            end_test(&mut report, &id.label, status_name(status));
        }
        assert_eq!((report.tests.len(), report.targets.len()), (MAX_LISTED + 1, MAX_LISTED));
        assert_eq!((report.test_counts[PASSED], report.target_counts["built"]), (5000, 5001));
        let attempts = &report.tests["//:5000"].attempts;
        assert_eq!((attempts.len(), attempts[MAX_ATTEMPTS - 1].status.as_str()), (MAX_ATTEMPTS, "failed"));
    }
}
