//! The layer that counts requests, by their service and by the code with which their responses begin.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use tonic::Code;

use crate::{cluster, http::is_grpc, metrics::Metrics, services::Service};

/// Counts a request. Both labels come from short lists, so that no client can add a time series.
pub async fn count_request(State(metrics): State<Arc<Metrics>>, request: Request, next: Next) -> Response {
    let (service, is_forwarded) =
        (Service::of(request.uri().path()), cluster::is_forwarded(request.headers()));
    let response = next.run(request).await;
    // The server that forwarded a request has counted it already.
    if !is_forwarded {
        let headers = response.headers();
        let (service, code) = if is_grpc(headers) {
            let code = headers.get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()));
            (service.map_or("other", Service::label), code)
        } else {
            ("http", response.extensions().get().copied())
        };
        metrics.count_request(service, code_name(code.unwrap_or(Code::Ok)));
    }
    response
}

/// Returns the name that the gRPC specification gives to `code`.
fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}
