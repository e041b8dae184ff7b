//! Tests `Execute` and `WaitExecution`: streams, merging, order, timeouts, cancellation and refusals.

use headroom_proto::{google::protobuf, reapi::execution_stage::Value as Stage};
use rustix::process::Signal;
use tonic::{Status, metadata::MetadataValue};
use tonic_types::StatusExt;

use crate::harness::*;

fn timeout(job: Job, seconds: i64, nanos: i32) -> Job {
    job.with(|job| job.action.timeout = Some(protobuf::Duration { seconds, nanos }))
}

#[tokio::test]
async fn a_stream_reports_each_stage_and_repeats_itself() {
    let farm = Farm::server("");
    let client = farm.client().await;
    let mut run = client.start(&Job::sh("gate go")).await;
    let name = run.latest.name.clone();
    assert_eq!(run.stage(), Stage::Queued);
    let _worker = farm.worker("node1", "").await;
    while run.next().await == Some(Stage::Queued) {}
    assert_eq!(run.stage(), Stage::Executing);
    assert_eq!(client.wait(&name).await.unwrap().stage(), Stage::Executing);
    // Nothing has changed, so this message is the stream's periodic repeat.
    assert_eq!(run.next().await, Some(Stage::Executing));
    farm.open_gate("go");

    let times = run.succeed().await.execution_metadata.unwrap();
    assert_eq!(times.worker, "node1");
    let in_order = [
        times.queued_timestamp,
        times.worker_start_timestamp,
        times.input_fetch_start_timestamp,
        times.input_fetch_completed_timestamp,
        times.execution_start_timestamp,
        times.execution_completed_timestamp,
        times.output_upload_start_timestamp,
        times.output_upload_completed_timestamp,
        times.worker_completed_timestamp,
    ];
    assert!(in_order.map(|time| time.map(|time| (time.seconds, time.nanos)).unwrap()).is_sorted());
    client.wait(&name).await.unwrap().succeed().await;
}

#[tokio::test]
async fn a_queued_operations_name_does_not_survive_a_restart() {
    let mut farm = Farm::server("");
    let name = farm.client().await.start(&Job::sh("true")).await.latest.name;
    farm.restart(Signal::TERM);
    let client = farm.client().await;
    assert_ne!(client.start(&Job::sh("true")).await.latest.name, name);
    assert_refused(client.wait(&name).await, Code::NotFound, "execute the action again");
}

#[tokio::test]
async fn identical_actions_run_once_unless_they_may_not_be_cached() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let (merged, apart) = (
        Job::sh("mark merged; gate go"),
        Job::sh("mark apart; gate go").with(|job| job.action.do_not_cache = true),
    );
    let runs =
        futures::future::join_all([&merged, &merged, &merged, &apart, &apart].map(|job| client.start(job)))
            .await;
    farm.wait_for_marks("apart", 2).await;
    farm.open_gate("go");
    futures::future::join_all(runs.into_iter().map(Run::succeed)).await;
    assert_eq!((farm.marks("merged").len(), farm.counts().await.merged), (1, 2));
}

#[tokio::test]
async fn lower_priorities_run_sooner() {
    let farm = Farm::server("");
    let client = farm.client().await;
    let mut runs = Vec::new();
    for (name, priority) in [("c", 0), ("e", 5), ("b", -1), ("d", 0), ("a", 9), ("a", -7)] {
        let policy = Some(reapi::ExecutionPolicy { priority });
        runs.push(
            client
                .start(
                    &Job::sh(&format!("mark order {name}")).with(|job| job.request.execution_policy = policy),
                )
                .await,
        );
    }
    let _worker = farm.worker("one", "").await;
    assert_eq!(farm.wait_for_marks("order", 5).await, ["a", "b", "c", "d", "e"]);
}

#[tokio::test]
async fn a_timeout_counts_run_time_and_keeps_the_output_so_far() {
    let farm = Farm::start("up --slots 1", "[scheduler]\nmax-timeout = '1h'");
    let client = farm.client().await;
    let slow = client
        .start(&timeout(
            Job::sh("echo so far; echo x >out; setsid sleep 600 & mark pid $!; gate never").outputs(&["out"]),
            4,
            0,
        ))
        .await;
    // This action waits in the queue for longer than its own timeout.
    let queued = client.start(&timeout(Job::sh("true"), 3, 0)).await;
    let response = slow.finish().await;
    assert_eq!(failure(&response).0, Code::DeadlineExceeded);
    let result = response.result.unwrap();
    assert_eq!((stdout(&result).as_str(), result.output_files.len()), ("so far", 1));
    assert!(!is_alive(&farm.marks("pid")[0]));
    queued.succeed().await;

    assert_refused(
        client.try_start(&timeout(Job::sh("true"), 3601, 0)).await,
        Code::InvalidArgument,
        "limit of 3600 s",
    );
    assert_refused(
        client.try_start(&timeout(Job::sh("true"), i64::MAX, i32::MAX)).await,
        Code::InvalidArgument,
        "limit of 3600 s",
    );
    assert_refused(
        client.try_start(&timeout(Job::sh("true"), -1, 0)).await,
        Code::InvalidArgument,
        "negative",
    );
}

#[tokio::test]
async fn an_action_is_cancelled_only_when_no_client_waits_for_it() {
    let farm = Farm::start("up --slots 2 --memory 1G", "[scheduler]\nabandon-after = '2s'");
    let client = farm.client().await;
    let resumed = client.start(&Job::sh("mark resumed; gate go")).await.latest.name;
    let resumed = client.wait(&resumed).await.unwrap();
    let dropped = client.start(&Job::sh("mark pid $$; gate never")).await;
    let pid = farm.wait_for_marks("pid", 1).await.remove(0);
    let name = { dropped }.latest.name;
    until("the abandoned action is killed", async || !is_alive(&pid)).await;
    assert_eq!(failure(&client.wait(&name).await.unwrap().finish().await).0, Code::Cancelled);
    farm.open_gate("go");
    resumed.succeed().await;
    assert_eq!(farm.marks("resumed").len(), 1);
}

#[tokio::test]
async fn a_connection_survives_hundreds_of_cancelled_calls() {
    let farm = Farm::server("[scheduler]\nabandon-after = '0.2s'");
    let client = farm.client().await;
    let surviving = client.start(&Job::sh("true")).await;
    let request = client.upload(&Job::sh("false").with(|job| job.action.do_not_cache = true)).await;
    let start = || (0..500).map(|_| Box::pin(client.execute(request.clone())));
    // The calls are cancelled first while they are still being sent, and then once all of them are open.
    drop(futures::future::select_all(start()).await);
    drop(futures::future::try_join_all(start()).await.unwrap());
    until("all are cancelled", async || client.status().await.pools[0].queued == 1).await;
    let _worker = farm.worker("late", "").await;
    surviving.succeed().await;
}

#[tokio::test]
async fn the_queue_is_bounded() {
    let farm = Farm::server("[scheduler]\nmax-actions = 1");
    let client = farm.client().await;
    let _first = client.start(&Job::sh("true")).await;
    client.start(&Job::sh("true")).await;
    assert_refused(client.try_start(&Job::sh("false")).await, Code::ResourceExhausted, "max-actions");
}

/// Asserts that `status` is the error that makes Bazel upload again, and returns the blobs that it names.
fn missing_subjects(status: &Status) -> Vec<String> {
    assert_eq!(
        (status.code(), status.get_error_details_vec().len()),
        (Code::FailedPrecondition, 1),
        "{status:?}"
    );
    let violations = status.get_details_precondition_failure().unwrap().violations;
    assert!(violations.iter().all(|violation| violation.r#type == "MISSING"));
    violations.into_iter().map(|violation| violation.subject).collect()
}

#[tokio::test]
async fn each_missing_blob_is_named_so_that_the_client_uploads_it() {
    let farm = Farm::up("");
    let job = Job::sh("cat d/f").file("d/f", "text");
    let (action, blobs) = job.blobs(DigestFunction::Sha256);
    for lacking in 0..blobs.len() {
        let (client, mut present) = (farm.client().await.of(&format!("i/{lacking}")), blobs.clone());
        let (digest, _) = present.remove(lacking);
        client.cas().write(present).await.unwrap();
        assert_eq!(
            missing_subjects(&client.execute(client.request(&job, action)).await.unwrap_err()),
            [format!("blobs/{digest}")]
        );
    }

    let client = farm.client().await;
    let job = (0..2000).fold(job, |job, number| job.file(&number.to_string(), format!("file {number}")));
    let (action, mut blobs) = job.blobs(client.function);
    blobs.retain(|(_, data)| !data.starts_with(b"file "));
    client.cas().write(blobs).await.unwrap();
    let status = client.execute(client.request(&job, action)).await.unwrap_err();
    assert!(!missing_subjects(&status).is_empty() && status.details().len() * 4 / 3 < 7000);
}

#[tokio::test]
async fn a_corrupt_input_is_dropped_so_that_the_client_uploads_it() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let (digest, data) = blob(1, 200_000);
    let job = Job::sh("wc -c <input").file("input", data);
    let request = client.upload(&job).await;
    std::fs::write(&files_under(&farm.path("data/blobs"))[0], blob(2, 200_000).1).unwrap();
    let status = client.execute(request).await.unwrap().finish().await.status.unwrap();
    let status = Status::with_details(status.code.into(), "", status.encode_to_vec().into());
    assert_eq!(missing_subjects(&status), [format!("blobs/{digest}")]);
    assert!(!client.has(digest).await);
    assert_eq!(stdout(&client.succeed(&job).await), "200000");
}

#[tokio::test]
async fn bad_actions_are_refused_at_once() {
    // With no worker, an action that got as far as the queue would not be answered.
    let farm = Farm::server("");
    let client = farm.client().await;
    let check =
        async |job: Job, phrase| assert_refused(client.try_start(&job).await, Code::InvalidArgument, phrase);
    check(Job::new(&[]), "names no program").await;
    check(Job::new(&["a\0b"]), "NUL").await;
    check(Job::sh("").env("A=B", ""), "environment variable").await;
    check(Job::sh("").outputs(&["a/../../b"]), "leaves the input root").await;
    check(Job::sh("").outputs(&["/etc/passwd"]), "leaves the input root").await;
    check(Job::sh("").with(|job| job.command.working_directory = "..".into()), "leaves the input root").await;
    for name in ["", ".", ".."] {
        check(Job::sh("").file(&format!("d/{name}"), "x"), "cannot name a file").await;
    }
    check(Job::sh("").file("twice", "x").link("twice", "y"), "appears twice").await;
    check(Job::sh("").file(&("d/".repeat(200) + "f"), "x"), "too deep").await;
    check(Job::sh("").property("memory", "lots"), "is not a size").await;

    let rooted_at =
        |digest: Digest| Job::sh("").with(|job| job.action.input_root_digest = Some(digest.to_wire()));
    let holding = async |names: &[&str], child: Digest| {
        let node = |name: &&str| reapi::DirectoryNode { name: (*name).into(), digest: Some(child.to_wire()) };
        client
            .put(
                reapi::Directory { directories: names.iter().map(node).collect(), ..Default::default() }
                    .encode_to_vec(),
            )
            .await
    };
    let mut bomb = client.function.digest(b"");
    check(rooted_at(holding(&["../up"], bomb).await), "cannot name a file").await;
    for _ in 0..100 {
        bomb = holding(&["a", "b"], bomb).await;
    }
    check(rooted_at(bomb), "expands to more than").await;
    let garbage = client.put([0xFF; 20]).await;
    check(rooted_at(garbage), "not a Directory").await;
    assert_refused(
        client.execute(client.request(&Job::default(), garbage)).await,
        Code::InvalidArgument,
        "not an Action",
    );
    assert_refused(
        client.execute(reapi::ExecuteRequest::default()).await,
        Code::InvalidArgument,
        "action_digest is not set",
    );
}

#[tokio::test]
async fn request_metadata_only_improves_names() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let bazel = reapi::RequestMetadata {
        action_mnemonic: "Genrule".into(),
        target_id: "@@xla~//a:b".into(),
        ..Default::default()
    };
    let repository_rule =
        reapi::RequestMetadata { action_id: "repository_rule".into(), ..Default::default() };
    for (output, header) in
        [("one", bazel.encode_to_vec()), ("two", repository_rule.encode_to_vec()), ("three", vec![0xFF; 9])]
    {
        let mut request = tonic::Request::new(client.upload(&Job::sh("true").outputs(&[output])).await);
        request.metadata_mut().insert_bin(
            "build.bazel.remote.execution.v2.requestmetadata-bin",
            MetadataValue::from_bytes(&header),
        );
        client.execute(request).await.unwrap().succeed().await;
    }
    assert_contains(&output_of(&mut farm.command("history")), &["Genrule @@xla~//a:b", "two", "three"]);
}

#[tokio::test]
async fn a_repository_rule_gets_its_output_and_exit_code() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let response = client.run(&Job::sh("echo out; head -c 5000000 /dev/zero >&2; exit 7")).await;
    assert_eq!(failure(&response).0, Code::Ok);
    let result = response.result.unwrap();
    assert_eq!((result.exit_code, client.text(result.stdout_digest.as_ref()).await.as_str()), (7, "out\n"));
    assert_eq!(client.get(result.stderr_digest.as_ref()).await.len(), 5_000_000);
}
