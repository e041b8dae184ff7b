//! Small things that several pages show.

use std::time::{Duration, UNIX_EPOCH};

use headroom_proto::ByteSize;
use headroom_support::{clock, text};
use maud::{Markup, html};

/// A relative link. Empty parameters are left out.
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

/// A message's text, with its capital and its full stop.
pub fn sentence(message: &str) -> String {
    let mut rest = message.trim_end_matches('.').chars();
    rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).chain(['.']).collect()
}

/// It may break after each slash, and its last part stands out.
pub fn path(path: &str) -> Markup {
    let path = text::one_line(path);
    let start = if path.contains(' ') { 0 } else { path.rfind('/').map_or(0, |slash| slash + 1) };
    let (directory, name) = path.split_at(start);
    html! { @for part in directory.split_inclusive('/') { span.dim { (part) } wbr; } (name) }
}

/// Users' text, in which `this` is code.
pub fn prose(message: &str) -> Markup {
    let pieces = message.matches('`').count() / 2 * 2 + 1;
    html! {
        @for (index, part) in text::lines(message).splitn(pieces, '`').enumerate() {
            @if index % 2 == 0 { (part) } @else { code { (part) } }
        }
    }
}

pub fn size(bytes: u64) -> String {
    if bytes == 0 { "–".into() } else { ByteSize(bytes).to_string() }
}

/// With commas between the thousands.
pub fn number(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", number(count / 1000), count % 1000) }
}

pub fn share(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// For an SVG's attribute.
pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.2}%", share(part, whole))
}

/// It is 0% or 100% only if it is exactly that.
pub fn hit_rate(hits: u64, misses: u64) -> String {
    match (hits, misses) {
        (0, 0) => "–".into(),
        (0, _) => "0%".into(),
        (_, 0) => "100%".into(),
        _ => format!("{:.0}%", share(hits, hits + misses).clamp(1.0, 99.0)),
    }
}

pub fn ago(at_ms: u64) -> Markup {
    let date =
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(at_ms.min(1 << 46))).to_string();
    let age = clock::now_ms().saturating_sub(at_ms);
    let rounded = age - age % if age < 60_000 { 1000 } else { 60_000 };
    html! { time datetime=(date) title=(date) { @if age < 10_000 { "just now" } @else { (text::duration(rounded)) " ago" } } }
}

/// Its colour follows from the word.
pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

/// A row of figures, each under its name.
pub fn figures(all: &[(&str, String)]) -> Markup {
    html! { dl.figures { @for (name, value) in all { div { dt { (name) } dd { (value) } } } } }
}

/// Parts of a whole, side by side. Each has a class.
pub fn stacked(parts: &[(&str, u64)]) -> Markup {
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

pub fn legend<T: AsRef<str>>(keys: &[(&str, T)]) -> Markup {
    html! { ul.legend { @for (class, name) in keys { li { span class={ "key " (class) } {} (name.as_ref()) } } } }
}

/// Links to the neighbours of a page that shows `each` of `total` items, after `skipped`.
pub fn pager(path: &str, parameters: &[(&str, &str)], skipped: usize, each: usize, total: usize) -> Markup {
    let to = |from: usize| link(path, &[parameters, &[("from", &from.to_string())]].concat());
    html! {
        @if total > each || skipped > 0 {
            p.pager {
                span.dim { (number(total.min(skipped + 1) as u64)) "–" (number(total.min(skipped + each) as u64)) " of " (number(total as u64)) }
                @if skipped > 0 { a href=(to(skipped.min(total).saturating_sub(each))) { "Previous" } }
                @if skipped + each < total { a href=(to(skipped + each)) { "Next" } }
            }
        }
    }
}
