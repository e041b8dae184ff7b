//! Reads and writes blobs in a server's content-addressable store (CAS). Every blob that is read is checked against
//! its digest.

mod chunks;

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use futures::{Stream, StreamExt, stream};
use headroom_proto::{
    Digest, DigestFunction, Instance,
    batch::{MAX_BATCHED_BLOB_BYTES, batches},
    bytestream::{ReadRequest, WriteRequest, byte_stream_client::ByteStreamClient},
    chunking::{self, MAX_CHUNK_BYTES},
    compression, limits,
    reapi::{
        self, compressor::Value as Compressor,
        content_addressable_storage_client::ContentAddressableStorageClient,
    },
    resource::BlobName,
};
use headroom_support::blocking;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::{Code, Status};

use crate::connect::{Connection, describe};

/// The number of digests in one `FindMissingBlobs` call.
const FIND_MISSING_BATCH_SIZE: usize = 10_000;
/// A batch of fewer bytes is not worth compressing.
const MIN_COMPRESSED_BATCH_BYTES: u64 = 16 << 10;

/// The error of a call to the CAS.
#[derive(Debug, thiserror::Error)]
pub enum CasError {
    /// The server lacks these blobs, or sent wrong bytes for them.
    #[error("{} blobs are missing from the store", .0.len())]
    Missing(Vec<Digest>),
    /// The gRPC call failed.
    #[error("{}", describe(.0))]
    Rpc(#[from] Status),
    /// A local file or sink could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A client for the blobs of one instance, under one digest function.
#[derive(Clone)]
pub struct Cas {
    connection: Connection,
    instance: Instance,
    function: DigestFunction,
    saves_bandwidth: bool,
}

impl Cas {
    /// Makes a client that calls the server over `connection`.
    pub fn new(connection: Connection, instance: Instance, function: DigestFunction) -> Self {
        Self { connection, instance, function, saves_bandwidth: false }
    }

    /// Chooses whether to compress batches, and to move large files as chunks. The server must offer both.
    #[must_use]
    pub fn saving_bandwidth(self, saves_bandwidth: bool) -> Self {
        Self { saves_bandwidth, ..self }
    }

    /// Returns the digest function that this client uses.
    pub fn function(&self) -> DigestFunction {
        self.function
    }

    /// Returns the digests among `digests` that the server lacks.
    pub async fn find_missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, CasError> {
        let mut missing = Vec::new();
        for chunk in digests.chunks(FIND_MISSING_BATCH_SIZE) {
            let request = reapi::FindMissingBlobsRequest {
                instance_name: self.instance.as_str().into(),
                blob_digests: chunk.iter().map(Digest::to_wire).collect(),
                digest_function: self.function.to_wire(),
            };
            for digest in
                self.batch_client().find_missing_blobs(request).await?.into_inner().missing_blob_digests
            {
                missing.push(self.function.parse(Some(&digest), "missing digest").map_err(Status::from)?);
            }
        }
        Ok(missing)
    }

    /// Reads one blob into memory. The caller must bound its size.
    pub async fn read(&self, digest: Digest) -> Result<Vec<u8>, CasError> {
        let mut data = Vec::new();
        self.read_into(digest, &mut data).await?;
        Ok(data)
    }

    /// Reads one of the groups that [`batches`] makes, and returns the blobs in the order of `digests`.
    pub async fn read_batch(&self, digests: &[Digest]) -> Result<Vec<Vec<u8>>, CasError> {
        let compresses = self.compresses(digests.iter());
        if let [digest] = digests
            && !compresses
        {
            return Ok(vec![self.read(*digest).await?]);
        }
        let request = reapi::BatchReadBlobsRequest {
            instance_name: self.instance.as_str().into(),
            digests: digests.iter().map(Digest::to_wire).collect(),
            digest_function: self.function.to_wire(),
            acceptable_compressors: Vec::from_iter(compresses.then_some(Compressor::Zstd.into())),
        };
        let (responses, function) =
            (self.batch_client().batch_read_blobs(request).await?.into_inner().responses, self.function);
        let by_digest = move || {
            let mut received = HashMap::new();
            for blob in responses {
                match embedded_error(blob.status) {
                    Some(status) if status.code() == Code::NotFound => {}
                    Some(status) => return Err(status),
                    None if blob.compressor == i32::from(Compressor::Zstd) => {
                        let size = blob.digest.map_or(0, |digest| digest.size_bytes.unsigned_abs());
                        let data = compression::decompress(&blob.data, size.min(MAX_CHUNK_BYTES));
                        received.extend(data.map(|data| (function.digest(&data), data)));
                    }
                    None => _ = received.insert(function.digest(&blob.data), blob.data),
                }
            }
            Ok(received)
        };
        let mut received = if compresses { blocking(by_digest).await? } else { by_digest() }?;
        let missing: Vec<_> =
            digests.iter().filter(|digest| !received.contains_key(digest)).copied().collect();
        if !missing.is_empty() {
            return Err(CasError::Missing(missing));
        }
        let has_repeats = digests.iter().collect::<HashSet<_>>().len() < digests.len();
        let take = |digest| if has_repeats { received.get(digest).cloned() } else { received.remove(digest) };
        Ok(digests.iter().filter_map(take).collect())
    }

    /// Streams a blob to `sink`. After an error, the data in `sink` must not be used.
    pub async fn read_into(
        &self,
        digest: Digest,
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> Result<(), CasError> {
        let classify = |status: Status| match status.code() {
            Code::NotFound | Code::DataLoss => CasError::Missing(vec![digest]),
            _ => status.into(),
        };
        let request = ReadRequest { resource_name: self.blob_name(digest).to_read(), ..Default::default() };
        let mut client = ByteStreamClient::new(self.connection.clone());
        let mut chunks = client.read(request).await.map_err(classify)?.into_inner();
        let mut hasher = self.function.hasher();
        while hasher.size() <= digest.size
            && let Some(chunk) = chunks.message().await.map_err(classify)?
        {
            hasher.update(&chunk.data);
            sink.write_all(&chunk.data).await?;
        }
        sink.flush().await?;
        digest.verify(&hasher.finish()).map_err(|_| CasError::Missing(vec![digest]))
    }

    /// Uploads blobs that are in memory. Small blobs go in batches, and large blobs are streamed.
    pub async fn write(&self, blobs: Vec<(Digest, Vec<u8>)>) -> Result<(), CasError> {
        for batch in batches(blobs, |(digest, _)| digest.size) {
            let compresses = self.compresses(batch.iter().map(|(digest, _)| digest));
            if let [(digest, data)] = batch.as_slice()
                && digest.size > MAX_BATCHED_BLOB_BYTES
                && !compresses
            {
                let chunks: Vec<_> = data.chunks(limits::PIECE_BYTES).map(<[u8]>::to_vec).collect();
                self.write_stream(*digest, stream::iter(chunks)).await?;
                continue;
            }
            let requests = batch.into_iter().map(move |(digest, data)| {
                let smaller = compresses.then(|| compression::compress(&data)).flatten();
                reapi::batch_update_blobs_request::Request {
                    digest: Some(digest.to_wire()),
                    compressor: if smaller.is_some() { Compressor::Zstd } else { Compressor::Identity }
                        .into(),
                    data: smaller.unwrap_or(data),
                }
            });
            let request = reapi::BatchUpdateBlobsRequest {
                instance_name: self.instance.as_str().into(),
                requests: if compresses {
                    blocking(|| requests.collect()).await?
                } else {
                    requests.collect()
                },
                digest_function: self.function.to_wire(),
            };
            let responses = self.batch_client().batch_update_blobs(request).await?.into_inner().responses;
            if let Some(status) = responses.into_iter().find_map(|blob| embedded_error(blob.status)) {
                return Err(status.into());
            }
        }
        Ok(())
    }

    /// Uploads the file at `path`, using a bounded amount of memory.
    pub async fn write_file(&self, digest: Digest, path: &Path) -> Result<(), CasError> {
        if self.saves_bandwidth
            && chunking::applies_to(digest.size)
            && self.write_chunks(digest, path).await?
        {
            return Ok(());
        } else if self.compresses([&digest].into_iter()) {
            return self.write(vec![(digest, tokio::fs::read(path).await?)]).await;
        }
        let mut file = tokio::fs::File::open(path).await?;
        let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
        let read = async move {
            loop {
                let mut chunk = Vec::with_capacity(limits::PIECE_BYTES);
                // The server stops listening once it finds that it has the blob.
                if file.read_buf(&mut chunk).await? == 0 || sender.send(chunk).await.is_err() {
                    return Ok::<(), CasError>(());
                }
            }
        };
        let write = self.write_stream(digest, stream::poll_fn(move |context| receiver.poll_recv(context)));
        tokio::pin!(read, write);
        tokio::select! {
            biased;
            result = &mut read => { result?; write.await }
            result = &mut write => result,
        }
    }

    async fn write_stream(
        &self,
        digest: Digest,
        chunks: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Result<(), CasError> {
        let mut name = self.blob_name(digest).to_write(&uuid::Uuid::new_v4().to_string());
        let mut offset = 0;
        let requests = chunks.map(move |data| {
            let write_offset = offset;
            offset += i64::try_from(data.len()).unwrap_or_default();
            WriteRequest {
                resource_name: std::mem::take(&mut name),
                write_offset,
                finish_write: offset >= digest.wire_size(),
                data: data.into(),
            }
        });
        let reply = ByteStreamClient::new(self.connection.clone()).write(requests).await?;
        match reply.into_inner().committed_size {
            size if size == digest.wire_size() => Ok(()),
            size => Err(Status::data_loss(format!("the server took only {size} bytes of {digest}")).into()),
        }
    }

    /// Returns whether these blobs go in a batch call, compressed.
    fn compresses<'a>(&self, digests: impl Iterator<Item = &'a Digest>) -> bool {
        let bytes = digests.fold(0, |sum: u64, digest| sum.saturating_add(digest.size));
        self.saves_bandwidth && (MIN_COMPRESSED_BATCH_BYTES..=MAX_CHUNK_BYTES).contains(&bytes)
    }

    fn batch_client(&self) -> ContentAddressableStorageClient<Connection> {
        ContentAddressableStorageClient::new(self.connection.clone())
    }

    fn blob_name(&self, digest: Digest) -> BlobName {
        BlobName { instance: self.instance.clone(), digest, compressed: false }
    }
}

fn embedded_error(status: Option<headroom_proto::google::rpc::Status>) -> Option<Status> {
    status.filter(|status| status.code != 0).map(|status| Status::new(status.code.into(), status.message))
}
