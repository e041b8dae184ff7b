//! The page of one action, with its state, its runs, its output and its command.

use headroom_proto::{ByteSize, v1};
use headroom_support::{clock, text};
use maud::{Markup, html};

use super::{
    components::{
        action_link, ago, badge, build_link, key_figures, legend, link, number, path, prose, short_name, size,
    },
    layout::{self, Refresh},
    memory_chart::{Scale, length_ms},
    preview::{log_digest, preview},
    request::{PageRequest, PageResult},
};
use crate::invocations::{ActionDefinition, State, plain_text};

/// The page shows at most this many each of a command's arguments, variables, outputs and properties.
const MAX_ITEMS: usize = 2000;
const MAX_ITEM_CHARS: usize = 20_000;

pub async fn page(request: PageRequest) -> PageResult {
    let (id, mut record) = request.action().await?;
    let explanation = request.execution.explain_one(&request.caller, id, record.clone()).await?;
    let mut definition = ActionDefinition::of(&request.store, &record).await;
    if let Some(definition) = definition.as_mut().filter(|_| !request.caller.may_see_values(&record)) {
        definition.command.environment.values_mut().for_each(|value| *value = text::HIDDEN.into());
    }
    request.caller.redact_action(&mut record);
    let mut logs = Vec::new();
    for (title, stream) in [("Standard error", "stderr"), ("Standard output", "stdout")] {
        if let Some(digest) = log_digest(&record, stream) {
            let download = link("download", &[("id", &record.id), ("log", stream)]);
            logs.push((title, preview(&request, &record.instance, digest, &download).await?));
        }
    }
    let state = State::of(&record);
    if let Some([stdout, stderr]) = request.execution.read_live_logs(&record, None).await {
        for (title, end) in [("Standard error", stderr), ("Standard output", stdout)]
            .into_iter()
            .filter(|(_, end)| !end.is_empty())
        {
            // The box is laid out from its end, so that it shows the latest lines.
            logs.push((title, html! { pre.text.live { span { (plain_text(&end)) } } }));
        }
    }
    let title = short_name(&record.name);
    let body = html! {
        div.heading { h1.wrap { (path(title)) } (badge(state.name())) }
        p.dim.wrap { @if title == record.name { "Asked for " } @else { (path(&record.name)) " · asked for " } (ago(record.queued_at_ms)) }
        div #verdict .notice.bad[state == State::Failed] {
            p { (prose(&explanation.verdict)) }
            @if !record.diagnosis.is_empty() { p.diagnosis { (prose(&record.diagnosis)) } }
        }
        div { @if !record.pool.is_empty() { (runs_section(&record)) } }
        div { @for (title, preview) in logs { section.log id=(title.replace(' ', "-")) { h2 { (title) } (preview) } } }
        section #cache { h2 { "Why it missed the cache" } (cache_miss(&explanation)) }
        section { h2 { "Details" } (details(&record, definition.as_ref())) }
        section #command {
            h2 { "Command" }
            @if let Some(definition) = &definition { (command(definition)) } @else { p.empty { "It is no longer in the store." } }
        }
    };
    Ok(layout::page(
        &request.frame,
        "Actions",
        title,
        if state.is_in_progress() { Refresh::Often } else { Refresh::Never },
        &body,
    ))
}

/// Renders the action's key figures, and a memory chart for each run.
fn runs_section(record: &v1::ActionRecord) -> Markup {
    let end = if State::of(record).is_in_progress() { clock::now_ms() } else { record.ended_at_ms };
    let waited =
        end.saturating_sub(record.queued_at_ms).saturating_sub(record.runs.iter().map(length_ms).sum());
    let causes = record.waited_ms.iter().filter(|(_, ms)| **ms >= 500);
    let causes: Vec<_> =
        causes.map(|(cause, ms)| format!("{} for {}", text::duration(*ms), text::awaited(cause))).collect();
    let scale = Scale::of(&record.runs);
    html! {
        (key_figures(&[
            ("Peak", size(record.runs.iter().map(|run| run.peak_bytes).max().unwrap_or(0))),
            ("Estimate", size(record.estimate_bytes)),
            ("Ran", record.runs.last().map_or("–".into(), |run| text::duration(length_ms(run)))),
            ("Waited", text::duration(waited)),
            ("Runs", number(record.runs.len() as u64)),
        ]))
        section #runs {
            h2 { "Runs" }
            p {
                "The estimate of " (size(record.estimate_bytes)) " is " (prose(&record.estimate_basis)) "."
                @if !causes.is_empty() { " It waited " (causes.join(" and ")) "." }
            }
            @for (index, run) in record.runs.iter().enumerate() {
                div.run {
                    div.heading {
                        h3 { "Run " (index + 1) " on " (text::one_line(&run.worker)) }
                        (badge(if run.outcome == "finished" && State::of(record) == State::Failed { "failed" } else { &run.outcome }))
                        @if run.parked_at_ms > 0 { (badge("parked")) }
                        span.dim.last {
                            (text::duration(length_ms(run))) @if run.cpu_ms > 0 { " · " (text::duration(run.cpu_ms)) " of CPU" }
                            @if run.parked_ms > 0 { " · " (text::duration(run.parked_ms)) " parked" }
                            " · the worker had " (ByteSize(run.budget_bytes))
                        }
                    }
                    @if !run.note.is_empty() { p.wrap { (text::one_line(&run.note)) } }
                    (legend(&[("usage", "In use".into()), ("peak", format!("Peak {}", size(run.peak_bytes))), ("estimate", format!("Reserved {}", size(run.reserved_bytes)))]))
                    @if run.curve_ms.is_empty() { p.dim { "It has no curve, since workers report twice a second." } } @else { (scale.chart(run)) }
                }
            }
        }
    }
}

fn cache_miss(explanation: &v1::Explanation) -> Markup {
    let value = |value: &Option<String>| html! { @if let Some(value) = value { code { (text::one_line(value)) } } @else { span.dim { "absent" } } };
    html! {
        p {
            (explanation.cache_miss)
            @if !explanation.previous.is_empty() { " " a href=(action_link(&explanation.previous)) { "See that action" } }
        }
        @if !explanation.changes.is_empty() {
            table.changes {
                tr { th { "What" } th { "Before" } th { "Now" } }
                @for change in &explanation.changes {
                    tr { td { span.dim { (change.kind) } " " (path(&change.name)) } td { (value(&change.before)) } td { (value(&change.after)) } }
                }
            }
        }
        @if explanation.more_changes { p.dim { "More differs than is shown." } }
    }
}

fn details(record: &v1::ActionRecord, definition: Option<&ActionDefinition>) -> Markup {
    let search = |text: &str| html! { a href=(link("actions", &[("q", text)])) { (path(text)) } };
    html! {
        dl.details {
            @if !record.target.is_empty() { dt { "Target" } dd { (search(&record.target)) } }
            @if !record.output.is_empty() { dt { "Output" } dd { (search(&record.output)) } }
            @if !record.invocations.is_empty() {
                dt { "Build" }
                dd { @for build in &record.invocations { div { a href=(build_link(&record.instance, build)) { code { (build) } } } } }
            }
            @for (name, value) in [("Tool", &record.mnemonic), ("Pool", &record.pool), ("Instance", &record.instance), ("User", &record.user)] {
                @if !value.is_empty() { dt { (name) } dd { (text::one_line(value)) } }
            }
            @if let Some(definition) = definition {
                @let properties = definition.properties();
                dt { "Platform" }
                dd {
                    @if properties.is_empty() { span.dim { "No exec properties" } }
                    @for (name, value) in properties.iter().take(MAX_ITEMS) { span.fact { span.dim { (displayable(name)) } " " (displayable(value)) } }
                }
                dt { "Inputs" } dd { a href=(link("inputs", &[("id", &record.id)])) { "Browse its inputs" } }
            }
            dt { "Digest" } dd { code { (record.digest) } }
            dt { "Operation" } dd { code { (record.id) } }
        }
    }
}

fn command(ActionDefinition { command, .. }: &ActionDefinition) -> Markup {
    html! {
        pre.command {
            @for argument in command.arguments.iter().take(MAX_ITEMS) {
                // A line should not break within a flag.
                @if argument.contains([' ', '\n']) { (shell_quote(&displayable(argument))) } @else { span { (shell_quote(&displayable(argument))) } } " "
            }
        }
        @if command.arguments.len() > MAX_ITEMS { p.dim { "These are the first of " (number(command.arguments.len() as u64)) " arguments." } }
        @if !command.working_directory.is_empty() { p { "It runs in " code { (displayable(&command.working_directory)) } "." } }
        details {
            summary { "Variables (" (command.environment.len()) ")" }
            pre { @for (name, value) in command.environment.iter().take(MAX_ITEMS) { (displayable(name)) "=" (shell_quote(&displayable(value))) "\n" } }
        }
        details {
            summary { "Outputs (" (command.outputs.len()) ")" }
            pre { @for output in command.outputs.iter().take(MAX_ITEMS) { (displayable(&output.path)) "\n" } }
        }
    }
}

/// Shortens a user's text, and makes it printable.
fn displayable(text: &str) -> String {
    text::lines(&text::shortened(text, MAX_ITEM_CHARS)).into_owned()
}

/// Quotes `word` for a shell if it needs that, since people copy commands from the page.
fn shell_quote(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,+@%".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
