//! Tests `headroom cancel`.

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    *,
};

#[tokio::test]
async fn a_cancelled_bazel_build_stops_even_if_it_keeps_going() {
    let (farm, workspace) = (Farm::up("--slots 1"), Workspace::empty(DEFAULT_BAZEL));
    workspace.append("BUILD", "[genrule(name = n, outs = [n + '.out'], cmd = 'echo $$$$ >>$$T/runs; exec sleep 600') for n in ['a', 'b', 'c']]");
    let build = workspace
        .start(&farm, "build //... --keep_going --invocation_id=7d1c9f52-4b0e-4c39-9a55-0e6f3a8b21d4");
    let pid = farm.wait_for_marks("runs", 1).await.remove(0);
    assert_contains(&output_of(&mut farm.command("cancel 7D1C9F52")), &["cancelled "]);
    let build = build.await;
    assert!(!build.succeeded);
    assert_contains(&build.log, &["the build was cancelled by \"owner\""]);
    until("the action is killed", async || !is_alive(&pid)).await;
    assert_eq!(farm.marks("runs").len(), 1);
    assert_contains(&output_of(&mut farm.command("explain 7d1c9f52")), &["was cancelled by"]);
}

#[tokio::test]
async fn users_cancel_only_their_own_and_spare_what_others_wait_for() {
    let farm = Farm::with_auth("server", "[pools.default]");
    let tokens = ["ada", "bob"].map(|user| farm.token(&format!("{user} --role execute")));
    let (ada, bob) = (farm.client_with(&tokens[0]).await, farm.client_with(&tokens[1]).await);
    let as_bob = |line: &str| {
        let mut command = farm.command(line);
        command.arg("--token-file").arg(&tokens[1]);
        command
    };
    let [own, both, bobs] = ["own.cc", "both.cc", "bobs.cc"].map(|name| Job::compile(name, "true"));
    let runs =
        [ada.start_for("adas-build", "//:a", &own).await, ada.start_for("adas-build", "//:a", &both).await];
    let bobs_runs =
        [bob.start_for("bobs-build", "//:b", &both).await, bob.start_for("bobs-build", "//:b", &bobs).await];
    for (line, phrase) in [
        ("cancel adas-build", "another user's"),
        ("cancel own.cc", "another user's"),
        ("cancel --user ada", "takes the role admin"),
        ("cancel bobs", "no build, and no action"),
    ] {
        assert_contains(&error_of(&mut as_bob(line)), &[phrase]);
    }
    assert_eq!(output_of(&mut as_bob("cancel bobs.cc")), "cancelled 1 action");
    let report = output_of(&mut farm.command("cancel --user Ada"));
    assert_eq!(report, "cancelled 1 action, and left 1 that another build waits for too");
    let [own_run, shared_run] = runs;
    assert_contains(failure(&own_run.finish().await).1, &["cancelled by \"admin\""]);
    assert_eq!(farm.status().await.pools[0].queued, 1);

    drop(shared_run);
    until("only bob waits", async || output_of(&mut as_bob("cancel bobs-build")) == "cancelled 1 action")
        .await;
    for run in bobs_runs {
        assert_eq!(failure(&run.finish().await).0, Code::FailedPrecondition);
    }
    ada.start_for("adas-next-build", "//:a", &own).await;
    assert_contains(&output_of(&mut farm.command("log")), &["cancelled 1 action of user \"Ada\""]);
}
