//! The ByteStream service: blobs of any size, resumable and optionally compressed.

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use headroom_proto::{
    batch::BATCHED_BYTES,
    bytestream::{
        QueryWriteStatusRequest, QueryWriteStatusResponse, ReadRequest, ReadResponse, WriteRequest,
        WriteResponse, byte_stream_server::ByteStream,
    },
    invalid, quoted,
    resource::{BlobName, UploadName},
};
use headroom_store::{Reader, StoreError, Upload};
use headroom_support::blocking;
use prost::bytes::Bytes;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Reply, ReplyStream, caller_and_message,
    compression::{Compressor, Decompressor},
    uploads::{Claim, Uploads},
};
use crate::{
    auth::Permission,
    http::{OrStatus, store_status},
};

/// Less than this is compressed sooner than it is handed to another thread.
const QUICK_BYTES: usize = 16 * 1024;

#[tonic::async_trait]
impl ByteStream for Api {
    type ReadStream = ReplyStream<ReadResponse>;

    async fn read(&self, request: Request<ReadRequest>) -> Reply<Self::ReadStream> {
        let (caller, request) = caller_and_message(request)?;
        let BlobName { instance, digest, compressed } = BlobName::parse(&request.resource_name)?;
        self.authorize(&caller, Permission::ReadBlobs, &instance).await?;
        let limit = match u64::try_from(request.read_limit) {
            Ok(0) => u64::MAX,
            Ok(_) if compressed => return Err(invalid!("a compressed read cannot have a read_limit").into()),
            Ok(limit) => limit,
            Err(_) => return Err(invalid!("read_limit {} is negative", request.read_limit).into()),
        };
        let reader = self.store.reader(&instance, digest).await.or_status()?;
        let reader = reader.ok_or_else(|| Status::not_found(format!("the store has no blob {digest}")))?;
        let offset = (u64::try_from(request.read_offset).ok().filter(|offset| *offset <= digest.size))
            .ok_or_else(|| {
                Status::out_of_range(format!(
                    "read_offset {} lies outside blob {digest}",
                    request.read_offset
                ))
            })?;
        let left = (digest.size - offset).min(limit);
        let compressor = compressed.then(|| Compressor::new(left)).transpose()?;
        let chunks =
            stream::try_unfold(Download { reader, offset, left, compressor }, |mut download| async move {
                Ok(download.next().await?.map(|data| (ReadResponse { data: data.into() }, download)))
            });
        Ok(Response::new(chunks.boxed()))
    }

    async fn write(&self, request: Request<Streaming<WriteRequest>>) -> Reply<WriteResponse> {
        let (caller, mut messages) = caller_and_message(request)?;
        let first = self
            .uploads
            .unless_idle(messages.message())
            .await??
            .ok_or_else(|| invalid!("the write has no messages"))?;
        let name = UploadName::parse(&first.resource_name)?;
        let BlobName { instance, digest, compressed } = &name.blob;
        self.authorize(&caller, Permission::Upload, instance).await?;
        let start = u64::try_from(first.write_offset)
            .map_err(|_| invalid!("write_offset {} is negative", first.write_offset))?;
        // A small upload is read to its end even so, since answering early resets the stream.
        let may_skip = (digest.size > BATCHED_BYTES && !first.finish_write) || start > 0;
        if may_skip && self.store.contains(instance, *digest).await.or_status()? {
            return Ok(Response::new(WriteResponse {
                committed_size: if *compressed { -1 } else { digest.wire_size() },
            }));
        }

        // Bazel sends most blobs in one message, which leaves nothing to resume.
        if first.finish_write && start == 0 && !compressed && first.data.len() as u64 == digest.size {
            self.store.write_one(instance, *digest, first.data.into()).await.or_status()?;
            return Ok(committed(digest.wire_size(), messages));
        }

        let mut claim = self.uploads.claim(&name).await?;
        if start == 0 {
            *claim.upload = Some(self.store.upload(instance, *digest).or_status()?);
        }
        let received = claim.upload.as_ref().map_or(0, Upload::received);
        // Bazel retries on this code, and asks first how much is here.
        let overlap = received.checked_sub(start).ok_or_else(|| {
            Status::aborted(format!(
                "write_offset is {start}, but only {received} bytes of {digest} are here; resume from there"
            ))
        })?;
        let decompressor = compressed.then(|| Decompressor::new(digest.size)).transpose()?;
        let mut transfer =
            Transfer { claim, decompressor, overlap, offset: first.write_offset, size: digest.size };
        let committed_size = transfer.receive(first, &mut messages, &self.uploads).await?;
        Ok(committed(committed_size, messages))
    }

    /// Never NOT_FOUND, on which Bazel gives up.
    async fn query_write_status(
        &self,
        request: Request<QueryWriteStatusRequest>,
    ) -> Reply<QueryWriteStatusResponse> {
        let (caller, request) = caller_and_message(request)?;
        let name = UploadName::parse(&request.resource_name)?;
        self.authorize(&caller, Permission::Upload, &name.blob.instance).await?;
        let digest = name.blob.digest;
        let complete = self.store.contains(&name.blob.instance, digest).await.or_status()?;
        let size =
            if complete { digest.size } else { resume_offset(self.uploads.received(&name), digest.size) };
        Ok(Response::new(QueryWriteStatusResponse { committed_size: size.cast_signed(), complete }))
    }
}

/// To drop the stream before the client has closed its side would reset it.
fn committed(committed_size: i64, mut rest: Streaming<WriteRequest>) -> Response<WriteResponse> {
    if rest.message().now_or_never().is_none() {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), async move { rest.message().await }));
    }
    Response::new(WriteResponse { committed_size })
}

/// Short of the whole size, which Bazel would take to mean that the blob is stored.
fn resume_offset(received: u64, size: u64) -> u64 {
    received.min(size.saturating_sub(1))
}

struct Download {
    reader: Reader,
    offset: u64,
    left: u64,
    /// Taken once its frame is finished.
    compressor: Option<Compressor>,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Status> {
        while self.left > 0 || self.compressor.is_some() {
            let length = self.reader.next_length(self.offset, self.left);
            let data = self.reader.read_at(self.offset, length).await.or_status()?;
            self.offset += length as u64;
            self.left -= length as u64;
            let Some(mut compressor) = self.compressor.take() else { return Ok(Some(data)) };
            let last = self.left == 0;
            let push = move || compressor.push(&data, last).map(|packed| (packed, compressor));
            let (packed, compressor) = if length < QUICK_BYTES { push() } else { blocking(push).await? }?;
            self.compressor = (!last).then_some(compressor);
            if !packed.is_empty() {
                return Ok(Some(packed));
            }
        }
        Ok(None)
    }
}

/// One stream's part of an upload.
struct Transfer {
    claim: Claim,
    decompressor: Option<Decompressor>,
    /// How many of the bytes to come are here already.
    overlap: u64,
    /// What the next message's `write_offset` must be. In a compressed stream it starts at an
    /// uncompressed offset and then counts compressed bytes.
    offset: i64,
    size: u64,
}

impl Transfer {
    /// Returns the committed size.
    async fn receive(
        &mut self,
        first: WriteRequest,
        rest: &mut Streaming<WriteRequest>,
        uploads: &Uploads,
    ) -> Result<i64, Status> {
        let name = first.resource_name.clone();
        let mut next = Some(first);
        while let Some(message) = next {
            if !message.resource_name.is_empty() && message.resource_name != name {
                return Err(invalid!(
                    "the resource name changed within one write, to {}",
                    quoted(&message.resource_name)
                )
                .into());
            }
            if message.write_offset != self.offset {
                return Err(invalid!(
                    "write_offset is {}, but the data so far ends at {}",
                    message.write_offset,
                    self.offset
                )
                .into());
            }
            if let Err(error) = self.append(message.data).await {
                *self.claim.upload = None;
                return Err(store_status(error));
            }
            self.claim.publish();
            if let Some(upload) = self.claim.upload.take_if(|_| message.finish_write) {
                upload.commit().await.or_status()?;
                return Ok(self.offset);
            }
            next = tokio::select! {
                next = uploads.unless_idle(rest.message()) => next??,
                () = self.claim.superseded() => return Err(Status::aborted("a newer stream has taken this upload over")),
            };
        }
        Ok(self
            .claim
            .upload
            .as_ref()
            .map_or(0, |upload| resume_offset(upload.received(), self.size))
            .cast_signed())
    }

    async fn append(&mut self, data: Bytes) -> Result<(), StoreError> {
        self.offset += i64::try_from(data.len()).unwrap_or_default();
        let Some(upload) = self.claim.upload.as_mut() else { return Ok(()) };
        let Some(decompressor) = &mut self.decompressor else {
            return upload.append(data.slice_ref(past_overlap(&data, &mut self.overlap))).await;
        };
        let mut data = &*data;
        while let Some(piece) = decompressor.next(&mut data)? {
            upload.append(Bytes::copy_from_slice(past_overlap(piece, &mut self.overlap))).await?;
        }
        Ok(())
    }
}

fn past_overlap<'a>(data: &'a [u8], overlap: &mut u64) -> &'a [u8] {
    let skipped = usize::try_from(*overlap).unwrap_or(usize::MAX).min(data.len());
    *overlap -= skipped as u64;
    &data[skipped..]
}
