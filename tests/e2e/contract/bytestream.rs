//! Tests the ByteStream service: resource names, offsets, resumed writes and zstd.

use futures::{StreamExt, stream};
use headroom_proto::{
    google::bytestream::{QueryWriteStatusRequest, ReadRequest, WriteRequest},
    wire::REQUEST_METADATA_HEADER,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, metadata::MetadataValue};

use super::BACK_END;
use crate::harness::*;

/// Splits `data` into write requests as Bazel does: each holds 16 KiB, and only the first has the resource name.
fn messages(name: &str, offset: usize, data: &[u8], finish: bool) -> Vec<WriteRequest> {
    let message = |(index, chunk): (usize, &[u8])| WriteRequest {
        resource_name: if index == 0 { name.into() } else { String::new() },
        write_offset: (offset + index * 16_384) as i64,
        finish_write: finish && index * 16_384 + chunk.len() == data.len(),
        data: chunk.into(),
    };
    data.chunks(16_384).enumerate().map(message).collect()
}

async fn write(client: &Client, messages: Vec<WriteRequest>) -> Result<i64, Status> {
    Ok(client.byte_stream().write(stream::iter(messages)).await?.into_inner().committed_size)
}

async fn read(client: &Client, name: &str, read_offset: i64, read_limit: i64) -> Result<Vec<u8>, Status> {
    let mut chunks = client
        .byte_stream()
        .read(ReadRequest { resource_name: name.into(), read_offset, read_limit })
        .await?
        .into_inner();
    let mut data = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        data.extend(chunk.data);
    }
    Ok(data)
}

async fn query(client: &Client, name: &str) -> (usize, bool) {
    let status = client
        .byte_stream()
        .query_write_status(QueryWriteStatusRequest { resource_name: name.into() })
        .await
        .unwrap()
        .into_inner();
    (status.committed_size.try_into().unwrap(), status.complete)
}

fn compress(data: &[u8]) -> Vec<u8> {
    zstd::encode_all(data, 3).unwrap()
}

#[tokio::test]
async fn siso_gets_the_uncompressed_size_of_a_compressed_upload() {
    let farm = BACK_END.server("");
    let (client, data) = (farm.client().await, vec![b'a'; 5 << 20]);
    let name = format!("uploads/u/compressed-blobs/zstd/{}", DigestFunction::Sha256.digest(&data));
    let tool_details = Some(reapi::ToolDetails { tool_name: "siso v1.6.4".into(), ..Default::default() });
    let metadata = reapi::RequestMetadata { tool_details, ..Default::default() }.encode_to_vec();
    let mut request = tonic::Request::new(stream::iter(messages(&name, 0, &compress(&data), true)));
    request.metadata_mut().insert_bin(REQUEST_METADATA_HEADER, MetadataValue::from_bytes(&metadata));
    assert_eq!(client.byte_stream().write(request).await.unwrap().into_inner().committed_size, 5 << 20);
}

#[tokio::test]
async fn every_form_of_resource_name_is_accepted_and_malformed_ones_are_refused() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    for (seed, instance, extra) in
        [(1, "", ""), (2, "a/", "/file.cc"), (3, "projects/p/instances/i/", "/x/y")]
    {
        let (digest, data) = blob(seed, 40_000);
        let name = format!("{instance}uploads/same-uuid/blobs/{digest}{extra}");
        assert_eq!(write(&client, messages(&name, 0, &data, true)).await.unwrap(), 40_000);
        assert!(read(&client, &format!("{instance}blobs/{digest}"), 0, 0).await.unwrap() == data);
    }
    let (digest, data) = blob(1, 1);
    for name in [
        "",
        "blobs/abc/1",
        &format!("uploads/u/blobs/{digest}x"),
        &format!("uploads/u/compressed-blobs/gzip/{digest}"),
    ] {
        assert_refused(
            write(&client, messages(name, 0, &data, true)).await,
            Code::InvalidArgument,
            "is malformed",
        );
        assert_refused(read(&client, name, 0, 0).await, Code::InvalidArgument, "is malformed");
    }
    assert_refused(write(&client, Vec::new()).await, Code::InvalidArgument, "no messages");
}

#[tokio::test]
async fn a_blob_is_visible_only_once_it_is_complete_and_matches_its_digest() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    for size in [1000, 300_000] {
        let (digest, data) = blob(1, size);
        let (name, zstd) =
            (format!("uploads/u/blobs/{digest}"), format!("uploads/u/compressed-blobs/zstd/{digest}"));
        let refused = async |messages, phrase| {
            assert_refused(write(&client, messages).await, Code::InvalidArgument, phrase);
        };
        refused(messages(&name, 0, &blob(2, size).1, true), "does not match its digest").await;
        refused(messages(&name, 0, &data[1..], true), "does not match its digest").await;
        refused(messages(&name, 0, &blob(1, size + 1).1, true), "longer than its digest").await;
        refused(messages(&zstd, 0, &data, true), "not valid zstd").await;
        refused(messages(&zstd, 0, &compress(&vec![0; 1 << 26]), true), "longer than its digest").await;
        refused(
            [messages(&name, 0, &data[..10], false), messages(&name, 11, &data[11..], true)].concat(),
            "ends at 10",
        )
        .await;
        assert!(write(&client, messages(&name, 0, &data, false)).await.unwrap() < size as i64);
        assert!(!client.has(digest).await);
        assert_eq!(query(&client, &name).await, (size - 1, false));
        write(&client, messages(&name, size - 1, &data[size - 1..], true)).await.unwrap();
        assert!(client.cas().read(digest).await.unwrap() == data);
    }
    until("the refused uploads' files are gone", async || files_under(&farm.path("data/blobs")).len() == 1)
        .await;
}

#[tokio::test]
async fn a_write_returns_the_committed_size_that_bazel_expects() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    for (size, again) in [(50_000, None), (3 << 20, Some(-1))] {
        let data = [blob(1, size / 2).1, vec![0; size / 2]].concat();
        let (digest, compressed) = (DigestFunction::Sha256.digest(&data), compress(&data));
        let zstd = messages(&format!("uploads/u/compressed-blobs/zstd/{digest}"), 0, &compressed, true);
        assert_eq!(write(&client, zstd.clone()).await.unwrap(), compressed.len() as i64);
        assert_eq!(write(&client, zstd).await.unwrap(), again.unwrap_or(compressed.len() as i64));
        assert_eq!(
            write(&client, messages(&format!("uploads/u/blobs/{digest}"), 0, &data, true)).await.unwrap(),
            size as i64
        );
    }
}

#[tokio::test]
async fn a_write_resumes_while_its_old_stream_is_still_open() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    for (seed, kind, encode) in
        [(1, "blobs", <[u8]>::to_vec as fn(&[u8]) -> Vec<u8>), (2, "compressed-blobs/zstd", compress)]
    {
        let (digest, data) = blob(seed, 2 << 20);
        let name = format!("uploads/u/{kind}/{digest}");
        assert_eq!(query(&client, &name).await, (0, false));
        assert_refused(
            write(&client, messages(&name, 5, &encode(&data[5..]), true)).await,
            Code::Aborted,
            "only 0 bytes",
        );

        let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
        let mut byte_stream = client.byte_stream();
        let stalled =
            tokio::spawn(async move { byte_stream.write(UnboundedReceiverStream::new(receiver)).await });
        for message in messages(&name, 0, &encode(&data)[..1 << 20], false) {
            sender.send(message).unwrap();
        }
        until("some has arrived", async || query(&client, &name).await.0 > 500_000).await;
        let offset = query(&client, &name).await.0 - 1000;
        let rest = encode(&data[offset..]);
        assert_eq!(
            write(&client, messages(&name, offset, &rest, true)).await.unwrap(),
            (offset + rest.len()) as i64
        );
        assert_refused(stalled.await.unwrap(), Code::Aborted, "newer stream");
        assert_eq!(query(&client, &name).await, (data.len(), true));
        assert!(client.cas().read(digest).await.unwrap() == data);
    }
}

#[tokio::test]
async fn a_write_resumes_after_its_deadline_and_abandoned_ones_are_bounded() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let (digest, data) = blob(1, 400_000);
    let name = format!("uploads/u/blobs/{digest}");
    let mut byte_stream = client.byte_stream();
    let call =
        byte_stream.write(stream::iter(messages(&name, 0, &data[..200_000], false)).chain(stream::pending()));
    tokio::select! {
        _ = call => panic!("the write ended"),
        () = until("half has arrived", async || query(&client, &name).await.0 == 200_000) => {}
    }
    write(&client, messages(&name, 200_000, &data[200_000..], true)).await.unwrap();
    assert!(client.has(digest).await);

    let (digest, data) = blob(2, 400_000);
    for id in 0..200 {
        write(&client, messages(&format!("uploads/{id}/blobs/{digest}"), 0, &data[..140_000], false))
            .await
            .unwrap();
    }
    until("the oldest are dropped", async || files_under(&farm.path("data/blobs")).len() == 1 + 128).await;

    // Seven abandoned uploads fit in an eighth of this store.
    let small = BACK_END.server("max-size = '8MiB'");
    let client = small.client().await;
    for id in 0..20 {
        write(&client, messages(&format!("uploads/{id}/blobs/{digest}"), 0, &data[..140_000], false))
            .await
            .unwrap();
    }
    until("the oldest are dropped", async || files_under(&small.path("data/blobs")).len() == 7).await;
}

#[tokio::test]
async fn reads_honour_offsets_and_limits() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    for size in [1000, 9 << 20] {
        let (digest, data) = blob(1, size);
        let (name, zstd, end) =
            (format!("blobs/{digest}"), format!("compressed-blobs/zstd/{digest}"), size as i64);
        assert_refused(read(&client, &name, 0, 0).await, Code::NotFound, "no blob");
        client.put(data.clone()).await;
        for offset in [0, 7, size] {
            assert!(read(&client, &name, offset as i64, 0).await.unwrap() == data[offset..]);
            let compressed = read(&client, &zstd, offset as i64, 0).await.unwrap();
            assert_eq!(zstd::zstd_safe::find_frame_compressed_size(&compressed), Ok(compressed.len()));
            assert!(zstd::decode_all(&*compressed).unwrap() == data[offset..]);
        }
        assert_eq!(read(&client, &name, 7, 100).await.unwrap(), data[7..107]);
        assert_eq!(read(&client, &name, end - 5, 100).await.unwrap(), data[size - 5..]);
        assert_refused(read(&client, &name, end + 1, 0).await, Code::OutOfRange, "outside");
        assert_refused(read(&client, &name, -1, 0).await, Code::OutOfRange, "outside");
        assert_refused(read(&client, &name, 0, -1).await, Code::InvalidArgument, "negative");
        assert_refused(read(&client, &zstd, 0, 5).await, Code::InvalidArgument, "read_limit");
    }
}

#[tokio::test]
async fn thousands_of_tiny_writes_share_one_connection() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let blobs: Vec<_> = (0..5000).map(|seed| blob(seed, 20)).collect();
    let writes = blobs
        .iter()
        .map(|(digest, data)| write(&client, messages(&format!("uploads/u/blobs/{digest}"), 0, data, true)));
    stream::iter(writes).buffer_unordered(300).for_each(async |size| assert_eq!(size.unwrap(), 20)).await;
    assert_eq!(
        client.cas().find_missing(&blobs.iter().map(|blob| blob.0).collect::<Vec<_>>()).await.unwrap(),
        []
    );
}
