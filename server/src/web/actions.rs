//! The page that lists all actions, or those that match a search.

use headroom_support::text;
use maud::html;

use super::{
    action_list::ActionList,
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
};
use crate::invocations::{Match, Outcome, Row};

pub async fn page(request: PageRequest) -> PageResult {
    let (typed, may_read) = (request.parameter("q").trim(), request.may_read());
    let query = (!typed.is_empty()).then(|| request.execution.invocations().query(typed)).transpose()?;
    let lost_on = request.parameter("lost-on").to_owned();
    let wanted = move |row: &Row| {
        may_read(&row.instance)
            && (lost_on.is_empty()
                || row.runs.iter().any(|run| run.outcome == Outcome::Lost && *run.worker == lost_on))
            && query.as_ref().is_none_or(|query| query.matches(row) > Match::None)
    };
    let list = ActionList::collect(&request, wanted, |row| std::cmp::Reverse(row.id)).await?;
    let body = html! {
        h1 { "Actions" }
        p.dim { @if typed.is_empty() { "The latest first." } @else { "Those that match " code { (text::one_line(typed)) } ", the latest first." } }
        section {
            @if list.is_empty() {
                p.empty { "There is no " @if !typed.is_empty() { "such " } "action on record. One that hits the cache leaves none." }
            } @else {
                (list.render("actions", &[("q", typed), ("lost-on", request.parameter("lost-on"))]))
            }
        }
    };
    Ok(layout::page("Actions", "Actions", Refresh::Often, &body))
}
