//! The page of one build, with its verdict, its progress, its timeline and its actions.

use axum::{http::StatusCode, response::IntoResponse};
use headroom_support::clock;
use maud::html;

use super::{
    action_list::ActionList,
    build_report,
    build_summary::{action_counts, cache_hit_rate, elapsed, lookup_only_notice, origin, short_id, state},
    components::{ago, badge, key_figures, legend, number, stacked_bar},
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
    timeline::Timeline,
};
use crate::{
    http::OrStatus,
    invocations::{BuildKey, Row, is_lookup_only},
};

pub async fn page(request: PageRequest) -> PageResult {
    let Some(build) = request.build()? else {
        // Bazel prints the link before the build reaches the farm, so this page keeps asking.
        let body = html! {
            h1 { "No such build yet" }
            p.notice { "The build has not reached the farm, or its record has aged out. This page shows it as soon as it arrives." }
        };
        return Ok((
            StatusCode::NOT_FOUND,
            layout::page(&request.frame, "Builds", "Build", Refresh::Often, &body),
        )
            .into_response());
    };
    let report = request.execution.invocations().report(&build).await.or_status()?;
    let key = BuildKey::new(&build.instance, &build.invocation);
    let list = ActionList::collect(&request, move |row| row.builds.contains(&key), Row::relevance).await?;
    let timeline = Timeline::collect(request.execution.invocations(), &build).await.or_status()?;
    let has_workers = request.execution.has_had_workers();
    let (counts, state) = (action_counts(&build), state(&build, has_workers));
    let total: u64 = counts.iter().map(|(.., count)| count).sum();
    let keys = counts
        .iter()
        .filter(|(.., count)| *count > 0)
        .map(|(class, name, count)| (*class, format!("{} {name}", number(*count))));
    let (title, origin) = (format!("Build {}", short_id(&build)), origin(&build));
    let body = html! {
        div.heading { h1 { (title) } (badge(state)) }
        p.dim.wrap { code { (build.invocation) } @if !origin.is_empty() { " · " (origin) } " · began " (ago(build.first_at_ms)) }
        (build_report::verdict(&build, report.as_deref()))
        @if has_workers && is_lookup_only(&build) { (lookup_only_notice(&build)) }
        (key_figures(&[
            ("Actions done", format!("{} of {}", number(total - build.queued - build.running - build.lost - build.cancelled), number(total))),
            ("Cache hits", cache_hit_rate(&build)),
            ("Failed actions", number(build.failed)),
            ("Evictions", number(build.evictions)),
            ("Time", elapsed(&build)),
        ]))
        section #progress .progress { (stacked_bar(&counts.map(|(class, _, count)| (class, count)))) (legend(&keys.collect::<Vec<_>>())) }
        @if let Some(report) = &report { (build_report::sections(&build, report)) }
        @if !timeline.is_empty() { section #timeline { h2 { "Timeline" } (timeline.render()) } }
        section #actions {
            h2 { "Actions" }
            @if list.is_empty() {
                p.empty { "None is on record. An action that hits the cache leaves no record." }
            } @else {
                (list.render("build", &[("id", &build.invocation), ("instance", &build.instance)]))
            }
        }
    };
    let is_recent = state == "active" || clock::now_ms() < build.last_at_ms + 120_000;
    Ok(layout::page(
        &request.frame,
        "Builds",
        &title,
        if is_recent { Refresh::Often } else { Refresh::Seldom },
        &body,
    ))
}
