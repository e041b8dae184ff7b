//! Tests the worker's memory governor with real processes. The same tests run on every memory backend: see
//! [`MemoryFixture::each`].

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::harness::{
    memory_fixture::{MemoryFixture, guest_backends, hog},
    *,
};

async fn peak_mib(fixture: &MemoryFixture, run: Run) -> u64 {
    fixture.farm.client().await.measure(run).await.1.peak_bytes >> 20
}

/// Starts a long compile that holds 60 MiB, and three newer neighbours that hold 100 MiB each.
async fn fill_worker(fixture: &MemoryFixture, growth: &str) -> Vec<Run> {
    let long = format!("./hog mark long grow 60 spin 2000 mark spun gate go {growth} mark grown gate done");
    let mut runs = vec![fixture.start(&long).await];
    fixture.farm.wait_for_marks("spun", 1).await;
    for number in 0..3 {
        // Like many wrappers, this script hides how its child ended.
        runs.push(
            fixture.start(&format!("./hog grow 100 mark full gate done; echo $?; exit 0 # {number}")).await,
        );
    }
    fixture.farm.wait_for_marks("full", 3).await;
    fixture.until_worker("the worker is full", |worker| worker.usage_bytes >= 350 << 20).await;
    runs
}

async fn only_neighbours_ran_twice(fixture: &MemoryFixture, runs: Vec<Run>) {
    fixture.farm.open_gate("done");
    for (number, run) in runs.into_iter().enumerate() {
        assert_eq!(stdout(&run.succeed().await), if number == 0 { "" } else { "0" });
    }
    assert_eq!(fixture.farm.marks("long").len(), 1);
    assert!(fixture.farm.marks("full").len() > 3);
}

#[tokio::test]
async fn a_long_compile_grows_to_three_quarters_and_starts_once() {
    MemoryFixture::each("--memory 400M --slots 4 --park=false", async |fixture| {
        let runs = fill_worker(fixture, "rate 200 grow 240").await;
        fixture.farm.open_gate("go");
        fixture.farm.wait_for_marks("grown", 1).await;
        until("the neighbours give way", async || fixture.farm.counts().await.evicted >= 3).await;
        only_neighbours_ran_twice(fixture, runs).await;
    })
    .await;
}

#[tokio::test]
async fn the_kernels_oom_killer_also_kills_newer_actions_before_the_long_compile() {
    MemoryFixture::each("--memory 400M --slots 4 --park=false", async |fixture| {
        let growth = match (fixture.backend.as_str(), guest_backends()) {
            // With /proc alone, only the host's own memory is a limit.
            ("proc", None) => return,
            ("proc", Some(_)) => format!("grow {}", available_mib() - 260),
            _ => "grow 240".into(),
        };
        let runs = fill_worker(fixture, &growth).await;
        let score = format!("/proc/{}/oom_score_adj", fixture.farm.marks("long")[0]);
        until("the long compile is shielded", async || fs::read_to_string(&score).unwrap() != "1000\n").await;
        fixture.worker.signal(Signal::STOP);
        fixture.farm.open_gate("go");
        fixture.farm.wait_for_marks("grown", 1).await;
        assert!(!fixture.farm.marks("full").iter().all(|pid| is_alive(pid)));
        fixture.farm.open_gate("done");
        until("the long compile ends", async || !is_alive(&fixture.farm.marks("long")[0])).await;
        fixture.worker.signal(Signal::CONT);
        only_neighbours_ran_twice(fixture, runs).await;
    })
    .await;
}

#[tokio::test]
async fn an_action_too_large_for_the_pool_fails_once_and_succeeds_on_a_larger_worker() {
    MemoryFixture::each("--memory 100M", async |fixture| {
        let script = "./hog mark ran grow 120 gate room";
        let response = fixture.start(script).await.finish().await;
        let (code, message) = failure(&response);
        assert_eq!(code, Code::FailedPrecondition);
        assert_contains(
            message,
            &["needs more memory than pool \"default\" has", "alone on worker (100 MiB, the pool's largest)"],
        );
        assert_eq!(fixture.farm.marks("ran").len(), 1);

        let _large = fixture.farm.worker("large", "--memory 200M --memory-backend proc").await;
        fixture.farm.open_gate("room");
        assert_eq!(fixture.start(script).await.succeed().await.execution_metadata.unwrap().worker, "large");
        assert_eq!(fixture.farm.marks("ran").len(), 2);
    })
    .await;
}

#[tokio::test]
async fn a_real_failure_runs_once_whatever_it_prints() {
    MemoryFixture::each("--memory 200M --slots 2", async |fixture| {
        // A failure must not be taken for a lack of memory, even on a worker that is nearly full.
        let _neighbour = fixture.start("./hog grow 168 gate done").await;
        fixture.until_worker("the worker is nearly full", |worker| worker.usage_bytes > 162 << 20).await;
        for (script, code) in [
            ("exit 137", 137),
            ("kill -9 $$", 137),
            ("echo 'error: no matching function for std::bad_alloc(int); out of memory' >&2; exit 1", 1),
            ("echo 'g++: fatal error: Killed signal terminated program cc1plus' >&2; exit 1", 1),
        ] {
            let response = fixture.start(&format!("mark ran; {script}")).await.finish().await;
            assert_eq!(response.result.unwrap().exit_code, code);
        }
        assert_eq!((fixture.farm.marks("ran").len(), fixture.farm.counts().await.evicted), (4, 0));
    })
    .await;
}

#[tokio::test]
async fn usage_sums_processes_but_not_shared_pages_or_page_cache() {
    MemoryFixture::each("--memory 200M", async |fixture| {
        let run = fixture.start(
            "dd if=/dev/zero of=$T/cached bs=1M count=250 2>/dev/null
             ./hog grow 60 fork fork fork mark held gate done & ./hog grow 40 mark held gate done; wait",
        );
        let run = run.await;
        fixture.farm.wait_for_marks("held", 2).await;
        fixture.until_worker("both are measured", |worker| worker.usage_bytes > 97 << 20).await;
        fixture.farm.open_gate("done");
        let peak = peak_mib(fixture, run).await;
        // Counting each fork in full would give 280 MiB. The proportional shares in /proc can add up to too much
        // while the processes exit.
        assert!((97..if fixture.backend == "proc" { 170 } else { 115 }).contains(&peak), "{peak}");
    })
    .await;
}

#[tokio::test]
async fn a_page_counts_once_and_only_if_it_cannot_be_reclaimed() {
    let shared = tempfile::tempdir_in(if guest_backends().is_some() { "/dev" } else { "/dev/shm" }).unwrap();
    fs::set_permissions(shared.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let file = shared.path().join("file").display().to_string();
    let map = format!("./hog map {file} mark ready gate done &").repeat(4);
    for (script, processes, mib) in [
        (format!("./hog grow 12 {} mark ready gate done", "fork ".repeat(100)), 1, 12),
        (format!("truncate -s 120M {file}; {map} wait; rm {file}"), 4, 120),
        ("./hog grow 120 free grow 120 mark ready gate done".into(), 1, 120),
    ] {
        MemoryFixture::each("--memory 200M", async |fixture| {
            let run = fixture.start(&script).await;
            fixture.farm.wait_for_marks("ready", processes).await;
            let expected = (mib - 4) << 20..(mib + 30) << 20;
            fixture.until_worker("it is measured", |worker| expected.contains(&worker.usage_bytes)).await;
            fixture.farm.open_gate("done");
            let peak = peak_mib(fixture, run).await;
            assert!(peak < mib * 13 / 10 + 40, "{script}: {peak}");
            assert_eq!(fixture.farm.counts().await.evicted, 0);
        })
        .await;
    }
}

#[tokio::test]
async fn cgroups_are_removed_however_the_worker_ends() {
    for signal in [Signal::INT, Signal::KILL] {
        MemoryFixture::each("--slots 2", async |fixture| {
            let _run = fixture.start("cat /proc/self/cgroup >$T/groups; mark started; gate never").await;
            fixture.farm.wait_for_marks("started", 1).await;
            let groups = fixture.farm.marks("groups").join("/");
            let made = groups.split('/').find(|name| name.starts_with("headroom-"));
            assert_eq!(made.is_none(), fixture.backend == "proc", "{groups}");
            let Some(made) = made else { return };
            let exists = || {
                !Command::new("find")
                    .args(["/sys/fs/cgroup", "-name", made])
                    .output()
                    .unwrap()
                    .stdout
                    .is_empty()
            };
            assert!(exists());
            fixture.worker.end(signal);
            until("the groups are gone", async || !exists()).await;
        })
        .await;
    }
}

fn available_mib() -> u64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}

fn assert_in_guest() {
    assert!(guest_backends().is_some(), "this test takes over its host, so it runs only in a guest");
}

#[tokio::test]
#[ignore = "make test-backends runs it, in a guest"]
async fn swapped_memory_counts() {
    assert_in_guest();
    output_of(Command::new("swapon").arg("/dev/swap"));
    MemoryFixture::each("--memory 100M", async |fixture| {
        let run = fixture.start("./hog grow 60 swap mark swapped gate go grow 60 gate never").await;
        let status = fs::read_to_string(format!(
            "/proc/{}/status",
            fixture.farm.wait_for_marks("swapped", 1).await[0]
        ))
        .unwrap();
        let swapped = status.lines().find_map(|line| line.strip_prefix("VmSwap:")?.split_whitespace().next());
        assert!(swapped.unwrap().parse::<u64>().unwrap() > 50 << 10, "{status}");
        fixture.farm.open_gate("go");
        assert_contains(failure(&run.finish().await).1, &["needs more memory"]);
    })
    .await;
    output_of(Command::new("swapoff").arg("/dev/swap"));
}

#[tokio::test]
#[ignore = "make test-backends runs it, in a guest"]
async fn the_budget_shrinks_while_another_program_holds_the_hosts_memory() {
    assert_in_guest();
    MemoryFixture::each("--memory 600M --slots 2 --park=false", async |fixture| {
        let mut runs = vec![fixture.start("./hog mark long grow 150 spin 1500 mark held gate done").await];
        fixture.farm.wait_for_marks("held", 1).await;
        runs.push(fixture.start("./hog grow 150 mark held gate done").await);
        fixture.farm.wait_for_marks("held", 2).await;

        // The other program leaves less memory than the reserve that the worker keeps free.
        let mut other = Command::new(hog());
        other.env("T", fixture.farm.path("")).args([
            "grow",
            &(available_mib() - 30).to_string(),
            "gate",
            "never",
        ]);
        let other = Process::start(&mut other, fixture.farm.path("other.log"));
        fixture
            .until_worker("the newer action gives way", |worker| {
                worker.budget_bytes < 300 << 20 && worker.running.len() == 1
            })
            .await;
        assert!(is_alive(&other.pid().to_string()));
        drop(other);
        fixture.until_worker("the budget is back", |worker| worker.budget_bytes == 600 << 20).await;
        fixture.farm.open_gate("done");
        for run in runs {
            run.succeed().await;
        }
        assert_eq!(fixture.farm.marks("long").len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_large_failing_action_that_only_prints_out_of_memory_keeps_its_result() {
    MemoryFixture::each("--memory 200M", async |fixture| {
        let run = fixture.start("./hog grow 175 gate done; echo 'FAIL: out of memory handler'; exit 3").await;
        fixture.until_worker("the worker is nearly full", |worker| worker.usage_bytes > 170 << 20).await;
        fixture.farm.open_gate("done");
        assert_eq!(run.finish().await.result.unwrap().exit_code, 3);
    })
    .await;
}

#[tokio::test]
async fn a_file_left_on_tmpfs_does_not_count_against_later_actions() {
    let shared = tempfile::tempdir_in(if guest_backends().is_some() { "/dev" } else { "/dev/shm" }).unwrap();
    fs::set_permissions(shared.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    MemoryFixture::each("--memory 200M", async |fixture| {
        let file = shared.path().join(&fixture.backend);
        fixture
            .start(&format!("dd if=/dev/zero of={} bs=1M count=150", file.display()))
            .await
            .succeed()
            .await;
        fixture.start("./hog grow 160").await.succeed().await;
        assert_eq!(fixture.farm.counts().await.evicted, 0);
        fs::remove_file(file).unwrap();
    })
    .await;
}
