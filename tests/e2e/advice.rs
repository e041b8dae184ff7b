//! Tests the advice page, in real Chromium.

use futures::future::join_all;

use crate::harness::{browser::Browser, *};

async fn advice(farm: &Farm, browser: &Browser) -> String {
    browser.open(&format!("{}/advice", farm.http())).await;
    browser.text(".advice .notice").await
}

/// Returns a compile that holds `mib` of memory for three seconds.
fn compile(source: &str, mib: u32) -> Job {
    Job::compile(source, &format!("perl -e 'vec($x, ({mib} << 20) - 1, 8) = 1; sleep 3'"))
}

#[tokio::test]
async fn the_advised_size_is_what_the_work_needed_whichever_workers_are_there() {
    let (farm, browser) = (Farm::server(""), Browser::start().await);
    let small = farm.worker("small", "--memory 512M --slots 2").await;
    let client = farm.client().await;
    let jobs =
        ["-O1", "-O2"].map(|flag| compile("same.cc", 295).arguments(&[flag]).property("memory", "300M"));
    join_all(
        ["one", "two"]
            .iter()
            .zip(&jobs)
            .map(async |(build, job)| client.start_for(build, "//:same", job).await.succeed().await),
    )
    .await;
    let expected = "Workers of 640 MiB would have cut the time of the last 2 actions";
    assert_contains(&advice(&farm, &browser).await, &[expected, "One more worker of 512 MiB with 2 slots"]);
    browser.inspect("short-advice").await;

    drop(small);
    until("the worker has left", async || farm.status().await.workers.is_empty()).await;
    assert_contains(&advice(&farm, &browser).await, &[expected, "no worker now"]);

    let _advised = farm.worker("advised", "--memory 640M --slots 2").await;
    let shown = advice(&farm, &browser).await;
    assert!(shown.contains("has helped") && !shown.contains("would have"), "{shown}");
}

#[tokio::test]
async fn guesses_and_lower_bounds_promise_nothing_and_waiting_actions_are_named() {
    let (farm, browser) = (Farm::up("--memory 512M --slots 8"), Browser::start().await);
    let client = farm.client().await;
    join_all((0..8).map(async |number| client.succeed(&compile(&format!("{number}.cc"), 20)).await)).await;
    assert_eq!(advice(&farm, &browser).await, "More workers or larger ones would have saved little time.");

    client.run(&compile("huge.cc", 900)).await;
    if let Ok(run) = client.try_start(&compile("greedy.cc", 1).property("memory", "4G")).await {
        run.finish().await;
    }
    let shown = advice(&farm, &browser).await;
    assert_contains(&shown, &["It needs more than that", "asked for 4 GiB"]);
    assert!(!shown.contains("Workers of"), "{shown}");

    let held = |number: u32| Job::compile(&format!("held{number}.cc"), "gate end").property("memory", "400M");
    let _runs = join_all((0..26).map(async |number| client.start(&held(number)).await)).await;
    assert_contains(&advice(&farm, &browser).await, &["waiting now: 25 for memory"]);
}
