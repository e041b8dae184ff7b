//! The layer that forwards to the leader what only the leader can answer. Only servers with a shared store have it.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};

use crate::{
    cluster::{self, Cluster, Leader},
    http::{is_grpc, refuse},
    services,
};

/// Has a request answered by this server or by the leader. No request is forwarded twice.
pub async fn forward_to_leader(
    State(cluster): State<Arc<Cluster>>,
    request: Request,
    next: Next,
) -> Response {
    let (path, is_forwarded) = (request.uri().path(), cluster::is_forwarded(request.headers()));
    if is_forwarded && path == cluster::PEER_RPC_PATH {
        return cluster.serve_peer_rpc(request.into_body()).await;
    }
    if !services::is_leader_only(path) {
        return next.run(request).await;
    }
    match cluster.leader().await {
        Ok(Leader::Remote(leader)) if !is_forwarded => {
            let headers = request.headers().clone();
            match cluster.forward(leader, request, is_grpc(&headers)).await {
                Ok(response) => response,
                Err(status) => refuse(&headers, Body::empty(), status).await,
            }
        }
        Ok(_) => next.run(request).await,
        Err(status) => {
            let (head, body) = request.into_parts();
            refuse(&head.headers, body, status).await
        }
    }
}
