//! Turns each layer's errors into gRPC statuses and HTTP responses. The status code decides
//! whether Bazel retries, uploads again or gives up.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use headroom_store::StoreError;
use prost::Message;
use tonic::{Code, Status};

use crate::{
    assets::AssetError,
    auth::AuthError,
    execution::{ExecutionError, missing_blobs},
    images::ImageError,
};

/// Returns the status with which a client is told of `error`.
pub fn store_status(error: StoreError) -> Status {
    match error {
        StoreError::Invalid(invalid) => invalid.into(),
        StoreError::Missing(digests) => {
            let status = missing_blobs(&digests);
            Status::with_details(status.code.into(), &status.message, status.encode_to_vec().into())
        }
        StoreError::Unavailable(_) | StoreError::NotLeader | StoreError::TooManyFiles => {
            Status::unavailable(error.to_string())
        }
        StoreError::Full(why) => Status::resource_exhausted(why),
        // Bazel takes NOT_FOUND as an eviction, and makes the blob again.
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

impl From<AuthError> for Status {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::Unauthenticated(why) => Self::unauthenticated(why),
            AuthError::PermissionDenied(why) => Self::permission_denied(why),
            AuthError::SandboxRequired(why) | AuthError::NotOffered(why) => Self::failed_precondition(why),
            AuthError::Unavailable(why) => Self::unavailable(why),
            AuthError::NoSuchToken(why) => Self::not_found(why),
            AuthError::TooManyTokens(_) => Self::resource_exhausted(error.to_string()),
            AuthError::NoRandomness => Self::internal(error.to_string()),
            AuthError::Invalid(invalid) => invalid.into(),
            AuthError::Store(error) => store_status(error),
        }
    }
}

impl From<ExecutionError> for Status {
    fn from(error: ExecutionError) -> Self {
        match error {
            ExecutionError::Rejected(why) => Self::failed_precondition(why),
            ExecutionError::Denied(why) => Self::permission_denied(why),
            ExecutionError::NotFound(why) => Self::not_found(why),
            ExecutionError::LimitReached(why) => Self::resource_exhausted(why),
            ExecutionError::Image(error) => error.into(),
            ExecutionError::Stopping => Self::unavailable(error.to_string()),
            ExecutionError::Invalid(invalid) => invalid.into(),
            ExecutionError::Store(error) => store_status(error),
        }
    }
}

impl From<ImageError> for Status {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Refused(why) => Self::failed_precondition(why),
            ImageError::Unreachable(why) => Self::unavailable(why),
        }
    }
}

impl From<AssetError> for Status {
    fn from(error: AssetError) -> Self {
        match error {
            AssetError::Denied(why) => Self::permission_denied(why),
            AssetError::NotFound(why) => Self::not_found(why),
            AssetError::Unreachable(why) => Self::unavailable(why),
            AssetError::WrongChecksum(why) => Self::aborted(why),
            AssetError::LimitReached(why) => Self::resource_exhausted(why),
            AssetError::TimedOut(why) => Self::deadline_exceeded(why),
            AssetError::Invalid(invalid) => invalid.into(),
            AssetError::Store(error) => store_status(error),
        }
    }
}

/// Returns whether a request or a response with these headers is gRPC.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Answers a request with `status`, in the request's own protocol.
pub async fn refuse(headers: &HeaderMap, unread: Body, status: Status) -> Response {
    if is_grpc(headers) {
        return status.into_http();
    }
    // The rest of the body is read first, since a client that is cut off while it sends never sees the answer.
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

/// Returns the HTTP status that stands for a gRPC code.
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
