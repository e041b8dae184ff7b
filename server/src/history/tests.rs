//! Tests the history against an embedded store.

use std::time::Duration;

use headroom_proto::{ByteSize, Instance, PoolName, command::Command, reapi};
use headroom_support::glob::path_glob;
use prost::Message;

use super::*;

/// Returns the signature of the compile that `line` runs, from a client that sends no RequestMetadata.
fn compile(line: &str) -> Signature {
    let arguments: Vec<String> = line.split(' ').map(String::from).collect();
    let object = arguments.last().unwrap().clone();
    let output_paths = vec![object.replace(".o", ".d"), object];
    let command = reapi::Command { arguments, output_paths, ..Default::default() };
    let command = Command::parse(&command.encode_to_vec()).unwrap();
    Signature::new(
        Instance::default(),
        PoolName::default(),
        &command,
        &[],
        &reapi::RequestMetadata::default(),
    )
}

fn unit(target: &str, name: &str) -> Signature {
    compile(&format!("gcc -c {name}.cc -o bazel-out/k8-opt/bin/_objs/{target}/{name}.o"))
}

fn succeeded(mib: u64) -> Observation {
    let minute = Duration::from_mins(1);
    Observation::Succeeded { peak: ByteSize::mib(mib), wall: minute, cpu: minute }
}

async fn open(config: HistoryConfig) -> (History, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    (
        History::new(Store::open(dir.path(), headroom_store::StoreConfig::default()).await.unwrap(), config),
        dir,
    )
}

async fn mib(history: &History, action: &Signature) -> u64 {
    history.estimate(action).await.0.memory.0 >> 20
}

fn everything() -> Selection {
    Selection { instance: Instance::default(), pool: None, pattern: None }
}

#[tokio::test]
async fn runs_recorded_together_give_the_same_estimates_as_runs_recorded_one_by_one() {
    let runs: Vec<_> = (0..40)
        .map(|n| (unit("target", &format!("unit{}", n % 25)), succeeded(100 + 37 * n % 900)))
        .collect();
    let ((apart, _a), (together, _b)) =
        (open(HistoryConfig::default()).await, open(HistoryConfig::default()).await);
    for (action, observation) in &runs {
        apart.record(action, *observation).await;
    }
    futures::future::join_all(runs.iter().map(|(action, observation)| together.record(action, *observation)))
        .await;
    for action in runs.iter().map(|(action, _)| action).chain([&unit("target", "new")]) {
        assert_eq!(together.estimate(action).await, apart.estimate(action).await);
    }
}

#[tokio::test]
async fn a_peak_survives_flags_configurations_and_repository_names() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let first = "gcc -O2 -c external/xla/xla/hlo.cc -o bazel-out/k8-opt/bin/external/xla/xla/_objs/hlo/hlo.o";
    history.record(&compile(first), succeeded(5000)).await;
    for line in [
        first,
        "/home/other/bin/clang -O3 -c external/xla/xla/hlo.cc -o bazel-out/ppc-dbg/bin/external/xla/xla/_objs/hlo/hlo.pic.o",
        "gcc -c external/xla~/xla/hlo.cc -o bazel-out/k8-opt-exec-ST-d57f/bin/external/xla~/xla/_objs/hlo/hlo.o",
        "gcc -c external/+deps+xla/xla/hlo.cc -o bazel-out/k8-opt/bin/external/+deps+xla/xla/_objs/hlo/hlo.o",
        "gcc -c xla/hlo.cc -o bazel-out/k8-opt/bin/xla/_objs/hlo/hlo.o",
    ] {
        let (action, measured) = (compile(line), line == first);
        assert_eq!(&*action.label, "xla/hlo.cc");
        let (memory, duration) = (ByteSize::mib(5100), Some(Duration::from_mins(1)));
        assert_eq!(
            history.estimate(&action).await.0,
            Estimate { bold_memory: ByteSize::mib(2500), duration, measured, ..Estimate::guess(memory) },
            "{line}"
        );
    }
}

#[tokio::test]
async fn a_compile_is_known_by_its_source_in_any_build_directory_and_from_any_client() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let first =
        compile("c++ -c /home/ada/llvm/lib/Passes/Builder.cpp -o build/CMakeFiles/Passes.dir/Builder.cpp.o");
    history.record(&first, succeeded(5000)).await;
    for (line, expected) in [
        ("c++ -c ../lib/Passes/./Builder.cpp -o debug/Builder.o", 5100),
        (
            "gcc -c external/llvm/llvm/lib/Passes/Builder.cpp -o bazel-out/k8-opt/bin/_objs/Passes/Builder.o",
            5100,
        ),
        ("c++ -c lib/Other/Builder.cpp -o other/Builder.o", 256),
    ] {
        assert_eq!(mib(&history, &compile(line)).await, expected, "{line}");
    }
    assert_eq!(history.list(everything(), 10).await.unwrap().len(), 1);
    history
        .forget(Selection { pattern: Some(path_glob("Builder.cpp").unwrap()), ..everything() })
        .await
        .unwrap();
    assert_eq!(mib(&history, &compile("c++ -c Passes/Builder.cpp -o debug/Builder.o")).await, 256);
}

#[tokio::test]
async fn each_set_of_flags_keeps_its_own_peak() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let [plain, debug, new] = ["-O2", "-g", "-O3"].map(|flag| compile(&format!("gcc {flag} -c a.cc -o a.o")));
    history.record(&plain, succeeded(1000)).await;
    history.record(&debug, succeeded(3000)).await;
    assert_eq!(mib(&history, &plain).await, 1020);
    assert_eq!(mib(&history, &debug).await, 3060);
    assert_eq!(mib(&history, &new).await, 3060);
}

#[tokio::test]
async fn a_new_output_takes_a_rule_then_its_target_then_its_tool_then_the_default() {
    let rules = vec![(path_glob("ruled*").unwrap(), ByteSize::mib(7000))];
    let estimator = Estimator { rules, ..Estimator::default() };
    let (history, _dir) = open(HistoryConfig { estimator, ..HistoryConfig::default() }).await;
    assert_eq!(mib(&history, &unit("other", "new")).await, 256);
    history.record(&unit("heavy", "sibling"), succeeded(2000)).await;
    assert_eq!(mib(&history, &unit("other", "new")).await, 256);
    for number in 0..20 {
        history.record(&unit("light", &format!("unit{number}")), succeeded(100)).await;
    }
    assert_eq!(mib(&history, &unit("other", "new")).await, 100);
    assert_eq!(mib(&history, &unit("heavy", "new")).await, 2000);
    assert_eq!(mib(&history, &unit("heavy", "ruled")).await, 7000);
    history.record(&unit("heavy", "ruled"), succeeded(500)).await;
    assert_eq!(mib(&history, &unit("heavy", "ruled")).await, 510);
}

#[tokio::test]
async fn a_killed_run_is_a_lower_bound_until_one_succeeds() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let action = unit("target", "a");
    for (observation, expected) in [
        (Observation::Reached(ByteSize::mib(1000)), 1100),
        (Observation::Reached(ByteSize::mib(400)), 1100),
        (succeeded(900), 918),
        (Observation::Reached(ByteSize::mib(800)), 918),
        (Observation::Reached(ByteSize::mib(2000)), 2200),
    ] {
        history.record(&action, observation).await;
        assert_eq!(mib(&history, &action).await, expected, "{observation:?}");
    }
}

#[tokio::test]
async fn another_instance_gets_only_a_first_guess_and_another_pool_nothing() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let ours = unit("target", "a");
    let theirs = Signature { instance: "theirs".parse().unwrap(), ..ours.clone() };
    history.record(&theirs, Observation::Reached(ByteSize::mib(9000))).await;
    assert_eq!(mib(&history, &ours).await, 256);
    history.record(&theirs, succeeded(3000)).await;
    assert_eq!(mib(&history, &ours).await, 3060);
    assert_eq!(history.list(everything(), 10).await.unwrap(), []);
    history.record(&ours, succeeded(1000)).await;
    history.record(&theirs, succeeded(9000)).await;
    assert_eq!(mib(&history, &ours).await, 1020);
    assert_eq!(mib(&history, &Signature { pool: "power9".parse().unwrap(), ..ours }).await, 256);
}

#[tokio::test]
async fn an_action_that_kept_several_cores_busy_is_counted_so() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    let action = unit("target", "a");
    for (wall, cpu, expected) in [(10_000, 38_000, 4), (10_000, 12_000, 1), (10_000, 0, 1), (20, 80, 1)] {
        let [wall, cpu] = [wall, cpu].map(Duration::from_millis);
        history.record(&action, Observation::Succeeded { peak: ByteSize::mib(50), wall, cpu }).await;
        assert_eq!(history.estimate(&action).await.0.cpus, expected);
    }
}

#[tokio::test]
async fn history_stays_within_its_bound() {
    let (history, _dir) = open(HistoryConfig { max_records: 100, ..HistoryConfig::default() }).await;
    for number in 0..200 {
        history.record(&unit("target", &format!("unit{number}")), succeeded(100)).await;
        let count = |count: &mut usize, _: &[u8], _: Record| *count += 1;
        let stored = history.store.fold_records(Table::History, Vec::new(), 0, count).await.unwrap();
        assert!((90.min(2 * number)..=100).contains(&stored), "{stored} after {number}");
    }
}

#[tokio::test]
async fn an_import_never_displaces_what_was_measured() {
    let (history, _dir) = open(HistoryConfig { max_records: 20, ..HistoryConfig::default() }).await;
    history.record(&unit("target", "own"), succeeded(100)).await;
    let entry = |number| headroom_proto::v1::HistoryEntry {
        output: format!("{number}.o"),
        peak_bytes: 1 << 30,
        ..Default::default()
    };
    let entries: Vec<_> = (0..30).map(entry).collect();
    let error = history.import(&Instance::default(), &entries).await.unwrap_err();
    assert!(error.to_string().contains("room for 15"), "{error}");
    assert_eq!(history.import(&Instance::default(), &entries[..15]).await.unwrap(), 15);
    assert_eq!(mib(&history, &unit("target", "own")).await, 102);
}

#[tokio::test]
async fn forgetting_a_pool_forgets_its_targets_too() {
    let (history, _dir) = open(HistoryConfig::default()).await;
    history.record(&unit("target", "a"), succeeded(2000)).await;
    assert_eq!(
        history.forget(Selection { pool: Some(PoolName::default()), ..everything() }).await.unwrap(),
        1
    );
    assert_eq!(mib(&history, &unit("target", "a")).await, 256);
}
