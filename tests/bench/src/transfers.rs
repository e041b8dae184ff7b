//! The workloads of a cache: ByteStream transfers, look-ups and action results.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::stream;
use headroom_client::connect::Connection;
use headroom_proto::{
    Digest,
    bytestream::{ReadRequest, WriteRequest, byte_stream_client::ByteStreamClient},
    reapi::{
        self, action_cache_client::ActionCacheClient, capabilities_client::CapabilitiesClient,
        content_addressable_storage_client::ContentAddressableStorageClient,
    },
};
use prost::Message;
use rand::{RngExt, seq::IndexedRandom};

use crate::endpoint::{Blob, Endpoint, FUNCTION, Sample, blob, new_blob, random};

/// The number of digests in each `FindMissingBlobs` request.
pub const LOOKUP_BATCH_SIZE: usize = 1000;

/// Times the upload of `count` new blobs of `size` bytes, each as a stream of messages of `chunk_size` bytes.
pub async fn writes(
    server: &Endpoint,
    count: usize,
    size: usize,
    chunk_size: usize,
    concurrency: usize,
) -> Result<Sample> {
    let uploads = (0..count).map(|_| {
        let (digest, data) = new_blob(size);
        let mut name = format!("uploads/{}/blobs/{digest}", uuid::Uuid::new_v4());
        let message = |(offset, data): (usize, &[u8])| WriteRequest {
            resource_name: std::mem::take(&mut name),
            write_offset: i64::try_from(offset).unwrap_or_default(),
            finish_write: offset + data.len() == size,
            data: data.to_vec().into(),
        };
        (digest, (0..).step_by(chunk_size).zip(data.chunks(chunk_size)).map(message).collect::<Vec<_>>())
    });
    let uploads: Vec<_> = uploads.collect();
    let digests: Vec<_> = uploads.iter().map(|(digest, _)| *digest).collect();
    let write = |connection, (digest, messages): (Digest, Vec<_>)| async move {
        let reply = ByteStreamClient::new(connection).write(stream::iter(messages)).await?.into_inner();
        ensure!(
            reply.committed_size == digest.wire_size(),
            "it took {} bytes of {digest}",
            reply.committed_size
        );
        Ok(())
    };
    let sample = server.time(uploads, concurrency, write).await?;
    ensure!(
        server.cas().find_missing(&digests[..sample.count]).await?.is_empty(),
        "it has lost blobs that it took"
    );
    for digest in digests[..sample.count].iter().step_by(100) {
        server.cas().read(*digest).await?;
    }
    wait_for_cutting(server, size).await;
    Ok(sample)
}

/// Times `rounds` downloads of each of `count` blobs of `size` bytes.
pub async fn reads(
    server: &Endpoint,
    count: usize,
    size: usize,
    rounds: usize,
    concurrency: usize,
) -> Result<Sample> {
    let blobs: Vec<_> = (0..count).map(|_| new_blob(size)).collect();
    server.cas().write(blobs.clone()).await?;
    wait_for_cutting(server, size).await;
    let blobs: Vec<_> = blobs.into_iter().map(Arc::new).collect();
    let read = |connection, blob: Arc<Blob>| async move {
        let (digest, mut rest) = (blob.0, blob.1.as_slice());
        let request = ReadRequest { resource_name: format!("blobs/{digest}"), ..Default::default() };
        let mut chunks = ByteStreamClient::new(connection).read(request).await?.into_inner();
        while let Some(chunk) = chunks.message().await? {
            ensure!(
                rest.split_off(..chunk.data.len()) == Some(&*chunk.data),
                "it sent wrong bytes for {digest}"
            );
        }
        ensure!(rest.is_empty(), "it cut {digest} short");
        Ok(())
    };
    server.time(blobs.iter().cycle().take(count * rounds).cloned(), concurrency, read).await
}

/// Lets the server cut the blobs of `size` bytes that it has just got, so that reads find them as they will stay.
async fn wait_for_cutting(server: &Endpoint, size: usize) {
    if headroom_proto::chunking::applies_to(size as u64) {
        server.wait_until_idle().await;
    }
}

/// Uploads 10,000 small blobs, and times look-ups among them.
pub async fn find_missing(server: &Endpoint) -> Result<Sample> {
    let blobs: Vec<_> = (0..10_000).map(|_| new_blob(100)).collect();
    let present: Vec<_> = blobs.iter().map(|(digest, _)| *digest).collect();
    server.cas().write(blobs).await?;
    let mut random = random();
    look_up(server, 2000, || present.sample(&mut random, LOOKUP_BATCH_SIZE / 2).copied().collect()).await
}

/// Times `count` calls of `FindMissingBlobs`. Each asks about the digests that `present` returns, and as many that no
/// server has.
pub async fn look_up(
    server: &Endpoint,
    count: usize,
    mut present: impl FnMut() -> Vec<Digest>,
) -> Result<Sample> {
    let mut random = random();
    let mut absent = || Digest { function: FUNCTION, hash: random.random(), size: 100 }.to_wire();
    let make_query = |_| {
        let (present, absent): (Vec<_>, Vec<_>) =
            present().iter().map(|digest| (digest.to_wire(), absent())).unzip();
        (present.into_iter().zip(absent.clone()).flat_map(<[_; 2]>::from).collect(), absent)
    };
    let ask = |connection, (blob_digests, mut absent): (Vec<_>, Vec<reapi::Digest>)| async move {
        let request = reapi::FindMissingBlobsRequest { blob_digests, ..Default::default() };
        let reply = ContentAddressableStorageClient::new(connection).find_missing_blobs(request).await?;
        let mut missing = reply.into_inner().missing_blob_digests;
        if missing != absent {
            for list in [&mut missing, &mut absent] {
                list.sort_unstable_by(|a, b| a.hash.cmp(&b.hash));
            }
        }
        ensure!(
            missing == absent,
            "it names {} as missing, and not the {} that are",
            missing.len(),
            absent.len()
        );
        Ok(())
    };
    server.time((0..count).map(make_query).collect::<Vec<_>>(), 8, ask).await
}

/// Times hits in the action cache. Each result is like a compile's, with an object file and a list of headers.
pub async fn result_hits(server: &Endpoint) -> Result<Sample> {
    let mut results = Vec::new();
    for _ in 0..500 {
        let action = blob(reapi::Action { salt: new_blob(16).1, ..Default::default() }.encode_to_vec());
        let outputs = [new_blob(2000), new_blob(500)];
        let file = |(path, (digest, _)): (&str, &Blob)| reapi::OutputFile {
            path: path.into(),
            digest: Some(digest.to_wire()),
            ..Default::default()
        };
        let output_files: Vec<_> = ["a.o", "a.d"].into_iter().zip(&outputs).map(file).collect();
        let action_digest = Some(action.0.to_wire());
        server.cas().write(outputs.into_iter().chain([action]).collect()).await?;
        let request = reapi::UpdateActionResultRequest {
            action_digest: action_digest.clone(),
            action_result: Some(reapi::ActionResult {
                output_files: output_files.clone(),
                ..Default::default()
            }),
            ..Default::default()
        };
        ActionCacheClient::new(server.connection.clone()).update_action_result(request).await?;
        results.push((action_digest, Arc::new(output_files)));
    }
    let get = |connection: Connection, (action_digest, files): (_, Arc<Vec<_>>)| async move {
        let request = reapi::GetActionResultRequest { action_digest, ..Default::default() };
        let result = ActionCacheClient::new(connection)
            .get_action_result(crate::endpoint::with_invocation_id(request))
            .await?
            .into_inner();
        ensure!(result.output_files == *files, "it gave another action's result");
        Ok(())
    };
    server.time(results.into_iter().cycle().take(50_000), 64, get).await
}

/// Times `GetCapabilities`, which shows what a call with no work behind it costs the client and the server.
pub async fn empty_calls(server: &Endpoint) -> Result<Sample> {
    let ask = |connection, _| async move {
        let reply = CapabilitiesClient::new(connection)
            .get_capabilities(reapi::GetCapabilitiesRequest::default())
            .await?;
        ensure!(reply.into_inner().cache_capabilities.is_some(), "it has no cache");
        Ok(())
    };
    server.time(0..50_000, 64, ask).await
}
