//! Tests the web pages in real Chromium.

use crate::harness::{
    bazel::{Build, Workspace, force_collision},
    browser::Browser,
    *,
};

const MARKUP: &str = "<img src=x onerror=window.ran=1>\"'&amp;";

#[tokio::test]
async fn links_lead_from_the_farm_to_an_evicted_compile_during_a_build() {
    let (farm, browser) = (Farm::up("--memory 640MiB --slots 3 --park=false"), Browser::start().await);
    browser.open(&farm.http()).await;
    for (tab, phrase) in [
        ("Builds", "no build yet"),
        ("Actions", "no action on record"),
        ("Advice", "no actions"),
        ("Farm", "0 of 3 slots"),
    ] {
        browser.follow(tab).await;
        assert_contains(&browser.text("main").await, &[phrase]);
        browser.inspect(&format!("empty-{}", tab.to_lowercase())).await;
    }

    // The genrule keeps the build going until the test has seen all that it wants.
    let workspace = Workspace::memory_heavy(&farm);
    let gate = format!("while [ -e {} ]; do sleep 0.05; done; touch $@", farm.path("held").display());
    let held = tempfile::TempPath::try_from_path(farm.path("held")).unwrap();
    std::fs::write(&held, "").unwrap();
    workspace.append(
        "BUILD",
        &format!("genrule(name = 'last', srcs = [':tables'], outs = ['done'], cmd = '{gate}')"),
    );
    let build = workspace.start(&farm, "build //:last --invocation_id=7d1c9f52-4b0e-4c39-9a55-0e6f3a8b21d4");
    browser.shows(".worker .running", ".cc").await;
    assert_contains(
        &browser.text(".pool").await,
        &["Pool default", "arch", "glibc", "local", "640 MiB budget"],
    );
    force_collision(&farm).await;
    browser.shows(".worker .running", "MiB of").await;
    browser.inspect("build-farm").await;
    farm.open_gate("finish");
    browser.shows(".worker .running", "Genrule //:last").await;
    let evictions = farm.counts().await.evicted;

    browser.follow("Builds").await;
    assert_contains(&browser.text(".builds").await, &["bazel 7.7.1", "active", "0%"]);
    browser.follow("7d1c9f52").await;
    assert_contains(&browser.text(".figures").await, &["5 of 6", &format!("Evictions {evictions}")]);
    assert_eq!(browser.texts(".timeline .name").await, ["local"]);
    assert_eq!(browser.texts(".timeline .mark").await.len() as u64, evictions);
    browser.inspect("build-build").await;
    let build_page = browser.url().await;

    browser.click(".timeline .evicted:last-of-type .mark").await;
    let source = browser.text("h1").await;
    assert!(["red.cc", "green.cc", "blue.cc"].contains(&source.as_str()), "{source}");
    assert_contains(&browser.text("#verdict").await, &["It succeeded on local", "stopped for memory"]);
    let runs = browser.texts(".run").await;
    // The first reservation depends on which of the compile's siblings had finished by then, and Bazel runs them in
    // no fixed order.
    let record = json_of(&mut farm.command(&format!("explain {source}")))["actions"][0]["action"].take();
    let size = |bytes: &serde_json::Value| ByteSize(bytes.as_u64().unwrap());
    let reserved = format!("Reserved {}", size(&record["runs"][0]["reserved_bytes"]));
    assert_contains(&runs[0], &["Run 1 on local", "evicted", "was stopped for memory at", &reserved]);
    let peak = json_of(&mut farm.command(&format!("history {source}")))[0]["peak_bytes"].as_u64().unwrap();
    assert_contains(runs.last().unwrap(), &["finished", &format!("Peak {}", ByteSize(peak)), "of CPU"]);
    let (estimate, basis) = (size(&record["estimate_bytes"]), record["estimate_basis"].as_str().unwrap());
    assert_contains(&browser.text("#runs").await, &[&format!("The estimate of {estimate} is {basis}.")]);
    let height = "return document.querySelector('.run:last-child .plot .usage').getBBox().height";
    assert!(browser.run(height).await.as_f64().unwrap() > 10.0, "the curve must rise");
    assert_contains(&browser.text("#command").await, &["-fconstexpr-ops-limit", &format!("-c {source}")]);
    assert_contains(&browser.text(".details").await, &["//:tables", "CppCompile", "7d1c9f52-4b0e"]);
    browser.inspect("build-action").await;

    browser.follow("Browse its inputs").await;
    browser.inspect("build-inputs").await;
    browser.follow("table.h").await;
    let header = std::fs::read_to_string(workspace.path("table.h")).unwrap();
    assert_eq!(browser.run("return document.querySelector('pre').textContent").await, header);
    browser.inspect("build-file").await;

    browser.open(&build_page).await;
    drop(held);
    assert_eq!(build.await.success().all("remote"), 6);
    browser.shows(".figures", "6 of 6").await;

    browser.follow("Advice").await;
    assert_contains(
        &browser.text(".advice").await,
        &["Workers of ", "would have cut the time of the last 6 actions", "waiting for memory"],
    );
    assert_contains(
        &browser.texts("#heaviest tr").await[1..4].join("\n"),
        &["red.cc", "green.cc", "blue.cc", &ByteSize(peak).to_string()],
    );
    browser.inspect("build-advice").await;

    workspace.run("clean");
    workspace.succeed(&farm, "build //:last").await;
    workspace.append("main.cc", "// Edited.");
    let local = format!("build //:last --spawn_strategy=local --remote_executor={}", farm.url);
    Build::start(workspace.command(&local)).await.success();
    browser.follow("Builds").await;
    let builds = browser.texts(".builds tr").await;
    assert_contains(&builds[1], &["local"]);
    assert_contains(&builds[2], &[" 6 100% "]);
    browser.inspect("build-builds").await;
    browser.click(".builds a").await;
    assert_contains(
        &browser.text("main .notice").await,
        &["has run nothing here", "--spawn_strategy=remote,local"],
    );
    browser.inspect("build-local").await;
    browser.search("MAIN.cc").await;
    assert_eq!(browser.texts(".actions .badge").await, ["uploaded", "succeeded"]);
    browser.inspect("build-search").await;
}

#[tokio::test]
async fn the_farm_shows_pools_devices_bars_and_queues_and_says_when_it_is_stale() {
    let (mut farm, browser) =
        (Farm::server("[pools.power9]\nfacts = { arch = 'ppc64le' }"), Browser::start().await);
    browser.open(&farm.http()).await;
    browser.inspect("empty-server").await;
    let _workers = [
        farm.worker("node1", "--slots 4 --memory 2G").await,
        farm.worker("node2", "--slots 4 --memory 800M").await,
        farm.worker("gpu1", "--pool cuda --slots 4 --fact gpus=4 --fact cuda=12.4").await,
        farm.worker("tpu1", "--pool tpu --fact tpu=v4 --fact tpu-chips=4").await,
    ];
    let (client, mut runs) = (farm.client().await, Vec::new());
    for (source, used, property, value) in [
        ("xla/hlo/evaluator/hlo_evaluator.cc", 420, "memory", "1024M"),
        ("xla/service/algebraic_simplifier.cc", 300, "memory", "700M"),
        ("xla/service/hlo_parser.cc", 200, "memory", "512M"),
        ("xla/shape_util.cc", 90, "memory", "200M"),
        ("xla/literal.cc", 1, "memory", "1900M"),
        ("xla/service/gpu/gemm_test.cc", 60, "gpus", "3"),
        ("xla/service/gpu/conv_test.cc", 1, "gpus", "2"),
        ("xla/util.cc", 1, "Pool", "power9"),
    ] {
        let job = Job::compile(source, &format!("head -c {used}M /dev/zero | tail -c {used}M | gate end"))
            .property(property, value);
        runs.push(client.start_for("nightly", "//xla:all", &job).await);
    }
    browser.shows(".queue", "conv_test.cc devices").await;
    browser.shows(".queue", "literal.cc memory 1.86 GiB").await;
    browser.shows(".queue", "util.cc worker").await;
    assert_contains(
        &browser.text("main").await,
        &["3 of 4 GPUs", "0 of 4 TPU chips", "ppc64le", "No worker is connected"],
    );

    // Half of node1's memory is reserved for hlo_evaluator.cc, and a fifth is in use.
    let widths = "return [...[...document.querySelectorAll('svg.memory a')].find(a => a.textContent.includes('hlo_evaluator')).children]
        .slice(1).map(r => Math.round(10 * r.getBBox().width / r.ownerSVGElement.clientWidth))";
    until("the bar shows its use", async || browser.run(widths).await == serde_json::json!([5, 2])).await;
    browser.inspect("busy-farm").await;
    browser.run("document.querySelector('details').open = true").await;
    let before = browser.text(".queue").await;
    until("the page changes", async || browser.text(".queue").await != before).await;
    assert_eq!(browser.run("return document.querySelector('details').open").await, true);

    browser.follow("xla/literal.cc").await;
    assert_contains(&browser.text("#verdict").await, &["It waits for memory", "1.86 GiB"]);
    browser.inspect("busy-action").await;
    farm.open_gate("end");
    browser.shows("#verdict", "It succeeded on node1").await;
    assert_contains(
        &browser.text("#runs").await,
        &["The estimate of 1.86 GiB is its memory property", "for memory.", "Reserved 1.86 GiB"],
    );
    browser.follow("nightly").await;
    assert_eq!(browser.texts(".timeline .name").await, ["gpu1", "node1", "node2"]);
    browser.inspect("busy-build").await;

    farm.server.end(rustix::process::Signal::TERM);
    browser.shows("#stale", "out of date").await;
    farm.restart(rustix::process::Signal::TERM);
    until("the notice goes", async || {
        browser.run("return document.getElementById('stale').hidden").await == true
    })
    .await;
    assert_contains(&browser.text(".actions").await, &["hlo_evaluator.cc succeeded node1"]);
}

#[tokio::test]
async fn users_text_is_escaped_and_tenants_see_only_their_own_actions() {
    let (farm, browser) = (
        Farm::with_auth("up --name <b>local --slots 2 --allow-unsandboxed", "public-instances = ['a']"),
        Browser::start().await,
    );
    let client = farm.client_with(&farm.token("alice --role execute --instance a")).await.of("a");
    let job = |script, flag: &str| {
        let job = Job::sh(script)
            .arguments(&[MARKUP, flag])
            .outputs(&[MARKUP])
            .env("NAME", &format!("{flag}{MARKUP}"));
        job.file(&format!("{MARKUP}/a+b #?%41.html"), format!("<script>window.ran=1</script>{flag}"))
            .link("link", MARKUP)
    };
    client.start_for(MARKUP, MARKUP, &job("true", "-O1")).await.succeed().await;
    let run = client
        .start_for(MARKUP, MARKUP, &job(r#"printf '\033[31m%s\033[0m\n' "$0" >&2; gate end; exit 3"#, "-O2"))
        .await;

    let sign_in = async |arguments| {
        browser
            .open(&farm.http().replace("//", &format!("//any:{}@", read_token(&farm.token(arguments)))))
            .await;
    };
    sign_in("bob --role read --instance a").await;
    let check = async |name: &str, selector: &str| {
        browser.shows(selector, MARKUP).await;
        assert_eq!(
            browser
                .run("return !window.ran && !document.querySelector('main img, main b, main script')")
                .await,
            true,
            "{name}"
        );
        assert!(!browser.text("main").await.contains("alice"), "{name}");
        browser.inspect(&format!("odd-{name}")).await;
    };
    check("farm", ".running").await;
    browser.click(".running a").await;
    farm.open_gate("end");
    assert_eq!(run.finish().await.result.unwrap().exit_code, 3);
    check("action", ".log").await;
    assert_eq!(browser.text(".log pre").await, MARKUP);
    assert_contains(
        &browser.text("#cache").await,
        &["variable NAME (hidden) (hidden)", "absent -O2", "a+b #?%41.html"],
    );
    let action = browser.url().await.split_once("?id=").unwrap().1.to_owned();
    browser.click(".details a[href^=build]").await;
    check("build", ".actions").await;
    let build = browser.url().await.rsplit_once('/').unwrap().1.to_owned();
    browser.search(MARKUP).await;
    check("search", ".actions").await;
    browser.click(".actions a").await;
    browser.follow("Browse its inputs").await;
    check("inputs", ".inputs").await;
    browser.click(".inputs a").await;
    browser.click(".inputs a").await;
    check("file", ".trail").await;
    assert_eq!(browser.text("pre").await, "<script>window.ran=1</script>-O2");
    let download = browser.run("return document.querySelector('a[download]').getAttribute('href')").await;

    let [own, other] = ["carol --role read --instance a", "dave --role read --instance b"]
        .map(|arguments| read_token(&farm.token(arguments)));
    let get = |token: &str, path: &str| {
        http::send(
            http::curl(&farm, "GET", &format!("/{path}")).args(["--include", "--oauth2-bearer", token]),
            None,
        )
    };
    assert_contains(
        &get(&own, download.as_str().unwrap()).text(),
        &["application/octet-stream", "sandbox", "</script>-O2"],
    );
    let private = [
        format!("action?id={action}"),
        format!("inputs?id={action}"),
        format!("download?id={action}&log=stderr"),
        build,
    ];
    for path in private {
        assert_eq!(
            [get(&own, &path).code, get(&other, &path).code, http::get(&farm, &format!("/{path}")).code],
            [200, 404, 401],
            "{path}"
        );
    }
    let _running = client.start(&job("mark began; gate never", "-O3")).await;
    farm.wait_for_marks("began", 1).await;
    for path in ["", "builds", "actions", "actions?q=onerror", "advice"] {
        let shows = |token| get(token, path).text().contains("&lt;img");
        assert!(!shows(&other) && (shows(&own) || path == "advice"), "{path}");
    }
}
