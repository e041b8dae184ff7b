//! Downloads files into the cache. A large file comes as chunks, and those that a similar file has are read from that.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_client::cas::{Cas, CasError};
use headroom_proto::{Digest, chunking::MAX_CHUNK_BYTES};
use headroom_support::{blocking, try_blocking};
use tokio::sync::OwnedMutexGuard;

use super::blob::Blob;

const CHUNK_CONCURRENCY: usize = 4;
/// A large file's chunks are looked for in this many cached files.
const MAX_SOURCE_FILES: usize = 2;

/// A file that is not complete, and the right to make it. The claim moves to each blocking thread that works on the file,
/// since such a thread runs on if its future is dropped.
pub struct Claimed {
    pub blob: Arc<Blob>,
    pub _claim: OwnedMutexGuard<()>,
}

/// Downloads one of the groups that `batch::batches` makes. `similar` lists cached files that a large one may be like.
pub async fn download_batch(
    cas: &Cas,
    mut batch: Vec<Claimed>,
    similar: Vec<Arc<Blob>>,
) -> Result<(), CasError> {
    if let Some(claimed) = batch.pop_if(|claimed| claimed.blob.digest.size > MAX_CHUNK_BYTES) {
        let (digest, claimed) = (claimed.blob.digest, Arc::new(claimed));
        let file = match assemble(cas, &claimed, similar).await {
            Ok(Some(file)) => file,
            // The server knows the whole blob to be an input, and can tell the client if that is missing.
            Ok(None) | Err(CasError::Missing(_)) => {
                let mut file = tokio::fs::File::from_std(create(&claimed).await?);
                cas.read_into(digest, &mut file).await?;
                file.into_std().await
            }
            Err(error) => return Err(error),
        };
        return Ok(try_blocking(move || claimed.blob.complete(file)).await?);
    }
    let contents =
        cas.read_batch(&batch.iter().map(|claimed| claimed.blob.digest).collect::<Vec<_>>()).await?;
    try_blocking(move || {
        for (claimed, data) in batch.into_iter().zip(contents) {
            let mut file = claimed.blob.create()?;
            file.write_all(&data)?;
            claimed.blob.complete(file)?;
        }
        Ok(())
    })
    .await
}

async fn create(claimed: &Arc<Claimed>) -> io::Result<File> {
    let claimed = claimed.clone();
    try_blocking(move || claimed.blob.create()).await
}

/// Writes a large file from its chunks. Returns `None` if the server has no chunks of it, or they make other bytes.
async fn assemble(
    cas: &Cas,
    claimed: &Arc<Claimed>,
    similar: Vec<Arc<Blob>>,
) -> Result<Option<File>, CasError> {
    let digest = claimed.blob.digest;
    let Some(chunks) = cas.split(digest).await? else { return Ok(None) };
    // The server lists the chunks of the similar files too, so the worker needs no index of its own.
    let (mut places, mut sources) = (HashMap::new(), 0);
    for blob in similar {
        let Some(listed) = cas.split(blob.digest).await? else { continue };
        let mut offset = 0;
        for chunk in listed {
            places.insert(chunk, (blob.clone(), offset));
            offset += chunk.size;
        }
        sources += 1;
        if sources == MAX_SOURCE_FILES {
            break;
        }
    }
    let reads: Vec<_> = chunks.into_iter().map(|chunk| (chunk, places.get(&chunk).cloned())).collect();
    let mut pieces = stream::iter(reads)
        .map(|(chunk, place)| read_chunk(cas, chunk, place))
        .buffered(CHUNK_CONCURRENCY)
        .boxed();
    let (mut file, mut hasher) = (create(claimed).await?, digest.function.hasher());
    while let Some(data) = pieces.try_next().await? {
        (file, hasher) = try_blocking(move || {
            hasher.update(&data);
            file.write_all(&data).map(|()| (file, hasher))
        })
        .await?;
    }
    Ok((hasher.finish() == digest).then_some(file))
}

/// Reads a chunk from its `place` in a cached file, or from the server if it is not there.
async fn read_chunk(cas: &Cas, chunk: Digest, place: Option<(Arc<Blob>, u64)>) -> Result<Vec<u8>, CasError> {
    if let Some((blob, offset)) = place {
        let read = move || {
            let mut data = vec![0; chunk.size.try_into().ok()?];
            File::open(&blob.path).ok()?.read_exact_at(&mut data, offset).ok()?;
            (chunk.function.digest(&data) == chunk).then_some(data)
        };
        if let Some(data) = blocking(read).await? {
            return Ok(data);
        }
    }
    cas.read_batch(&[chunk]).await?.pop().ok_or(CasError::Missing(vec![chunk]))
}
