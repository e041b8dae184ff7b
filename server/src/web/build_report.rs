//! Renders what a build's events say: its verdict, errors, tests, targets and times.

use std::collections::BTreeMap;

use headroom_proto::v1;
use headroom_support::text;
use maud::{Markup, html};

use super::components::{badge, link, number, path};
use crate::invocations::Verdict;

/// Bazel's names for the ways in which it runs a process on the farm, or needs none.
const NOT_LOCAL: [&str; 4] = ["remote", "remote cache hit", "disk cache hit", "internal"];

/// Renders how the build ended, as far as the farm knows.
pub fn verdict(build: &v1::BuildRecord, report: Option<&v1::BuildReport>) -> Markup {
    let (verdict, exit) =
        (Verdict::of(build), report.and_then(|report| Some((report.exit_code?, &report.exit_name))));
    html! {
        div #verdict .notice.bad[verdict == Some(Verdict::Failed)].warning[matches!(verdict, Some(Verdict::Interrupted | Verdict::Unfinished))] {
            @if let Some(report) = report {
                p { code.command { "bazel " (report.command) @for word in report.flags.iter().chain(&report.patterns) { " " span { (word) } } } }
            }
            p {
                @match (verdict, exit) {
                    (None, _) => {
                        "The client has sent no build events, so the farm knows only of the actions below, and not how the build ended. With Bazel, "
                        code { "headroom init" } " turns the events on."
                    }
                    (_, Some((0, _))) => "The build succeeded.",
                    (Some(Verdict::Interrupted), _) => "The build was interrupted.",
                    (_, Some((code, name))) => { "The build failed with exit code " (code) " (" (name) ")." }
                    (Some(Verdict::Failed), _) => "Bazel gave up before it began to build, as it does for an unknown flag. It has printed why.",
                    (Some(Verdict::Active), _) => "The build is in progress.",
                    _ => "The build's events broke off before it finished. Bazel or the server was stopped, or they lost each other.",
                }
                @if let Some(report) = report.filter(|report| !report.test_counts.is_empty()) { " Tests: " (counts(&report.test_counts)) "." }
            }
        }
    }
}

pub fn sections(build: &v1::BuildRecord, report: &v1::BuildReport) -> Markup {
    html! {
        @if !report.errors.is_empty() { section #errors { h2 { "Errors" } pre.text { (report.errors) } } }
        @if !report.tests.is_empty() { (tests(build, report)) }
        @if !report.targets.is_empty() { (targets(report)) }
        @if report.wall_ms > 0 { (times(report)) }
    }
}

/// Returns a phrase such as "3 passed, 1 flaky".
fn counts(counts: &BTreeMap<String, u64>) -> String {
    counts.iter().map(|(name, count)| format!("{} {name}", number(*count))).collect::<Vec<_>>().join(", ")
}

/// Renders a note if fewer than all that are `counted` are `listed`.
fn left_out(counted: &BTreeMap<String, u64>, listed: usize) -> Markup {
    html! { @if let more @ 1.. = counted.values().sum::<u64>().saturating_sub(listed as u64) { p.dim { (number(more)) " more are not listed." } } }
}

fn tests(build: &v1::BuildRecord, report: &v1::BuildReport) -> Markup {
    let mut tests: Vec<_> = report.tests.iter().collect();
    tests.sort_by_key(|(_, test)| test.status == "passed");
    let is_active = Verdict::of(build) == Some(Verdict::Active);
    html! {
        section #tests {
            h2 { "Tests" }
            table {
                tr { th.wide { "Test" } th { "Status" } th.number.optional { "Attempts" } th.number { "Took" } }
                @for (label, test) in tests {
                    tr id={ "test-" (label) } {
                        td.wide { a href=(link("test", &[("id", &build.invocation), ("instance", &build.instance), ("target", label)])) { (path(label)) } }
                        td {
                            @if test.status == "flaky" { (badge("passed")) " " }
                            (badge(if !test.status.is_empty() { &test.status } else if is_active { "running" } else { "unfinished" }))
                        }
                        td.number.optional { (test.attempts.len()) }
                        td.number { (test.attempts.iter().map(|attempt| attempt.duration_ms).max().map_or("–".into(), text::duration)) }
                    }
                }
            }
            (left_out(&report.test_counts, report.tests.len()))
        }
    }
}

fn targets(report: &v1::BuildReport) -> Markup {
    let rows = |has_failed: bool| {
        html! {
            @for (label, state) in report.targets.iter().filter(|(_, state)| (*state == "failed") == has_failed) {
                tr id={ "target-" (label) } { td.wide { a href=(link("actions", &[("q", label)])) { (path(label)) } } td { (badge(state)) } }
            }
        }
    };
    html! {
        section #targets {
            h2 { "Targets" }
            table { tbody { (rows(true)) } }
            details { summary { (counts(&report.target_counts)) } table { (rows(false)) } (left_out(&report.target_counts, report.targets.len())) }
        }
    }
}

fn times(report: &v1::BuildReport) -> Markup {
    let local: u64 = report
        .processes
        .iter()
        .filter(|(name, _)| !NOT_LOCAL.contains(&name.as_str()))
        .map(|(_, count)| count)
        .sum();
    html! {
        section #times {
            h2 { "Where the time went" }
            dl.details {
                @for (name, ms) in [("In all", report.wall_ms), ("Analysis", report.analysis_ms), ("Execution", report.execution_ms)] {
                    @if ms > 0 { dt { (name) } dd { (text::duration(ms)) } }
                }
                @if !report.processes.is_empty() {
                    dt { "Processes" } dd { (counts(&report.processes)) }
                    dt { "Run locally" } dd { (number(local)) }
                }
            }
            @if !report.critical_path.is_empty() { details { summary { "Critical path" } pre { (report.critical_path) } } }
        }
    }
}
