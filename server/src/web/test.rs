//! The page of one test in one build, with its attempts, their logs and their test.xml.

use headroom_proto::DigestFunction;
use headroom_support::text;
use maud::html;
use tonic::Status;

use super::{
    build_summary::short_id,
    components::{badge, build_link, link, path},
    layout::{self, Refresh},
    preview::preview,
    request::{PageRequest, PageResult},
};
use crate::http::{self, OrStatus};

/// Shows the log of the attempt whose place in the list is the parameter `attempt`, or else of the first that did not
/// pass. With the parameter `path`, sends that attempt's test.log or test.xml instead.
pub async fn page(request: PageRequest) -> PageResult {
    let (label, absent) = (request.parameter("target"), || {
        Status::not_found("there is no record of that test. It may have aged out")
    });
    let build = request.build()?.ok_or_else(absent)?;
    let report = request.execution.invocations().report(&build).await.or_status()?.ok_or_else(absent)?;
    let test = report.tests.get(label).ok_or_else(absent)?;
    let first_unpassed = test.attempts.iter().position(|attempt| attempt.status != "passed");
    let shown = request.parameter("attempt").parse().ok().or(first_unpassed).unwrap_or(0);
    let digest_of = |name: &str| {
        let attempt = test.attempts.get(shown)?;
        let digest = if name == "test.xml" { &attempt.xml_digest } else { &attempt.log_digest };
        DigestFunction::from_wire(attempt.digest_function).ok()?.parse_text(digest)
    };
    if let name @ ("test.log" | "test.xml") = request.parameter("path") {
        let reader = request
            .store
            .reader(&build.instance.parse()?, digest_of(name).ok_or_else(absent)?)
            .await
            .or_status()?;
        return http::send_blob(
            reader.ok_or_else(|| Status::not_found("that file stayed on the client, or has been evicted"))?,
        )
        .await;
    }
    let link_to = |index: usize, file: &str| {
        link(
            "test",
            &[
                ("id", &build.invocation),
                ("instance", &build.instance),
                ("target", label),
                ("attempt", &index.to_string()),
                ("path", file),
            ],
        )
    };
    let log = match digest_of("test.log") {
        Some(digest) if request.store.contains(&build.instance.parse()?, digest).await.or_status()? => {
            preview(&request, &build.instance, digest, &link_to(shown, "test.log")).await?
        }
        _ => {
            html! { p.empty { "The farm does not have this log. The test ran on the client, or the log has been evicted." } }
        }
    };
    let body = html! {
        div.heading { h1.wrap { (path(label)) } @if !test.status.is_empty() { (badge(&test.status)) } }
        p.dim { "In build " a href=(build_link(&build.instance, &build.invocation)) { code { (short_id(&build)) } } }
        section #attempts {
            table {
                tr { th.wide { "Attempt" } th { "Status" } th.optional { "Ran" } th.number { "Took" } th {} }
                @for (index, attempt) in test.attempts.iter().enumerate() {
                    tr {
                        td.wide {
                            a href=(link_to(index, "")) aria-current=[(index == shown).then_some("true")] {
                                "Attempt " (attempt.attempt)
                                @if test.attempts.iter().any(|other| other.shard > 1) { " of shard " (attempt.shard) }
                                @if test.attempts.iter().any(|other| other.run > 1) { " in run " (attempt.run) }
                            }
                        }
                        td { (badge(&attempt.status)) }
                        td.optional { (attempt.strategy) }
                        td.number { (text::duration(attempt.duration_ms)) }
                        td { @if !attempt.xml_digest.is_empty() { a href=(link_to(index, "test.xml")) download="test.xml" { "test.xml" } } }
                    }
                }
            }
        }
        section #log .log { h2 { "Log" } (log) }
    };
    Ok(layout::page(
        &request.frame,
        "Builds",
        label,
        if test.status.is_empty() { Refresh::Seldom } else { Refresh::Never },
        &body,
    ))
}
