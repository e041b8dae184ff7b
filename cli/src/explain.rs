//! `headroom explain` says why an action waits, how it ended, or why it missed the cache.

use anyhow::Result;
use headroom_proto::{ByteSize, v1};
use headroom_support::{clock, text};

use crate::{
    client::Client,
    output::{print, print_json},
    terminal::{BOLD, ERROR_STYLE, SUCCESS_STYLE, WARNING_STYLE, styled},
};

/// A command that needs one action chooses it from this many.
const MAX_CANDIDATES: u32 = 20;

#[derive(clap::Args)]
pub struct Explain {
    /// An output's path, a source file, a target, or the start of a digest or of an invocation id
    #[arg(value_name = "WHAT", value_parser = parse_query)]
    query: String,
    /// How many actions to explain, if several outputs match
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=50))]
    limit: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Explain {
    pub async fn run(self) -> Result<()> {
        let request =
            v1::ExplainRequest { instance: self.client.instance(), query: self.query, limit: self.limit };
        let response = self.client.call(async |admin| admin.explain(request).await).await?;
        if self.json {
            return print_json(&response);
        }
        let base_url = self.client.connect.url().for_http();
        let more =
            (response.more > 0).then(|| format!("{} more match. Name one, or raise --limit.", response.more));
        print(
            response
                .actions
                .into_iter()
                .map(|found| render(found, &base_url))
                .chain(more)
                .collect::<Vec<_>>()
                .join("\n\n"),
        )
    }
}

/// Returns the record of the most relevant action that `query` names, and says so if there are others.
pub async fn find_action(client: &Client, query: String) -> Result<v1::ActionRecord> {
    let request = v1::ExplainRequest { instance: client.instance(), query, limit: MAX_CANDIDATES };
    let response = client.call(async |admin| admin.explain(request).await).await?;
    let found: Vec<_> = response.actions.into_iter().filter_map(|found| found.action).collect();
    let more = found.len().saturating_sub(1) as u64 + response.more;
    // The server puts failures first, but one from an earlier build may have been mended since.
    let latest =
        found.iter().max_by_key(|action| action.queued_at_ms).map(|action| action.invocations.clone());
    let is_current =
        |action: &v1::ActionRecord| action.ended_at_ms == 0 || Some(&action.invocations) == latest.as_ref();
    let action = found.into_iter().find(is_current).unwrap_or_default();
    if more > 0 {
        let name = text::one_line(&action.name);
        eprintln!("headroom: this is {name}, and {more} more match. `headroom explain` lists them");
    }
    Ok(action)
}

pub fn parse_query(query: &str) -> Result<String, &'static str> {
    if query.trim().is_empty() {
        Err("name an output, a source file, a target or a digest")
    } else {
        Ok(query.into())
    }
}

fn render(explanation: v1::Explanation, base_url: &str) -> String {
    let action = explanation.action.unwrap_or_default();
    let mut rows = Vec::new();
    if !action.pool.is_empty() {
        rows.push(("Estimate", format!("{}: {}", ByteSize(action.estimate_bytes), action.estimate_basis)));
    }
    let waits = action.waited_ms.iter().filter(|(_, ms)| **ms >= 500);
    let waits: Vec<_> =
        waits.map(|(cause, ms)| format!("{} for {}", text::duration(*ms), text::awaited(cause))).collect();
    rows.push(("Waited", waits.join(", ")));
    rows.extend(action.runs.iter().map(|run| ("Setback", run.note.clone())));
    rows.push(("Cache", explanation.cache_miss));
    rows.extend(explanation.changes.iter().map(|change| ("", describe_change(change))));
    rows.extend(explanation.more_changes.then(|| ("", "and more".into())));
    rows.extend([
        ("Target", action.target),
        ("Output", action.output),
        ("Pool", action.pool),
        ("Digest", action.digest),
    ]);
    rows.extend(action.invocations.into_iter().map(|invocation| ("Build", invocation)));
    rows.push(("Page", format!("{base_url}/action?id={}", action.id)));

    let colour = match action.state.as_str() {
        "failed" | "lost" => ERROR_STYLE,
        "queued" | "cancelled" => WARNING_STYLE,
        _ => SUCCESS_STYLE,
    };
    let now = clock::now_ms();
    let age = text::duration(now.saturating_sub(action.queued_at_ms));
    let mut lines = vec![format!(
        "{}: {}, asked for {age} ago",
        styled(BOLD, &action.name),
        styled(colour, &action.state)
    )];
    lines.extend(
        [&explanation.verdict, &action.diagnosis]
            .into_iter()
            .flat_map(|paragraph| paragraph.lines())
            .map(|line| format!("  {}", text::one_line(line))),
    );
    lines.extend(explanation.last_output.lines().map(|line| format!("  | {}", text::one_line(line))));
    lines.extend(
        rows.iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("  {name:10}{}", text::one_line(value))),
    );
    lines.join("\n")
}

fn describe_change(v1::Change { kind, name, before, after }: &v1::Change) -> String {
    let what = if name.is_empty() { kind.clone() } else { format!("{kind} {name}") };
    match (before, after) {
        (Some(before), Some(after)) => format!("{what} changed: {before} -> {after}"),
        (Some(before), None) => format!("{what} removed: {before}"),
        (None, after) => format!("{what} added: {}", after.as_deref().unwrap_or_default()),
    }
}
