//! The ByteStream service, which reads and writes blobs of any size. A transfer can be resumed, and can be compressed.

use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use headroom_proto::{
    Instance,
    batch::MAX_BATCHED_BLOB_BYTES,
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
    client_tool::ClientTool,
    compression::{Compressor, Decompressor},
    decode_metadata, large_reads, metadata_header,
    uploads::{Claim, Uploads},
};
use crate::{
    auth::Permission,
    http::{OrStatus, store_status},
};

/// A smaller piece is compressed on the async thread, since that takes less time than handing it to another.
const MAX_INLINE_COMPRESSION_BYTES: usize = 16 * 1024;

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
        let mut reader = self.store.reader(&instance, digest).await.or_status()?;
        // Clients read archives, and workers the layers of images, through an instance, which then needs no copy.
        if reader.is_none() && (caller.check_client().is_ok() || !caller.pools.is_empty()) {
            reader = self.store.reader(&Instance::archives(), digest).await.or_status()?;
        }
        let reader = reader.ok_or_else(|| Status::not_found(format!("the store has no blob {digest}")))?;
        let offset = (u64::try_from(request.read_offset).ok().filter(|offset| *offset <= digest.size))
            .ok_or_else(|| {
                Status::out_of_range(format!(
                    "read_offset {} lies outside blob {digest}",
                    request.read_offset
                ))
            })?;
        let remaining = (digest.size - offset).min(limit);
        let compressor = compressed.then(|| Compressor::new(remaining)).transpose()?;
        let pieces =
            stream::try_unfold(BlobRead { reader, offset, remaining, compressor }, |mut read| async move {
                Ok(read.next().await?.map(|data| (data, read)))
            });
        Ok(if remaining >= large_reads::MIN_BYTES {
            large_reads::reply(pieces)
        } else {
            Response::new(pieces.map_ok(|data| ReadResponse { data: data.into() }).boxed())
        })
    }

    async fn write(&self, request: Request<Streaming<WriteRequest>>) -> Reply<WriteResponse> {
        let header = metadata_header(&request);
        let (caller, mut messages) = caller_and_message(request)?;
        let first = self
            .uploads
            .with_idle_timeout(messages.message())
            .await??
            .ok_or_else(|| invalid!("the write has no messages"))?;
        let name = UploadName::parse(&first.resource_name)?;
        let BlobName { instance, digest, compressed } = &name.blob;
        self.authorize(&caller, Permission::Upload, instance).await?;
        let start = u64::try_from(first.write_offset)
            .map_err(|_| invalid!("write_offset {} is negative", first.write_offset))?;
        let counts_compressed =
            *compressed && !ClientTool::of(&decode_metadata(header)).expects_uncompressed_size();
        // An upload of a blob that the store has is answered early. A small one is read to its end all the same, since
        // answering early resets the stream.
        let may_skip = (digest.size > MAX_BATCHED_BLOB_BYTES && !first.finish_write) || start > 0;
        if may_skip && self.store.contains(instance, *digest).await.or_status()? {
            return Ok(Response::new(WriteResponse {
                committed_size: if counts_compressed { -1 } else { digest.wire_size() },
            }));
        }

        // Bazel sends most blobs in one message, which leaves nothing to resume.
        if first.finish_write && start == 0 && !compressed && first.data.len() as u64 == digest.size {
            self.store.write_one(instance, *digest, first.data.into()).await.or_status()?;
            return Ok(respond_committed(digest.wire_size(), messages));
        }

        let mut claim = self.uploads.claim(&name).await?;
        if start == 0 {
            *claim.upload = Some(self.store.upload(instance, *digest).or_status()?);
        }
        let received = claim.upload.as_ref().map_or(0, Upload::received);
        // Bazel retries on ABORTED, and first asks how much has arrived.
        let overlap = received.checked_sub(start).ok_or_else(|| {
            Status::aborted(format!(
                "write_offset is {start}, but only {received} bytes of {digest} are here; resume from there"
            ))
        })?;
        let decompressor = compressed.then(|| Decompressor::new(digest.size)).transpose()?;
        let mut write = BlobWrite {
            claim,
            decompressor,
            overlap,
            offset: first.write_offset,
            size: digest.size,
            counts_compressed,
        };
        let committed_size = write.receive(first, &mut messages, &self.uploads).await?;
        Ok(respond_committed(committed_size, messages))
    }

    /// Returns how much of an upload has arrived. The answer is never NOT_FOUND, on which Bazel gives up.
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

/// Returns the response to a write, and keeps `rest` open for up to a second. Dropping the stream before the client has
/// closed its side would reset it.
fn respond_committed(committed_size: i64, mut rest: Streaming<WriteRequest>) -> Response<WriteResponse> {
    if rest.message().now_or_never().is_none() {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), async move { rest.message().await }));
    }
    Response::new(WriteResponse { committed_size })
}

/// Returns the offset from which a client should resume. It stays short of the whole size, which Bazel would take to
/// mean that the blob is stored.
fn resume_offset(received: u64, size: u64) -> u64 {
    received.min(size.saturating_sub(1))
}

/// The state of one Read call.
struct BlobRead {
    reader: Reader,
    offset: u64,
    remaining: u64,
    /// The compressor of a compressed read. It is dropped once its frame is finished.
    compressor: Option<Compressor>,
}

impl BlobRead {
    /// Returns the data of the next message, or `None` at the end.
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Status> {
        while self.remaining > 0 || self.compressor.is_some() {
            let length = self.reader.next_length(self.offset, self.remaining);
            let data = self.reader.read_at(self.offset, length).await.or_status()?;
            self.offset += length as u64;
            self.remaining -= length as u64;
            let Some(mut compressor) = self.compressor.take() else { return Ok(Some(data)) };
            let last = self.remaining == 0;
            let push = move || compressor.push(&data, last).map(|compressed| (compressed, compressor));
            let (compressed, compressor) =
                if length < MAX_INLINE_COMPRESSION_BYTES { push() } else { blocking(push).await? }?;
            self.compressor = (!last).then_some(compressor);
            if !compressed.is_empty() {
                return Ok(Some(compressed));
            }
        }
        Ok(None)
    }
}

/// The state of one Write call. An upload that is resumed takes several calls.
struct BlobWrite {
    claim: Claim,
    decompressor: Option<Decompressor>,
    /// This many of the bytes to come have arrived already, in an earlier call.
    overlap: u64,
    /// The next message must have this `write_offset`. In a compressed stream it starts at an uncompressed offset, and
    /// then counts compressed bytes.
    offset: i64,
    size: u64,
    /// The client expects a finished upload's committed size to be its last offset, and not the blob's size.
    counts_compressed: bool,
}

impl BlobWrite {
    /// Appends the call's messages to the upload, and commits it at `finish_write`. Returns the committed size.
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
            self.claim.publish_progress();
            if let Some(upload) = self.claim.upload.take_if(|_| message.finish_write) {
                upload.commit().await.or_status()?;
                return Ok(if self.counts_compressed { self.offset } else { self.size.cast_signed() });
            }
            next = tokio::select! {
                next = uploads.with_idle_timeout(rest.message()) => next??,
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
            return upload.append(data.slice_ref(skip_overlap(&data, &mut self.overlap))).await;
        };
        let mut data = &*data;
        while let Some(piece) = decompressor.next(&mut data)? {
            upload.append(Bytes::copy_from_slice(skip_overlap(piece, &mut self.overlap))).await?;
        }
        Ok(())
    }
}

/// Returns `data` without its first `overlap` bytes, and subtracts those from `overlap`.
fn skip_overlap<'a>(data: &'a [u8], overlap: &mut u64) -> &'a [u8] {
    let skipped = usize::try_from(*overlap).unwrap_or(usize::MAX).min(data.len());
    *overlap -= skipped as u64;
    &data[skipped..]
}
