//! Tests `headroom explain`.

use rustix::process::Signal;

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    *,
};

fn explain(farm: &Farm, what: &str) -> String {
    output_of(farm.command("explain").arg(what))
}

#[tokio::test]
async fn explain_says_what_an_action_waits_for() {
    let farm = Farm::server("");
    let client = farm.client().await;
    let start = async |source, property, value| {
        client.start(&Job::compile(source, &format!("gate {source}")).property(property, value)).await
    };
    let first = start("first.cc", "memory", "700M").await;
    assert_contains(
        &explain(&farm, "first.cc"),
        &["queued", "waits for a worker", "it fails in ", "headroom worker --server"],
    );

    let _worker = farm.worker("node", "--slots 2 --fact gpus=1").await;
    assert_contains(&explain(&farm, "first.cc"), &["running on node", "700 MiB: its `memory` property"]);
    let large = start("large.cc", "memory", "500M").await;
    assert_contains(
        &explain(&farm, "large.cc"),
        &["waits for memory", "need 500 MiB", "node has most left: 304 MiB of 1 GiB"],
    );
    until("the wait is timed", async || {
        farm.status().await.pools[0]
            .queue
            .iter()
            .any(|action| action.waits_for == "memory" && action.seconds > 0)
    })
    .await;
    assert_contains(&output_of(&mut farm.command("status")), &["WAITS FOR", "large.cc  default  memory"]);

    let _gpu = start("gpu.cc", "gpus", "1").await;
    let _others = (start("gpu2.cc", "gpus", "1").await, start("small.cc", "memory", "1M").await);
    assert_contains(&explain(&farm, "gpu2.cc"), &["waits for devices", "1 GPU"]);
    assert_contains(&explain(&farm, "small.cc"), &["waits for cores", "Ahead of it in the queue: 2 actions"]);

    farm.open_gate("first.cc");
    farm.open_gate("large.cc");
    first.succeed().await;
    large.succeed().await;
    let waited = &json_of(&mut farm.command("explain large.cc"))["actions"][0]["action"]["waited_ms"];
    assert!(waited["memory"].as_u64().unwrap() >= 500 && waited["worker"].is_null(), "{waited}");
}

#[tokio::test]
async fn explain_says_how_an_action_ended_by_any_of_its_names_even_after_a_restart() {
    let mut farm = Farm::up("--memory 200M");
    let client = farm.client().await;
    let job = Job::compile("xla/service/broken.cc", "exit 4");
    let run = client.start_for("0a1b2c3d-0000-4000-8000-000000000000", "@xla//service:service", &job).await;
    let operation = run.latest.name.clone();
    run.finish().await;
    client.run(&Job::compile("huge.cc", "head -c 500M /dev/zero | tail -c 500M >/dev/null")).await;
    client.try_start(&Job::compile("foreign.cc", "true").property("Arch", "s390x")).await.unwrap_err();
    client.succeed(&Job::compile("xla/unbroken.cc", "true")).await;
    farm.restart(Signal::TERM);

    let digest = job.blobs(DigestFunction::Sha256).0;
    for name in [
        "broken.cc",
        " service/broken.cc ",
        "/home/me/src/xla/service/broken.cc",
        "bazel-bin/xla/service/broken.cc.o",
        "bazel-out/k8-dbg/bin/xla/service/broken.cc.o",
        "//service",
        "@@xla//service:service",
        ":service",
        "SERVICE/BROKEN",
        "0A1B2C3D",
        &digest.to_string(),
        &digest.short(8).to_uppercase(),
        &operation,
    ] {
        let explanation = explain(&farm, name);
        assert_contains(
            &explanation,
            &[
                "xla/service/broken.cc: failed",
                "exit code 4 on local",
                "No earlier action",
                &digest.to_string(),
            ],
        );
        assert!(!explanation.contains("unbroken"), "{name}");
    }
    assert_contains(&explain(&farm, "huge.cc"), &["failed", "needs more memory than pool \"default\" has"]);
    assert_contains(&explain(&farm, "foreign.cc"), &["failed", "s390x"]);
    assert_contains(
        &output_of(&mut farm.command("explain .cc --limit 1")),
        &["huge.cc: failed", "3 more match"],
    );
    for (arguments, phrase) in [
        ("absent.cc", "matches \"absent.cc\""),
        ("broken.cc --instance other", "Check --instance"),
        ("''", "name an output"),
    ] {
        assert_contains(&error_of(&mut farm.command(&format!("explain {arguments}"))), &[phrase]);
    }
}

#[tokio::test]
async fn explain_says_what_differs_from_the_last_action_with_the_same_output() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let base = || Job::compile("a.cc", "true").file("lib/deep/a.h", "1").file("same/b.h", "2");
    let steps: [(Job, &str); 9] = [
        (base().arguments(&["-O1", "-g"]), "No earlier action"),
        (base().arguments(&["-O2", "-g"]), "flag changed: -O1 -> -O2"),
        (base().arguments(&["-g", "-O2"]), "flag order changed: -O2 -> -g"),
        (base().arguments(&["-g", "-O2", "-isystem", "x"]), "flag added: -isystem x"),
        (base().env("PATH", "/bin"), "variable PATH added: /bin"),
        (base().property("cpus", "2"), "property cpus added: 2"),
        (base().file("lib/deep/a.h", "11"), "input lib/deep/a.h changed: 6b86b273 (1 B) -> 4fc82b26 (2 B)"),
        (base().with(|job| job.action.salt = "new".into()), "setting salt added: new"),
        (
            base().arguments(&["-O2", "-g"]).with(|job| job.request.skip_cache_lookup = true),
            "The same action succeeded",
        ),
    ];
    for (job, phrase) in steps {
        client.succeed(&job).await;
        let explanation = explain(&farm, "a.cc");
        assert_contains(&explanation, &[phrase]);
        assert!(!explanation.contains("same/"), "{explanation}");
    }
    for (job, phrase) in [
        (Job::compile("b.cc", "false"), "only successes are cached"),
        (Job::compile("b.cc", "true").with(|job| job.action.do_not_cache = true), "forbids caching"),
    ] {
        client.run(&job).await;
        client.run(&job).await;
        assert_contains(&explain(&farm, "b.cc"), &[phrase]);
    }
}

#[tokio::test]
async fn a_miss_is_compared_with_the_most_similar_action_and_a_long_list_says_that_it_is_cut() {
    let farm = Farm::up("");
    let client = farm.client().await;
    for (flag, header) in [("-O1", "1"), ("-O2", "1"), ("-O1", "2")] {
        client.succeed(&Job::compile("a.cc", "true").arguments(&[flag]).file("a.h", header)).await;
    }
    let explanation = explain(&farm, "a.cc");
    assert_contains(&explanation, &["most similar recent action", "input a.h changed"]);
    assert!(!explanation.contains("flag changed") && !explanation.contains("and more"), "{explanation}");

    client.succeed(&Job::compile("b.cc", "true")).await;
    client.succeed(&Job::compile("b.cc", "true").arguments(&["-Wall"; 20])).await;
    assert_contains(&explain(&farm, "b.cc"), &["flag added: -Wall", "and more"]);
}

#[tokio::test]
async fn explain_finds_every_output_and_every_action_in_progress_and_shows_what_a_failure_printed() {
    let farm = Farm::up("--slots 2");
    let client = farm.client().await;
    let script = r"printf '\033]0;never ended\nerror: \033[31mno such\033[0m thing\n' >&2; exit 1";
    let job = Job::sh(script).outputs(&["gen/first.h", "gen/second.h"]);
    client.start_for("one", "@@mine+//:x", &job).await.finish().await;
    assert_contains(&explain(&farm, "second.h"), &["| error: no such thing"]);

    let _first = client.start_for("one", "@@other+//:x", &Job::compile("a.cc", "gate one")).await;
    let _second = client.start_for("two", "@@other+//:x", &Job::compile("a.cc", "gate two")).await;
    let explanation = explain(&farm, "@other//:x");
    assert_contains(&explanation, &["Build     one", "Build     two"]);
    assert!(!explanation.contains("mine"), "{explanation}");
}

#[tokio::test]
async fn real_bazels_misses_are_explained_with_remote_execution_and_with_a_cache_alone() {
    let (farm, workspace) = (Farm::up(""), Workspace::of(DEFAULT_BAZEL, "example"));
    workspace.succeed(&farm, "build //:hello").await;
    workspace.append("greet.h", "// Edited.");
    workspace.succeed(&farm, "build //:hello --copt=-DNEW --action_env=SITE=here").await;
    let found = json_of(&mut farm.command("explain greet.cc"));
    let changes = found["actions"][0]["changes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|change| format!("{} {}", change["kind"], change["name"]));
    assert_eq!(changes.collect::<Vec<_>>(), [r#""variable" "SITE""#, r#""flag" """#, r#""input" "greet.h""#]);
    assert_contains(&explain(&farm, "//:greet"), &["flag added: -DNEW", "its last peak with other flags"]);
    assert!(farm.status().await.lookup_only_builds.is_empty());

    let cache = Farm::server("");
    for flag in ["-DONE", "-DTWO"] {
        workspace.append("greet.h", "// Edited.");
        let line =
            format!("build //:hello --copt={flag} --spawn_strategy=local --remote_cache={}", cache.url);
        Build::start(workspace.command(&line)).await.success();
    }
    assert_contains(
        &explain(&cache, "greet.cc"),
        &["The client ran it", "flag changed: -DONE -> -DTWO", "The store lacks its inputs"],
    );
    assert!(cache.status().await.lookup_only_builds.is_empty(), "a farm with no workers is meant as a cache");
}

#[tokio::test]
async fn an_action_keeps_its_record_when_the_server_restarts_during_its_run() {
    let mut farm = Farm::server("");
    let _worker = farm.worker("node", "").await;
    let job = Job::compile("long.cc", "mark began; gate end");
    let name = farm.client().await.start_for("one", "//:long", &job).await.latest.name;
    farm.wait_for_marks("began", 1).await;
    farm.restart(Signal::KILL);
    let run = farm.client().await.start_for("two", "//:long", &job).await;
    farm.open_gate("end");
    run.succeed().await;
    assert_contains(
        &explain(&farm, &name),
        &[
            "long.cc: succeeded",
            "on node",
            "Build     one",
            "Build     two",
            "//:long",
            "k8-opt/bin/long.cc.o",
        ],
    );
}
