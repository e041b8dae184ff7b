//! Tests the provisioning of workers as jobs of a real Slurm cluster.

use std::{fs, process::Command};

use headroom_proto::v1;
use rustix::process::Signal;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    browser::Browser,
    services::Slurm,
    *,
};

fn farm_on(slurm: &Slurm, arguments: &str, settings: &str) -> Farm {
    let config = format!(
        "[pools.default.slurm]\nlog-dir = '$T/logs'\nscratch = '$T/scratch'\nsubmit-interval = '100ms'\n\
         worker-args = '--sandbox none --env T=$T --env PATH=/usr/bin:/bin'\n{settings}"
    );
    Farm::start_with(slurm.variables(), "", arguments, &config)
}

async fn slurm_status(farm: &Farm) -> v1::SlurmStatus {
    farm.status().await.pools.remove(0).slurm.unwrap_or_default()
}

#[tokio::test]
async fn a_bazel_build_gets_small_and_large_jobs_survives_scancel_and_leaves_no_job() {
    let slurm = Slurm::start();
    let sizes = "max-jobs = 3\ncores = 1\nidle-timeout = '3s'\nsizes.small.memory = '200M'\nsizes.large.memory = '3G'";
    let farm = farm_on(&slurm, "server", &format!("{sizes}\n[history]\ndefault-memory = '32M'"));
    assert_eq!(farm.status().await.pools[0].largest_capacity_bytes, ByteSize::mib(3072 - 256).0);
    let workspace = Workspace::of(DEFAULT_BAZEL, "hungry");
    workspace.append(
        "BUILD",
        r#"genrule(name = "slow", srcs = [":tables"], outs = ["slow.txt"],
            cmd = "echo >>$$T/runs; until [ -e $$T/go ]; do sleep 0.02; done; touch $@")"#,
    );
    assert!(slurm.sizes().is_empty());
    let build = workspace.start(&farm, "build //:slow");
    farm.wait_for_marks("runs", 1).await;
    let status = farm.status().await;
    assert!(status.actions.unwrap().evicted > 0);
    let sizes = slurm.sizes();
    assert!(sizes[0] == "200M" && sizes.contains(&"3G".into()), "{sizes:?}");
    // A compile that starts late gets its estimate from its siblings, and so may never be stopped itself.
    let explanations =
        ["red", "green", "blue"].map(|name| output_of(&mut farm.command(&format!("explain {name}.cc"))));
    assert!(explanations.iter().all(|text| text.contains("It succeeded")), "{explanations:?}");
    assert_contains(&explanations.concat(), &["stopped for memory"]);

    let busy = status.workers.iter().find(|worker| !worker.running.is_empty()).unwrap();
    slurm.run(&format!("scancel {}", busy.name.strip_prefix("localhost-").unwrap()));
    farm.wait_for_marks("runs", 2).await;
    farm.open_gate("go");
    build.await.success().all("remote");

    until("the jobs end", async || {
        slurm.jobs().is_empty() && slurm_status(&farm).await == v1::SlurmStatus::default()
    })
    .await;
    // Only the inputs stay on the node, for its next jobs.
    let left = files_under(&farm.path("scratch"));
    assert!(left.iter().all(|file| file.to_str().unwrap().contains("/headroom-inputs/")), "{left:?}");
    let source = fs::read(workspace.path("red.cc")).unwrap();
    assert!(left.iter().any(|file| fs::read(file).unwrap() == source));
    assert!(!output_of(&mut farm.command("token list")).contains("(slurm)"));
}

#[tokio::test]
async fn a_job_has_its_allocation_and_a_token_that_no_command_line_shows() {
    let slurm = Slurm::start();
    let settings = "memory = '1G'\ncores = 1\nsetup = ['echo one >>$T/setup', 'env >$T/env']";
    let mut variables = slurm.variables();
    variables.push(("AWS_SECRET_ACCESS_KEY".into(), "the server's own".into()));
    let config = format!(
        "[pools.default.slurm]\nworker-args = '--sandbox none --env T=$T'\nscratch = '$T/s'\n{settings}"
    );
    let mut farm = Farm::start_with(variables, "", "server --auth --allow-unsandboxed", &config);
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let label = "a'$(touch pwned)'.cc";
    farm.client().await.start(&Job::compile(label, "true").outputs(&[])).await.succeed().await;

    let worker = farm.status().await.workers.remove(0);
    assert_eq!((worker.slots, worker.capacity_bytes), (1, ByteSize::mib(768).0));
    assert_eq!(farm.marks("setup"), ["one"]);
    assert!(!farm.marks("env").concat().contains("the server's own"));
    let id = slurm.jobs().remove(0);
    let script = slurm.run(&format!("scontrol write batch_script {id} -"));
    assert!(!script.contains("pwned"));
    let token = script.lines().find(|line| line.starts_with("headroom_")).unwrap();
    let command_lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    let seen = String::from_utf8_lossy(&command_lines.flatten().collect::<Vec<_>>()).into_owned();
    assert!(seen.contains("--idle-timeout") && !seen.contains(token));
    assert!(!slurm.run(&format!("scontrol show job {id}")).contains(token));
    assert_contains(&error_of(&mut farm.command("token create (Slurm) --role read")), &["kept for"]);
}

#[tokio::test]
async fn the_pages_follow_a_job_from_the_queue_to_its_end() {
    let (slurm, browser) = (Slurm::start(), Browser::start().await);
    let farm =
        farm_on(&slurm, "server", "partition = 'closed'\nmemory = '1G'\ncores = 1\nidle-timeout = '2s'");
    browser.open(&farm.http()).await;
    browser.shows(".pool", "It has no Slurm job").await;
    assert!(!browser.text(".pool").await.contains("headroom worker"));

    let run = farm.client().await.start(&Job::compile("first.cc", "gate go")).await;
    browser.shows(".pool", "1 pending (PartitionDown)").await;
    browser.shows(".queue", "first.cc").await;
    browser.inspect("slurm").await;
    browser.follow("Advice").await;
    browser.shows(".advice", "waiting now: 1 for a worker").await;
    browser.shows(".advice", "1 pending (PartitionDown)").await;

    browser.follow("Farm").await;
    slurm.run("scontrol update PartitionName=closed State=UP");
    browser.shows(".worker .running", "first.cc").await;
    farm.open_gate("go");
    run.succeed().await;
    // A job that ends for lack of work has not been lost.
    browser.shows(".pool", "0 workers").await;
    browser.shows(".pool", "It has no Slurm job").await;
    assert_eq!(browser.text("#absent").await, "");
}

#[tokio::test]
async fn a_restart_neither_duplicates_nor_orphans_a_job() {
    let slurm = Slurm::start();
    let settings = "partition = 'closed'\nmemory = '1G'\ncores = 1\nidle-timeout = '5s'";
    let mut farm = farm_on(&slurm, "server", settings);
    let job = Job::sh("mark runs; gate go");
    let _waiting = farm.client().await.start(&job).await;
    until("it is pending", async || {
        slurm_status(&farm).await.jobs.iter().any(|job| job.reason == "PartitionDown")
    })
    .await;
    assert_contains(&output_of(&mut farm.command("status")), &["1 pending (PartitionDown)"]);
    assert_contains(&output_of(&mut farm.command("explain sh")), &["Slurm is to start", "PartitionDown"]);

    farm.restart(Signal::KILL);
    let _waiting = farm.client().await.start(&job).await;
    until("it is found", async || !slurm_status(&farm).await.jobs.is_empty()).await;
    slurm.run("scontrol update PartitionName=closed State=UP");
    farm.wait_for_marks("runs", 1).await;
    farm.restart(Signal::KILL);
    let run = farm.client().await.start(&job).await;
    farm.open_gate("go");
    run.succeed().await;
    assert_eq!((slurm.sizes().len(), farm.marks("runs").len()), (1, 1));

    // No client waits for the next job after the restart.
    slurm.run("scontrol update PartitionName=closed State=DOWN");
    until("the first ends", async || slurm.jobs().is_empty()).await;
    let _waiting = farm.client().await.start(&Job::sh("true")).await;
    until("another is submitted", async || !slurm.jobs().is_empty()).await;
    farm.restart(Signal::KILL);
    until("it is cancelled", async || slurm.jobs().is_empty()).await;
    assert_eq!(slurm.sizes().len(), 2);

    let _waiting = farm.client().await.start(&Job::sh("true")).await;
    until("a third is submitted", async || !slurm.jobs().is_empty()).await;
    fs::write(farm.path("farm.toml"), "").unwrap();
    farm.restart(Signal::KILL);
    until("it is cancelled, since its pool has left the config", async || slurm.jobs().is_empty()).await;
}

#[tokio::test]
async fn jobs_that_are_cancelled_in_the_queue_suspended_or_killed_are_replaced() {
    let slurm = Slurm::start();
    let settings =
        "partition = 'closed'\nmemory = '1G'\ncores = 1\nmax-jobs = 3\n[scheduler]\nworker-timeout = '2s'";
    let farm = farm_on(&slurm, "server", settings);
    let (client, mut runs) = (farm.client().await, Vec::new());
    for number in 0..3 {
        runs.push(client.start(&Job::sh(&format!("echo {number}"))).await);
    }
    for _ in 0..3 {
        until("three are pending", async || slurm.jobs().len() == 3).await;
        slurm.run(&format!("scancel {}", slurm.jobs().join(" ")));
    }
    until("it says so", async || slurm_status(&farm).await.error.contains("was cancelled")).await;
    slurm.run("scontrol update PartitionName=closed State=UP");
    for run in runs {
        run.succeed().await;
    }

    let run = client.start(&Job::sh("mark runs; gate go")).await;
    farm.wait_for_marks("runs", 1).await;
    // Another job may be pending, and Slurm cannot suspend a pending job.
    let running = slurm.run("squeue --noheader --format=%i --states=RUNNING");
    let suspended: Vec<_> = running.lines().map(String::from).collect();
    slurm.run(&format!("scontrol suspend {}", suspended.join(",")));
    until("they are cancelled", async || !slurm.jobs().iter().any(|job| suspended.contains(job))).await;
    farm.open_gate("go");
    run.succeed().await;

    let mut names = fs::read_dir(farm.path("scratch")).unwrap().map(|entry| entry.unwrap().file_name());
    let host = names.find(|name| name.to_str().unwrap().contains('@')).unwrap();
    let left = farm.path(&format!("scratch/{}@0.killed", host.to_str().unwrap().split('@').next().unwrap()));
    fs::create_dir(&left).unwrap();
    fs::write(left.join("token"), "").unwrap();
    slurm.run(&format!("scancel {}", slurm.jobs().join(" ")));
    until("its workers are gone", async || farm.status().await.workers.is_empty()).await;
    client.succeed(&Job::sh("true")).await;
    assert!(!left.exists());
}

#[tokio::test]
async fn workers_with_less_memory_than_requested_run_what_fits_and_resubmission_is_bounded() {
    let slurm = Slurm::start();
    let config = "[pools.default.slurm]\nlog-dir = '$T/logs'\nscratch = '$T/scratch'\nmemory = '1G'\ncores = 1\n\
                  worker-args = '--sandbox none --memory 200M'";
    let farm = Farm::start_with(slurm.variables(), "", "server", config);
    let client = farm.client().await;
    client.succeed(&Job::sh("true")).await;
    assert_eq!(slurm.sizes().len(), 1);
    let response = client.start(&Job::sh("true").property("memory", "500M")).await.finish().await;
    assert_contains(
        &response.status.unwrap().message,
        &["has 200 MiB for actions in place of 768 MiB", "500 MiB"],
    );
    assert_eq!(slurm.sizes().len(), 4);
}

#[tokio::test]
async fn a_new_leader_adopts_the_jobs_and_a_stale_leader_submits_none() {
    let (slurm, shared_store) = (Slurm::start(), SharedStore::new());
    let config = "[pools.default.slurm]\nlog-dir = '$T/logs'\nserver = 'grpc://127.0.0.1:9'\npartition = 'closed'\n\
                  memory = '1G'\ncores = 1\nsubmit-interval = '100ms'";
    let start =
        || Farm::start_with([slurm.variables(), shared_store.variables()].concat(), "", "server", config);
    let ((mut first, second), job) = (shared_store.leader_and_follower(start), Job::sh("true"));
    let _waiting = first.client().await.start(&job).await;
    until("it is submitted", async || !slurm.jobs().is_empty()).await;
    first.server.end(Signal::TERM);
    until("the other takes over", async || shared_store.leader_url() == second.url).await;
    let _waiting = second.client().await.start(&job).await;
    until("it is found", async || !slurm_status(&second).await.jobs.is_empty()).await;

    shared_store.revoke_lease_silently();
    slurm.run(&format!("scancel {}", slurm.jobs()[0]));
    until("it has stepped down", async || second.server.log().contains("no longer the scheduler")).await;
    assert_eq!(slurm.sizes().len(), 1);
}

#[tokio::test]
async fn what_keeps_workers_from_starting_reaches_the_client_and_status() {
    let slurm = Slurm::start();
    let check = async |settings: &str, phrase: &str| {
        let farm = farm_on(&slurm, "server", settings);
        let response = farm.client().await.start(&Job::sh("true")).await.finish().await;
        assert_contains(&response.status.unwrap().message, &[phrase, "[pools.default.slurm]"]);
        assert_contains(&output_of(&mut farm.command("status")), &[phrase]);
    };
    tokio::join!(
        check("partition = 'nowhere'", "invalid partition specified"),
        check("memory = '100G'", "sbatch failed"),
        check("memory = '1G'\ncores = 1\nsetup = 'modulo load gcc'", "modulo: command not found"),
    );
    let hung = farm_on(&slurm, "server", "memory = '2G'\ncores = 1\nsetup = 'sleep 600'\nmax-wait = '2s'");
    let _waiting = hung.client().await.start(&Job::sh("true")).await;
    until("it says so", async || slurm_status(&hung).await.error.contains("`setup` may hang")).await;
    until("it is cancelled", async || slurm.jobs().is_empty()).await;
    // The server submits three jobs, and perhaps one more while the others end.
    assert!(
        (3..=4).contains(&slurm.sizes().iter().filter(|size| *size == "1G").count()),
        "{:?}",
        slurm.sizes()
    );

    let farm =
        Farm::start_with(vec![("PATH".into(), "/nowhere".into())], "", "server", "[pools.default.slurm]");
    let response = farm.client().await.start(&Job::sh("true")).await.finish().await;
    assert_contains(&response.status.unwrap().message, &["cannot run squeue", "PATH"]);
}

#[tokio::test]
async fn jobs_ask_for_memory_as_the_site_wants_and_get_none_of_the_servers_ulimits() {
    let slurm = Slurm::start();
    for (partition, way, capacity) in
        [("main", "per-node", 768), ("bycpu", "per-cpu", 768), ("whole", "none", 0)]
    {
        let settings = format!("partition = '{partition}'\nmemory = '1G'\ncores = 2\nidle-timeout = '1s'");
        let farm = farm_on(&slurm, "server", &settings);
        output_of(Command::new("prlimit").args(["--cpu=1000:", "--pid", &farm.server.pid().to_string()]));
        let run = farm.client().await.start(&Job::sh("mark limit $(ulimit -t); gate go")).await;
        assert_eq!(farm.wait_for_marks("limit", 1).await, ["unlimited"]);
        let has = farm.status().await.workers[0].capacity_bytes >> 20;
        assert!(if capacity == 0 { has > 1024 } else { has == capacity }, "{partition}: {has} MiB");
        assert_contains(&farm.server.log(), &[&format!("memory-request = \"{way}\"")]);
        farm.open_gate("go");
        run.succeed().await;
        until("the job ends", async || slurm.jobs().is_empty()).await;
    }
}

#[tokio::test]
async fn the_server_says_what_the_site_refuses_before_any_action_waits() {
    let slurm = Slurm::start();
    for (settings, phrase) in [
        ("partition = 'whole'\nmemory-request = 'Per CPU'", "does not take that request for memory"),
        ("partition = 'nowhere'", "invalid partition"),
        ("partition = 'bycpu'\nmemory = '100G'", "sbatch failed"),
    ] {
        let farm = farm_on(&slurm, "server", settings);
        until("the status has the refusal", async || !slurm_status(&farm).await.error.is_empty()).await;
        assert_contains(&output_of(&mut farm.command("status")), &["A trial of a job", phrase]);
        assert_contains(&farm.server.log(), &[phrase]);
    }
    assert!(slurm.sizes().is_empty());
}
