//! Builds XLA from TensorFlow's own BUILD files: undisturbed, on a worker that is short of memory, and locally.

use std::{
    collections::BTreeMap,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tokio::time::Instant;

use crate::harness::{
    bazel::{Build, Workspace, workload},
    *,
};

const EVALUATOR: &str = "/hlo/evaluator:hlo_evaluator";

/// The digest of each object file, by its path beneath bazel-out.
type Objects = BTreeMap<PathBuf, String>;

fn downloads() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("upstream-xla")
}

/// Starts a farm with no history, and sets a new workspace up for it with `headroom init` alone.
fn start(flags: &str, config: &str) -> (Farm, Workspace) {
    let workspace = Workspace::new("6.5.0", |root| {
        output_of(Command::new(workload("upstream-xla.sh")).arg(root).env("DOWNLOADS", downloads()));
    });
    let bwrap = PathBuf::from(tool("bwrap")).with_file_name("");
    let path = vec![("PATH".into(), format!("{}:/usr/bin:/bin", bwrap.display()))];
    let farm = Farm::start_with(path, "", &format!("up {flags}"), config);
    println!("{}", output_of(&mut workspace.init(&farm, "")));
    (farm, workspace)
}

async fn build(farm: &Farm, workspace: &Workspace, verb: &str, target: &str, min_actions: u64) {
    let began = Instant::now();
    // Optimising the build's own tools would double the time, and show nothing more.
    let flags = "--host_copt=-O0 --remote_download_outputs=all";
    let build = workspace.with_config(&format!("{verb} {flags} //tensorflow/compiler/xla{target}")).await;
    let (build, counts) = (build.success(), farm.counts().await);
    println!("{verb} {target}: {:?} in {:.0?}; so far {counts:?}", build.runner_counts(), began.elapsed());
    assert!(!build.ran_locally() && build.runner_counts()["remote"] >= min_actions);
}

fn objects(workspace: &Workspace) -> Objects {
    let root = workspace.path("bazel-out/");
    let files = files_under(&root).into_iter().filter(|path| path.extension().is_some_and(|end| end == "o"));
    let digest = |path: &Path| DigestFunction::Sha256.digest(&fs::read(path).unwrap()).to_string();
    files.map(|path| (path.strip_prefix(&root).unwrap().into(), digest(&path))).collect()
}

/// Returns the file that keeps the objects of an undisturbed build with this host's compiler, since that build is long.
fn undisturbed_objects_file() -> PathBuf {
    let compiler = output_of(Command::new("g++").arg("--version"));
    let name = DigestFunction::Sha256.digest(compiler.as_bytes()).to_string();
    downloads().join(format!("objects-{name:.16}.json"))
}

/// Builds the evaluator with memory to spare, and saves the digests of its objects.
async fn build_undisturbed() -> Farm {
    let (farm, workspace) = start("--sandbox bwrap --memory 8G --slots 2", "");
    build(&farm, &workspace, "build", EVALUATOR, 300).await;
    let counts = farm.counts().await;
    assert_eq!((counts.parked, counts.evicted), (0, 0));
    fs::write(undisturbed_objects_file(), serde_json::to_string(&objects(&workspace)).unwrap()).unwrap();
    farm
}

#[tokio::test]
#[ignore = "make record-xla-guesses runs it"]
async fn record_first_guesses() {
    let farm = build_undisturbed().await;
    let history: Vec<serde_json::Value> =
        serde_json::from_str(&output_of(&mut farm.command("history export"))).unwrap();
    let mut rows = BTreeMap::new();
    for name in history.iter().map(|entry| entry["name"].as_str().unwrap()) {
        let source = name.trim_start_matches("tensorflow/").trim_start_matches("compiler/");
        if source.starts_with("xla/") || source.starts_with("tsl/") {
            // A file is compiled with and without PIC. CPU time, unlike wall time, does not depend on the host's load.
            let explained = json_of(farm.command("explain").arg(name));
            let actions = explained["actions"].as_array().unwrap().iter().map(|entry| &entry["action"]);
            let runs = actions.filter(|action| action["name"] == name).map(|action| &action["runs"][0]);
            let figures = runs.map(|run| ["peak_bytes", "cpu_ms"].map(|field| run[field].as_u64().unwrap()));
            rows.insert(source, figures.max().unwrap());
        }
    }
    assert!(rows.len() > 80, "{rows:?}");
    let mut table = String::from("source\tpeak_bytes\tcpu_ms\n");
    for (source, [peak, cpu]) in rows {
        writeln!(table, "{source}\t{peak}\t{cpu}").unwrap();
    }
    fs::write(repository().join("server/scheduler/src/estimator/xla.tsv"), table).unwrap();
}

#[tokio::test]
#[ignore = "make test-upstream-xla runs it"]
async fn builds_on_3_gib_with_no_run_killed_and_gives_the_same_objects() {
    if !undisturbed_objects_file().exists() {
        build_undisturbed().await;
    }
    let expected: Objects = serde_json::from_slice(&fs::read(undisturbed_objects_file()).unwrap()).unwrap();
    assert!(expected.len() > 300);

    // The shipped guesses would keep the compiles apart.
    let (farm, workspace) =
        start("--sandbox bwrap --memory 3G --slots 8", "[history]\nbuiltin-guesses = false");
    build(&farm, &workspace, "build", EVALUATOR, 300).await;
    assert_eq!(objects(&workspace), expected);
    println!("{} objects equal those of the undisturbed build", expected.len());
    build(&farm, &workspace, "build", "/mlir/runtime/ir:rt_inc_gen_filegroup", 100).await;
    build(&farm, &workspace, "test --config=older_re2", ":permutation_util_test", 2).await;
    println!("{}", output_of(&mut farm.command("history --limit 4")));
    let counts = farm.counts().await;
    print_parking_cost(&farm.server.log());
    assert!(counts.parked > 0 && counts.evicted == 0, "{counts:?}");
}

/// Times whole builds of `TARGET`, by turns with no sandbox here and in the default sandbox on a farm. Each build has a
/// new flag, so every file is compiled. The farm's first build also uploads the sources.
#[tokio::test]
#[ignore = "make bench-upstream-xla runs it"]
async fn time_builds_here_and_in_a_sandbox() {
    let setting = |name| std::env::var(name).ok().filter(|text| !text.is_empty());
    let target = setting("TARGET").unwrap_or(format!("//tensorflow/compiler/xla{EVALUATOR}"));
    let cores = std::thread::available_parallelism().unwrap();
    let (_farm, workspace) = start(&format!("--sandbox namespaces --slots {cores}"), "");
    let places = [
        ("local", format!("--spawn_strategy=local --jobs={cores}")),
        ("remote", "--config=headroom --noremote_accept_cached".into()),
    ];
    let mut totals = [0.0; 2];
    for round in 0..setting("RUNS").map_or(1, |runs| runs.parse().unwrap()) {
        // Every other round starts with the farm, so that a host whose speed drifts favours neither.
        for index in [round % 2, 1 - round % 2] {
            let (place, flags) = &places[index];
            let flags =
                format!("{flags} --host_copt=-O0 --host_copt=-DRUN={round} --copt=-DRUN={round} {target}");
            workspace.run("clean");
            workspace.run(&format!("build --nobuild {flags}"));
            let began = Instant::now();
            let build = Build::start(workspace.command(&format!("build {flags}"))).await.success();
            println!("round {round}, {place}: {} actions in {:.1?}", build.all(place), began.elapsed());
            totals[index] += began.elapsed().as_secs_f64();
        }
    }
    println!("the farm takes {:.3} times as long", totals[1] / totals[0]);
}

/// Sums up the worker's lines on parking and resuming.
fn print_parking_cost(log: &str) {
    let sum = |phrase: &str| -> f64 {
        let figures =
            log.split(phrase).skip(1).map(|rest| rest.split(' ').next().unwrap().parse::<f64>().unwrap());
        figures.sum()
    };
    let gib = sum("of CPU time, and moved ") / 1024.0;
    println!(
        "{gib:.1} GiB were parked. Each took {:.0} ms to park, {:.0} ms to resume, and {:.0} MiB of disk",
        sum("parking an action took ") / gib,
        sum("resuming an action took ") / gib,
        sum("MiB to a file of ") / gib,
    );
}
