//! Keeping web pages away from a server that trusts where a request comes from.

use std::net::IpAddr;

use axum::http::{header, request::Parts, uri::Authority};
use headroom_proto::quoted;
use tonic::Status;

/// The host and port that the client believes it is talking to.
fn authority(request: &Parts) -> &str {
    let header = || request.headers.get(header::HOST)?.to_str().ok();
    request.uri.authority().map(Authority::as_str).or_else(header).unwrap_or_default()
}

/// Refuses what a page from another site has a browser send, but for following a link.
pub fn check_origin(request: &Parts) -> Result<(), Status> {
    let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(authority(request)))
    };
    let is_embedded = header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site))
        && header("sec-fetch-dest") != Some("document");
    if is_embedded || header("origin").is_some_and(|origin| !is_own(origin)) {
        return Err(Status::permission_denied("this server takes no requests from other sites' pages"));
    }
    Ok(())
}

/// A page can have its own name resolve to this host, and is then of the same origin. It cannot
/// be served from an address, or from one of the `known` names.
pub fn check_host(request: &Parts, known: &[String]) -> Result<(), Status> {
    let parsed = authority(request).parse::<Authority>().ok();
    let host = parsed.as_ref().map_or("", Authority::host).trim_matches(['[', ']']).trim_end_matches('.');
    if host.parse::<IpAddr>().is_ok() || known.iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    Err(Status::permission_denied(format!(
        "this server does not answer to the name {}. Use its address, or add the name to `hosts` in its config",
        quoted(host)
    )))
}
