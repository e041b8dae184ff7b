//! Tests parking through real workers. `make test-backends` runs these tests on every memory backend.

use std::{fs, process::Command, time::Duration};

use headroom_proto::{google::protobuf, v1};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{
    memory_fixture::{MemoryFixture, cc1plus, guest_backends, hog_compile, with_hog},
    *,
};

const WORKER: &str = "--memory 300M --slots 2";
/// An action that holds 150 MiB until the gate `go` opens, and then checks them.
const VICTIM: &str = "./hog mark victim grow 150 mark held gate go check mark after";

/// Starts `victim`, and then an action with more CPU time that grows until the two do not fit. That action ends when
/// the gate `leave` opens. Returns the victim's run and the other's.
async fn collide(fixture: &MemoryFixture, victim: &Job) -> (Run, Run) {
    let victim = fixture.client.start(victim).await;
    let pid = fixture.farm.wait_for_marks("held", 1).await.remove(0);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: u64 = stat.split(' ').skip(13).take(2).map(|field| field.parse::<u64>().unwrap()).sum();
    // An emulated worker can be too slow to act before the kernel does.
    let rate = if guest_backends().is_some() { 40 } else { 400 };
    let other =
        format!("./hog mark other spin {} rate {rate} grow 250 mark grown gate leave", 300 + 20 * ticks);
    (victim, fixture.client.start(&with_hog(&other).arguments(&["cc", "-c", "other.cc"])).await)
}

async fn until_parked(fixture: &MemoryFixture) -> v1::RunningAction {
    fixture.until_worker("one is parked", |worker| worker.running.iter().any(|run| run.is_parked)).await;
    fixture.client.status().await.workers.remove(0).running.into_iter().find(|run| run.is_parked).unwrap()
}

async fn finish(fixture: &MemoryFixture, (victim, other): (Run, Run)) -> reapi::ExecuteResponse {
    fixture.farm.open_gate("leave");
    fixture.farm.open_gate("go");
    other.succeed().await;
    victim.finish().await
}

fn status_field(pid: &str, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

#[tokio::test]
async fn two_colliding_compiles_each_start_once() {
    // Each compile takes about 130 MiB.
    let source =
        include_str!("../workloads/hungry/table.h").replace("1200", "350").replace("#pragma once", "")
            + "unsigned sum() { constexpr Table<SEED> table; return table.sum; }";
    let compile = |seed: u32, gate: &str| {
        let script = format!(
            "mark {gate}-{seed}; gate {gate}; {} -quiet -ffreestanding -DSEED={seed} a.cc -o a.s",
            cc1plus()
        );
        Job::sh(&script).file("a.cc", &source).outputs(&["a.s"])
    };
    MemoryFixture::each("--memory 170M --slots 2", async |MemoryFixture { farm, client, .. }| {
        let runs = [client.start(&compile(1, "together")).await, client.start(&compile(2, "together")).await];
        farm.wait_for_marks("together-1", 1).await;
        farm.wait_for_marks("together-2", 1).await;
        farm.open_gate("together");
        let results = futures::future::join_all(runs.map(Run::succeed)).await;
        let counts = farm.counts().await;
        assert!(counts.parked > 0 && counts.evicted == 0, "{counts:?}");
        farm.open_gate("alone");
        for (seed, result) in (1..).zip(results) {
            assert_eq!(farm.marks(&format!("together-{seed}")).len(), 1);
            assert_eq!(result.output_files, client.succeed(&compile(seed, "alone")).await.output_files);
        }
    })
    .await;
}

#[tokio::test]
async fn a_parked_action_holds_neither_memory_nor_a_slot_and_is_shown_as_parked() {
    MemoryFixture::each(WORKER, async |fixture| {
        let runs = collide(fixture, &hog_compile(VICTIM)).await;
        let parked = until_parked(fixture).await;
        assert!(parked.parked_bytes > 145 << 20 && parked.usage_bytes < 20 << 20, "{parked:?}");
        assert!(status_field(&fixture.farm.marks("victim")[0], "RssAnon:").unwrap() < 1024);
        fixture.farm.wait_for_marks("grown", 1).await;
        fixture.start("true").await.succeed().await;

        let shown = |command| output_of(&mut fixture.farm.command(command));
        assert_contains(&shown("status"), &["Runs: 1 parked, 0 stopped", "PARKED", "RESUMES WITH"]);
        assert_contains(&shown("explain hog.cc"), &["It has been parked on worker for"]);
        if guest_backends().is_none() {
            let page = |path: &str| http::get(&fixture.farm, path).text();
            assert_contains(
                &page("/metrics"),
                &["parks_total{pool=\"default\"} 1\n", "parked_actions{pool=\"default\"} 1\n"],
            );
            assert_contains(&page("/"), &["badge parked"]);
            assert_contains(&page(&format!("/action?id={}", parked.id)), &["badge parked"]);
        }

        let response = finish(fixture, runs).await;
        assert_eq!((response.result.unwrap().exit_code, response.message), (0, String::new()));
        assert_eq!(fixture.farm.marks("victim").len(), 1);
        assert_contains(&shown("explain hog.cc"), &["It succeeded", "It was parked once to make room"]);
    })
    .await;
}

#[tokio::test]
async fn parked_time_does_not_count_towards_the_timeout() {
    let seconds = if guest_backends().is_some() { 30 } else { 8 };
    let fixture = MemoryFixture::new("proc", WORKER).await;
    let timeout = Some(protobuf::Duration { seconds, nanos: 0 });
    let runs = collide(&fixture, &hog_compile(VICTIM).with(|job| job.action.timeout = timeout)).await;
    until_parked(&fixture).await;
    let has_outlasted = |run: &v1::RunningAction| run.is_parked && run.seconds > seconds.cast_unsigned();
    fixture.until_worker("its timeout has passed", |worker| worker.running.iter().any(has_outlasted)).await;
    let result = finish(&fixture, runs).await.result.unwrap();
    assert_eq!((result.exit_code, fixture.farm.marks("after").len()), (0, 1));
    let times = result.execution_metadata.unwrap();
    let lasted = times.execution_completed_timestamp.unwrap().seconds
        - times.execution_start_timestamp.unwrap().seconds;
    assert!(lasted >= seconds, "{lasted}");
}

#[tokio::test]
async fn an_action_that_may_notice_is_run_again_in_place_of_being_kept() {
    let fails_once = format!("{VICTIM}; [ $(wc -l <$T/victim) = 2 ]");
    let mut cases = vec![
        (hog_compile(VICTIM).env("TEST_TIMEOUT", "60"), "was stopped for memory at"),
        (with_hog(VICTIM), "it waits with a time limit of its own"),
        (hog_compile(&fails_once), "could not be kept: it failed afterwards"),
    ];
    // The guest's `timeout` is BusyBox's, which has no timer.
    cases.extend(
        guest_backends()
            .is_none()
            .then(|| (hog_compile(&format!("timeout 900 {VICTIM}")), "it has a timer of its own")),
    );
    for (victim, expected) in cases {
        let fixture = MemoryFixture::new("proc", WORKER).await;
        // The other action is a test, so that it is not parked in the victim's place.
        let victim = fixture.client.start(&victim).await;
        fixture.farm.wait_for_marks("held", 1).await;
        // It passes the budget by too little for the worker to give up a parking that is slow.
        let other = with_hog("./hog spin 2500 grow 130 rate 40 grow 35 mark grown gate leave")
            .env("TEST_TIMEOUT", "60");
        let other = fixture.client.start(&other).await;
        fixture.farm.wait_for_marks("grown", 1).await;
        let response = finish(&fixture, (victim, other)).await;
        assert_contains(&response.message, &[expected]);
        assert_eq!((response.result.unwrap().exit_code, fixture.farm.marks("victim").len()), (0, 2));
    }
}

#[tokio::test]
async fn a_parked_action_survives_a_restart_of_the_server() {
    let mut fixture = MemoryFixture::new("proc", WORKER).await;
    let (victim, other) = collide(&fixture, &hog_compile(VICTIM)).await;
    until_parked(&fixture).await;
    fixture.farm.restart(Signal::KILL);
    fixture.client = fixture.farm.client().await;
    until("the worker is back", async || !fixture.farm.status().await.workers.is_empty()).await;
    until_parked(&fixture).await;
    let wait = async |run: Run| fixture.client.wait(&run.latest.name).await.unwrap();
    let response = finish(&fixture, (wait(victim).await, wait(other).await)).await;
    assert_eq!((response.result.unwrap().exit_code, fixture.farm.marks("victim").len()), (0, 1));
}

#[tokio::test]
async fn a_worker_that_is_stopped_hands_a_parked_action_back() {
    MemoryFixture::each(WORKER, async |fixture| {
        let _runs = collide(fixture, &hog_compile(VICTIM)).await;
        until_parked(fixture).await;
        fixture.worker.end(Signal::INT);
        assert!(!is_alive(&fixture.farm.marks("victim")[0]));
        until("both are queued again", async || fixture.farm.status().await.pools[0].queued == 2).await;
    })
    .await;
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Frozen,
    WritingOut,
    Parked,
    Resuming,
}

/// Kills the worker and its helpers while the victim is at `stage`. Returns false if that stage went by unseen.
async fn kill_the_worker_at(stage: Stage, fixture: &mut MemoryFixture) -> bool {
    let runs = collide(fixture, &hog_compile(VICTIM)).await;
    let pid = fixture.farm.marks("victim").remove(0);
    if matches!(stage, Stage::Parked | Stage::Resuming) {
        until_parked(fixture).await;
    }
    if stage == Stage::Resuming {
        fixture.farm.open_gate("leave");
    }
    let is_traced = || status_field(&pid, "TracerPid:") != Some(0);
    let mib = || status_field(&pid, "RssAnon:").unwrap() >> 10;
    let (has_begun, lasts): (&dyn Fn() -> bool, &dyn Fn() -> bool) = match stage {
        Stage::Frozen => (&is_traced, &|| mib() >= 150),
        Stage::WritingOut => (&|| mib() < 140, &|| mib() > 10),
        Stage::Parked => (&|| true, &|| mib() == 0),
        Stage::Resuming => (&|| mib() > 10, &|| mib() < 140),
    };
    let began = std::time::Instant::now();
    while !has_begun() {
        assert!(began.elapsed() < WAIT_TIMEOUT);
        // Some stages last only milliseconds, which is less than `until` waits.
        std::thread::sleep(Duration::from_micros(100));
    }
    fixture.worker.suspend().await;
    if !(is_traced() && lasts()) {
        return false;
    }

    // With the helpers gone first, only the kernel is left to kill the action.
    let worker = fixture.worker.pid().to_string();
    let all = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    for helper in all.filter(|other| status_field(other, "PPid:") == worker.parse().ok()) {
        kill_process(Pid::from_raw(helper.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    }
    _ = kill_process(Pid::from_raw(fixture.farm.marks("other")[0].parse().unwrap()).unwrap(), Signal::KILL);
    assert!(is_alive(&pid));
    fixture.worker.end(Signal::KILL);
    until("the victim is dead", async || !is_alive(&pid)).await;
    let work_dir = fs::read_dir(fixture.farm.path("worker/headroom-work")).unwrap().map(Result::unwrap);
    assert!(
        work_dir.map(|entry| entry.metadata().unwrap()).all(|entry| entry.is_dir() || entry.len() <= 4096)
    );
    drop(runs);
    true
}

#[tokio::test]
async fn a_worker_that_is_killed_at_any_stage_of_parking_leaves_no_process_to_run_on() {
    'stages: for stage in [Stage::Frozen, Stage::WritingOut, Stage::Parked, Stage::Resuming] {
        for _ in 0..30 {
            if kill_the_worker_at(stage, &mut MemoryFixture::new("proc", WORKER).await).await {
                continue 'stages;
            }
        }
        panic!("the worker was never caught at {stage:?}");
    }
}

#[tokio::test]
#[ignore = "make test-backends runs it, in a guest"]
async fn with_swap_and_a_cgroup_the_kernel_moves_the_memory() {
    assert!(guest_backends().is_some(), "this test turns swap on, so it runs only in a guest");
    output_of(Command::new("swapon").arg("/dev/swap"));
    MemoryFixture::each(WORKER, async |fixture| {
        let runs = collide(fixture, &hog_compile(VICTIM)).await;
        assert!(until_parked(fixture).await.usage_bytes < 20 << 20);
        let swapped = status_field(&fixture.farm.marks("victim")[0], "VmSwap:").unwrap() >> 10;
        assert_eq!(swapped > 100, fixture.backend != "proc", "{swapped}");
        assert_eq!(finish(fixture, runs).await.result.unwrap().exit_code, 0);
        assert_eq!(fixture.farm.marks("victim").len(), 1);
    })
    .await;
    output_of(Command::new("swapoff").arg("/dev/swap"));
}
