//! How failures reach clients. The code decides whether Bazel retries, uploads again or gives up.

use axum::{
    http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use headroom_proto::quoted;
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
            StoreError::Full(why) => Self::resource_exhausted(why),
            StoreError::Io(error) if error.kind() == std::io::ErrorKind::StorageFull => {
                Self::resource_exhausted(
                    "the server's disk is full. Free some of it, or lower the server's --max-size",
                )
            }
            error => {
                tracing::error!("{error}");
                Self::internal(error.to_string())
            }
        }
    }
}

pub async fn unknown_route(uri: Uri, headers: HeaderMap) -> Response {
    if headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return Status::unimplemented(format!("Headroom does not offer {}", quoted(uri.path()))).into_http();
    }
    (StatusCode::NOT_FOUND, "There is no such page. Give Bazel this address as grpc://HOST:PORT.\n")
        .into_response()
}
