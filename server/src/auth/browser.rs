//! Keeps other sites' pages from using a browser to reach a server that trusts where a request comes from.

use std::net::IpAddr;

use axum::http::{header, request::Parts, uri::Authority};
use headroom_proto::quoted;

use super::AuthError;

/// Returns the host and port that the client believes it is talking to.
pub fn authority(request: &Parts) -> &str {
    let header = || request.headers.get(header::HOST)?.to_str().ok();
    request.uri.authority().map(Authority::as_str).or_else(header).unwrap_or_default()
}

/// Refuses a request that another site's page has made a browser send. Following a link is allowed.
pub fn check_origin(request: &Parts) -> Result<(), AuthError> {
    let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(authority(request)))
    };
    let is_embedded = header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site))
        && header("sec-fetch-dest") != Some("document");
    if is_embedded || header("origin").is_some_and(|origin| !is_own(origin)) {
        return Err(AuthError::PermissionDenied(
            "this server takes no requests from other sites' pages".into(),
        ));
    }
    Ok(())
}

/// Refuses a request unless it names the server by an IP address or by one of the `known` names. This stops DNS
/// rebinding, in which a page makes its own name resolve to this host and so counts as being of the same origin.
pub fn check_host(request: &Parts, known: &[String]) -> Result<(), AuthError> {
    let parsed = authority(request).parse::<Authority>().ok();
    let host = parsed.as_ref().map_or("", Authority::host).trim_matches(['[', ']']).trim_end_matches('.');
    if host.parse::<IpAddr>().is_ok() || known.iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    Err(AuthError::PermissionDenied(format!(
        "this server does not answer to the name {}. Use its address, or add the name to `hosts` in its config",
        quoted(host)
    )))
}
