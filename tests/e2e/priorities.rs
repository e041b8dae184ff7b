//! Tests what the history makes the scheduler start first, and how many new actions it starts at once.

use crate::harness::{memory_fixture::with_hog, *};

#[tokio::test]
async fn the_action_that_the_last_build_waited_for_longest_starts_first() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let step = |name: &str, build: u32| {
        let script = format!("mark order-{build} {name}; echo {name} {build} >{name}");
        Job::sh(&script).outputs(&[name])
    };
    // In the first build, `late` needs `middle`, which needs `early`, and nothing needs `leaf`.
    for (name, input) in [("leaf", ""), ("early", ""), ("middle", "early 1\n"), ("late", "middle 1\n")] {
        // The sleep is the action's work, which makes its path measurably longer.
        let job = step(name, 1).file("input", input);
        client.succeed(&job.with(|job| job.command.arguments[2] += "; sleep 0.05")).await;
    }

    let blocker = client.start(&Job::sh("mark blocking; gate go")).await;
    farm.wait_for_marks("blocking", 1).await;
    let mut runs = vec![blocker];
    for name in ["leaf", "middle", "early"] {
        runs.push(client.start(&step(name, 2)).await);
    }
    farm.open_gate("go");
    futures::future::join_all(runs.into_iter().map(Run::succeed)).await;
    assert_eq!(farm.marks("order-2"), ["early", "middle", "leaf"]);
}

#[tokio::test]
async fn one_heavy_file_does_not_hold_its_light_siblings_back() {
    let farm = Farm::up("--memory 1G");
    let client = farm.client().await;
    let in_target = |name: &str, script| {
        with_hog(script).outputs(&[&format!("_objs/target/{name}.o")]).arguments(&[name])
    };
    let heavy = client.start(&in_target("heavy", "./hog rate 1000 grow 600 gate measured")).await;
    until("it is measured", async || farm.status().await.workers[0].usage_bytes > 595 << 20).await;
    farm.open_gate("measured");
    heavy.succeed().await;
    let mut runs = Vec::new();
    for name in ["a", "b", "c"] {
        runs.push(client.start(&in_target(name, "./hog grow 20 mark light gate go")).await);
    }
    // Three actions of which nothing is known fit on this worker together.
    farm.wait_for_marks("light", 3).await;
    farm.open_gate("go");
    futures::future::join_all(runs.into_iter().map(Run::succeed)).await;
}

#[tokio::test]
async fn a_new_farm_knows_the_heavy_files_of_xla() {
    for (config, is_known) in [("", true), ("[history]\nbuiltin-guesses = false", false)] {
        let farm = Farm::start("up --memory 4G", config);
        for source in [
            "external/xla/xla/hlo/evaluator/hlo_evaluator.cc",
            "tensorflow/compiler/xla/service/hlo_parser.cc",
        ] {
            farm.client().await.succeed(&Job::compile(source, "true")).await;
            let explained = json_of(farm.command("explain").arg(source.rsplit('/').next().unwrap()));
            let action = &explained["actions"][0]["action"];
            assert_eq!(action["estimate_bytes"].as_u64().unwrap() > 1 << 30, is_known, "{action}");
        }
    }
}
