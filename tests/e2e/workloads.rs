//! Tests real projects, built by real Bazel. Each takes minutes, and so has a make target that selects it by the
//! start of its name.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command, time::Duration};

use rustix::process::Signal;
use tokio::time::Instant;

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace, workload},
    *,
};

fn objects(workspace: &Workspace) -> BTreeMap<PathBuf, Digest> {
    let files = files_under(&workspace.path("bazel-bin/")).into_iter();
    let objects = files.filter(|path| path.extension().is_some_and(|extension| extension == "o"));
    objects.map(|path| (path.clone(), DigestFunction::Sha256.digest(&fs::read(path).unwrap()))).collect()
}

/// Creates Abseil's workspace, in which the file `targets` lists the libraries.
fn abseil() -> Workspace {
    let workspace =
        Workspace::new(DEFAULT_BAZEL, |root| _ = output_of(Command::new(workload("abseil.sh")).arg(root)));
    let libraries = workspace.run("query attr(testonly,0,kind(cc_library,//absl/...))");
    workspace.append("targets", &libraries);
    workspace
}

#[tokio::test]
#[ignore = "make test-abseil runs it"]
async fn abseil_survives_a_killed_worker_and_equals_a_local_build() {
    let workspace = abseil();
    let build = "build --copt=-w --target_pattern_file=targets";
    workspace.run(&format!("{build} --spawn_strategy=local"));
    let local = objects(&workspace);
    assert!(local.len() > 100, "{}", local.len());
    workspace.run("clean");

    let farm = Farm::server("");
    let (mut killed, _survivor) = (farm.worker("doomed", "").await, farm.worker("survivor", "").await);
    let remote = workspace
        .start(&farm, &format!("{build} --remote_download_outputs=all --output_groups=+compilation_outputs"));
    until("the doomed worker compiles, midway", async || {
        let status = farm.status().await;
        let compiles = |worker: &headroom_proto::v1::WorkerStatus| {
            worker.name == "doomed" && worker.running.iter().any(|action| action.usage_bytes > 20 << 20)
        };
        status.actions.unwrap().executed >= 50 && status.workers.iter().any(compiles)
    })
    .await;
    killed.end(Signal::KILL);
    let ran = remote.await.success().all("remote");
    let lost = farm.counts().await.lost;
    assert!(lost > 0);
    assert_eq!(objects(&workspace), local);
    println!("{ran} actions, {lost} lost with the worker; {} objects equal the local build's", local.len());
}

fn xla() -> Workspace {
    let downloads = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("downloads");
    Workspace::new(DEFAULT_BAZEL, |root| {
        output_of(Command::new(workload("xla.sh")).arg("--source").arg(root).env("DOWNLOADS", downloads));
    })
}

/// Returns the sum of the peak resident sizes of the process `pid` and of its children, which are the slots' helpers.
fn own_peak(pid: u32) -> u64 {
    let field = |pid: &str, name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let all = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let own = all.filter(|other| *other == pid.to_string() || field(other, "PPid:") == Some(pid.into()));
    own.filter_map(|pid| field(&pid, "VmHWM:")).sum::<u64>() << 10
}

/// Runs Bazel, prints what it took, and checks the farm's own memory.
async fn measure(farm: &Farm, workspace: &Workspace, arguments: &str) {
    let began = Instant::now();
    let mut build = std::pin::pin!(workspace.start(farm, arguments));
    let mut peak = 0;
    let build = loop {
        let outcome = tokio::time::timeout(Duration::from_secs(1), &mut build).await;
        peak = own_peak(farm.server.pid()).max(peak);
        if let Ok(build) = outcome {
            break build.success();
        }
    };
    println!(
        "{arguments}: {:?} in {} s; {} evictions so far; the farm's own peak was {} MiB\n{}",
        build.runner_counts(),
        began.elapsed().as_secs(),
        farm.counts().await.evicted,
        peak >> 20,
        output_of(&mut farm.command("history --limit 4")),
    );
    assert!((1 << 20..250 << 20).contains(&peak));
}

#[tokio::test]
#[ignore = "make test-xla runs it"]
async fn xla_heavy_builds_from_no_history_and_its_test_passes() {
    let (farm, workspace) = (Farm::up("--memory 2816MiB --slots 2"), xla());
    measure(&farm, &workspace, "build //:heavy").await;
    measure(&farm, &workspace, "test //:evaluate_test").await;
}

#[tokio::test]
#[ignore = "make test-xla runs it"]
async fn xla_mixed_needs_no_eviction_after_a_restart_and_an_edit() {
    let (mut farm, workspace) = (Farm::up("--memory 2816MiB --slots 2"), xla());
    measure(&farm, &workspace, "build //:mixed").await;
    farm.restart(Signal::TERM);
    workspace.append("include/tensorflow/compiler/xla/hlo/evaluator/hlo_evaluator.h", "// Edited.");
    measure(&farm, &workspace, "build //:mixed").await;
    let counts = farm.counts().await;
    assert!(counts.executed >= 4, "the four heavy files include that header: {counts:?}");
    assert_eq!(counts.evicted, 0);
}

#[tokio::test]
#[ignore = "make record-trace runs it"]
async fn record_the_simulators_trace() {
    let (farm, workspace) = (Farm::up("--memory 8GiB --slots 1"), xla());
    // A few units need headers that the wheel lacks, so the build as a whole fails.
    workspace.start(&farm, "build //:all --keep_going --output_groups=compilation_outputs").await;
    let history: Vec<serde_json::Value> =
        serde_json::from_str(&output_of(&mut farm.command("history export"))).unwrap();
    let mut rows: Vec<String> = history
        .iter()
        .filter(|entry| entry["output"].as_str().is_some_and(|output| output.contains("_objs/")))
        .map(|entry| {
            format!(
                "{}\t{}\t{}\n",
                entry["name"].as_str().unwrap(),
                entry["peak_bytes"],
                entry["duration_ms"]
            )
        })
        .collect();
    rows.sort();
    assert!(rows.len() > 80, "{history:?}");
    let trace = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/simulator/xla.tsv");
    fs::write(trace, format!("source\tpeak_bytes\tduration_ms\n{}", rows.concat())).unwrap();
}

/// Builds one of the projects of `debian-project.sh`, and runs its tests.
async fn project_passes_its_tests(name: &str, min_actions: u64) {
    let workspace = Workspace::new(DEFAULT_BAZEL, |root| {
        _ = output_of(Command::new(workload("debian-project.sh")).arg(name).arg(root));
    });
    let farm = Farm::server("allow-unauthenticated = true");
    let _worker = farm
        .worker_from(
            unprivileged::headroom(&farm, &["bwrap"]),
            "one",
            "--sandbox bwrap --slots 2 --memory 4G",
        )
        .await;
    output_of(&mut workspace.init(&farm, ""));
    let build = workspace.with_config("test //...").await.success();
    println!("{name}: {:?}\n{}", build.runner_counts(), build.output);
    assert!(build.all("remote") >= min_actions);
}

#[tokio::test]
#[ignore = "make test-projects runs it"]
async fn project_cctz_passes_its_tests() {
    project_passes_its_tests("cctz", 30).await;
}

#[tokio::test]
#[ignore = "make test-projects runs it"]
async fn project_yaml_cpp_passes_its_tests() {
    project_passes_its_tests("yaml-cpp", 50).await;
}

/// Times local and remote builds. Each round has a new flag, so every file is compiled. The first round only warms up
/// Bazel and the farms.
#[tokio::test]
#[ignore = "make bench PART=builds runs it"]
async fn time_builds_here_and_on_farms() {
    let setting = |name| std::env::var(name).ok().filter(|text| !text.is_empty());
    let servers = setting("SERVERS").expect("run this with make bench PART=builds");
    let remote = |(name, url)| (name, format!("--spawn_strategy=remote --jobs=32 --remote_executor={url}"));
    let mut places = vec![("local", "--spawn_strategy=local --jobs=4 --local_cpu_resources=4".into())];
    places.extend(servers.split(' ').map(|server| remote(server.split_once('=').unwrap())));
    for (name, make, targets) in
        [("Abseil", abseil as fn() -> Workspace, "--target_pattern_file=targets"), ("XLA", xla, "//:light")]
    {
        let (workspace, mut times) = (make(), BTreeMap::<_, Vec<_>>::new());
        for round in 0..=setting("RUNS").map_or(3, |runs| runs.parse().unwrap()) {
            for (place, flags) in places.iter().skip(usize::from(round == 0)) {
                let began = Instant::now();
                let line = format!(
                    "build --copt=-w --copt=-DRUN={} {flags} {targets}",
                    std::time::UNIX_EPOCH.elapsed().unwrap().as_micros()
                );
                let ran = Build::start(workspace.command(&line)).await.success().all(if *place == "local" {
                    "local"
                } else {
                    "remote"
                });
                println!("{name}, round {round}, {place}: {ran} actions in {:.1?}", began.elapsed());
                times.entry(place).or_default().extend((round > 0).then(|| began.elapsed()));
            }
        }
        for (place, mut times) in times {
            times.sort();
            println!(
                "{name}, {place}: the median is {:.1?}",
                (times[times.len() / 2] + times[(times.len() - 1) / 2]) / 2
            );
        }
    }
}
