//! Builds, by Bazel's invocation id.

use headroom_proto::{Instance, v1};
use headroom_support::{clock, text};
use maud::{Markup, html};
use tonic::Status;

use super::{
    Page, Visit,
    layout::{self, Refresh},
    list::List,
    parts::{ago, badge, build_link, figures, hit_rate, legend, number, pager, prose, stacked},
    timeline::Timeline,
};
use crate::{
    http::OrStatus,
    invocations::{BuildKey, Row, is_lookup_only},
};

const EACH: usize = 50;
/// Bazel does not say when a build ends.
const ACTIVE_FOR_MS: u64 = 5000;

#[allow(clippy::unused_async, reason = "as every page is")]
pub async fn all(visit: Visit) -> Page {
    let may_read = visit.may_read();
    let (mut builds, total) = visit.execution.invocations().page_of_builds(
        |build| may_read(&build.instance),
        visit.skipped(),
        EACH,
    );
    for build in &mut builds {
        visit.caller.redact(&mut build.user);
    }
    let has_workers = visit.execution.has_had_workers();
    let body = html! {
        h1 { "Builds" }
        p.dim { "The latest first, by the invocation id that Bazel prints." }
        section {
            @if total == 0 {
                p.empty { "There has been no build yet. In your workspace, run " code { "headroom init" } " and then " code { "bazel build --config=headroom //..." } }
            } @else {
                table.builds {
                    tr {
                        th { "Build" } th { "State" } th.wide.optional { "Progress" } th.number { "Actions" } th.number { "Cached" }
                        th.number.optional { "Evictions" } th.number.optional { "Took" } th.number.optional { "Began" }
                    }
                    @for build in &builds {
                        tr {
                            td {
                                a href=(build_link(&build.instance, &build.invocation)) { code { (short(build)) } }
                                div.dim.small.wrap { (origin(build)) }
                            }
                            td { (badge(state(build, has_workers))) }
                            td.wide.optional { (stacked(&parts(build).map(|(class, _, count)| (class, count)))) }
                            td.number { (number(parts(build).iter().map(|(.., count)| count).sum())) }
                            td.number { (cached(build)) }
                            td.number.optional { (number(build.evictions)) }
                            td.number.optional { (took(build)) }
                            td.number.optional { (ago(build.first_at_ms)) }
                        }
                    }
                }
                (pager("builds", &[], visit.skipped(), EACH, total))
            }
        }
    };
    Ok(layout::page("Builds", "Builds", Refresh::Often, &body))
}

pub async fn one(visit: Visit) -> Page {
    let (id, instance, may_read) =
        (visit.parameter("id").trim(), visit.parameter("instance").parse::<Instance>()?, visit.may_read());
    // An id alone will do, as Bazel prints no more.
    let is_it = |build: &v1::BuildRecord| {
        (build.invocation == id || id.len() >= 8 && build.invocation.starts_with(id))
            && may_read(&build.instance)
            && ["", &build.instance].contains(&instance.as_str())
    };
    let found = visit
        .execution
        .invocations()
        .builds(is_it, EACH)
        .into_iter()
        .min_by_key(|build| (build.invocation != id, build.instance.len()));
    let mut build = found.ok_or_else(|| {
        Status::not_found(
            "there is no record of that build. It may have aged out, or not have reached the farm yet",
        )
    })?;
    visit.caller.redact(&mut build.user);
    let key = BuildKey::new(&build.instance, &build.invocation);
    let list = List::gather(&visit, move |row| row.builds.contains(&key), Row::interest).await?;
    let timeline = Timeline::gather(visit.execution.invocations(), &build).await.or_status()?;
    let (parts, state) = (parts(&build), state(&build, visit.execution.has_had_workers()));
    let total: u64 = parts.iter().map(|(.., count)| count).sum();
    let keys = parts
        .iter()
        .filter(|(.., count)| *count > 0)
        .map(|(class, name, count)| (*class, format!("{} {name}", number(*count))));
    let (title, origin) = (format!("Build {}", short(&build)), origin(&build));
    let body = html! {
        div.heading { h1 { (title) } (badge(state)) }
        p.dim.wrap { code { (build.invocation) } @if !origin.is_empty() { " · " (origin) } " · began " (ago(build.first_at_ms)) }
        div { @if state == "local" { (lookup_only_notice(&build)) } }
        (figures(&[
            ("Done so far", format!("{} of {}", number(total - build.queued - build.running), number(total))),
            ("Cache hits", cached(&build)),
            ("Failed", number(build.failed)),
            ("Evictions", number(build.evictions)),
            ("Time", took(&build)),
        ]))
        section.progress { (stacked(&parts.map(|(class, _, count)| (class, count)))) (legend(&keys.collect::<Vec<_>>())) }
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

pub fn lookup_only_notice(build: &v1::BuildRecord) -> Markup {
    html! {
        p.notice.warning {
            "Build " a href=(build_link(&build.instance, &build.invocation)) { code { (short(build)) } } " " (prose(&text::lookup_only_advice(build)))
        }
    }
}

fn short(build: &v1::BuildRecord) -> String {
    if build.invocation.parse::<uuid::Uuid>().is_ok() {
        format!("{:.8}", build.invocation)
    } else {
        text::shortened(&build.invocation, 20).into()
    }
}

fn origin(build: &v1::BuildRecord) -> String {
    let instance =
        (!build.instance.is_empty()).then(|| format!("instance {}", text::one_line(&build.instance)));
    let parts = [build.tool.as_str(), &build.user].into_iter().chain(instance.as_deref());
    parts.filter(|part| !["", "owner"].contains(part)).collect::<Vec<_>>().join(" · ")
}

fn state(build: &v1::BuildRecord, has_workers: bool) -> &'static str {
    if has_workers && is_lookup_only(build) {
        "local"
    } else if build.queued + build.running > 0 || clock::now_ms() < build.last_at_ms + ACTIVE_FOR_MS {
        "active"
    } else if build.failed > 0 {
        "failed"
    } else if build.cancelled > 0 {
        "cancelled"
    } else {
        "idle"
    }
}

/// Each with its class and its name.
fn parts(build: &v1::BuildRecord) -> [(&'static str, &'static str, u64); 7] {
    [
        ("cached", "cached", build.cache_hits),
        ("succeeded", "succeeded", build.succeeded),
        ("uploaded", "run by the client", build.uploaded),
        ("failed", "failed", build.failed),
        ("cancelled", "cancelled", build.cancelled),
        ("running", "running", build.running),
        ("queued", "queued", build.queued),
    ]
}

/// Some clients execute without looking first.
fn cached(build: &v1::BuildRecord) -> String {
    hit_rate(
        build.cache_hits,
        build.cache_misses.max(parts(build).iter().skip(1).map(|(.., count)| count).sum()),
    )
}

fn took(build: &v1::BuildRecord) -> String {
    text::duration(
        (if build.queued + build.running > 0 { clock::now_ms() } else { build.last_at_ms })
            .saturating_sub(build.first_at_ms),
    )
}
