//! Tests how workers drain and exit.

use rustix::process::Signal;

use crate::harness::*;

async fn wait_until_draining(farm: &Farm) {
    until("it drains", async || farm.status().await.workers.iter().any(|worker| worker.state == "draining"))
        .await;
}

#[tokio::test]
async fn a_draining_worker_finishes_what_it_has_and_takes_no_more() {
    for by_signal in [true, false] {
        let farm = Farm::server("");
        let (mut worker, client) =
            (farm.worker("first", "--slots 2 --drain-timeout 1h").await, farm.client().await);
        let running = client.start(&Job::sh("mark runs; gate go")).await;
        farm.wait_for_marks("runs", 1).await;
        if by_signal {
            worker.signal(Signal::TERM);
        } else {
            assert_contains(&error_of(&mut farm.command("drain frist")), &["Did you mean \"first\"?"]);
            assert_eq!(output_of(&mut farm.command("drain FIRST")), "draining first");
        }
        wait_until_draining(&farm).await;
        let later = client.start(&Job::sh("true")).await;
        farm.open_gate("go");
        assert_eq!(running.succeed().await.execution_metadata.unwrap().worker, "first");
        assert!(worker.exit().await.success());
        let _second = farm.worker("second", "").await;
        assert_eq!(later.succeed().await.execution_metadata.unwrap().worker, "second");
    }
}

#[tokio::test]
async fn an_action_that_a_drain_cuts_short_is_requeued_and_not_counted_as_lost() {
    for how in [
        "timeout",
        "second signal",
        "drain --pool default --now --wait",
        "drain first --timeout 1s",
        "failure",
    ] {
        let farm = Farm::server("");
        let timeout = if how == "timeout" { "1s" } else { "1h" };
        let mut worker = farm.worker("first", &format!("--drain-timeout {timeout}")).await;
        let run = farm
            .client()
            .await
            .start(&Job::sh("mark runs; [ $(wc -l <$T/runs) = 2 ] || { gate fail; false; }"))
            .await;
        farm.wait_for_marks("runs", 1).await;
        if how.starts_with("drain") {
            output_of(&mut farm.command(how));
        } else {
            worker.signal(Signal::TERM);
        }
        if how == "second signal" {
            wait_until_draining(&farm).await;
            worker.signal(Signal::TERM);
        } else if how == "failure" {
            // The action now fails, as g++ does when the signal has reached cc1plus.
            wait_until_draining(&farm).await;
            farm.open_gate("fail");
        }
        assert!(worker.exit().await.success(), "{how}");
        let _second = farm.worker("second", "").await;
        assert_eq!(run.succeed().await.execution_metadata.unwrap().worker, "second");
        assert_eq!(farm.counts().await.lost, 0, "{how}");
    }
}

#[tokio::test]
async fn up_caches_what_it_finishes_after_sigterm_and_keeps_serving_after_a_drain() {
    // At the end no worker is left to check the result.
    let config = "[pools.default]\nallow-unchecked-hits = true";
    let mut farm = Farm::start("up --name local --slots 4 --memory 4G --drain-timeout 1h", config);
    let job = Job::sh("mark runs; gate go");
    let _run = farm.client().await.start(&job).await;
    farm.wait_for_marks("runs", 1).await;
    farm.server.signal(Signal::TERM);
    wait_until_draining(&farm).await;
    farm.open_gate("go");
    assert!(farm.server.exit().await.success());

    farm.restart(Signal::KILL);
    output_of(&mut farm.command("drain local --wait"));
    assert!(farm.status().await.workers.is_empty() && farm.client().await.run(&job).await.cached_result);
}

#[tokio::test]
async fn an_idle_worker_exits_but_not_while_an_action_runs() {
    let farm = Farm::server("");
    let run = farm.client().await.start(&Job::sh("mark runs; gate go")).await;
    let mut busy = farm.start_worker(headroom(), "busy", "--idle-timeout 2s");
    farm.wait_for_marks("runs", 1).await;
    // The idle worker starts later and has a longer timeout, so the busy worker's timeout has passed when it exits.
    assert!(farm.start_worker(headroom(), "idle", "--idle-timeout 3s").exit().await.success());
    assert_eq!(farm.status().await.workers[0].state, "ready");
    farm.open_gate("go");
    run.succeed().await;
    assert!(busy.exit().await.success());
    assert_contains(&busy.log(), &["with nothing to do"]);
}

#[tokio::test]
async fn the_ready_file_exists_while_the_worker_is_in_its_pool() {
    let mut farm = Farm::server("");
    let ready = farm.path("ready");
    let mut worker = farm.worker("node", &format!("--ready-file {}", ready.display())).await;
    until("it has joined", async || ready.exists()).await;
    farm.server.end(Signal::KILL);
    until("it has lost the server", async || !ready.exists()).await;
    farm.restart(Signal::KILL);
    until("it has joined again", async || ready.exists()).await;
    worker.end(Signal::TERM);
    assert!(!ready.exists());
}

#[tokio::test]
async fn a_worker_returns_its_actions_to_the_queue_before_its_time_limit() {
    let farm = Farm::server("");
    let run = farm.client().await.start(&Job::sh("mark runs; gate go")).await;
    assert!(farm.start_worker(headroom(), "brief", "--time-limit 6s").exit().await.success());
    assert_eq!(farm.marks("runs").len(), 1);
    farm.open_gate("go");
    let _unlimited = farm.worker("lasting", "").await;
    run.succeed().await;
    assert_eq!(farm.counts().await.lost, 0);
}

#[tokio::test]
async fn a_guessed_duration_does_not_keep_an_action_from_a_worker_with_a_time_limit() {
    let farm = Farm::server("");
    // This entry shares only its output with the action below, so its duration is just a guess for that action.
    let entry = serde_json::json!([{"output": "out", "name": "out", "pool": "default", "flags": "1", "peak_bytes": 1 << 20, "duration_ms": 7_200_000}]);
    std::fs::write(farm.path("history.json"), entry.to_string()).unwrap();
    output_of(farm.command("history import").arg(farm.path("history.json")));
    let _time_limited = farm.worker("brief", "--time-limit 1h").await;
    farm.client().await.succeed(&Job::sh("echo >out").outputs(&["out"])).await;
}
