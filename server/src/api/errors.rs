//! How failures reach clients. The code decides whether Bazel retries, uploads again or gives up.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use headroom_store::StoreError;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, PreconditionViolation, StatusExt};

/// Clients cap trailers near 8 KiB. Bazel asks which blobs are missing anyway.
const VIOLATIONS: usize = 32;

/// Returns the status with which a client is told of `error`.
pub fn store_status(error: StoreError) -> Status {
    match error {
        StoreError::Invalid(invalid) => invalid.into(),
        // Bazel uploads again only if there is no other kind of detail.
        StoreError::Missing(digests) => {
            let violations = (digests.iter().take(VIOLATIONS))
                .map(|digest| PreconditionViolation::new("MISSING", format!("blobs/{digest}"), ""));
            let details = ErrorDetails::with_precondition_failure(violations.collect::<Vec<_>>());
            let first = digests.first().map(ToString::to_string).unwrap_or_default();
            let message = format!(
                "the store lacks {} of the action's blobs, such as {first}; upload them",
                digests.len()
            );
            Status::with_error_details(Code::FailedPrecondition, message, details)
        }
        StoreError::Unavailable(_) | StoreError::NotLeader | StoreError::TooManyFiles => {
            Status::unavailable(error.to_string())
        }
        StoreError::Full(why) => Status::resource_exhausted(why),
        // Bazel takes it as an eviction, and makes the blob again.
        StoreError::Corrupt => Status::not_found(error.to_string()),
        StoreError::DiskFull(_) => Status::resource_exhausted(
            "the server's disk is full. Free some of it, or lower the server's --max-size",
        ),
        StoreError::Io(_) | StoreError::Database(_) | StoreError::Damaged(_) => {
            tracing::error!("{error}");
            Status::internal(error.to_string())
        }
    }
}

/// Lets a handler write `.or_status()?` after a call to the store. `From` cannot do this, since neither type is this
/// crate's.
pub trait OrStatus<T> {
    fn or_status(self) -> Result<T, Status>;
}

impl<T> OrStatus<T> for Result<T, StoreError> {
    fn or_status(self) -> Result<T, Status> {
        self.map_err(store_status)
    }
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Answers a request with `status`, in the request's own protocol.
pub async fn refuse(headers: &HeaderMap, unread: Body, status: Status) -> Response {
    if is_grpc(headers) {
        return status.into_http();
    }
    // A client that is cut off while it sends would report that, and not the answer.
    if !headers.contains_key(header::EXPECT) {
        let drain = unread.into_data_stream().take_while(|piece| std::future::ready(piece.is_ok())).count();
        _ = tokio::time::timeout(Duration::from_secs(2), drain).await;
    }
    let code = http_code(status.code());
    let mut response =
        (code, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{}\n", status.message()))
            .into_response();
    response.extensions_mut().insert(status.code());
    if code == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Headroom\""));
    }
    response
}

pub fn http_code(code: Code) -> StatusCode {
    match code {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Unimplemented => StatusCode::METHOD_NOT_ALLOWED,
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Aborted => StatusCode::REQUEST_TIMEOUT,
        Code::ResourceExhausted | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// The service that `path` is in. With the code that an answer begins with, it labels a metric, so both are from short lists.
pub fn label_answer(path: &str, response: &Response) -> (&'static str, &'static str) {
    const SERVICES: [&str; 7] = [
        "ActionCache",
        "Admin",
        "ByteStream",
        "Capabilities",
        "ContentAddressableStorage",
        "Execution",
        "Workers",
    ];
    const CODES: [&str; 17] = [
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    ];
    if !is_grpc(response.headers()) {
        return ("http", CODES[response.extensions().get().copied().unwrap_or(Code::Ok) as usize]);
    }
    let name = path.split('/').nth(1).and_then(|service| service.rsplit('.').next());
    let code =
        response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    (SERVICES.into_iter().find(|service| Some(*service) == name).unwrap_or("other"), CODES[code as usize])
}
