//! Tests workers that join, leave, hang and fail.

use rustix::process::Signal;

use crate::harness::{
    proxy::{Link, Proxy},
    *,
};

const SHORT_TIMEOUT_CONFIG: &str = "[scheduler]\nworker-timeout = '4s'\nmax-lost-runs = 2";

#[tokio::test]
async fn a_lost_workers_processes_end_and_its_action_is_retried_elsewhere() {
    for (signal, lost) in [(Signal::KILL, 1), (Signal::INT, 0), (Signal::STOP, 1)] {
        let farm = Farm::server(SHORT_TIMEOUT_CONFIG);
        let mut first = farm.worker("first", "").await;
        let run = farm
            .client()
            .await
            .start(&Job::sh("setsid sleep 600 & mark pid $!; [ $(wc -l <$T/pid) = 2 ] || gate never"))
            .await;
        let pid = farm.wait_for_marks("pid", 1).await.remove(0);
        let _second = farm.worker("second", "").await;
        first.signal(signal);

        let response = run.finish().await;
        assert_contains(&response.message, &["on first", "queued again"]);
        let result = response.result.unwrap();
        assert_eq!((result.exit_code, result.execution_metadata.unwrap().worker.as_str()), (0, "second"));
        assert_eq!(farm.counts().await.lost, lost);
        // A worker that was only suspended learns, when it resumes, that its lease is stale.
        first.signal(Signal::CONT);
        until("the first run is gone", async || !is_alive(&pid)).await;
    }
}

#[tokio::test]
async fn an_action_that_kills_its_workers_fails_after_max_lost_runs() {
    let farm = Farm::server(SHORT_TIMEOUT_CONFIG);
    let _workers = [farm.worker("a", "").await, farm.worker("b", "").await, farm.worker("c", "").await];
    // The action's parent is the slot's helper process, whose parent is the worker.
    let response = farm
        .client()
        .await
        .run(&Job::sh("mark runs; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); gate never"))
        .await;
    assert_eq!((failure(&response).0, farm.marks("runs").len()), (Code::FailedPrecondition, 2));
    assert_contains(failure(&response).1, &["was lost 2 times"]);
}

#[tokio::test]
async fn a_broken_connection_costs_no_work() {
    let farm = Farm::server("");
    let proxy = Proxy::to(&farm.url).await;
    let _worker = farm.worker("remote", &format!("--server {}", proxy.url)).await;
    let run =
        farm.client().await.start(&Job::sh("mark pid $$; gate go; echo made >out").outputs(&["out"])).await;
    let pid = farm.wait_for_marks("pid", 1).await.remove(0);
    proxy.set(Link::Down);
    until("the server notices", async || farm.status().await.workers[0].state == "disconnected").await;
    farm.open_gate("go");
    until("the command ends", async || !is_alive(&pid)).await;
    proxy.set(Link::Up);
    assert_eq!(run.succeed().await.output_files.len(), 1);
    assert_eq!(farm.marks("pid").len(), 1);
}

#[tokio::test]
async fn a_worker_that_is_cut_off_loses_its_lease_and_stops_the_run_on_its_return() {
    let farm = Farm::server(SHORT_TIMEOUT_CONFIG);
    let proxy = Proxy::to(&farm.url).await;
    let _far = farm.worker("far", &format!("--server {}", proxy.url)).await;
    let run =
        farm.client().await.start(&Job::sh("mark pid $$; [ $(wc -l <$T/pid) = 2 ] || gate never")).await;
    let pid = farm.wait_for_marks("pid", 1).await.remove(0);
    let _near = farm.worker("near", "").await;
    proxy.set(Link::Stalled);
    assert_eq!(run.succeed().await.execution_metadata.unwrap().worker, "near");
    proxy.set(Link::Up);
    until("the first run is gone", async || !is_alive(&pid)).await;
}

#[tokio::test]
async fn a_new_worker_cleans_up_the_orphans_of_one_that_was_killed_with_its_helpers() {
    for backend in ["auto", "proc"] {
        let (farm, flags) = (Farm::server(""), format!("--memory-backend {backend}"));
        let mut worker = farm.worker("one", &flags).await;
        // A traced process can open no file once its helper is dead. So each process marks itself only when it has
        // started up, and then waits on a pipe that is open already.
        let script = r#"touch junk; mkfifo pipe; exec 3<>pipe; wait='echo $$ >>"$0"; read line <&3'
            env -i setsid sh -c "$wait" "$T/pids" & setsid sh -c "$wait" "$T/pids" >&- 2>&- &
            mark helper $PPID; mark pids $$; read line <&3"#;
        let _run = farm.client().await.start(&Job::sh(script)).await;
        let pids = [farm.wait_for_marks("helper", 1).await, farm.wait_for_marks("pids", 3).await].concat();
        let cgroup = std::fs::read_to_string(farm.path("one/headroom-work/cgroup"));
        let mut unrelated = std::process::Command::new("sleep")
            .arg("600")
            .current_dir(farm.path("one/headroom-work"))
            .spawn()
            .unwrap();
        worker.suspend().await;
        rustix::process::kill_process(
            rustix::process::Pid::from_raw(pids[0].parse().unwrap()).unwrap(),
            Signal::KILL,
        )
        .unwrap();
        worker.end(Signal::KILL);
        assert!(pids[1..].iter().all(|pid| is_alive(pid)));

        let _next = farm
            .worker("next", &format!("{flags} --pool other --work-dir {}", farm.path("one").display()))
            .await;
        assert!(!pids.iter().any(|pid| is_alive(pid)));
        assert!(!files_under(&farm.path("one")).iter().any(|file| file.ends_with("junk")));
        assert!(!cgroup.is_ok_and(|path| std::path::Path::new(&path).exists()));
        assert!(unrelated.try_wait().unwrap().is_none());
        unrelated.kill().and_then(|()| unrelated.wait()).unwrap();
    }
}

#[tokio::test]
async fn a_server_that_was_suspended_does_not_time_out_its_workers() {
    let mut farm = Farm::server(SHORT_TIMEOUT_CONFIG);
    let _worker = farm.worker("steady", "").await;
    let run = farm.client().await.start(&Job::sh("mark runs; gate paused; sleep 5; mark slept")).await;
    farm.wait_for_marks("runs", 1).await;
    farm.server.signal(Signal::STOP);
    farm.open_gate("paused");
    farm.wait_for_marks("slept", 1).await;
    farm.server.signal(Signal::CONT);
    run.succeed().await;
    assert_eq!(farm.marks("runs").len(), 1);
}

#[tokio::test]
async fn a_faulty_worker_is_quarantined_and_status_says_why() {
    let farm = Farm::server("");
    let _broken = farm.worker("broken", "").await;
    std::fs::write(farm.path("broken/headroom-work/roots"), "a file where a directory belongs").unwrap();
    let run = farm.client().await.start(&Job::sh("true")).await;
    until("it is quarantined", async || {
        output_of(&mut farm.command("status")).contains("quarantined: the work directory failed")
    })
    .await;
    let _healthy = farm.worker("sound", "").await;
    assert_eq!(run.succeed().await.execution_metadata.unwrap().worker, "sound");
}

#[tokio::test]
async fn an_action_that_gets_sigterm_just_before_its_worker_does_is_retried_elsewhere() {
    let farm = Farm::server("");
    let mut first = farm.worker("first", "").await;
    let run = farm.client().await.start(&Job::sh("mark started $$; gate go")).await;
    let pid = farm.wait_for_marks("started", 1).await.remove(0);
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap(),
        Signal::TERM,
    )
    .unwrap();
    until("the action has died", async || !is_alive(&pid)).await;
    first.end(Signal::TERM);
    farm.open_gate("go");
    let _second = farm.worker("second", "").await;
    assert_eq!(run.succeed().await.execution_metadata.unwrap().worker, "second");
}

#[tokio::test]
async fn a_worker_needs_no_system_call_that_linux_3_10_lacks() {
    let farm = Farm::server("");
    host::compile(&farm.path("old-kernel"), include_str!("harness/old-kernel.c"), "-Wall -Werror -DOLD");
    let mut program = std::process::Command::new(farm.path("old-kernel"));
    program.arg(program_under_test());
    let mut worker = farm.worker_from(program, "old", "--sandbox none").await;
    let client = farm.client().await;
    // The change to an input makes the worker copy files too.
    let job = Job::sh(
        "sleep 600 & mark left $!; chmod u+w in; echo b >>in; mkdir out; cp in out; grep Seccomp: /proc/self/status",
    );
    let result = client.succeed(&job.file("in", "a").outputs(&["out"])).await;
    assert_eq!((stdout(&result).as_str(), result.output_directories.len()), ("Seccomp:\t2", 1));
    assert!(!farm.marks("left").iter().any(|pid| is_alive(pid)));
    assert!(worker.end(Signal::TERM).success());
}
