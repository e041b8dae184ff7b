//! Sends the messages of a large ByteStream read without copying their data.
//!
//! tonic copies each message into a buffer of its own, which takes half of the server's time for such a read. A handler
//! cannot choose its reply's body, so [`reply`] attaches the body to an empty reply, and [`use_attached_body`] swaps it in.

use std::{convert::Infallible, sync::Arc};

use axum::{body::Body, http::HeaderMap};
use futures::{Stream, StreamExt, stream};
use headroom_proto::bytestream::ReadResponse;
use http_body_util::StreamBody;
use hyper::body::Frame;
use parking_lot::Mutex;
use prost::{
    bytes::Bytes,
    encoding::{WireType, encode_key, encode_varint},
};
use tonic::{Response, Status};

use super::ReplyStream;

/// A smaller read is quicker to copy than to send in more frames.
pub const MIN_BYTES: u64 = 64 << 10;
/// The number of the field `data` in [`ReadResponse`].
const DATA_FIELD: u32 = 10;

#[derive(Clone)]
struct AttachedBody(Arc<Mutex<Body>>);

/// Returns a reply that has one message for each of `pieces`, and ends with the first error among them.
pub fn reply(
    pieces: impl Stream<Item = Result<Vec<u8>, Status>> + Send + 'static,
) -> Response<ReplyStream<ReadResponse>> {
    let mut response = Response::new(stream::empty().boxed());
    let body = Body::new(StreamBody::new(frames(pieces).map(Ok::<_, Infallible>)));
    response.extensions_mut().insert(AttachedBody(Arc::new(Mutex::new(body))));
    response
}

/// Gives `response` the body that [`reply`] has attached to it, if there is one.
pub fn use_attached_body(mut response: axum::response::Response) -> axum::response::Response {
    if let Some(AttachedBody(body)) = response.extensions_mut().remove() {
        *response.body_mut() = std::mem::take(&mut *body.lock());
    }
    response
}

fn frames(
    pieces: impl Stream<Item = Result<Vec<u8>, Status>> + Send + 'static,
) -> impl Stream<Item = Frame<Bytes>> {
    let next = |pieces: Option<stream::BoxStream<'static, _>>| async {
        let mut pieces = pieces?;
        let status: Status = match pieces.next().await {
            Some(Ok(data)) => return Some((message_frames(data), Some(pieces))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        // If this fails, the client finds no status and takes the read to have failed.
        _ = status.add_header(&mut trailers);
        Some((vec![Frame::trailers(trailers)], None))
    };
    stream::unfold(Some(pieces.boxed()), next).flat_map(stream::iter)
}

/// Returns the frames of one gRPC message: all that comes before `data`, and then `data` itself.
fn message_frames(data: Vec<u8>) -> Vec<Frame<Bytes>> {
    let mut field = Vec::new();
    encode_key(DATA_FIELD, WireType::LengthDelimited, &mut field);
    encode_varint(data.len() as u64, &mut field);
    // The first byte says that gRPC has not compressed the message. A piece is far smaller than 4 GiB.
    let length = u32::try_from(field.len() + data.len()).unwrap_or(u32::MAX);
    vec![Frame::data([&[0][..], &length.to_be_bytes(), &field].concat().into()), Frame::data(data.into())]
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[tokio::test]
    async fn frames_hold_what_tonic_would_send_and_end_with_the_status() {
        for (last, code) in [(Ok(vec![2]), "0"), (Err(Status::not_found("lost")), "5")] {
            let pieces = [Ok(vec![1; 70_000]), last];
            let mut frames: Vec<_> = frames(stream::iter(pieces.clone())).collect().await;
            assert_eq!(frames.pop().unwrap().into_trailers().unwrap()["grpc-status"], code);
            let expected = pieces.into_iter().flatten().flat_map(|data| {
                let message = ReadResponse { data: data.into() }.encode_to_vec();
                [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), &message].concat()
            });
            assert!(frames.into_iter().flat_map(|frame| frame.into_data().unwrap()).eq(expected));
        }
    }
}
