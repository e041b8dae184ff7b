//! Turns the events that Bazel sends about a build into that build's report.
//!
//! The events carry the client's whole environment and all its flags. A [`Collector`] holds those in memory while the
//! stream lasts, only so that it can take them out of the text that it keeps.

mod console;
mod flags;
mod secrets;
mod tests_and_targets;

use headroom_proto::{
    bep::{self, build_event::Payload},
    v1,
};
use headroom_support::text;
use prost::Message;

use console::Console;
use secrets::Secrets;

/// A larger event is skipped. Bazel cuts its console's output into pieces of half this size.
const MAX_EVENT_BYTES: usize = 2 << 20;
const MAX_PATTERNS: usize = 50;
const MAX_RUNNERS: usize = 16;
const MAX_NAME_CHARS: usize = 300;
const MAX_CRITICAL_PATH_CHARS: usize = 8000;
const ERRORS_WITHHELD: &str = "The errors were not kept, since the farm could not tell which parts of them are secret. Bazel has printed them.";

/// What has been gathered from one stream of events.
#[derive(Default)]
pub struct Collector {
    /// The client's name and version.
    pub tool: String,
    /// The parts of the report that can hold no secret.
    report: v1::BuildReport,
    flags: Vec<String>,
    critical_path: String,
    console: Console,
    secrets: Secrets,
}

impl Collector {
    /// Takes in one encoded event. An event that cannot be read is skipped, since no event may fail a build.
    pub fn add(&mut self, encoded: &[u8]) {
        let decoded =
            Some(encoded).filter(|bytes| bytes.len() <= MAX_EVENT_BYTES).map(bep::BuildEvent::decode);
        let Some(Ok(bep::BuildEvent { id: Some(id), payload })) = decoded else { return };
        let report = &mut self.report;
        if let Some(id) = &id.pattern {
            report.patterns =
                id.pattern.iter().take(MAX_PATTERNS).map(|pattern| printable(pattern)).collect();
        }
        match payload {
            Some(Payload::Progress(progress)) => self.console.add(&progress.stderr),
            Some(Payload::Started(started)) => {
                report.command = printable(&started.command);
                self.tool = printable(&format!("bazel {:.40}", started.build_tool_version));
            }
            Some(Payload::UnstructuredCommandLine(line)) => self.secrets.add_arguments(&line.args),
            Some(Payload::OptionsParsed(options)) => {
                self.secrets.add_options(&options.cmd_line, flags::hidden_values(&options.explicit_cmd_line));
                self.flags = flags::without_values(&options.explicit_cmd_line);
            }
            Some(Payload::Finished(bep::BuildFinished { exit_code: Some(exit) })) => {
                (report.exit_code, report.exit_name) = (Some(exit.code), printable(&exit.name));
            }
            Some(Payload::BuildMetrics(metrics)) => add_metrics(report, metrics),
            Some(Payload::BuildToolLogs(logs)) => {
                if let Some(log) = logs.log.iter().find(|log| log.name == "critical path") {
                    let path = String::from_utf8_lossy(&log.contents);
                    self.critical_path = text::shortened(&text::lines(&path), MAX_CRITICAL_PATH_CHARS).into();
                }
            }
            Some(other) => tests_and_targets::add(report, id, other),
            None => {}
        }
    }

    /// Records that the stream has had its last event.
    pub fn finish(&mut self) {
        self.report.is_complete = true;
    }

    /// Returns the report so far.
    pub fn report(&self) -> v1::BuildReport {
        let errors = self.console.errors();
        let clean = |text: &str| self.secrets.remove_from(text).unwrap_or_default();
        v1::BuildReport {
            // A config's name is from the workspace, even if a variable happens to have it as its value.
            flags: self
                .flags
                .iter()
                .map(|flag| if flag.starts_with("--config=") { flag.clone() } else { clean(flag) })
                .filter(|flag| !flag.is_empty())
                .collect(),
            errors: self
                .secrets
                .remove_from(errors)
                .unwrap_or_else(|| if errors.is_empty() { "" } else { ERRORS_WITHHELD }.into()),
            critical_path: clean(&self.critical_path),
            ..self.report.clone()
        }
    }
}

fn add_metrics(report: &mut v1::BuildReport, metrics: bep::BuildMetrics) {
    let (times, ms) = (metrics.timing_metrics.unwrap_or_default(), |ms: i64| ms.try_into().unwrap_or(0));
    report.wall_ms = ms(times.wall_time_in_ms);
    report.analysis_ms = ms(times.analysis_phase_time_in_ms);
    report.execution_ms = ms(times.execution_phase_time_in_ms);
    let runners = metrics.action_summary.unwrap_or_default().runner_count.into_iter();
    let runners = runners.filter(|runner| runner.name != "total").take(MAX_RUNNERS);
    report.processes =
        runners.map(|runner| (printable(&runner.name), runner.count.try_into().unwrap_or(0))).collect();
}

fn printable(name: &str) -> String {
    text::shortened(&text::one_line(name), MAX_NAME_CHARS).into()
}
