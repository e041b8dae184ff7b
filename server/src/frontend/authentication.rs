//! The layer that authenticates each request, and puts the caller's [`Grant`] in the request's extensions.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::request::Parts,
    middleware::Next,
    response::Response,
};
use tonic::Status;

use crate::{
    auth::{Grant, Peer},
    cluster::{self, Cluster},
    http::refuse,
    services,
};

/// Says which requests the server accepts without TLS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plaintext {
    Allowed,
    /// A server that chose TLS by itself keeps loopback open, so that its owner's commands need no address.
    OnLoopback,
    Refused,
}

/// Refuses a request unless its sender is known. A health check or a login passes with no grant.
pub async fn authenticate(
    State((cluster, plaintext)): State<(Arc<Cluster>, Plaintext)>,
    request: Request,
    next: Next,
) -> Response {
    if services::is_health_check(request.uri().path()) {
        return next.run(request).await;
    }
    let (mut head, body) = request.into_parts();
    match grant_of(&cluster, plaintext, &head).await {
        Ok(grant) => {
            grant.map(|grant| head.extensions.insert(grant));
            next.run(Request::from_parts(head, body)).await
        }
        Err(status) => refuse(&head.headers, body, status).await,
    }
}

async fn grant_of(
    cluster: &Cluster,
    plaintext: Plaintext,
    request: &Parts,
) -> Result<Option<Arc<Grant>>, Status> {
    let peer: &Arc<Peer> =
        request.extensions.get().ok_or_else(|| Status::internal("the request has no connection"))?;
    let may_skip_tls = match plaintext {
        Plaintext::Allowed => true,
        Plaintext::OnLoopback => peer.is_on_loopback(),
        Plaintext::Refused => false,
    };
    if !peer.is_encrypted && !may_skip_tls {
        return Err(Status::unauthenticated(
            "this server uses TLS. Write its address with grpcs:// or https://",
        ));
    }
    let authenticator = &cluster.dependencies.authenticator;
    let grant = if cluster::is_forwarded(&request.headers) {
        cluster.check_peer_secret(&request.headers).await?;
        authenticator.authenticate_forwarded(request).await?
    } else if services::is_login(request.uri.path()) {
        authenticator.admit(peer, request)?;
        return Ok(None);
    } else {
        authenticator.authenticate(peer, request).await?
    };
    if grant.token.is_some() && cluster.is_leader() {
        authenticator.renew(&grant).await;
    }
    Ok(Some(grant))
}
