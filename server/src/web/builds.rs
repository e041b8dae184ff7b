//! The page that lists builds.

use maud::html;

use super::{
    build_summary::{action_counts, cache_hit_rate, elapsed, origin, short_id, state},
    components::{ago, badge, build_link, number, pager, path, stacked_bar},
    first_steps,
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
};

const PAGE_SIZE: usize = 50;

#[allow(clippy::unused_async, reason = "every page is an async function")]
pub async fn page(request: PageRequest) -> PageResult {
    let may_read = request.may_read();
    let (mut builds, total) = request.execution.invocations().page_of_builds(
        |build| may_read(&build.instance),
        request.offset(),
        PAGE_SIZE,
    );
    for build in &mut builds {
        request.caller.redact(&mut build.user);
    }
    let has_workers = request.execution.has_had_workers();
    let body = html! {
        h1 { "Builds" }
        p.dim { "The latest first, by the invocation id that Bazel prints." }
        section {
            @if total == 0 {
                (first_steps::build(&request))
            } @else {
                table.builds {
                    tr {
                        th { "Build" } th { "State" } th.optional { "Progress" } th.number { "Actions" } th.number { "Cached" }
                        th.number.optional { "Evictions" } th.number.optional { "Took" } th.number.optional { "Began" }
                    }
                    @for build in &builds {
                        tr id={ "build-" (build.instance) "-" (build.invocation) } {
                            td.wide {
                                a href=(build_link(&build.instance, &build.invocation)) { code { (short_id(build)) } } " " span.wrap { (path(&build.title)) }
                                div.dim.small.wrap { (origin(build)) }
                            }
                            td { (badge(state(build, has_workers))) }
                            td.bar.optional { (stacked_bar(&action_counts(build).map(|(class, _, count)| (class, count)))) }
                            td.number { (number(action_counts(build).iter().map(|(.., count)| count).sum())) }
                            td.number { (cache_hit_rate(build)) }
                            td.number.optional { (number(build.evictions)) }
                            td.number.optional { (elapsed(build)) }
                            td.number.optional { (ago(build.first_at_ms)) }
                        }
                    }
                }
                (pager("builds", &[], request.offset(), PAGE_SIZE, total))
            }
        }
    };
    Ok(layout::page(&request.frame, "Builds", "Builds", Refresh::Often, &body))
}
