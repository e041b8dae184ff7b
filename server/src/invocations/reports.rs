//! Keeps each build's report, which comes from the client's build events, and the verdict that follows from it.

use headroom_proto::v1;
use headroom_support::{clock, text};
use prost::Message;
use strum::{EnumString, IntoStaticStr};
use uuid::Uuid;

use super::{BuildKey, Invocations, RequestContext};

/// The events of any further build are ignored.
const MAX_STREAMS: usize = 1000;
const MAX_TITLE_CHARS: usize = 100;
/// Bazel has this exit code after Ctrl-C.
const INTERRUPTED: i32 = 8;

/// What a build's events say of it. The name is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Active,
    Succeeded,
    Failed,
    Interrupted,
    /// The events broke off, because Bazel or the server stopped.
    Unfinished,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the verdict on `build`, or `None` if its client sent no events.
    pub fn of(build: &v1::BuildRecord) -> Option<Self> {
        build.verdict.parse().ok()
    }

    /// Marks a build whose events have stopped coming as unfinished, unless they have told of its end.
    pub(super) fn break_off(build: &mut v1::BuildRecord) {
        if Self::of(build) == Some(Self::Active) {
            build.verdict = Self::Unfinished.name().into();
        }
    }
}

/// The right of one stream of events to write its build's report. A later stream of that build takes the right over.
pub struct ReportWriter {
    invocations: Invocations,
    context: RequestContext,
    key: BuildKey,
    id: Uuid,
}

impl Invocations {
    /// Returns a writer for the request's build. Returns `None` if the build is another user's, or too many are open.
    pub fn open_report(&self, context: RequestContext) -> Option<ReportWriter> {
        let (key, id, mut index) = (BuildKey::of(&context)?, Uuid::new_v4(), self.index.lock());
        let is_anothers =
            index.builds.get(&key).is_some_and(|build| !["", &context.user].contains(&&*build.user));
        if is_anothers || index.report_writers.len() >= MAX_STREAMS {
            return None;
        }
        index.report_writers.insert(key, id);
        Some(ReportWriter { invocations: self.clone(), context, key, id })
    }
}

impl ReportWriter {
    /// Replaces the build's report. `tool` is the client's name and version.
    pub fn write(&self, report: v1::BuildReport, tool: &str) {
        let mut index = self.invocations.index.lock();
        if index.report_writers.get(&self.key) != Some(&self.id) {
            return;
        }
        let Some(build) = index.touch_build(self.key, &self.context, clock::now_ms()) else { return };
        let verdict = match report.exit_code {
            None if report.is_complete => Verdict::Failed,
            None => Verdict::Active,
            Some(0) => Verdict::Succeeded,
            Some(INTERRUPTED) => Verdict::Interrupted,
            Some(_) => Verdict::Failed,
        };
        let title = format!("{} {}", report.command, report.patterns.join(" "));
        (build.verdict, build.title) =
            (verdict.name().into(), text::shortened(title.trim(), MAX_TITLE_CHARS).into());
        if verdict != Verdict::Active && (report.wall_ms > 0 || build.duration_ms == 0) {
            let seen_for = build.last_at_ms.saturating_sub(build.first_at_ms);
            build.duration_ms = if report.wall_ms > 0 { report.wall_ms } else { seen_for };
        }
        build.report_bytes = report.encoded_len() as u64;
        if build.tool.is_empty() {
            build.tool = tool.into();
        }
        index.unsaved_reports.insert(self.key, report.into());
    }
}

impl Drop for ReportWriter {
    fn drop(&mut self) {
        let index = &mut *self.invocations.index.lock();
        if index.report_writers.get(&self.key) == Some(&self.id) {
            index.report_writers.remove(&self.key);
            if let Some(build) = index.builds.get_mut(&self.key) {
                Verdict::break_off(build);
                index.changed_builds.insert(self.key);
            }
        }
    }
}
