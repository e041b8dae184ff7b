//! Uploads a large file as those of its chunks that the server lacks, and asks the server for a blob's chunks.

use std::{collections::HashSet, fs::File, path::Path};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{
    Digest, chunking,
    reapi::{self, chunking_function::Value as Chunking},
};
use headroom_support::try_blocking;
use tonic::{Code, Status};

use super::{Cas, CasError};

/// This many groups of chunks are sent while the next is cut.
const GROUP_CONCURRENCY: usize = 2;

impl Cas {
    /// Returns the chunks of a large blob, or `None` if the blob is to be read whole.
    pub async fn split(&self, digest: Digest) -> Result<Option<Vec<Digest>>, CasError> {
        if !self.saves_bandwidth || !chunking::applies_to(digest.size) {
            return Ok(None);
        }
        let request = reapi::SplitBlobRequest {
            instance_name: self.instance.as_str().into(),
            blob_digest: Some(digest.to_wire()),
            digest_function: self.function.to_wire(),
            chunking_function: Chunking::FastCdc2020.into(),
        };
        let listed = match self.batch_client().split_blob(request).await {
            Err(status) if status.code() == Code::NotFound => return Ok(None),
            reply => reply?.into_inner().chunk_digests,
        };
        let chunks = listed.iter().map(|chunk| self.function.parse(Some(chunk), "a chunk's digest"));
        let chunks: Vec<_> = chunks.collect::<Result<_, _>>().map_err(Status::from)?;
        Ok(chunks.iter().all(|chunk| chunk.size <= chunking::MAX_CHUNK_BYTES).then_some(chunks))
    }

    /// Uploads the file at `path` as chunks. Returns false if the server evicted one of them before it had them all.
    pub(super) async fn write_chunks(&self, digest: Digest, path: &Path) -> Result<bool, CasError> {
        let (path, function) = (path.to_owned(), self.function);
        let groups =
            try_blocking(move || File::open(path).map(|file| chunking::groups(function, file))).await?;
        let groups = stream::try_unfold(groups, |mut groups| {
            try_blocking(move || Ok::<_, CasError>(groups.next().transpose()?.map(|group| (group, groups))))
        });
        let groups = groups.boxed();
        let chunks: Vec<_> = groups
            .map_ok(|group| self.write_missing(group))
            .try_buffered(GROUP_CONCURRENCY)
            .try_concat()
            .await?;
        let request = reapi::SpliceBlobRequest {
            instance_name: self.instance.as_str().into(),
            blob_digest: Some(digest.to_wire()),
            chunk_digests: chunks.iter().map(Digest::to_wire).collect(),
            digest_function: function.to_wire(),
            chunking_function: Chunking::FastCdc2020.into(),
        };
        match self.batch_client().splice_blob(request).await {
            Err(status) if status.code() == Code::NotFound => Ok(false),
            reply => Ok(reply.map(|_| true)?),
        }
    }

    /// Uploads those of `blobs` that the server lacks, and returns the digests of them all.
    async fn write_missing(&self, mut blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Digest>, CasError> {
        let digests: Vec<_> = blobs.iter().map(|(digest, _)| *digest).collect();
        let mut missing: HashSet<_> = self.find_missing(&digests).await?.into_iter().collect();
        blobs.retain(|(digest, _)| missing.remove(digest));
        self.write(blobs).await.map(|()| digests)
    }
}
