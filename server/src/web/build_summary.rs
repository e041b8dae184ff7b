//! Words a build's id, state and figures for the pages that show builds.

use headroom_proto::v1;
use headroom_support::{clock, text};
use maud::{Markup, html};

use super::components::{build_link, hit_rate, prose};
use crate::invocations::{Verdict, is_lookup_only};

/// A build that sends no events counts as active for this long after its last request.
const ACTIVE_FOR_MS: u64 = 5000;

/// Renders the warning that `build` used the cache, but ran its actions itself.
pub fn lookup_only_notice(build: &v1::BuildRecord) -> Markup {
    html! {
        p.notice.warning {
            "Build " a href=(build_link(&build.instance, &build.invocation)) { code { (short_id(build)) } } " " (prose(&text::lookup_only_advice(build)))
        }
    }
}

pub fn short_id(build: &v1::BuildRecord) -> String {
    if build.invocation.parse::<uuid::Uuid>().is_ok() {
        format!("{:.8}", build.invocation)
    } else {
        text::shortened(&build.invocation, 20).into()
    }
}

/// Returns the build's client, user and instance, leaving out those that say nothing.
pub fn origin(build: &v1::BuildRecord) -> String {
    let instance =
        (!build.instance.is_empty()).then(|| format!("instance {}", text::one_line(&build.instance)));
    let parts = [build.tool.as_str(), &build.user].into_iter().chain(instance.as_deref());
    parts.filter(|part| !["", "owner"].contains(part)).collect::<Vec<_>>().join(" · ")
}

/// Returns the verdict of the build's events. Without one, returns what its actions alone show.
pub fn state(build: &v1::BuildRecord, has_workers: bool) -> &'static str {
    let has_actions_in_progress = build.queued + build.running > 0;
    match Verdict::of(build) {
        Some(verdict) => verdict.name(),
        None if has_workers && is_lookup_only(build) => "local",
        None if has_actions_in_progress || clock::now_ms() < build.last_at_ms + ACTIVE_FOR_MS => "active",
        None if build.lost + build.cancelled > 0 => "unfinished",
        None if build.failed > 0 => "had failures",
        None => "idle",
    }
}

/// Returns the CSS class, the label and the number of the build's actions in each state.
pub fn action_counts(build: &v1::BuildRecord) -> [(&'static str, &'static str, u64); 8] {
    [
        ("cached", "cached", build.cache_hits),
        ("succeeded", "succeeded", build.succeeded),
        ("uploaded", "run by the client", build.uploaded),
        ("failed", "failed", build.failed),
        ("lost", "lost", build.lost),
        ("cancelled", "cancelled", build.cancelled),
        ("running", "running", build.running),
        ("queued", "queued", build.queued),
    ]
}

/// Returns the build's hit rate. Every action that ran counts as a miss, since some clients execute without looking in
/// the cache first.
pub fn cache_hit_rate(build: &v1::BuildRecord) -> String {
    hit_rate(
        build.cache_hits,
        build.cache_misses.max(action_counts(build).iter().skip(1).map(|(.., count)| count).sum()),
    )
}

pub fn elapsed(build: &v1::BuildRecord) -> String {
    if build.duration_ms > 0 {
        return text::duration(build.duration_ms);
    }
    let is_going_on =
        Verdict::of(build).map_or(build.queued + build.running > 0, |verdict| verdict == Verdict::Active);
    text::duration(
        (if is_going_on { clock::now_ms() } else { build.last_at_ms }).saturating_sub(build.first_at_ms),
    )
}
