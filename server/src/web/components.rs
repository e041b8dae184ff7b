//! Formats the links, figures and small elements that several pages show.

use std::time::{Duration, UNIX_EPOCH};

use headroom_proto::ByteSize;
use headroom_support::{clock, text};
use maud::{Markup, html};

/// Returns a relative URL. Empty parameters are left out.
pub fn link(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

pub fn action_link(id: &str) -> String {
    link("action", &[("id", id)])
}

pub fn build_link(instance: &str, invocation: &str) -> String {
    link("build", &[("id", invocation), ("instance", instance)])
}

/// Returns `message` with a capital letter and a full stop.
pub fn sentence(message: &str) -> String {
    let mut rest = message.trim_end_matches('.').chars();
    rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).chain(['.']).collect()
}

/// Renders a path so that it may break between its words, and its last segment stands out.
pub fn path(path: &str) -> Markup {
    let path = text::one_line(path);
    let start = if path.contains(' ') { 0 } else { path.rfind('/').map_or(0, |slash| slash + 1) };
    let (directory, name) = path.split_at(start);
    let breakable =
        |text: &str| html! { @for part in text.split_inclusive(['/', '_', ':', '.']) { (part) wbr; } };
    html! { @if !directory.is_empty() { span.dim { (breakable(directory)) } } (breakable(name)) }
}

/// Renders a message in which text between backticks is code.
pub fn prose(message: &str) -> Markup {
    let pieces = message.matches('`').count() / 2 * 2 + 1;
    html! {
        @for (index, part) in text::lines(message).splitn(pieces, '`').enumerate() {
            @if index % 2 == 0 { (part) } @else { code { (part) } }
        }
    }
}

/// Formats a size, or returns a dash for zero.
pub fn size(bytes: u64) -> String {
    if bytes == 0 { "–".into() } else { ByteSize(bytes).to_string() }
}

/// Formats `count` with commas between the thousands.
pub fn number(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", number(count / 1000), count % 1000) }
}

pub fn percentage(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// Formats `part` as a percentage of `whole`, for an SVG attribute.
pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.2}%", percentage(part, whole))
}

/// Formats a hit rate. The result is 0% or 100% only if the rate is exactly that.
pub fn hit_rate(hits: u64, misses: u64) -> String {
    match (hits, misses) {
        (0, 0) => "–".into(),
        (0, _) => "0%".into(),
        (_, 0) => "100%".into(),
        _ => format!("{:.0}%", percentage(hits, hits + misses).clamp(1.0, 99.0)),
    }
}

/// Renders how long ago `at_ms` was, with the date as a tooltip.
pub fn ago(at_ms: u64) -> Markup {
    let date =
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(at_ms.min(1 << 46))).to_string();
    let age = clock::now_ms().saturating_sub(at_ms);
    let rounded = age - age % if age < 60_000 { 1000 } else { 60_000 };
    html! { time datetime=(date) title=(date) { @if age < 10_000 { "just now" } @else { (text::duration(rounded)) " ago" } } }
}

/// Renders the name of a state as a badge. style.css picks the colour by that name.
pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

/// Renders a row of figures, each under its name.
pub fn key_figures(all: &[(&str, String)]) -> Markup {
    html! { dl.figures { @for (name, value) in all { div { dt { (name) } dd { (value) } } } } }
}

/// Renders the parts of a whole side by side. Each part has a CSS class and an amount.
pub fn stacked_bar(parts: &[(&str, u64)]) -> Markup {
    let whole = parts.iter().map(|(_, amount)| amount).sum();
    let placed = parts
        .iter()
        .scan(0, |end, &(class, amount)| Some((class, std::mem::replace(end, *end + amount), amount)));
    html! {
        svg.stacked aria-hidden="true" {
            @for (class, start, amount) in placed {
                rect class=(class) x=(percent(start, whole)) width=(percent(amount, whole)) height="100%" {}
            }
        }
    }
}

/// Renders a chart's legend. Each key has a CSS class and a label.
pub fn legend<T: AsRef<str>>(keys: &[(&str, T)]) -> Markup {
    html! { ul.legend { @for (class, name) in keys { li { span class={ "key " (class) } {} (name.as_ref()) } } } }
}

/// Renders links to the previous and the next page of a list of `total` items.
pub fn pager(
    path: &str,
    parameters: &[(&str, &str)],
    offset: usize,
    page_size: usize,
    total: usize,
) -> Markup {
    let to = |from: usize| link(path, &[parameters, &[("from", &from.to_string())]].concat());
    html! {
        @if total > page_size || offset > 0 {
            p.pager {
                span.dim { (number(total.min(offset + 1) as u64)) "–" (number(total.min(offset + page_size) as u64)) " of " (number(total as u64)) }
                @if offset > 0 { a href=(to(offset.min(total).saturating_sub(page_size))) { "Previous" } }
                @if offset + page_size < total { a href=(to(offset + page_size)) { "Next" } }
            }
        }
    }
}

/// Renders a time axis with up to five ticks at round times.
pub fn time_axis(length_ms: u64) -> Markup {
    let seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 43_200, 86_400];
    let mut steps = [50, 100, 200, 500].into_iter().chain(seconds.map(|seconds| seconds * 1000));
    let step = steps.find(|step| length_ms < 5 * step).unwrap_or(length_ms / 4);
    html! {
        svg.axis aria-hidden="true" {
            @for at in (0..5).map(|index| index * step).take_while(|at| *at <= length_ms) {
                @let x = percent(at, length_ms);
                line x1=(x) x2=(x) y2="5" {}
                text x=(x) y="18" text-anchor=(if at == 0 { "start" } else if at > length_ms / 20 * 19 { "end" } else { "middle" }) {
                    @if at == 0 { "0" } @else { (text::duration(at).replace(".0s", "s")) }
                }
            }
        }
    }
}

/// Returns the last segment of an action's name if that is a path, and otherwise the whole name.
pub fn short_name(name: &str) -> &str {
    if name.contains(' ') { name } else { name.rsplit('/').next().unwrap_or_default() }
}
