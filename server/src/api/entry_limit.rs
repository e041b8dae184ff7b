//! Refuses a gRPC message with too many entries before it is decoded.

use axum::{
    body::{Body, Bytes},
    extract::Request,
};
use futures::StreamExt;
use headroom_proto::{
    entries::{self, MessageType},
    limits::MAX_MESSAGE_BYTES,
};
use tonic::Status;

/// A message follows a byte that says whether it is compressed, and four that give its length.
const PREFIX_BYTES: usize = 5;

/// Makes the body of `request` fail at a message with too many entries.
pub fn limit_entries(request: Request) -> Request {
    // The messages of ByteStream, which carry most of the bytes, and of the Build Event Service have no repeated fields.
    if ["/google.bytestream.", "/google.devtools.build."]
        .iter()
        .any(|start| request.uri().path().starts_with(start))
    {
        return request;
    }
    let (uri, mut buffer) = (request.uri().clone(), MessageBuffer::default());
    let check = move |message: &[u8]| Ok(MessageType::of_request(uri.path()).check(message)?);
    request.map(|body| {
        let chunks = body.into_data_stream();
        Body::from_stream(chunks.map(move |chunk| {
            buffer.push(chunk.map_err(|error| Status::from_error(error.into_inner()))?, &check)
        }))
    })
}

/// A buffer that follows the message boundaries of a body, and holds each large message back until it is whole.
#[derive(Default)]
struct MessageBuffer {
    /// This many of the next bytes belong to a message that needs no check.
    unchecked_bytes: usize,
    buffered: Vec<u8>,
    /// This many bytes must be buffered before the message can be looked at again.
    needed_bytes: usize,
}

impl MessageBuffer {
    /// Takes the next chunk, and returns the bytes that may go on to the decoder.
    fn push(
        &mut self,
        mut chunk: Bytes,
        check: impl Fn(&[u8]) -> Result<(), Status>,
    ) -> Result<Bytes, Status> {
        if !self.buffered.is_empty() {
            self.buffered.extend_from_slice(&chunk);
            if self.buffered.len() < self.needed_bytes {
                return Ok(Bytes::new());
            }
            chunk = std::mem::take(&mut self.buffered).into();
        }
        let mut position = self.unchecked_bytes;
        while let Some(rest) = chunk.get(position..).filter(|rest| !rest.is_empty()) {
            let length = rest
                .first_chunk()
                .map(|[_, length @ ..]: &[u8; PREFIX_BYTES]| u32::from_be_bytes(*length) as usize);
            self.needed_bytes = PREFIX_BYTES + length.unwrap_or(0);
            // The decoder refuses a message over its limit by the length alone.
            if length.is_none_or(|length| entries::may_exceed(length) && length <= MAX_MESSAGE_BYTES) {
                let Some(message) = rest.get(PREFIX_BYTES..self.needed_bytes) else {
                    self.buffered = chunk.split_off(position).into();
                    break;
                };
                check(message)?;
            }
            position += self.needed_bytes;
        }
        self.unchecked_bytes = position - chunk.len();
        Ok(chunk)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn every_large_message_is_checked_whole_however_the_body_is_cut() {
        let lengths = [0, 600_000_u32, 7, 700_000, 3];
        let body: Vec<_> = lengths
            .iter()
            .flat_map(|length| [&[0][..], &length.to_be_bytes(), &vec![9; *length as usize]].concat())
            .collect();
        for size in [1, 3, 16_384, 600_007, body.len()] {
            let (mut buffer, mut passed, checked) =
                (MessageBuffer::default(), Vec::new(), RefCell::new(Vec::new()));
            let check = |message: &[u8]| {
                checked.borrow_mut().push(message.len());
                Ok(())
            };
            for chunk in body.chunks(size) {
                passed.extend(buffer.push(Bytes::copy_from_slice(chunk), check).unwrap());
            }
            assert!(passed == body, "in chunks of {size}");
            assert_eq!(checked.into_inner(), [600_000, 700_000]);
        }
    }
}
