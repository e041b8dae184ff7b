//! Tests, in real Chromium, that the pages stay usable while they change, and that none is a dead end.

use std::process::Command;

use serde_json::json;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    browser::Browser,
    *,
};

#[tokio::test]
async fn updates_keep_the_focus_and_the_selection_and_a_frozen_server_is_noticed() {
    let (mut farm, browser) = (Farm::up("--slots 1"), Browser::start().await);
    let (client, mut runs) = (farm.client().await, Vec::new());
    browser.open(&format!("{}/build?id=/early", farm.http())).await;
    assert_contains(&browser.text("main").await, &["has not reached the farm"]);
    let job =
        |number: u32| Job::compile(&format!("{number}.cc"), "head -c 30M /dev/zero | tail -c 30M | gate end");
    for number in 0..40 {
        runs.push(client.start_for("early", "//:all", &job(number)).await);
    }
    browser.shows("h1", "Build early").await;
    browser.shows(".actions tr:nth-child(2)", " MiB").await;

    browser.follow("Actions").await;
    browser.run("const link = document.querySelector('.actions a'); link.focus(); getSelection().selectAllChildren(link)").await;
    runs.push(client.start(&job(40)).await);
    browser.shows(".actions", "40.cc").await;
    assert_eq!(
        browser.run("return [document.activeElement.textContent, String(getSelection())]").await,
        json!(["39.cc", "39.cc"])
    );

    browser.run("scrollTo(0, document.body.scrollHeight)").await;
    farm.server.suspend().await;
    browser.shows("#stale", "seconds old").await;
    let is_in_view = "const box = document.getElementById('stale').getBoundingClientRect(); return scrollY > 0 && box.top >= 0 && box.bottom < innerHeight";
    assert_eq!(browser.run(is_in_view).await, true);
    farm.server.signal(rustix::process::Signal::CONT);
    until("the notice goes", async || {
        browser.run("return document.getElementById('stale').hidden").await == true
    })
    .await;
}

#[tokio::test]
async fn search_finds_headers_patterns_test_logs_and_cached_builds() {
    let (farm, browser, workspace) =
        (Farm::up(""), Browser::start().await, Workspace::of(DEFAULT_BAZEL, "example"));
    workspace.append("pkg/sub/BUILD", "genrule(name = 'deep', outs = ['deep.txt'], cmd = 'touch $@')");
    workspace.succeed(&farm, "test //:greet_test //pkg/...").await;
    workspace.run("clean");
    let id = "7d1c9f52-4b0e-4c39-9a55-0e6f3a8b21d4";
    workspace.succeed(&farm, &format!("build //pkg/... --invocation_id={id}")).await;

    browser.open(&farm.http()).await;
    let log = "/home/ada/.cache/bazel/execroot/_main/bazel-out/k8-fastbuild/testlogs/greet_test/test.log";
    for (query, found, not_found) in [
        ("greet.h", "greet.cc", "deep"),
        ("//pkg/...", "deep", "greet"),
        ("//pkg/sub:all", "deep", "greet"),
        ("//...", "greet.cc", "hello"),
        ("bazel-testlogs/greet_test/test.log", "greet_test", "greet.cc"),
        (log, "greet_test", "greet.cc"),
        (id, "Build 7d1c9f52", "deep"),
    ] {
        browser.search(query).await;
        let shown = browser.text(".actions, .found-build").await;
        assert!(shown.contains(found) && !shown.contains(not_found), "{query}: {shown}");
        assert_eq!(browser.run("return document.querySelector('input').value").await, query);
    }
    browser.open(&format!("{}/no/such/page", farm.http())).await;
    browser.follow("Builds").await;
    assert_contains(&browser.text("main").await, &["7d1c9f52"]);
}

#[tokio::test]
async fn an_empty_farm_with_tls_gives_commands_that_work_and_signs_its_user_out() {
    let authority = crate::tls::Authority::new();
    let (mut farm, browser) = (authority.farm("--auth --allow-unsandboxed", ""), Browser::start().await);
    farm.connect.token_file = Some(farm.token("ada --role admin"));
    std::fs::copy(farm.connect.token_file.as_ref().unwrap(), farm.path("headroom.token")).unwrap();
    let link = output_of(&mut farm.command("web"));
    browser.open(link.split_whitespace().find(|word| word.starts_with("https://")).unwrap()).await;
    assert_eq!(browser.text("#user").await, "ada Sign out");
    browser.inspect("empty-tokens").await;

    let commands = browser
        .run("return [...document.querySelectorAll('pre')].flatMap(e => e.textContent.split('\\n'))")
        .await;
    let [create, worker, init, _]: [String; 4] = serde_json::from_value(commands).unwrap();
    let workspace = Workspace::empty(DEFAULT_BAZEL);
    let pasted = |line: &str| {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &line.replacen("headroom", "exec \"$0\"", 1), program_under_test()])
            .current_dir(workspace.path(""));
        shell
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", farm.path(""))
            .env("HEADROOM_SANDBOX", "none")
            .env("HEADROOM_CA_CERT", authority.path());
        shell
    };
    output_of(&mut pasted(&create));
    let _worker = Process::start(&mut pasted(&worker), farm.path("worker.log"));
    browser.shows(".pool", "1 worker").await;
    output_of(&mut pasted(&init));
    workspace.append("BUILD", "genrule(name = 'first', outs = ['out'], cmd = 'touch $@')");
    // Bazel is installed under the real home directory.
    output_of(
        workspace
            .command("build --config=headroom //...")
            .env("HEADROOM_TOKEN_FILE", farm.path("headroom.token")),
    );
    browser.follow("Builds").await;
    browser.shows(".builds", "succeeded").await;

    let cookie = browser.cookies().await;
    let code = || http::send(http::curl(&farm, "GET", "/builds").args(["--cookie", &cookie]), None).code;
    assert_eq!(code(), 200);
    browser.click("#user button").await;
    assert_contains(&browser.text("body").await, &["You are signed out"]);
    assert_eq!((code(), browser.cookies().await.as_str()), (401, ""));
}

#[tokio::test]
async fn a_browser_with_a_workers_token_is_asked_for_another() {
    let farm = Farm::with_auth("server", "");
    let user = format!("any:{}", read_token(&farm.token("nodes --role worker")));
    let reply = http::send(
        http::curl(&farm, "GET", "/").args(["--user", &user, "--header", "Accept: text/html", "--include"]),
        None,
    );
    assert_eq!(reply.code, 401);
    assert_contains(&reply.text(), &["Basic realm", "that takes the role read"]);
}
