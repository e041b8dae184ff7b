//! The ContentAddressableStorage service, which finds, reads and writes batches of blobs, splits and splices
//! large ones, and lists trees.

use futures::{StreamExt, stream};
use headroom_proto::{
    ByteSize, Digest, DigestFunction, Invalid, chunking,
    compression::compress,
    entries,
    google::rpc,
    invalid, limits, quoted,
    reapi::{
        self, batch_read_blobs_response, batch_update_blobs_request, batch_update_blobs_response,
        chunking_function::Value as Chunking, compressor::Value as Compressor,
        content_addressable_storage_server::ContentAddressableStorage,
    },
    wire,
};
use headroom_store::{StoreError, TreeWalk};
use headroom_support::blocking;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, ReplyStream, caller_and_message, compression, metadata_of};
use crate::{auth::Permission, http::OrStatus};

/// A digest, a status and their framing add at most this much to one blob of a reply.
const ENTRY_OVERHEAD_BYTES: usize = 128;
const MAX_MISSING_BLOBS: usize = 50_000;
const MAX_PAGE_BYTES: usize = 1 << 20;
/// Bazel gives this as the id of the action when it uploads the files that its build events name.
const EVENT_FILES_ACTION_ID: &str = "bes-upload";

#[tonic::async_trait]
impl ContentAddressableStorage for Api {
    async fn find_missing_blobs(
        &self,
        request: Request<reapi::FindMissingBlobsRequest>,
    ) -> Reply<reapi::FindMissingBlobsResponse> {
        let must_upload_nothing = request.metadata().contains_key(wire::NO_EVENT_FILES_HEADER)
            && metadata_of(&request).action_id == EVENT_FILES_ACTION_ID;
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::ReadBlobs, &request.instance_name).await?;
        // Bazel has no flag that gives the digests of logs without uploading them, but it uploads only what is missing.
        if must_upload_nothing {
            return Ok(Response::new(reapi::FindMissingBlobsResponse::default()));
        }
        let function = DigestFunction::from_wire(request.digest_function)?;
        let digests = request.blob_digests.iter().map(|digest| function.parse(Some(digest), "blob_digests"));
        let missing =
            self.store.find_missing(&instance, digests.collect::<Result<_, _>>()?).await.or_status()?;
        if missing.len() > MAX_MISSING_BLOBS {
            return Err(invalid!(
                "the reply would list {} blobs, and be too large. Ask about at most {MAX_MISSING_BLOBS} at once",
                missing.len()
            )
            .into());
        }
        Ok(Response::new(reapi::FindMissingBlobsResponse {
            missing_blob_digests: missing.iter().map(Digest::to_wire).collect(),
        }))
    }

    async fn batch_update_blobs(
        &self,
        request: Request<reapi::BatchUpdateBlobsRequest>,
    ) -> Reply<reapi::BatchUpdateBlobsResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Upload, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let max_blobs = limits::MAX_REPLY_BYTES / ENTRY_OVERHEAD_BYTES;
        if request.requests.len() > max_blobs {
            return Err(invalid!(
                "the reply to a batch of {} blobs would be too large. Send at most {max_blobs}",
                request.requests.len()
            )
            .into());
        }
        let digests: Vec<_> = request.requests.iter().map(|blob| blob.digest.clone()).collect();
        let is_compressed =
            request.requests.iter().any(|blob| blob.compressor != i32::from(Compressor::Identity));
        let decode_all = move || {
            let mut remaining_bytes = 4 * limits::MAX_MESSAGE_BYTES as u64;
            request
                .requests
                .into_iter()
                .map(|blob| decode_blob(function, blob, &mut remaining_bytes))
                .collect::<Vec<_>>()
        };
        let decoded = if is_compressed { blocking(decode_all).await? } else { decode_all() };
        let mut valid = Vec::new();
        let checked: Vec<_> = decoded.into_iter().map(|blob| blob.map(|blob| valid.push(blob))).collect();
        let mut written = self.store.write(&instance, valid).await.or_status()?.into_iter();
        let responses = digests.into_iter().zip(checked).map(|(digest, checked)| {
            let outcome = checked.map_err(StoreError::from).and_then(|()| written.next().unwrap_or(Ok(())));
            batch_update_blobs_response::Response {
                digest,
                status: Some(embedded_status(outcome.or_status())),
            }
        });
        Ok(Response::new(reapi::BatchUpdateBlobsResponse { responses: responses.collect() }))
    }

    async fn batch_read_blobs(
        &self,
        request: Request<reapi::BatchReadBlobsRequest>,
    ) -> Reply<reapi::BatchReadBlobsResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::ReadBlobs, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let parsed: Vec<_> =
            request.digests.iter().map(|digest| function.parse(Some(digest), "digest")).collect();
        let total: ByteSize = parsed.iter().flatten().map(|digest| ByteSize(digest.size)).sum();
        if total + ByteSize((parsed.len() * ENTRY_OVERHEAD_BYTES) as u64)
            > ByteSize(limits::MAX_REPLY_BYTES as u64)
        {
            return Err(invalid!(
                "{} blobs of {total} in all do not fit one reply. Keep a batch within {}, and use ByteStream for larger blobs",
                parsed.len(),
                ByteSize(limits::MAX_BATCH_BYTES as u64)
            )
            .into());
        }
        let mut found = self
            .store
            .read(&instance, parsed.iter().flatten().copied().collect())
            .await
            .or_status()?
            .into_iter();
        let zstd = request.acceptable_compressors.contains(&Compressor::Zstd.into());
        let respond = move |(digest, parsed): (reapi::Digest, Result<Digest, Invalid>)| {
            let mut blob = batch_read_blobs_response::Response { digest: Some(digest), ..Default::default() };
            let data = parsed
                .map_err(Status::from)
                .and_then(|_| found.next().flatten().ok_or_else(|| Status::not_found("no such blob")));
            let outcome = data.map(|data| match zstd.then(|| compress(&data)).flatten() {
                Some(compressed) => (blob.data, blob.compressor) = (compressed, Compressor::Zstd.into()),
                None => blob.data = data,
            });
            blob.status = Some(embedded_status(outcome));
            blob
        };
        let responses = request.digests.into_iter().zip(parsed).map(respond);
        let responses = if zstd { blocking(|| responses.collect()).await? } else { responses.collect() };
        Ok(Response::new(reapi::BatchReadBlobsResponse { responses }))
    }

    type GetTreeStream = ReplyStream<reapi::GetTreeResponse>;

    async fn get_tree(&self, request: Request<reapi::GetTreeRequest>) -> Reply<Self::GetTreeStream> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::ReadBlobs, &request.instance_name).await?;
        let root = DigestFunction::from_wire(request.digest_function)?
            .parse(request.root_digest.as_ref(), "root_digest")?;
        let page_size = match usize::try_from(request.page_size) {
            Ok(0) => usize::MAX,
            Ok(size) => size,
            Err(_) => return Err(invalid!("page_size {} is negative", request.page_size).into()),
        };
        // A token is the number of directories that come before its page.
        let position: u64 = match request.page_token.as_str() {
            "" => 0,
            token => token
                .parse()
                .map_err(|_| invalid!("page_token {} did not come from this server", quoted(token)))?,
        };
        let mut walk = match self.store.walk_tree(&instance, root).await {
            Err(StoreError::Missing(_)) => {
                return Err(Status::not_found(format!("the store has no directory {root}")));
            }
            walk => walk.or_status()?,
        };
        let mut lookahead = walk.next().await.or_status()?;
        for _ in 0..position {
            if lookahead.is_none() {
                break;
            }
            lookahead = walk.next().await.or_status()?;
        }
        let pages = stream::try_unfold(
            Some(TreePager { walk, lookahead, position, page_size }),
            |pager| async move {
                let Some(mut pager) = pager else { return Ok(None) };
                let page = pager.next_page().await?;
                Ok(Some((page, pager.lookahead.is_some().then_some(pager))))
            },
        );
        Ok(Response::new(pages.boxed()))
    }

    async fn split_blob(&self, request: Request<reapi::SplitBlobRequest>) -> Reply<reapi::SplitBlobResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::ReadBlobs, &request.instance_name).await?;
        let digest = DigestFunction::from_wire(request.digest_function)?
            .parse(request.blob_digest.as_ref(), "blob_digest")?;
        let chunks = if digest.size <= chunking::MAX_CHUNK_BYTES {
            self.store.contains(&instance, digest).await.or_status()?.then(|| vec![digest])
        } else {
            self.store.split(&instance, digest).await.or_status()?
        };
        // On this code, a client reads the blob whole.
        let chunks =
            chunks.ok_or_else(|| Status::not_found(format!("the store has no chunks of blob {digest}")))?;
        Ok(Response::new(reapi::SplitBlobResponse {
            chunk_digests: chunks.iter().map(Digest::to_wire).collect(),
            chunking_function: Chunking::FastCdc2020.into(),
        }))
    }

    async fn splice_blob(
        &self,
        request: Request<reapi::SpliceBlobRequest>,
    ) -> Reply<reapi::SpliceBlobResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Upload, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let digest = function.parse(request.blob_digest.as_ref(), "blob_digest")?;
        let chunks = request.chunk_digests.iter().map(|chunk| function.parse(Some(chunk), "chunk_digests"));
        // A client that names no function has used the only one that the capabilities offer.
        let claims_fastcdc =
            [Chunking::Unknown.into(), Chunking::FastCdc2020.into()].contains(&request.chunking_function);
        match self
            .store
            .splice(&instance, digest, &chunks.collect::<Result<Vec<_>, _>>()?, claims_fastcdc)
            .await
        {
            Err(StoreError::Missing(missing)) => Err(Status::not_found(format!(
                "the store lacks {} of the chunks of {digest}. Upload them again",
                missing.len()
            ))),
            spliced => spliced
                .or_status()
                .map(|()| Response::new(reapi::SpliceBlobResponse { blob_digest: request.blob_digest })),
        }
    }

    type GetChunkMappingStream = ReplyStream<reapi::GetChunkMappingResponse>;

    async fn get_chunk_mapping(
        &self,
        _: Request<reapi::GetChunkMappingRequest>,
    ) -> Reply<Self::GetChunkMappingStream> {
        Err(streams_unimplemented())
    }

    async fn register_chunk_mapping(
        &self,
        _: Request<Streaming<reapi::RegisterChunkMappingRequest>>,
    ) -> Reply<reapi::RegisterChunkMappingResponse> {
        Err(streams_unimplemented())
    }
}

/// The state of one `GetTree` call.
struct TreePager {
    walk: TreeWalk,
    /// The encoded directory at `position`. Reading one directory ahead tells whether a page is the last.
    lookahead: Option<Vec<u8>>,
    position: u64,
    page_size: usize,
}

impl TreePager {
    async fn next_page(&mut self) -> Result<reapi::GetTreeResponse, Status> {
        let (mut directories, mut bytes) = (Vec::new(), 0);
        while directories.len() < self.page_size
            && let Some(encoded) =
                self.lookahead.take_if(|next| bytes == 0 || bytes + next.len() <= MAX_PAGE_BYTES)
        {
            bytes += encoded.len() + 8;
            entries::check("Directory", &encoded)?;
            directories
                .push(reapi::Directory::decode(encoded.as_slice()).map_err(StoreError::from).or_status()?);
            self.position += 1;
            self.lookahead = self.walk.next().await.or_status()?;
        }
        let next_page_token = self.lookahead.as_ref().map(|_| self.position.to_string()).unwrap_or_default();
        Ok(reapi::GetTreeResponse { directories, next_page_token })
    }
}

/// Parses a blob's digest, and decompresses its data if need be. The batch's compressed blobs may still expand to
/// `remaining_bytes` in all.
fn decode_blob(
    function: DigestFunction,
    blob: batch_update_blobs_request::Request,
    remaining_bytes: &mut u64,
) -> Result<(Digest, Vec<u8>), Invalid> {
    let digest = function.parse(blob.digest.as_ref(), "digest")?;
    match Compressor::try_from(blob.compressor) {
        Ok(Compressor::Identity) => Ok((digest, blob.data)),
        Ok(Compressor::Zstd) => {
            *remaining_bytes = remaining_bytes
                .checked_sub(digest.size)
                .ok_or_else(|| invalid!("the batch expands too far; use ByteStream for {digest}"))?;
            Ok((digest, compression::decompress(digest, &blob.data)?))
        }
        _ => Err(invalid!("compressor {} is not supported; use ZSTD or none", blob.compressor)),
    }
}

fn embedded_status(outcome: Result<(), Status>) -> rpc::Status {
    outcome.err().as_ref().map(wire::embedded_status).unwrap_or_default()
}

fn streams_unimplemented() -> Status {
    Status::unimplemented(
        "this call is from a later version of the API than the capabilities give. Use SplitBlob or SpliceBlob",
    )
}
