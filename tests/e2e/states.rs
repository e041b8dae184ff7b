//! Tests that the pages and `explain` give the true state of actions, through restarts and odd endings.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    browser::Browser,
    *,
};

fn record_of(farm: &Farm, query: &str) -> Value {
    json_of(&mut farm.command(&format!("explain {query}")))["actions"][0]["action"].take()
}

/// Waits until the server has stored the records that it has now. It stores them together, once a second.
async fn until_records_are_stored(farm: &Farm) {
    let uptime = farm.status().await.uptime_seconds;
    until("the records are stored", async || farm.status().await.uptime_seconds > uptime + 2).await;
}

#[tokio::test]
async fn what_was_in_progress_when_the_farm_stopped_is_lost() {
    let browser = Browser::start().await;
    for (signal, is_shared) in [(Signal::INT, false), (Signal::KILL, false), (Signal::KILL, true)] {
        let shared_store = is_shared.then(SharedStore::new);
        let mut farm = shared_store.as_ref().map_or_else(
            || Farm::up("--slots 2"),
            |store| store.server("server", "[scheduler]\nworker-timeout = 2"),
        );
        let worker = if is_shared { Some(farm.worker("local", "--slots 2").await) } else { None };
        let (client, mut runs) = (farm.client().await, Vec::new());
        for number in 0..6 {
            let job = Job::compile(
                &format!("{number}.cc"),
                if number < 2 { "true" } else { "mark began; gate never" },
            );
            assert!(
                client
                    .result(
                        client.function.parse(client.upload(&job).await.action_digest.as_ref(), "").unwrap()
                    )
                    .await
                    .is_err()
            );
            let run = client.start_for("nightly", "//:all", &job).await;
            if number < 2 { _ = run.succeed().await } else { runs.push(run) }
        }
        farm.wait_for_marks("began", 2).await;
        until_records_are_stored(&farm).await;
        farm.server.end(signal);
        drop((worker, runs));
        farm.restart(signal);

        until("a server leads", async || http::get(&farm, "/builds").code == 200).await;
        browser.open(&format!("{}/build?id=nightly", farm.http())).await;
        // The journal has the two that were running on a separate worker, and they wait for their client to come back.
        let [state, counts] =
            if is_shared { ["active", "2 lost 2 queued"] } else { ["unfinished", "2 succeeded 4 lost"] };
        browser.shows("h1 + .badge", state).await;
        browser.shows(".progress", counts).await;
        assert_contains(&browser.text("main").await, &["2 of 6"]);
        assert!(farm.status().await.lookup_only_builds.is_empty());
        browser.follow("5.cc").await;
        assert_contains(&browser.text("#verdict").await, &["The server stopped while it was in progress"]);
    }
}

#[tokio::test]
async fn an_action_that_waits_after_an_eviction_is_the_same_one_after_a_restart() {
    let mut farm = Farm::server("[pools.default]\ncapacity = '4G'");
    let _small = farm.worker("small", "--memory 200M").await;
    let job = Job::compile("big.cc", "head -c 300M /dev/zero | tail -c 300M | gate end");
    let _run = farm.client().await.start_for("nightly", "//:big", &job).await;
    until("it is evicted", async || farm.counts().await.evicted == 1).await;
    let before = record_of(&farm, "big.cc");
    farm.restart(Signal::TERM);
    assert_eq!(record_of(&farm, "big.cc")["state"], "lost");

    let _large = farm.worker("large", "--memory 1G").await;
    farm.open_gate("end");
    farm.client().await.start_for("nightly", "//:big", &job).await.succeed().await;
    for _ in 0..2 {
        let after = record_of(&farm, "big.cc");
        assert_eq!((&after["id"], &after["runs"][0]), (&before["id"], &before["runs"][0]));
        assert_eq!((&after["state"], &after["runs"][1]["worker"]), (&"succeeded".into(), &"large".into()));
        let page = http::get(&farm, "/build?id=nightly").text();
        assert!(page.contains("1 of 1") && !page.contains("1 lost"), "{page}");
        farm.restart(Signal::TERM);
    }
}

#[tokio::test]
async fn the_time_for_which_the_server_was_away_is_not_part_of_a_run() {
    let (mut farm, browser) = (Farm::server(""), Browser::start().await);
    let _worker = farm.worker("node1", "").await;
    let job = Job::compile("slow.cc", "mark began; gate away; sleep 3; mark ended");
    let name = farm.client().await.start_for("nightly", "//:slow", &job).await.latest.name;
    until("it is measured", async || record_of(&farm, "slow.cc")["runs"][0]["curve_ms"][0].is_u64()).await;
    farm.server.end(Signal::TERM);
    farm.open_gate("away");
    farm.wait_for_marks("ended", 1).await;
    let ended_at = std::time::Instant::now();
    until("the server has been away for longer", async || ended_at.elapsed().as_secs() >= 4).await;
    let restarted_at_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    farm.restart(Signal::TERM);
    farm.client().await.wait(&name).await.unwrap().succeed().await;

    let record = record_of(&farm, "slow.cc");
    let [start, end] =
        ["started_at_ms", "ended_at_ms"].map(|field| record["runs"][0][field].as_u64().unwrap());
    assert!(end >= start + 3000 && end + 3000 <= restarted_at_ms, "{record}");
    browser.open(&format!("{}/action?id={}", farm.http(), record["id"].as_str().unwrap())).await;
    assert_contains(&browser.text(".plot").await, &["not measured"]);
    browser.inspect("gap-action").await;
}

#[tokio::test]
async fn odd_endings_of_bazels_actions_are_named() {
    let (farm, browser, workspace) =
        (Farm::up(""), Browser::start().await, Workspace::of(DEFAULT_BAZEL, "example"));
    host::write_script(&workspace.path("fails.sh"), "exit 1");
    workspace.append(
        "BUILD",
        "sh_test(name = 'fails', srcs = ['fails.sh'])
genrule(name = 'lazy', outs = ['made', 'forgotten'], cmd = 'touch $(location made)')
genrule(name = 'crash', outs = ['core'], cmd = 'kill -SEGV $$$$')",
    );
    for flag in ["-Wl,-O1", "-Wl,-O2"] {
        let arguments = format!("test --keep_going --linkopt={flag} //:fails //:lazy //:crash //:hello");
        assert!(!workspace.start(&farm, &arguments).await.succeeded);
    }
    let explain = |query: &str| output_of(&mut farm.command(&format!("explain {query}")));
    assert_contains(&explain("//:lazy"), &[": failed", "did not make its output", "/forgotten."]);
    assert_contains(&explain("//:crash"), &["exit code 139 (SIGSEGV)"]);
    assert_contains(&explain("bazel-bin/hello"), &["flag changed: -Wl,-O1 -> -Wl,-O2"]);
    assert!(!explain("//:fails").contains("succeeded"));

    browser.open(&farm.http()).await;
    for target in ["//:fails", "//:lazy"] {
        browser.search(target).await;
        assert_eq!(browser.texts(".actions .badge").await, ["failed", "failed"], "{target}");
    }
    browser.follow("Builds").await;
    browser.click(".builds a").await;
    assert_contains(&browser.text(".timeline .failed title").await, &["//:crash: failed"]);
}

#[tokio::test]
async fn a_worker_that_goes_away_is_shown_with_what_became_of_its_actions() {
    let (farm, browser) = (Farm::server("[scheduler]\nworker-timeout = 10"), Browser::start().await);
    let mut workers = [
        farm.worker("frozen", "").await,
        farm.worker("killed", "").await,
        farm.worker("restarted", "").await,
    ];
    let (client, mut runs) = (farm.client().await, Vec::new());
    for number in 0..3 {
        runs.push(client.start(&Job::compile(&format!("{number}.cc"), "mark began; gate end")).await);
    }
    farm.wait_for_marks("began", 3).await;
    browser.open(&farm.http()).await;
    workers[2].end(Signal::KILL);
    browser.shows(".worker", "restarted disconnected").await;
    let _again = farm.worker("restarted", "").await;
    let status = farm.status().await;
    assert_eq!((status.workers.len(), status.pools[0].running), (3, 3));

    workers[0].suspend().await;
    workers[1].end(Signal::KILL);
    browser.shows(".worker", "frozen silent").await;
    browser.shows(".worker", "killed disconnected").await;
    browser.shows("#absent", "It was silent for 10s. Of its actions, 1 went back to the queue.").await;
    browser
        .shows("#absent", "It disconnected, and did not return within 10s. Of its actions, 1 went back")
        .await;
    assert!(!farm.start_worker(headroom(), "odd", "--fact arch=sparc").exit().await.success());
    browser.shows("#absent", "odd refused").await;
    assert_contains(
        &output_of(&mut farm.command("status")),
        &["Worker killed of pool default was lost", "sparc"],
    );
    browser.inspect("absent-farm").await;
    browser.follow("See its lost runs").await;
    assert_eq!(browser.texts(".actions .badge").await, ["queued"]);
}
