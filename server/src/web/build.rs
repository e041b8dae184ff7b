//! The page of one build, with its progress, its timeline and its actions.

use headroom_proto::{Instance, v1};
use headroom_support::clock;
use maud::html;
use tonic::Status;

use super::{
    action_list::ActionList,
    build_summary::{action_counts, cache_hit_rate, elapsed, lookup_only_notice, origin, short_id, state},
    components::{ago, badge, key_figures, legend, number, stacked_bar},
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
    timeline::Timeline,
};
use crate::{
    http::OrStatus,
    invocations::{BuildKey, Row},
};

/// The best match for an id is chosen among this many of the latest builds that match it.
const MAX_CANDIDATES: usize = 50;

pub async fn page(request: PageRequest) -> PageResult {
    let (id, instance, may_read) = (
        request.parameter("id").trim(),
        request.parameter("instance").parse::<Instance>()?,
        request.may_read(),
    );
    // The instance is optional, since Bazel prints only the id.
    let is_match = |build: &v1::BuildRecord| {
        (build.invocation == id || id.len() >= 8 && build.invocation.starts_with(id))
            && may_read(&build.instance)
            && ["", &build.instance].contains(&instance.as_str())
    };
    let found = request
        .execution
        .invocations()
        .builds(is_match, MAX_CANDIDATES)
        .into_iter()
        .min_by_key(|build| (build.invocation != id, build.instance.len()));
    let mut build = found.ok_or_else(|| {
        Status::not_found(
            "there is no record of that build. It may have aged out, or not have reached the farm yet",
        )
    })?;
    request.caller.redact(&mut build.user);
    let key = BuildKey::new(&build.instance, &build.invocation);
    let list = ActionList::collect(&request, move |row| row.builds.contains(&key), Row::relevance).await?;
    let timeline = Timeline::collect(request.execution.invocations(), &build).await.or_status()?;
    let (counts, state) = (action_counts(&build), state(&build, request.execution.has_had_workers()));
    let total: u64 = counts.iter().map(|(.., count)| count).sum();
    let keys = counts
        .iter()
        .filter(|(.., count)| *count > 0)
        .map(|(class, name, count)| (*class, format!("{} {name}", number(*count))));
    let (title, origin) = (format!("Build {}", short_id(&build)), origin(&build));
    let body = html! {
        div.heading { h1 { (title) } (badge(state)) }
        p.dim.wrap { code { (build.invocation) } @if !origin.is_empty() { " · " (origin) } " · began " (ago(build.first_at_ms)) }
        div { @if state == "local" { (lookup_only_notice(&build)) } }
        (key_figures(&[
            ("Done so far", format!("{} of {}", number(total - build.queued - build.running - build.lost - build.cancelled), number(total))),
            ("Cache hits", cache_hit_rate(&build)),
            ("Failed", number(build.failed)),
            ("Evictions", number(build.evictions)),
            ("Time", elapsed(&build)),
        ]))
        section.progress { (stacked_bar(&counts.map(|(class, _, count)| (class, count)))) (legend(&keys.collect::<Vec<_>>())) }
        @if !timeline.is_empty() { section { h2 { "Timeline" } (timeline.render()) } }
        section {
            h2 { "Actions" }
            @if list.is_empty() {
                p.empty { "None is on record. An action that hits the cache leaves no record." }
            } @else {
                (list.render("build", &[("id", &build.invocation), ("instance", &build.instance)]))
            }
        }
    };
    let is_recent = build.queued + build.running > 0 || clock::now_ms() < build.last_at_ms + 120_000;
    Ok(layout::page("Builds", &title, if is_recent { Refresh::Often } else { Refresh::Seldom }, &body))
}
