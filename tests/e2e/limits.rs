//! Tests what happens beyond the server's limits on connections, uploads and sizes.

use std::io::{Read, Write};

use futures::{StreamExt, stream};
use headroom_client::cas::CasError;
use headroom_proto::google::bytestream::WriteRequest;

use crate::{harness::*, roles::Raw};

#[tokio::test]
async fn a_connection_over_the_limit_is_refused_until_another_closes() {
    let farm = Farm::server("[limits]\nmax-connections = 2");
    let clients = [farm.client().await, farm.client().await];
    for client in &clients {
        client.status().await;
    }
    assert_contains(&error_of(&mut farm.command("status")), &["has 2 connections", "max-connections"]);
    assert_eq!((http::get(&farm, "/kv/key").code, http::get(&farm, "/healthz").code), (503, 200));
    drop(clients);
    until("there is room", async || http::get(&farm, "/kv/key").code == 404).await;
}

#[tokio::test]
async fn an_idle_upload_is_ended_and_leaves_nothing() {
    let farm = Farm::server("[limits]\nidle-upload = '1s'");
    let (client, (digest, data)) = (farm.client().await, blob(1, 1000));
    let first = WriteRequest {
        resource_name: format!("uploads/u/blobs/{digest}"),
        data: data[..10].into(),
        ..Default::default()
    };
    let write = client.byte_stream().write(stream::iter([first]).chain(stream::pending())).await;
    assert_refused(write, Code::Aborted, "sent nothing for 1s");

    let (mut socket, mut reply) = (std::net::TcpStream::connect(farm.address()).unwrap(), String::new());
    write!(socket, "PUT /kv/key HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    assert_contains(&reply, &["408", "sent nothing"]);
    assert!(!client.has(digest).await && http::get(&farm, "/kv/key").code == 404);
}

#[tokio::test]
async fn oversized_requests_and_outputs_are_refused_before_they_are_stored() {
    let farm = Farm::server("max-size = '1T'");
    let client = farm.client().await;
    let write = async |kind: &str, digest: Digest, data: Vec<u8>| {
        let first =
            WriteRequest { resource_name: format!("uploads/u/{kind}/{digest}"), data, ..Default::default() };
        client.byte_stream().write(stream::iter([first]).chain(stream::pending())).await
    };
    let (digest, zstd) = (blob(1, 100).0, "compressed-blobs/zstd");
    assert_refused(
        write("blobs", Digest { size: 65 << 30, ..digest }, vec![0]).await,
        Code::InvalidArgument,
        "limit of 64 GiB",
    );
    assert_refused(
        write("blobs", digest, vec![0; 17 << 20]).await,
        Code::OutOfRange,
        "the limit is: 16777216",
    );
    let bomb = zstd::bulk::compress(&vec![0; 64 << 20], 1).unwrap();
    assert_refused(write(zstd, digest, bomb).await, Code::InvalidArgument, "longer than its digest");
    let empty_frames = zstd::bulk::compress(&[], 1).unwrap().repeat(1000);
    assert_refused(write(zstd, digest, empty_frames).await, Code::InvalidArgument, "over twice as long");
    // These bytes are the header of a zstd frame that asks for a window of 128 MiB.
    assert_refused(
        write(zstd, digest, vec![0x28, 0xB5, 0x2F, 0xFD, 0, 0x88, 0, 0, 0]).await,
        Code::InvalidArgument,
        "at most 32 MiB",
    );

    let blob_digests = (1..=50_001).map(|size| Digest { size, ..digest }.to_wire()).collect();
    let missing = client
        .raw_cas()
        .find_missing_blobs(reapi::FindMissingBlobsRequest { blob_digests, ..Default::default() })
        .await;
    assert_refused(missing, Code::InvalidArgument, "at most 50000");

    let _worker = farm.worker("node", "").await;
    let response = client.run(&Job::sh("truncate -s 65G out").outputs(&["out"])).await;
    assert_eq!(failure(&response).0, Code::FailedPrecondition);
    assert_contains(failure(&response).1, &["outputs take over 64 GiB"]);
}

#[tokio::test]
async fn a_store_that_holds_only_pinned_blobs_says_so() {
    let farm = Farm::server("max-size = '32M'");
    let client = farm.client().await;
    let _queued = client.start(&Job::sh("true").file("in", blob(1, 30 << 20).1)).await;
    let Err(CasError::Rpc(status)) = client.cas().write(vec![blob(2, 3 << 20)]).await else {
        panic!("it was stored")
    };
    assert_refused(Err::<(), _>(status), Code::ResourceExhausted, "holds only what is pinned");
    client.put(blob(3, 1 << 20).1).await;
}

/// Encodes `value` as the length-delimited protobuf field `tag`.
fn field(tag: u8, value: &[u8]) -> Vec<u8> {
    let mut encoded = vec![tag << 3 | 2];
    prost::encode_length_delimiter(value.len(), &mut encoded).unwrap();
    [&encoded, value].concat()
}

#[tokio::test]
async fn a_message_of_empty_entries_is_refused_before_it_takes_memory() {
    let farm = Farm::server("");
    let client = farm.client().await;
    let empty_entries = |tag| field(tag, &[]).repeat(7 << 20);
    for (method, request) in [
        ("ActionCache/UpdateActionResult", field(3, &empty_entries(2))),
        ("ActionCache/UpdateActionResult", field(3, &field(2, &field(7, &empty_entries(1))))),
        ("ActionCache/GetActionResult", empty_entries(5)),
        ("ContentAddressableStorage/FindMissingBlobs", empty_entries(2)),
        ("ContentAddressableStorage/BatchUpdateBlobs", empty_entries(2)),
        ("ContentAddressableStorage/BatchReadBlobs", empty_entries(2)),
    ] {
        let mut grpc = tonic::client::Grpc::new(client.connection.clone());
        grpc.ready().await.unwrap();
        let path = format!("/build.bazel.remote.execution.v2.{method}").parse().unwrap();
        let reply = grpc.unary(
            tonic::Request::new(Raw(request)),
            path,
            tonic_prost::ProstCodec::<Raw, Raw>::default(),
        );
        assert_refused(reply.await, Code::InvalidArgument, "may list 250000 entries");
    }
    let over_http = http::put(&farm, &format!("/ac/{}", blob(1, 1).0.to_wire().hash), &empty_entries(2));
    assert_contains(&over_http.text(), &["may list 250000 entries"]);

    let command_digest = Some(client.put(empty_entries(2)).await.to_wire());
    let input_root_digest = Some(client.put("").await.to_wire());
    for action in [
        reapi::Action { command_digest, input_root_digest, ..Default::default() }.encode_to_vec(),
        field(10, &empty_entries(1)),
    ] {
        let request = client.request(&Job::default(), client.put(action).await);
        assert_refused(
            client.execute(request).await.map(drop),
            Code::InvalidArgument,
            "may list 250000 entries",
        );
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", farm.server.pid())).unwrap();
    let peak_kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
    println!("the server's peak was {} MiB", peak_kib.unwrap() >> 10);
    assert!(peak_kib.unwrap() < 250 << 10);
}
