//! Lists of actions: all of them, a search's, or a build's.

use std::collections::BinaryHeap;

use headroom_support::{clock, text};
use maud::{Markup, html};
use tonic::Status;

use super::{
    Page, Visit,
    layout::{self, Refresh},
    parts::{action_link, ago, badge, link, number, pager, path, size},
};
use crate::{
    http::OrStatus,
    invocations::{Match, Row, State},
};

const EACH: usize = 50;
/// Paging ends here, which bounds a page's memory. A search finds the rest.
const DEEPEST: usize = 2000;
const EVICTED: &str = "evicted";

pub async fn page(visit: Visit) -> Page {
    let (typed, may_read) = (visit.parameter("q").trim(), visit.may_read());
    let query = (!typed.is_empty()).then(|| visit.execution.invocations().query(typed)).transpose()?;
    let wanted = move |row: &Row| {
        may_read(&row.instance) && query.as_ref().is_none_or(|query| query.matches(row) > Match::None)
    };
    let list = List::gather(&visit, wanted, |row| std::cmp::Reverse(row.id)).await?;
    let body = html! {
        h1 { "Actions" }
        p.dim { @if typed.is_empty() { "The latest first." } @else { "Those that match " code { (text::one_line(typed)) } ", the latest first." } }
        section {
            @if list.is_empty() {
                p.empty { "There is no " @if !typed.is_empty() { "such " } "action on record. One that hits the cache leaves none." }
            } @else {
                (list.render("actions", &[("q", typed)]))
            }
        }
    };
    Ok(layout::page("Actions", "Actions", Refresh::Often, &body))
}

pub struct List {
    /// How many there are in each of [`State::ALL`], and how many have been evicted.
    counts: [usize; 7],
    /// The `state` parameter.
    only: String,
    skipped: usize,
    total: usize,
    rows: Vec<Row>,
}

impl List {
    /// One page of the rows that are `wanted`, in the order of `rank`.
    pub async fn gather<R: Ord + Send + 'static>(
        visit: &Visit,
        wanted: impl Fn(&Row) -> bool + Send + 'static,
        rank: fn(&Row) -> R,
    ) -> Result<Self, Status> {
        let (only, skipped) = (visit.parameter("state").to_owned(), visit.skipped().min(DEEPEST - EACH));
        let list = Self { counts: [0; 7], only, skipped, total: 0, rows: Vec::new() };
        let keep = move |(list, first): &mut (Self, BinaryHeap<_>), row: &Row| {
            if !wanted(row) {
                return;
            }
            let was_evicted = row.evictions() > 0;
            list.counts[row.state as usize] += 1;
            list.counts[State::ALL.len()] += usize::from(was_evicted);
            if list.only.is_empty() || list.only == row.state.name() || list.only == EVICTED && was_evicted {
                list.total += 1;
                let entry = (rank(row), row.id);
                if first.len() < skipped + EACH {
                    first.push(entry);
                } else if let Some(mut last) = first.peek_mut().filter(|last| entry < **last) {
                    *last = entry;
                }
            }
        };
        let (list, first) =
            visit.execution.invocations().fold((list, BinaryHeap::new()), keep).await.or_status()?;
        let ids = first.into_sorted_vec().into_iter().skip(skipped).map(|(_, id)| id);
        Ok(Self { rows: ids.filter_map(|id| visit.execution.invocations().row(id)).collect(), ..list })
    }

    pub fn is_empty(&self) -> bool {
        self.counts == [0; 7]
    }

    /// `path` and `parameters` lead back to the page that it is on.
    pub fn render(&self, path: &str, parameters: &[(&str, &str)]) -> Markup {
        let all = ("", self.counts.iter().take(State::ALL.len()).sum());
        let tabs = [all]
            .into_iter()
            .chain(State::ALL.map(State::name).into_iter().chain([EVICTED]).zip(self.counts));
        let with = |state| [parameters, &[("state", state)]].concat();
        html! {
            nav.filters {
                @for (state, count) in tabs.filter(|(state, count)| *count > 0 || *state == self.only) {
                    a href=(link(path, &with(state))) aria-current=[(state == self.only).then_some("true")] {
                        (if state.is_empty() { "all" } else { state }) " " span.dim { (number(count as u64)) }
                    }
                }
            }
            table.actions {
                tr {
                    th.wide { "Action" } th { "State" } th.optional { "Worker" } th.number.optional { "Waited" }
                    th.number { "Ran" } th.number { "Peak" } th.number.optional { "Asked for" }
                }
                @for row in &self.rows { (line(row)) }
            }
            (pager(path, &with(&self.only), self.skipped, EACH, self.total.min(DEEPEST)))
            @if self.total > DEEPEST { p.dim { "Only the first " (number(DEEPEST as u64)) " are listed. Search for the rest." } }
        }
    }
}

fn line(row: &Row) -> Markup {
    let (now, last) = (clock::now_ms(), row.runs.last());
    let end = if row.state.is_in_progress() { now } else { row.ended_at_ms };
    let waited = end
        .saturating_sub(row.queued_at_ms)
        .saturating_sub(row.runs.iter().map(|run| run.length_ms(now)).sum());
    html! {
        tr {
            td.wide {
                a href=(action_link(&row.id.to_string())) { (path(&row.name)) }
                @if let count @ 1.. = row.evictions() { " " span.badge.evicted { "evicted" @if count > 1 { " ×" (count) } } }
            }
            td { (badge(row.state.name())) }
            td.optional { (last.map_or("–".into(), |run| text::shortened(&text::one_line(&run.worker), 24).into_owned())) }
            td.number.optional { @if waited < 100 { "–" } @else { (text::duration(waited)) } }
            td.number { (last.map_or("–".into(), |run| text::duration(run.length_ms(now)))) }
            td.number { (size(row.peak_bytes())) }
            td.number.optional { (ago(row.queued_at_ms)) }
        }
    }
}
