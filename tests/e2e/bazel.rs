//! Tests small builds by real Bazel.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace, force_collision},
    *,
};

async fn builds_tests_and_caches_the_example(version: &'static str) {
    let (farm, workspace) = (Farm::up(""), Workspace::of(version, "example"));
    let zstd =
        if version < "7" { "experimental_remote_cache_compression" } else { "remote_cache_compression" };
    for (compress, download) in [(false, "all"), (true, "all"), (false, "minimal"), (true, "minimal")] {
        // Each instance starts with an empty cache.
        let test = format!(
            "test //... --{zstd}={compress} --remote_download_outputs={download} \
             --remote_instance_name={compress}/{download} --remote_execution_priority=3"
        );
        workspace.run("clean");
        let before = farm.counts().await.executed;
        let ran = workspace.succeed(&farm, &test).await.all("remote");
        let after = farm.counts().await.executed;
        assert!(ran >= 9, "{test}: {ran}");
        assert_eq!(after - before, ran, "{test}");

        workspace.run("clean");
        assert_eq!(workspace.succeed(&farm, &test).await.all("remote cache hit"), ran, "{test}");
        assert_eq!(farm.counts().await.executed, after, "{test}");
        if download == "all" {
            assert_contains(&output_of(&mut Command::new(workspace.path("bazel-bin/hello"))), &["42"]);
        }
    }
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn bazel_6_builds_tests_and_caches_the_example() {
    builds_tests_and_caches_the_example("6.5.0").await;
}

#[tokio::test]
async fn bazel_7_builds_tests_and_caches_the_example() {
    builds_tests_and_caches_the_example(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn bazel_8_builds_tests_and_caches_the_example() {
    builds_tests_and_caches_the_example("8.7.0").await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn bazel_9_builds_tests_and_caches_the_example() {
    builds_tests_and_caches_the_example("9.0.0").await;
}

#[tokio::test]
async fn compiles_that_overrun_the_budget_recover_and_are_placed_right_the_next_time() {
    let mut farm = Farm::up("--memory 640MiB --slots 2");
    let workspace = Workspace::memory_heavy(&farm);
    let build = workspace.start(&farm, "build //:tables");
    force_collision(&farm).await;
    farm.open_gate("finish");
    let build = build.await.success();
    assert_eq!(build.all("remote"), 5);
    assert!(!build.log.contains("Killed"), "{}", build.log);
    assert_eq!(farm.counts().await.evicted, 0);

    farm.restart(Signal::TERM);
    workspace.append("table.h", "// Edited.");
    assert_eq!(workspace.succeed(&farm, "build //:tables").await.all("remote"), 3);
    let counts = farm.counts().await;
    assert_eq!((counts.parked, counts.evicted), (0, 0));

    workspace.run("clean");
    let small = Farm::up("--memory 200MiB --slots 1");
    let build = workspace.start(&small, "build //:tables").await;
    assert!(!build.succeeded);
    assert_contains(&build.log, &[".cc needs more memory than pool \"default\" has", "Add a larger worker"]);
}

#[tokio::test]
async fn failures_reach_the_user_and_a_cache_alone_serves_local_builds() {
    let (farm, workspace) = (Farm::up(""), Workspace::of(DEFAULT_BAZEL, "example"));
    let unknown_pool =
        workspace.start(&farm, "build //:answer --remote_default_exec_properties=Pool=power9").await;
    assert!(!unknown_pool.succeeded);
    assert_contains(&unknown_pool.log, &["power9", "default"]);

    let cache = Farm::server("");
    let cached = format!("build //:hello --spawn_strategy=local --remote_cache={}", cache.url);
    workspace.run(&cached);
    let misses = cache.counts().await.cache_misses;
    workspace.run("clean");
    workspace.run(&cached);
    let counts = cache.counts().await;
    assert!(misses >= 4);
    assert_eq!((counts.cache_hits, counts.cache_misses), (misses, misses));

    workspace.run("clean");
    workspace.append("greet.cc", "#error Killed by a typo");
    let broken = workspace.start(&farm, "build //:greet").await;
    assert!(!broken.succeeded);
    assert_contains(&broken.log, &["error: #error Killed by a typo"]);
    assert_eq!(farm.counts().await.evicted, 0);
}

#[tokio::test]
async fn a_blake3_build_survives_a_server_restart_with_default_retries() {
    let (mut farm, workspace) = (Farm::server(""), Workspace::of(DEFAULT_BAZEL, "example"));
    let _worker = farm.worker("one", "").await;
    workspace.append(".bazelrc", "startup --digest_function=blake3");
    workspace.append(
        "BUILD",
        r#"genrule(name = "slow", outs = ["slow.txt"],
                   cmd = "echo >>$$T/started; until [ -e $$T/go ]; do sleep 0.02; done; echo done >$@")"#,
    );
    let build = workspace.start(&farm, "build //:slow //:hello --grpc_keepalive_time=10s");
    let pinged =
        |worker: &headroom_proto::v1::WorkerStatus| worker.running.iter().any(|run| run.seconds > 11);
    until("Bazel has had to send a ping", async || farm.status().await.workers.iter().any(pinged)).await;
    assert_eq!(farm.marks("started").len(), 1);
    farm.restart(Signal::KILL);
    farm.open_gate("go");
    build.await.success();
    assert_eq!(farm.marks("started").len(), 1);
    assert_eq!(std::fs::read_to_string(workspace.path("bazel-bin/slow.txt")).unwrap(), "done\n");
}

#[tokio::test]
async fn a_result_over_4_mib_is_explained_to_an_old_bazel_and_served_to_a_new_one() {
    let (farm, workspace) = (Farm::up(""), Workspace::empty(DEFAULT_BAZEL));
    let folder = vec!["d".repeat(250); 8].join("/");
    let outputs = format!("['{folder}/%d' % number for number in range(2200)]");
    let script = format!("cd $(RULEDIR)/{folder} && touch $$(seq 0 2199)");
    workspace.append("BUILD", &format!("genrule(name = 'many', outs = {outputs}, cmd = '{script}')"));
    let refused = workspace.start(&farm, "build //:many").await;
    assert_contains(&refused.log, &["Bazel 7.7.1 can receive only 4 MiB", "Use Bazel 8.8 or 9.2"]);

    let client = farm.client().await;
    let paths: Vec<_> = (0..2200).map(|number| format!("{folder}/{number}")).collect();
    let job = Job::sh(&format!("cd {folder} && touch $(seq 0 2199)"))
        .outputs(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    for (version, is_served) in [("8.8.0", true), ("9.1.0", false), ("9.2.0", true), ("10.0.0-pre.1", true)] {
        let response = client.start_as_bazel(version, &job).await.finish().await;
        assert_eq!(
            response.result.map(|result| result.output_files.len()),
            is_served.then_some(2200),
            "{version}"
        );
    }
}
