//! Formats text and durations for people to read on a terminal, in a log or on a web page.

use std::{borrow::Cow, fmt::Write};

use headroom_proto::v1;

/// The placeholder for a value that the reader may not see.
pub const HIDDEN: &str = "(hidden)";

/// Returns true for a character that can move the cursor, or reverse the direction of the text around it.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the control characters in untrusted text, so that it is one line that a terminal only prints.
pub fn one_line(text: &str) -> Cow<'_, str> {
    escape(text, is_unsafe)
}

/// Does the same as [`one_line`], but keeps newlines and tabs.
pub fn lines(text: &str) -> Cow<'_, str> {
    escape(text, |c| is_unsafe(c) && !['\n', '\t'].contains(&c))
}

/// Escapes the control characters that JSON encoders leave in place, other than newlines. The JSON keeps its meaning.
pub fn json(encoded: &str) -> String {
    let mut escaped = String::with_capacity(encoded.len());
    for c in encoded.chars() {
        if is_unsafe(c) && c != '\n' {
            _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn escape(text: &str, needs_escape: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&needs_escape) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if needs_escape(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Shortens `text` to at most `max_chars` characters. It drops the middle, since the end of a path and the start of a
/// message say the most.
pub fn shortened(text: &str, max_chars: usize) -> Cow<'_, str> {
    match text.chars().count().checked_sub(max_chars) {
        None | Some(0) => text.into(),
        Some(excess) => {
            let head = max_chars / 3;
            text.chars().take(head).chain(['…']).chain(text.chars().skip(head + excess + 1)).collect()
        }
    }
}

/// Formats `ms` milliseconds in at most two units, such as `1.9s` or `2m 5s`.
pub fn duration(ms: u64) -> String {
    let seconds = ms / 1000;
    let (large, large_unit, small, small_unit) = match seconds {
        0 => return format!("{ms}ms"),
        1..10 => return format!("{seconds}.{}s", ms % 1000 / 100),
        10..60 => return format!("{seconds}s"),
        60..3600 => (seconds / 60, 'm', seconds % 60, 's'),
        3600..86_400 => (seconds / 3600, 'h', seconds / 60 % 60, 'm'),
        _ => (seconds / 86_400, 'd', seconds / 3600 % 24, 'h'),
    };
    if small == 0 {
        format!("{large}{large_unit}")
    } else {
        format!("{large}{large_unit} {small}{small_unit}")
    }
}

/// Formats a count with its noun, such as "1 worker" or "2 workers".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats a count as "once", "twice", "3 times" and so on.
pub fn times(count: u64) -> String {
    match count {
        1 => "once".into(),
        2 => "twice".into(),
        _ => format!("{count} times"),
    }
}

/// Returns a cause of waiting in the form that follows "waits for", such as "memory" or "a worker".
pub fn awaited(cause: &str) -> &str {
    if cause == "worker" { "a worker" } else { cause }
}

/// Returns the advice for a build that missed the cache and executed nothing. The text follows the build's name.
pub fn lookup_only_advice(build: &v1::BuildRecord) -> String {
    format!(
        "missed the cache {}, but has run nothing here. Unless it is meant to use only the cache, give Bazel \
         `--spawn_strategy=remote,local` beside `--remote_executor`. JAX's and XLA's own flags keep them local; `headroom init` overrides those.",
        times(build.cache_misses),
    )
}

/// The values of a Slurm job's `state`, in the order in which they are shown.
pub const SLURM_STATES: [&str; 4] = ["working", "starting", "pending", "ending"];

/// Summarizes the states of a pool's Slurm jobs, and any error, in a sentence or two.
pub fn slurm_progress(status: &v1::SlurmStatus) -> String {
    let jobs_in = |state: &'static str| status.jobs.iter().filter(move |job| job.state == state);
    let counts = SLURM_STATES.into_iter().filter_map(|state| {
        let reason = Some(&jobs_in(state).next()?.reason).filter(|reason| !reason.is_empty());
        let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        Some(format!("{} {state}{reason}", jobs_in(state).count()))
    });
    let counts = counts.collect::<Vec<_>>().join(", ");
    let jobs =
        if counts.is_empty() { "It has no Slurm job.".into() } else { format!("Its Slurm jobs: {counts}.") };
    if status.error.is_empty() { jobs } else { format!("{jobs} {}.", status.error.trim_end_matches('.')) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_only_prints() {
        assert_eq!(one_line("a\n\x1b[2Jb\u{202e}é\u{9b}"), r"a\n\u{1b}[2Jb\u{202e}é\u{9b}");
        assert_eq!(lines("a\n\tb\r"), "a\n\tb\\r");
        assert_eq!([shortened("ébcdéfgh", 6), shortened("ébcdéf", 6)], ["éb…fgh", "ébcdéf"]);
    }

    #[test]
    fn durations_are_short() {
        let shown = [0, 999, 1950, 59_999, 60_000, 125_000, 3_720_000, 90_000_000].map(duration);
        assert_eq!(shown, ["0ms", "999ms", "1.9s", "59s", "1m", "2m 5s", "1h 2m", "1d 1h"]);
    }
}
