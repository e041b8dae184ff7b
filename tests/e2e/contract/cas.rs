//! Tests the Capabilities service, the batch calls of the CAS, `GetTree`, and what the store keeps.

use headroom_proto::reapi::{
    batch_update_blobs_request::Request as Upload, capabilities_client::CapabilitiesClient,
    compressor::Value as Compressor,
};
use rustix::process::Signal;

use super::BACK_END;
use crate::harness::*;

#[tokio::test]
async fn capabilities_suit_every_bazel() {
    let farm = BACK_END.server("");
    let mut service = CapabilitiesClient::new(farm.client().await.connection);
    let all = service.get_capabilities(reapi::GetCapabilitiesRequest::default()).await.unwrap().into_inner();
    let version = |version: Option<headroom_proto::semver::SemVer>| {
        version.map(|version| (version.major, version.minor))
    };
    assert_eq!((version(all.low_api_version), version(all.high_api_version)), (Some((2, 0)), Some((2, 3))));
    assert_eq!(all.deprecated_api_version, None);
    let (cache, execution) = (all.cache_capabilities.unwrap(), all.execution_capabilities.unwrap());
    let functions = DigestFunction::ALL.map(DigestFunction::to_wire);
    assert!(
        execution.exec_enabled
            && cache.digest_functions == functions
            && execution.digest_functions == functions
    );
    assert_eq!(execution.digest_function(), reapi::digest_function::Value::Sha256);
    assert_eq!(cache.supported_compressors, [i32::from(Compressor::Zstd)]);
    assert_eq!(cache.symlink_absolute_path_strategy(), reapi::symlink_absolute_path_strategy::Value::Allowed);
    assert_eq!(cache.max_batch_total_size_bytes, 3 << 20);
    assert!(cache.action_cache_update_capabilities.unwrap().update_enabled);
    for priorities in [cache.cache_priority_capabilities, execution.execution_priority_capabilities] {
        assert!(
            priorities
                .unwrap()
                .priorities
                .iter()
                .any(|range| range.min_priority < -1000 && range.max_priority > 1000)
        );
    }
}

#[tokio::test]
async fn digest_functions_are_kept_apart_and_others_refused() {
    let farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let blake3 = Client { function: DigestFunction::Blake3, ..client.clone() };
    let (sha256, large) = (client.put("data").await, blake3.put(blob(1, 3 << 20).1).await);
    let find = async |digest: Digest, digest_function| {
        let request = reapi::FindMissingBlobsRequest {
            blob_digests: vec![digest.to_wire()],
            digest_function,
            ..Default::default()
        };
        client
            .raw_cas()
            .find_missing_blobs(request)
            .await
            .map(|reply| reply.into_inner().missing_blob_digests.len())
    };
    assert_eq!((find(sha256, 0).await.unwrap(), find(large, 0).await.unwrap()), (0, 1));
    assert_eq!(blake3.get(Some(&large.to_wire())).await, blob(1, 3 << 20).1);
    assert_refused(
        find(sha256, reapi::digest_function::Value::Md5.into()).await,
        Code::InvalidArgument,
        "MD5 is not supported",
    );

    let result = blake3.succeed(&Job::sh("cp in out").file("in", "text").outputs(&["out"])).await;
    assert_eq!(result.output_files[0].digest, Some(DigestFunction::Blake3.digest(b"text").to_wire()));
}

#[tokio::test]
async fn batches_report_errors_for_each_blob() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let (plain, wrong, text) = (blob(1, 100), blob(2, 100), vec![b'a'; 100_000]);
    let compressed = DigestFunction::Sha256.digest(&text);
    let upload = |digest: reapi::Digest, data: &[u8], compressor: Compressor| Upload {
        digest: Some(digest),
        data: data.into(),
        compressor: compressor.into(),
    };
    let malformed = reapi::Digest { hash: "xyz".into(), size_bytes: 1 };
    let requests = vec![
        upload(malformed.clone(), b"x", Compressor::Identity),
        upload(plain.0.to_wire(), &plain.1, Compressor::Identity),
        upload(wrong.0.to_wire(), &plain.1, Compressor::Identity),
        upload(compressed.to_wire(), &zstd::encode_all(&*text, 3).unwrap(), Compressor::Zstd),
        upload(wrong.0.to_wire(), &zstd::encode_all(&*text, 3).unwrap(), Compressor::Zstd),
        upload(wrong.0.to_wire(), &wrong.1, Compressor::Brotli),
    ];
    let reply = client
        .raw_cas()
        .batch_update_blobs(reapi::BatchUpdateBlobsRequest { requests, ..Default::default() })
        .await
        .unwrap();
    let codes: Vec<Code> =
        reply.into_inner().responses.into_iter().map(|blob| blob.status.unwrap().code.into()).collect();
    let bad = Code::InvalidArgument;
    assert_eq!(codes, [bad, Code::Ok, bad, Code::Ok, bad, bad]);

    let digests = vec![malformed, wrong.0.to_wire(), plain.0.to_wire(), compressed.to_wire()];
    let request = reapi::BatchReadBlobsRequest {
        digests,
        acceptable_compressors: vec![Compressor::Zstd.into()],
        ..Default::default()
    };
    let blobs = client.raw_cas().batch_read_blobs(request).await.unwrap().into_inner().responses;
    let codes: Vec<Code> = blobs.iter().map(|blob| blob.status.as_ref().unwrap().code.into()).collect();
    assert_eq!(codes, [bad, Code::NotFound, Code::Ok, Code::Ok]);
    assert_eq!((blobs[2].compressor(), &blobs[2].data), (Compressor::Identity, &plain.1));
    assert_eq!((blobs[3].compressor(), zstd::decode_all(&*blobs[3].data).unwrap()), (Compressor::Zstd, text));
}

#[tokio::test]
async fn full_batches_fit_their_messages() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let write = async |blobs: &[(Digest, Vec<u8>)]| {
        let requests = blobs.iter().map(|(digest, data)| Upload {
            digest: Some(digest.to_wire()),
            data: data.clone(),
            compressor: 0,
        });
        let request = reapi::BatchUpdateBlobsRequest { requests: requests.collect(), ..Default::default() };
        let replies = client.raw_cas().batch_update_blobs(request).await.unwrap().into_inner().responses;
        assert!(replies.iter().all(|blob| blob.status.as_ref().unwrap().code == 0));
    };
    let read = async |blobs: &[(Digest, Vec<u8>)]| {
        let digests = blobs.iter().map(|(digest, _)| digest.to_wire()).collect();
        client
            .raw_cas()
            .batch_read_blobs(reapi::BatchReadBlobsRequest { digests, ..Default::default() })
            .await
    };
    // The first batch is the fullest that the Go SDK sends. The second is far larger than the server advertises.
    let many: Vec<_> = (0..4000).map(|seed| blob(seed, (3 << 20) / 4000)).collect();
    let large: Vec<_> = (0..3).map(|seed| blob(seed, 5 << 20)).collect();
    write(&many).await;
    write(&large).await;
    assert_eq!(read(&many).await.unwrap().into_inner().responses.last().unwrap().data, many[3999].1);
    assert_refused(read(&large).await, Code::InvalidArgument, "use ByteStream");

    let blob_digests = (0..14_000).map(|seed| blob(seed, 9).0.to_wire()).collect();
    let reply = client
        .raw_cas()
        .find_missing_blobs(reapi::FindMissingBlobsRequest { blob_digests, ..Default::default() })
        .await;
    assert_eq!(reply.unwrap().into_inner().missing_blob_digests.len(), 14_000);
}

#[tokio::test]
async fn the_empty_blob_always_exists() {
    let farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let empty = DigestFunction::Sha256.digest(b"");
    assert!(client.has(empty).await && !client.has(Digest { size: 1, ..empty }).await);
    assert_eq!(client.cas().read(empty).await.unwrap(), b"");
    assert_eq!(client.cas().read_batch(&[empty, empty]).await.unwrap(), [b"", b""]);

    for job in
        [Job::sh("true"), Job::sh("test -f d/empty && touch out").file("d/empty", "").outputs(&["out"])]
    {
        let (action, mut blobs) = job.blobs(client.function);
        blobs.retain(|(digest, _)| digest.size > 0);
        client.cas().write(blobs).await.unwrap();
        client.execute(client.request(&job, action)).await.unwrap().succeed().await;
        assert_eq!(client.result(action).await.unwrap().stdout_digest, Some(empty.to_wire()));
    }
}

#[tokio::test]
async fn get_tree_pages_and_resumes() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let job = (0..9)
        .fold(Job::sh(""), |job, number| job.file(&format!("d{}/e{number}/file", number % 3), [number]));
    let request = client.upload(&job).await;
    let root_digest =
        reapi::Action::decode(&*client.get(request.action_digest.as_ref()).await).unwrap().input_root_digest;
    let pages = async |root_digest, page_size, token: &str| {
        let request =
            reapi::GetTreeRequest { root_digest, page_size, page_token: token.into(), ..Default::default() };
        let (mut stream, mut pages) = (client.raw_cas().get_tree(request).await?.into_inner(), Vec::new());
        while let Some(page) = stream.message().await? {
            pages.push(page);
        }
        Ok(pages)
    };
    let all = pages(root_digest.clone(), 5, "").await.unwrap();
    let shape: Vec<_> =
        all.iter().map(|page| (page.directories.len(), page.next_page_token.is_empty())).collect();
    assert_eq!(shape, [(5, false), (5, false), (3, true)]);
    assert_eq!(pages(root_digest.clone(), 5, &all[0].next_page_token).await.unwrap(), all[1..]);
    assert_eq!(pages(root_digest.clone(), 0, "").await.unwrap()[0].directories.len(), 13);
    assert_refused(pages(root_digest, 5, "nonsense").await, Code::InvalidArgument, "page_token");
    assert_refused(pages(Some(blob(1, 9).0.to_wire()), 0, "").await, Code::NotFound, "no directory");
}

#[tokio::test]
async fn instances_share_nothing() {
    let farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let (ours, theirs) = (client.of("projects/jax/instances/default"), client.of("other"));
    let job = Job::sh("mark runs; gate go; cat secret").file("secret", "ours");
    let (action, blobs) = job.blobs(client.function);
    let running = ours.start(&job).await;
    assert!(running.latest.name.starts_with("projects/jax/instances/default/"));
    farm.wait_for_marks("runs", 1).await;
    assert_eq!(ours.status().await.workers[0].running[0].name, "sh");
    assert_eq!(theirs.status().await.workers[0].running[0].name, "");

    // The worker has the secret by now, and the other instance still cannot use it.
    theirs.cas().write(blobs.into_iter().filter(|(_, data)| data != b"ours").collect()).await.unwrap();
    assert!(!theirs.has(client.function.digest(b"ours")).await);
    assert_refused(theirs.execute(theirs.request(&job, action)).await, Code::FailedPrecondition, "lacks 1");
    let second = theirs.start(&job).await;
    farm.wait_for_marks("runs", 2).await;
    farm.open_gate("go");
    running.succeed().await;
    second.succeed().await;
    assert_refused(client.result(action).await, Code::NotFound, "no cached result");
}

#[tokio::test]
async fn eviction_keeps_the_store_within_its_limit_and_keeps_recently_queried_blobs() {
    let farm = BACK_END.with_size_limit("4M", "");
    let client = farm.client().await;
    let (asked, idle) = (client.put(blob(1, 200_000).1).await, client.put(blob(2, 200_000).1).await);
    let queued = client.start(&Job::sh("wc -c <input").file("input", blob(3, 200_000).1)).await;
    for seed in 10..50 {
        client.put(blob(seed, 200_000).1).await;
        assert!(client.has(asked).await);
        if seed % 5 == 4 {
            BACK_END.wait_for_eviction(&client).await;
        }
    }
    assert!(!client.has(idle).await);
    let store = client.status().await.store.unwrap();
    assert!(store.used_bytes <= 4 << 20 && store.evicted_early > 0, "{store:?}");
    until("what was evicted is deleted", async || (15..=21).contains(&farm.large_blobs())).await;
    assert_contains(
        &farm.other_processes.first().unwrap_or(&farm.server).log(),
        &["Bazel counts on three hours"],
    );
    assert_contains(
        &client.cas().write(vec![blob(4, 5 << 20)]).await.unwrap_err().to_string(),
        &[BACK_END.limit_flag()],
    );

    let _worker = farm.worker("late", "").await;
    assert_eq!(stdout(&queued.succeed().await), "200000");
}

#[tokio::test]
async fn acknowledged_writes_survive_a_kill() {
    let mut farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let job = Job::sh("mark runs; head -c 300000 /dev/urandom >out").outputs(&["out"]);
    client.succeed(&job).await;
    let blobs = [blob(1, 10), blob(2, 100_000), blob(3, 3 << 20)];
    client.cas().write(blobs.to_vec()).await.unwrap();
    farm.restart(Signal::KILL);
    let client = farm.client().await;
    for (digest, data) in blobs {
        assert!(client.cas().read(digest).await.unwrap() == data);
    }
    assert!(client.run(&job).await.cached_result && farm.marks("runs").len() == 1);
}
