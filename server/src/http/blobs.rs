//! Sends a user's bytes as an HTTP response.

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use headroom_store::{Reader, StoreError};
use tonic::Status;

use super::errors::OrStatus;

/// Streams a blob. Its first block is read before the response begins, so that damage there is reported as a miss.
/// Damage further on cuts the response short.
pub async fn send_blob(reader: Reader) -> Result<Response, Status> {
    let (size, length) = (reader.size(), reader.next_length(0, u64::MAX));
    let first = reader.read_at(0, length).await.or_status()?;
    let rest = stream::try_unfold((reader, length as u64), |(reader, offset)| async move {
        let length = reader.next_length(offset, u64::MAX);
        if length == 0 {
            return Ok::<_, StoreError>(None);
        }
        Ok(Some((reader.read_at(offset, length).await?, (reader, offset + length as u64))))
    });
    Ok(download(size, Body::from_stream(stream::iter([Ok(first)]).chain(rest))))
}

/// Makes a response of a user's bytes, with headers that keep a browser from showing them as this server's page.
pub fn download(size: u64, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    (headers, [(header::CONTENT_LENGTH, size)], body).into_response()
}
