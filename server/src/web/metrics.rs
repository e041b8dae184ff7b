//! Serves `/metrics`, for Prometheus.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::header,
    response::{IntoResponse, Response},
};
use tonic::Status;

use crate::{auth::Grant, cluster::Cluster, http};

/// Returns this server's metrics, which name no instance, user or worker. Only the leader's describe the whole farm.
pub async fn serve(cluster: Arc<Cluster>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let caller: Arc<Grant> = head.extensions.remove().unwrap_or_default();
    let render = async {
        caller.check_client()?;
        let status = match cluster.execution() {
            Ok(execution) => Some(execution.status(|_| true).await?),
            Err(_) => None,
        };
        cluster
            .dependencies
            .metrics
            .render(status.as_ref())
            .map_err(|error| Status::internal(error.to_string()))
    };
    match render.await {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(status) => http::refuse(&head.headers, body, status).await,
    }
}
