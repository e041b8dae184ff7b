//! The page that lists all actions, or the builds and actions that match a search.

use std::cmp::Reverse;

use headroom_support::text;
use maud::html;

use super::{
    action_list::ActionList,
    build_summary::{origin, short_id, state},
    components::{badge, build_link},
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
};
use crate::{
    http::OrStatus,
    invocations::{MAX_SEARCHED_ACTIONS, Match, Outcome, Row},
};

const MAX_BUILDS: usize = 5;

pub async fn page(request: PageRequest) -> PageResult {
    let (typed, may_read, invocations) =
        (request.parameter("q").trim(), request.may_read(), request.execution.invocations());
    let query = (!typed.is_empty()).then(|| invocations.query(typed)).transpose()?;
    let mut builds = query.as_ref().map_or_else(Vec::new, |query| {
        invocations.builds(|build| may_read(&build.instance) && query.names_build(build), MAX_BUILDS)
    });
    for build in &mut builds {
        request.caller.redact(&mut build.user);
    }
    let lost_on = request.parameter("lost-on").to_owned();
    let wanted = move |row: &Row| {
        may_read(&row.instance)
            && (lost_on.is_empty()
                || row.runs.iter().any(|run| run.outcome == Outcome::Lost && *run.worker == lost_on))
            && query.as_ref().is_none_or(|query| query.matches(row) > Match::None)
    };
    let mut list = ActionList::collect(&request, wanted, |row| Reverse(row.id)).await?;
    // A search of the inputs reads the store, so it is a last resort, and is not repeated by itself.
    let searches_inputs = list.is_empty() && typed.contains('.') && !typed.contains("//");
    if searches_inputs {
        let ids = invocations.with_input(typed, request.may_read()).await.or_status()?;
        list = ActionList::collect(&request, move |row| ids.contains(&row.id), |row| Reverse(row.id)).await?;
    }
    let body = html! {
        h1 { "Actions" }
        p.dim {
            @let typed_code = html! { code { (text::one_line(typed)) } };
            @if typed.is_empty() { "The latest first." }
            @else if searches_inputs { "Those that have " (typed_code) " as an input, among the latest " (MAX_SEARCHED_ACTIONS) " outputs." }
            @else { "Those that match " (typed_code) ", the latest first." }
        }
        @for build in &builds {
            p.notice.found-build {
                "Build " a href=(build_link(&build.instance, &build.invocation)) { code { (short_id(build)) } } " "
                (badge(state(build, request.execution.has_had_workers()))) " " span.dim { (origin(build)) }
            }
        }
        section {
            @if list.is_empty() {
                p.empty { "There is no " @if !typed.is_empty() { "such " } "action on record. One that hits the cache leaves none." }
            } @else {
                (list.render("actions", &[("q", typed), ("lost-on", request.parameter("lost-on"))]))
            }
        }
    };
    Ok(layout::page(
        &request.frame,
        "Actions",
        "Actions",
        if searches_inputs { Refresh::Never } else { Refresh::Often },
        &body,
    ))
}
