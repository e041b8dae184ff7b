//! Tests that a build's page says what real Bazel says, after `headroom init`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    browser::Browser,
    *,
};

const TARGETS: &str = r#"
load("@rules_shell//shell:sh_test.bzl", "sh_test")
genrule(name = "fine", outs = ["fine.txt"], cmd = "touch $@")
genrule(name = "local", outs = ["local.txt"], cmd = "touch $@", tags = ["local"])
genrule(name = "broken", srcs = ["broken.cc"], outs = ["broken.o"], cmd = "g++ -c $< -o $@")
genrule(name = "unsound", srcs = [":absent"], outs = ["unsound.txt"], cmd = "true")
genrule(name = "leaky", outs = ["leaky.txt"], cmd = "echo it is $$PLANTED $(key) >&2; false", tags = ["local"])
genrule(name = "wordy", outs = ["wordy.txt"], cmd = "printf 'WARNING: odd\\nthe %s cause\\n' real >&2; false", tags = ["no-remote"])
sh_test(name = "tells", srcs = ["tells.sh"], tags = ["local"])
[genrule(name = n, outs = [n + ".txt"], cmd = "echo >>$$T/began; until [ -e $$T/%s ]; do sleep 0.05; done; touch $@" % n) for n in ["never", "gate"]]
[sh_test(name = n, srcs = [n + ".sh"], flaky = n == "flaky") for n in ["fails", "flaky", "hangs"]]
"#;

fn workspace_for(farm: &Farm, version: &'static str, init_flags: &str) -> Workspace {
    let workspace = Workspace::empty(version);
    workspace.append("BUILD", TARGETS);
    workspace.append("broken.cc", "int main() { return undeclared; }");
    host::write_script(&workspace.path("fails.sh"), "echo it went wrong; exit 1");
    let first_log = workspace.path("bazel-testlogs/flaky/test_attempts/attempt_1.log");
    let flaky = format!("[ -e {} ] && echo second try || {{ echo first try; exit 1; }}", first_log.display());
    host::write_script(&workspace.path("flaky.sh"), &flaky);
    host::write_script(&workspace.path("tells.sh"), "echo it is $PLANTED; exit 1");
    host::write_script(&workspace.path("hangs.sh"), "sleep 600");
    // The offline stand-in for Bazel 9's C++ rules cannot load the pool's toolchain.
    output_of(&mut workspace.init(farm, &format!("--toolchain workspace {init_flags}")));
    workspace
}

/// Returns the link that Bazel has printed.
fn link_in(log: &str) -> String {
    let rest = log.split_once("build results to: ").unwrap_or_else(|| panic!("no link in:\n{log}")).1;
    rest.split_whitespace().next().unwrap().into()
}

/// Starts Bazel on `target`, and opens the build's page once the target's action runs.
async fn start_and_watch(farm: &Farm, workspace: &Workspace, browser: &Browser, target: &str) -> Process {
    let (began, log) = (farm.marks("began").len(), farm.path("bazel.log"));
    fs::write(&log, "").unwrap();
    let bazel = Process::start(&mut workspace.command(&format!("build --config=headroom {target}")), log);
    farm.wait_for_marks("began", began + 1).await;
    browser.open(&link_in(&bazel.log())).await;
    browser.shows("#verdict", "in progress").await;
    bazel
}

async fn verdicts_equal_bazels(version: &'static str) {
    let (farm, browser) = (Farm::up(""), Browser::start().await);
    let workspace = workspace_for(&farm, version, "--instance physics");
    let run = async |arguments: &str, code: i32, verdict: &str, section: &str, phrases: &[&str]| {
        let build = workspace.with_config(arguments).await;
        assert_eq!(build.code, Some(code), "{}", build.log);
        browser.open(&link_in(&build.log)).await;
        browser.shows("h1 + .badge", verdict).await;
        browser
            .shows(
                "#verdict",
                &if code == 0 { "The build succeeded".into() } else { format!("exit code {code}") },
            )
            .await;
        for phrase in phrases {
            browser.shows(section, phrase).await;
        }
    };
    run(
        "build //:fine //:local",
        0,
        "succeeded",
        "main",
        &["bazel build --config=headroom //:fine //:local", "2 built", "1 remote", "Run locally 1"],
    )
    .await;
    run("build //:broken", 1, "failed", "#errors, #targets", &["undeclared", "//:broken failed"]).await;
    browser.inspect("events-error").await;
    run("build //:wordy", 1, "failed", "#errors", &["WARNING: odd the real cause"]).await;
    run("build //:unsound", 1, "failed", "#errors", &["//:absent"]).await;
    run("test //:hangs --test_timeout=1", 3, "failed", "#tests", &["//:hangs timed out"]).await;
    run("test //:fails", 3, "failed", "#tests", &["//:fails failed"]).await;
    run("test //:flaky", 0, "succeeded", "#tests", &["//:flaky passed flaky 2"]).await;
    browser.inspect("events-flaky").await;
    browser.click("#tests a").await;
    assert_eq!(browser.texts("#attempts .badge").await, ["failed", "passed"]);
    assert_contains(&browser.text("#log").await, &["first try"]);
    browser.inspect("events-test").await;
    browser.follow("Attempt 2").await;
    assert_contains(&browser.text("#log").await, &["second try"]);
    let xml =
        browser.run("return document.querySelector('a[download=\"test.xml\"]').getAttribute('href')").await;
    assert_contains(&http::get(&farm, &format!("/{}", xml.as_str().unwrap())).text(), &["<testsuite"]);

    let mut interrupted = start_and_watch(&farm, &workspace, &browser, "//:never").await;
    assert_eq!(interrupted.end(Signal::INT).code(), Some(8));
    browser.shows("h1 + .badge", "interrupted").await;

    let server = Pid::from_raw(workspace.run("info server_pid").trim().parse().unwrap()).unwrap();
    let mut killed = start_and_watch(&farm, &workspace, &browser, "//:gate").await;
    kill_process(server, Signal::KILL).unwrap();
    assert!(!killed.exit().await.success());
    browser.shows("h1 + .badge", "unfinished").await;
    browser.follow("Builds").await;
    let expected = [&["unfinished", "interrupted", "succeeded"][..], &["failed"; 5], &["succeeded"]].concat();
    assert_eq!(browser.texts(".builds .badge").await, expected);
    browser.inspect("events-builds").await;

    let mistyped = workspace.with_config("build //:fine --//:absent=1").await;
    assert_eq!(mistyped.code, Some(2), "{}", mistyped.log);
    browser.open(&link_in(&mistyped.log)).await;
    browser.shows("h1 + .badge", "failed").await;
}

#[tokio::test]
async fn the_pages_verdict_is_bazels() {
    verdicts_equal_bazels(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn other_releases_of_bazel_get_their_verdicts_too() {
    for version in ["6.5.0", "9.0.0"] {
        verdicts_equal_bazels(version).await;
        no_secret_is_stored_or_shown(version).await;
    }
}

#[tokio::test]
async fn events_resume_after_a_restart_and_never_fail_a_build() {
    let (shared_store, browser) = (SharedStore::new(), Browser::start().await);
    let mut farm = shared_store.server("server", "");
    let _worker = farm.worker("node1", "").await;
    let workspace = workspace_for(&farm, DEFAULT_BAZEL, "");
    let mut bazel = start_and_watch(&farm, &workspace, &browser, "//:gate").await;
    farm.restart(Signal::KILL);
    farm.open_gate("gate");
    assert!(bazel.exit().await.success());
    browser.shows("#verdict", "bazel build --config=headroom //:gate The build succeeded").await;

    let nowhere = format!("--bes_backend=grpc://127.0.0.1:{}", services::free_port());
    workspace.with_config(&format!("build //:fine {nowhere}")).await.success();
}

#[tokio::test]
async fn no_secret_of_the_client_is_stored_or_shown() {
    no_secret_is_stored_or_shown(DEFAULT_BAZEL).await;
}

async fn no_secret_is_stored_or_shown(version: &'static str) {
    let mut farm = Farm::with_auth("up --allow-unsandboxed", "");
    let token = farm.token("ada --role execute");
    let workspace = workspace_for(&farm, version, &format!("--token-file {}", token.display()));
    workspace.append(".bazelrc", "build --announce_rc --remote_header x-in-file=planted-in-file");
    let mut command = workspace.command(
        "test --config=headroom --verbose_failures --keep_going //:leaky //:unsound //:tells --action_env=PLANTED --test_env=PLANTED \
         --remote_header=x-key=planted-header --bes_header x-other=planted-apart --define=key=planted-define",
    );
    command.env("PLANTED", "planted-variable").env("UNUSED", "planted-unused");
    let build = Build::start(command).await;
    assert_contains(&build.log, &["it is planted-variable", "planted-in-file"]);

    let path = format!("/build{}", link_in(&build.log).split_once("/build").unwrap().1);
    let page = |farm: &Farm| {
        http::send(http::curl(farm, "GET", &path).args(["--oauth2-bearer", &read_token(&token)]), None).text()
    };
    until("the build has ended", async || page(&farm).contains("Where the time went")).await;
    farm.restart(Signal::TERM);
    assert_contains(&page(&farm), &["it is $PLANTED $key", "--remote_header=(hidden)", "//:tells"]);
    assert!(!page(&farm).contains("planted-"));
    let secret = read_token(&token);
    for file in files_under(&farm.path("data")).into_iter().chain([farm.path("server.log")]) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
        assert!(!text.contains("planted-") && !text.contains(&secret), "{}", file.display());
    }
}
