//! How failures reach clients. The code decides whether Bazel retries, uploads again or gives up.

use std::{io, time::Duration};

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use rustix::io::Errno;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, PreconditionViolation, StatusExt};

use crate::store::StoreError;

/// Clients cap trailers near 8 KiB. Bazel asks which blobs are missing anyway.
const VIOLATIONS: usize = 32;

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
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
                Self::with_error_details(Code::FailedPrecondition, message, details)
            }
            StoreError::Unavailable(_) | StoreError::Deposed => Self::unavailable(error.to_string()),
            StoreError::Full(why) => Self::resource_exhausted(why),
            // Bazel takes it as an eviction, and makes the blob again.
            StoreError::Corrupt => Self::not_found(error.to_string()),
            error if error.is_for_lack_of_room() => Self::resource_exhausted(
                "the server's disk is full. Free some of it, or lower the server's --max-size",
            ),
            error
                if error.is_caused_by(&[Errno::MFILE, Errno::NFILE])
                    || matches!(error, StoreError::TooManyFiles) =>
            {
                Self::unavailable(StoreError::TooManyFiles.to_string())
            }
            error => {
                tracing::error!("{error}");
                Self::internal(error.to_string())
            }
        }
    }
}

impl StoreError {
    pub fn is_for_lack_of_room(&self) -> bool {
        self.is_caused_by(&[Errno::NOSPC, Errno::DQUOT])
    }

    /// RocksDB gives the system's words for an error, and not its number.
    fn is_caused_by(&self, codes: &[Errno]) -> bool {
        let text = self.to_string();
        codes.iter().any(|code| {
            io::Error::from(*code).to_string().split(" (").next().is_some_and(|words| text.contains(words))
        })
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
