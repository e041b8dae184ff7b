//! Tests full disks on workers, and the limits on one action's disk space and processes.

use std::fs;

use crate::harness::*;

const SIZE: usize = 2_000_000;

fn farm() -> Farm {
    Farm::server("allow-unauthenticated = true\n[scheduler]\nmax-lost-runs = 2")
}

async fn small_disk_worker(farm: &Farm, name: &str, flags: &str) -> Process {
    let program = unprivileged::with_small_disk(farm, &farm.path(name), "size=64m,nr_inodes=4k");
    farm.worker_from(program, name, flags).await
}

#[tokio::test]
async fn a_run_on_a_full_disk_is_neither_cached_nor_reported_as_a_failure() {
    // The first script ignores a write error. The second removes its output when it fails, as a compiler does.
    let source = format!("char data[{SIZE}] = {{1}};");
    for script in [format!("head -c {SIZE} /dev/zero >out; true"), "gcc -c data.c -o out".into()] {
        let farm = farm();
        let worker = small_disk_worker(&farm, "node", "").await;
        let client = farm.client().await;
        let job =
            Job::sh(&format!("mark runs; gate go; {script}; code=$?; mark wrote; gate freed; exit $code"));
        let job = job.file("data.c", &source).outputs(&["out"]);
        let run = client.start(&job).await;
        farm.wait_for_marks("runs", 1).await;
        let filler = unprivileged::fill_disk(&worker, &farm.path("node"));
        farm.open_gate("go");
        until("it has met the full disk", async || {
            !farm.marks("wrote").is_empty() || farm.counts().await.lost > 0
        })
        .await;
        fs::remove_file(filler).unwrap();
        farm.open_gate("freed");
        for result in [run.succeed().await, client.succeed(&job).await] {
            assert!(result.output_files[0].digest.as_ref().unwrap().size_bytes >= SIZE as i64, "{script}");
        }
    }
}

#[tokio::test]
async fn an_action_that_only_prints_a_disk_full_error_runs_twice_and_its_result_is_returned_but_not_cached() {
    let farm = farm();
    let _worker = small_disk_worker(&farm, "node", "").await;
    let client = farm.client().await;
    for (name, script, code) in [
        ("test", "echo 'FAIL: expected Disk quota exceeded'; exit 1", 1),
        ("large", "fallocate -l 1G out; true", 0),
    ] {
        for runs in [2, 4] {
            let result = client.run(&Job::sh(&format!("mark {name}; {script}"))).await.result.unwrap();
            assert_eq!((result.exit_code, farm.marks(name).len()), (code, runs));
            assert_eq!(farm.status().await.workers[0].state, "ready");
        }
    }
}

#[tokio::test]
async fn an_action_waits_for_a_busy_healthy_worker_and_spends_no_retries_on_full_disks() {
    let farm = farm();
    let _healthy = farm.worker("sound", "").await;
    let client = farm.client().await;
    let busy = client.start(&Job::sh("mark busy; gate go")).await;
    farm.wait_for_marks("busy", 1).await;
    let mut full = Vec::new();
    for name in ["full1", "full2", "full3"] {
        full.push(small_disk_worker(&farm, name, "").await);
        unprivileged::fill_disk(full.last().unwrap(), &farm.path(name));
    }
    let waiting = client.start(&Job::sh("cat in").file("in", "ran")).await;
    until("each full worker has had it, and has rested", async || {
        let status = farm.status().await;
        let counts = status.actions.unwrap();
        counts.failed > 0
            || (counts.lost == 3 && status.workers.iter().all(|worker| worker.state != "quarantined"))
    })
    .await;
    farm.open_gate("go");
    assert_eq!(waiting.succeed().await.execution_metadata.unwrap().worker, "sound");
    assert_eq!(farm.counts().await.lost, 3);
    busy.succeed().await;
}

#[tokio::test]
async fn an_action_that_fills_the_disk_fails_alone_and_is_told_why() {
    let farm = farm();
    let _worker = small_disk_worker(&farm, "node", "--slots 2").await;
    let client = farm.client().await;
    for script in [
        "while :; do head -c 1M /dev/zero; done >out",
        "exec 3>gone; rm gone; while :; do head -c 1M /dev/zero >&3; done",
        "n=0; while n=$((n + 1)); do echo -n >$n; done",
    ] {
        let neighbour =
            client.start(&Job::sh("head -c 100000 /dev/zero | tee out | wc -c").arguments(&[script])).await;
        let response = client.run(&Job::new(&["bash", "-c", script])).await;
        assert_contains(
            failure(&response).1,
            &["needs more disk than pool \"default\" has", "after the action wrote"],
        );
        assert_eq!(stdout(&neighbour.succeed().await), "100000");
    }
}

#[tokio::test]
async fn an_action_is_held_to_its_limits_of_disk_and_processes() {
    for sandbox in ["namespaces", "none"] {
        let farm = farm();
        let flags = format!("--sandbox {sandbox} --action-disk 4M --action-processes 50");
        let _worker = farm.worker_from(unprivileged::headroom(&farm, &[]), "node", &flags).await;
        let client = farm.client().await;
        let within_limits = Job::sh("head -c 3M big >out; for n in $(seq 20); do sleep 0.2 & done; wait");
        let within_limits =
            within_limits.file("big", blob(1, 8 << 20).1).with(|job| job.action.do_not_cache = true);
        for (script, phrase) in [
            ("head -c 5M /dev/zero >$TMPDIR/big", "may write 4 MiB. Raise the worker's --action-disk"),
            ("head -c 5M /dev/zero >big", "may write 4 MiB"),
            ("for n in $(seq 80); do sleep 600 & done; wait", "over 50 processes and threads"),
        ] {
            assert_contains(failure(&client.run(&Job::sh(script)).await).1, &[phrase]);
            client.succeed(&within_limits).await;
        }
    }
}
