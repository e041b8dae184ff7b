//! A list of actions with filters by state and a pager, which the pages of actions and of a build both show.

use std::collections::{BTreeMap, BinaryHeap};

use headroom_support::{clock, text};
use maud::{Markup, html};
use strum::VariantArray;
use tonic::Status;

use super::{
    components::{action_link, ago, badge, link, number, pager, path, size},
    request::PageRequest,
};
use crate::{
    http::OrStatus,
    invocations::{Row, State},
};

const PAGE_SIZE: usize = 50;
/// Paging ends after this many actions, which bounds the memory that a page takes. A search finds the rest.
const MAX_LISTED_ACTIONS: usize = 2000;
/// This filter selects the actions that have been evicted, in any state.
const EVICTED: &str = "evicted";

/// A page of a list of actions.
pub struct ActionList {
    /// The number of actions in each state, before `state_filter` is applied.
    counts: BTreeMap<State, usize>,
    /// The number of actions that have been evicted, before `state_filter` is applied.
    evicted: usize,
    /// The request's `state` parameter.
    state_filter: String,
    offset: usize,
    /// The number of actions that pass `state_filter`, on all pages.
    total: usize,
    rows: Vec<Row>,
}

impl ActionList {
    /// Collects one page of the rows that are `wanted`, in the order of `rank`.
    pub async fn collect<R: Ord + Send + 'static>(
        request: &PageRequest,
        wanted: impl Fn(&Row) -> bool + Send + 'static,
        rank: fn(&Row) -> R,
    ) -> Result<Self, Status> {
        let (state_filter, offset) =
            (request.parameter("state").to_owned(), request.offset().min(MAX_LISTED_ACTIONS - PAGE_SIZE));
        let list =
            Self { counts: BTreeMap::new(), evicted: 0, state_filter, offset, total: 0, rows: Vec::new() };
        let keep = move |(list, first): &mut (Self, BinaryHeap<_>), row: &Row| {
            if !wanted(row) {
                return;
            }
            let was_evicted = row.evictions() > 0;
            *list.counts.entry(row.state).or_default() += 1;
            list.evicted += usize::from(was_evicted);
            if list.state_filter.is_empty()
                || list.state_filter == row.state.name()
                || list.state_filter == EVICTED && was_evicted
            {
                list.total += 1;
                let entry = (rank(row), row.id);
                if first.len() < offset + PAGE_SIZE {
                    first.push(entry);
                } else if let Some(mut last) = first.peek_mut().filter(|last| entry < **last) {
                    *last = entry;
                }
            }
        };
        let (list, first) =
            request.execution.invocations().fold((list, BinaryHeap::new()), keep).await.or_status()?;
        let ids = first.into_sorted_vec().into_iter().skip(offset).map(|(_, id)| id);
        Ok(Self { rows: ids.filter_map(|id| request.execution.invocations().row(id)).collect(), ..list })
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Renders the list. `path` and `parameters` must lead back to the page that the list is on.
    pub fn render(&self, path: &str, parameters: &[(&str, &str)]) -> Markup {
        let states =
            State::VARIANTS.iter().map(|state| (state.name(), self.counts.get(state).copied().unwrap_or(0)));
        let all = ("", self.counts.values().sum::<usize>());
        let tabs = [all].into_iter().chain(states).chain([(EVICTED, self.evicted)]);
        let with_state = |state| [parameters, &[("state", state)]].concat();
        html! {
            nav.filters {
                @for (state, count) in tabs.filter(|(state, count)| *count > 0 || *state == self.state_filter) {
                    a href=(link(path, &with_state(state))) aria-current=[(state == self.state_filter).then_some("true")] {
                        (if state.is_empty() { "all" } else { state }) " " span.dim { (number(count as u64)) }
                    }
                }
            }
            table.actions {
                tr {
                    th.wide { "Action" } th { "State" } th.optional { "Worker" } th.number.optional { "Waited" }
                    th.number { "Ran" } th.number { "Peak" } th.number.optional { "Asked for" }
                }
                @for row in &self.rows { (table_row(row)) }
            }
            (pager(path, &with_state(&self.state_filter), self.offset, PAGE_SIZE, self.total.min(MAX_LISTED_ACTIONS)))
            @if self.total > MAX_LISTED_ACTIONS { p.dim { "Only the first " (number(MAX_LISTED_ACTIONS as u64)) " are listed. Search for the rest." } }
        }
    }
}

fn table_row(row: &Row) -> Markup {
    let (now, last) = (clock::now_ms(), row.runs.last());
    let end = if row.state.is_in_progress() { now } else { row.ended_at_ms };
    let waited = end
        .saturating_sub(row.queued_at_ms)
        .saturating_sub(row.runs.iter().map(|run| run.length_ms(now)).sum());
    html! {
        tr id={ "action-" (row.id) } {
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
