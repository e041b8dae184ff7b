//! Tests large blobs, which the store keeps as chunks, and the compression of what it keeps.

use std::fmt::Write;

use super::BACK_END;
use crate::harness::*;

const MIB: usize = 1 << 20;

/// Returns a blob that starts with the line `first`, and goes on as all the others do.
fn edited(first: &str, size: usize) -> (Digest, Vec<u8>) {
    let data = [first.as_bytes(), b"\n", &blob(1, size).1].concat();
    (DigestFunction::Sha256.digest(&data), data)
}

async fn splice(client: &Client, digest: Digest, parts: &[Digest]) -> Result<(), tonic::Status> {
    let request = reapi::SpliceBlobRequest {
        instance_name: client.instance.as_str().into(),
        blob_digest: Some(digest.to_wire()),
        chunk_digests: parts.iter().map(Digest::to_wire).collect(),
        ..Default::default()
    };
    client.raw_cas().splice_blob(request).await.map(drop)
}

#[tokio::test]
async fn blobs_that_differ_in_their_first_line_are_stored_once_and_read_in_every_way() {
    let mut farm = BACK_END.server("");
    let (client, blobs) =
        (farm.client().await, ["a", "bb", "ccc", "dddd"].map(|first| edited(first, 12 * MIB)));
    client.cas().write(blobs[1..].into()).await.unwrap();
    let by_hash = format!("/cas/{}", blobs[0].0.short(64));
    assert_eq!(http::put(&farm, &by_hash, &blobs[0].1).code, 200);
    until("they are cut", async || client.stored().await < ByteSize::mib(18)).await;

    farm.restart(rustix::process::Signal::KILL);
    let client = farm.client().await;
    for (digest, data) in &blobs {
        assert!(client.has(*digest).await && client.cas().read(*digest).await.unwrap() == *data);
    }
    let (digest, data) = &blobs[0];
    assert!(
        http::get(&farm, &by_hash).body == *data
            && !client.has(Digest { size: digest.size + 1, ..*digest }).await
    );
    let request = headroom_proto::google::bytestream::ReadRequest {
        resource_name: format!("blobs/{digest}"),
        read_offset: 1_234_567,
        read_limit: 3_000_000,
    };
    let (mut pieces, mut range) =
        (client.byte_stream().read(request).await.unwrap().into_inner(), Vec::new());
    while let Some(piece) = pieces.message().await.unwrap() {
        range.extend(piece.data);
    }
    assert!(range == data[1_234_567..4_234_567]);
    let mut joined = Vec::new();
    for chunk in client.chunks_of(*digest).await.unwrap() {
        joined.extend(client.cas().read(chunk).await.unwrap());
    }
    assert!(joined == *data);
}

#[tokio::test]
async fn a_splice_is_checked_and_uses_only_the_instances_own_chunks() {
    let farm = BACK_END.server("");
    let (client, stranger) = (farm.client().await, farm.client().await.of("stranger"));
    let parts = [1, 2, 3].map(|seed| blob(seed, MIB));
    let (digests, data) =
        (parts.each_ref().map(|part| part.0), parts.each_ref().map(|part| &*part.1).concat());
    let digest = client.function.digest(&data);
    client.cas().write(parts[..2].into()).await.unwrap();
    assert_refused(splice(&client, digest, &digests).await, Code::NotFound, "lacks 1 of the chunks");
    client.cas().write(parts[2..].into()).await.unwrap();
    assert_refused(
        splice(&client, digest, &[digests[1], digests[0], digests[2]]).await,
        Code::InvalidArgument,
        "in this order",
    );
    assert_refused(splice(&client, digest, &digests[1..]).await, Code::InvalidArgument, "bytes in all");
    // These are more calls at once than the server has threads that may block.
    let wrong = |seed| splice(&client, Digest { size: digest.size, ..blob(seed, 8).0 }, &digests);
    for outcome in
        tokio::time::timeout(WAIT_TIMEOUT, futures::future::join_all((0..60).map(wrong))).await.unwrap()
    {
        assert_refused(outcome, Code::InvalidArgument, "in this order");
    }
    assert!(!client.has(digest).await);

    splice(&client, digest, &digests).await.unwrap();
    assert!(client.cas().read(digest).await.unwrap() == data && client.stored().await < ByteSize::mib(4));
    assert_eq!(client.chunks_of(digest).await.unwrap(), digests);
    assert_refused(splice(&stranger, digest, &digests).await, Code::NotFound, "lacks 3 of the chunks");
    assert!(stranger.chunks_of(digest).await.is_none() && !stranger.has(digests[0]).await);

    // Parts of any size make a blob, and a part may itself be in chunks.
    let (tiny, longer) = (client.put("tiny").await, [&b"tiny"[..], &data].concat());
    splice(&client, client.function.digest(&longer), &[tiny, digest]).await.unwrap();
    splice(&client, client.function.digest(b"tinytiny"), &[tiny, tiny]).await.unwrap();
    assert!(client.cas().read(client.function.digest(&longer)).await.unwrap() == longer);
    assert_eq!(client.cas().read(client.function.digest(b"tinytiny")).await.unwrap(), b"tinytiny");
}

#[tokio::test]
async fn an_inputs_chunks_outlive_eviction_and_a_clear_and_other_chunks_do_not() {
    let farm = BACK_END.with_size_limit("52M", "");
    let (client, (input, data), other) = (farm.client().await, blob(1, 3 * MIB), blob(2, 3 * MIB));
    // An embedded store cuts the input only after the action has pinned it.
    let run = client.start(&Job::sh("wc -c <in").file("in", data)).await;
    client.cas().write(vec![other.clone()]).await.unwrap();
    assert!(client.chunks_of(input).await.is_some());
    let first_chunk = client.chunks_of(other.0).await.unwrap()[0];
    for seed in 10..70 {
        client.put(blob(seed, MIB).1).await;
        client.has(first_chunk).await;
    }
    BACK_END.wait_for_eviction(&client).await;
    assert!(!client.has(other.0).await && client.cas().read(other.0).await.is_err());
    client.cas().write(vec![other.clone()]).await.unwrap();
    assert!(client.chunks_of(other.0).await.is_some());

    output_of(&mut farm.command("cache delete --all"));
    assert!(!client.has(other.0).await && !client.has(first_chunk).await);
    let _worker = farm.worker("late", "").await;
    assert_eq!(stdout(&run.succeed().await).trim(), (3 * MIB).to_string());
}

#[tokio::test]
async fn a_burst_of_similar_blobs_evicts_nothing_if_they_fit_as_chunks() {
    let farm = BACK_END.with_size_limit("52M", "");
    let (client, mut digests) = (farm.client().await, Vec::new());
    for number in 0..20 {
        digests.push(client.put(edited(&number.to_string(), 3 * MIB).1).await);
    }
    assert_eq!(client.cas().find_missing(&digests).await.unwrap(), []);
}

#[tokio::test]
async fn text_takes_a_fraction_of_its_size_and_a_damaged_chunk_is_a_miss() {
    let mut farm = BACK_END.server("");
    let (client, mut text) = (farm.client().await, String::new());
    (0..200_000).for_each(|line| writeln!(text, "int function_{line}(int argument);").unwrap());
    let [small, large] = [client.put(&text[..500_000]).await, client.put(text.clone()).await];
    until("it is cut", async || client.stored().await.0 < large.size / 4).await;
    if BACK_END == BackEnd::Embedded {
        output_of(farm.command("cache backup").arg(farm.path("backup")));
        farm.server.end(rustix::process::Signal::TERM);
        std::fs::rename(farm.path("data"), farm.path("old")).unwrap();
        std::fs::rename(farm.path("backup"), farm.path("data")).unwrap();
        farm.restart(rustix::process::Signal::TERM);
    }
    let client = farm.client().await;
    assert_eq!(json_of(&mut farm.command("cache verify"))["dropped"], 0);
    assert!(
        client.text(Some(&small.to_wire())).await == text[..500_000]
            && client.text(Some(&large.to_wire())).await == text
    );

    match &farm.shared_store {
        Some(store) => store
            .objects()
            .iter()
            .take(2)
            .for_each(|object| _ = store.s3(object, &["-X", "PUT", "-d", "damage"])),
        None => files_under(&farm.path("data/blobs"))
            .iter()
            .take(2)
            .for_each(|file| std::fs::write(file, "damage").unwrap()),
    }
    assert_eq!(json_of(&mut farm.command("cache verify"))["dropped"], 2);
    assert!(!client.has(large).await);
    client.put(text.clone()).await;
    assert!(client.chunks_of(large).await.is_some() && client.text(Some(&large.to_wire())).await == text);
}
