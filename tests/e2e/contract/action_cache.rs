//! Tests what the action cache stores, and what counts as a hit.

use headroom_proto::reapi::{ActionResult, OutputDirectory, OutputFile};

use super::BACK_END;
use crate::harness::*;

fn file(path: &str, digest: Digest) -> OutputFile {
    OutputFile { path: path.into(), digest: Some(digest.to_wire()), ..Default::default() }
}

#[tokio::test]
async fn a_result_is_a_hit_only_with_every_blob() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let [output, inner, stdout, stderr] = [1, 2, 3, 4].map(|seed| blob(seed, 10));
    let node = reapi::FileNode { name: "f".into(), digest: Some(inner.0.to_wire()), ..Default::default() };
    let tree = reapi::Tree {
        root: Some(reapi::Directory::default()),
        children: vec![reapi::Directory { files: vec![node], ..Default::default() }],
    };
    let tree = (client.function.digest(&tree.encode_to_vec()), tree.encode_to_vec());
    let result = ActionResult {
        output_files: vec![file("out", output.0)],
        output_directories: vec![OutputDirectory {
            path: "dir".into(),
            tree_digest: Some(tree.0.to_wire()),
            ..Default::default()
        }],
        stdout_digest: Some(stdout.0.to_wire()),
        stderr_digest: Some(stderr.0.to_wire()),
        ..Default::default()
    };
    let (action, blobs) = (blob(9, 9).0, [output, inner, stdout, stderr, tree]);
    for lacking in 0..blobs.len() {
        let (client, mut present) = (client.of(&lacking.to_string()), blobs.to_vec());
        let last = present.remove(lacking);
        client.cas().write(present).await.unwrap();
        client.put_result(action, result.clone()).await.unwrap();
        assert_refused(client.result(action).await, Code::NotFound, "no cached result");
        client.cas().write(vec![last]).await.unwrap();
        assert!(client.result(action).await.unwrap().execution_metadata.is_some());
    }
    let malformed = ActionResult {
        stdout_digest: Some(reapi::Digest { hash: "no".into(), size_bytes: 1 }),
        ..Default::default()
    };
    assert_refused(client.put_result(action, malformed).await, Code::InvalidArgument, "stdout_digest");
    let huge = ActionResult { stdout_raw: vec![0; 31 << 19], ..Default::default() };
    assert_refused(client.put_result(action, huge).await, Code::InvalidArgument, "may take 15 MiB");
}

#[tokio::test]
async fn a_hit_protects_its_blobs_from_eviction() {
    let farm = BACK_END.with_size_limit("2M", "");
    let client = farm.client().await;
    let (action, output) = (blob(9, 9).0, client.put(blob(1, 100_000).1).await);
    client
        .put_result(action, ActionResult { output_files: vec![file("out", output)], ..Default::default() })
        .await
        .unwrap();
    for seed in 10..60 {
        client.put(blob(seed, 100_000).1).await;
        client.result(action).await.unwrap();
        if seed % 5 == 4 {
            BACK_END.wait_for_eviction(&client).await;
        }
    }
    assert!(client.status().await.store.unwrap().evicted > 20);
}

#[tokio::test]
async fn only_successes_that_may_be_cached_are_stored() {
    let farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let (failing, uncached) = (
        Job::sh("mark failing; exit 3"),
        Job::sh("mark uncached").with(|job| job.action.do_not_cache = true),
    );
    for _ in 0..2 {
        assert_eq!(client.run(&failing).await.result.unwrap().exit_code, 3);
        client.succeed(&uncached).await;
    }
    assert_eq!((farm.marks("failing").len(), farm.marks("uncached").len()), (2, 2));
    for (job, exit_code) in [(failing, 3), (uncached, 0)] {
        let action = job.blobs(client.function).0;
        client.put_result(action, ActionResult { exit_code, ..Default::default() }).await.unwrap();
        assert_refused(client.result(action).await, Code::NotFound, "no cached result");
    }
}

#[tokio::test]
async fn a_result_can_be_overwritten_or_deleted() {
    let farm = BACK_END.with_worker().await;
    let client = farm.client().await;
    let job = Job::sh("mark runs; wc -l <$T/runs");
    let action = job.blobs(client.function).0;
    assert_eq!(stdout(&client.succeed(&job).await), "1");
    assert!(client.run(&job).await.cached_result);
    assert_eq!(
        stdout(&client.succeed(&job.clone().with(|job| job.request.skip_cache_lookup = true)).await),
        "2"
    );
    assert_eq!(stdout(&client.succeed(&job).await), "2");

    assert_contains(&output_of(&mut farm.command(&format!("cache delete {action}"))), &["deleted"]);
    let again = farm.command(&format!("cache delete {action}")).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&again.stderr), &["no cached result"]);
    assert!(!again.status.success());
    assert_eq!(stdout(&client.succeed(&job).await), "3");
}

#[tokio::test]
async fn requested_outputs_are_inlined_as_far_as_one_reply_allows() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let mut files = vec![file("x.d", client.put("x.o: x.cc").await), file("x.o", client.put("object").await)];
    for seed in 0..6 {
        files.push(file(&format!("large{seed}"), client.put(blob(seed, 900_000).1).await));
    }
    let request = reapi::GetActionResultRequest {
        action_digest: Some(blob(9, 9).0.to_wire()),
        inline_output_files: files
            .iter()
            .map(|file| file.path.clone())
            .filter(|path| path != "x.o")
            .collect(),
        ..Default::default()
    };
    client
        .put_result(blob(9, 9).0, ActionResult { output_files: files, ..Default::default() })
        .await
        .unwrap();
    let files = client.action_cache().get_action_result(request).await.unwrap().into_inner().output_files;
    assert_eq!((&*files[0].contents, &*files[1].contents), (&b"x.o: x.cc"[..], &b""[..]));
}
