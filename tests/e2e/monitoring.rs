//! Tests the metrics, the alerts, the dashboard and the logs.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::Value;

use crate::harness::*;

fn promtool(arguments: &str) -> Command {
    let mut command = Command::new(tool("promtool"));
    command.args(arguments.split(' ')).current_dir(repository().join("deploy/monitoring"));
    command
}

#[tokio::test]
async fn metrics_count_what_happened_and_the_alerts_and_dashboard_use_only_those() {
    let farm = Farm::up("--memory 200M");
    let client = farm.client().await.of("tenant");
    let job = Job::compile("secret.cc", "true");
    for job in [&job, &job, &Job::sh("false"), &Job::sh("head -c 500M /dev/zero | tail -c 500M >/dev/null")] {
        client.start_for("invocation", "//secret", job).await.finish().await;
    }
    client.result(blob(1, 1).0).await.unwrap_err();
    let _runs = (
        client.start(&Job::sh("gate never").property("memory", "150M")).await,
        client.start(&Job::sh("true").property("memory", "150M")).await,
    );
    http::get(&farm, "/secret/page");
    let scrape = || http::get(&farm, "/metrics").text();
    until("it waits for memory", async || {
        scrape().contains("headroom_queued_actions{pool=\"default\",cause=\"memory\"} 1\n")
    })
    .await;

    let metrics = scrape();
    for line in [
        r#"actions_total{pool="default",state="succeeded"} 1"#,
        r#"actions_total{pool="default",state="failed"} 2"#,
        r#"runs_total{outcome="evicted",pool="default"} 1"#,
        r#"runs_total{outcome="lost",pool="default"} 0"#,
        r#"cache_lookups_total{result="hit"} 1"#,
        r#"cache_lookups_total{result="miss"} 1"#,
        r#"requests_total{code="NOT_FOUND",service="ActionCache"} 1"#,
        r#"requests_total{code="NOT_FOUND",service="http"} 1"#,
        r#"finished_run_peak_bytes_count{pool="default"} 2"#,
        r#"memory_budget_bytes{pool="default"} 209715200"#,
        r#"workers{pool="default",state="ready"} 1"#,
    ] {
        assert_contains(&metrics, &[&format!("\nheadroom_{line}\n")]);
    }
    assert!(metrics.lines().all(|line| line.starts_with("headroom_") || line.starts_with('#')));
    assert!(
        ["secret", "tenant", "invocation", "local"].iter().all(|name| !metrics.contains(name)),
        "{metrics}"
    );
    fs::write(farm.path("metrics"), &metrics).unwrap();
    output_of(promtool("check metrics").stdin(fs::File::open(farm.path("metrics")).unwrap()));
    output_of(&mut promtool("test rules alerts_test.yml"));
    output_of(&mut promtool("check config --syntax-only prometheus.yml"));

    let read = |name: &str| fs::read_to_string(repository().join(name)).unwrap();
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/grafana.json")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = queries.enumerate().map(|(number, query)| {
        serde_json::json!({ "record": format!("query{number}"), "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "5m") })
    });
    let rules =
        serde_json::json!({ "groups": [{ "name": "dashboard", "rules": rules.collect::<Vec<_>>() }] });
    fs::write(farm.path("rules.json"), rules.to_string()).unwrap();
    output_of(promtool("check rules").arg(farm.path("rules.json")));

    let names = |text: &str| -> BTreeSet<String> {
        text.split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .filter_map(|word| word.strip_prefix("headroom_"))
            .map(String::from)
            .collect()
    };
    let used = names(&(read("deploy/monitoring/grafana.json") + &read("deploy/monitoring/alerts.yml")));
    assert!(used.len() > 10 && used.is_subset(&names(&metrics)), "{:?}", used.difference(&names(&metrics)));
    let manual = read("docs/monitoring.md");
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE headroom_")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "docs/monitoring.md lacks {name}");
    }
}

#[tokio::test]
async fn each_event_is_one_line_with_its_operation_and_invocation() {
    let program = |arguments: &str| {
        let mut command = headroom();
        command.env("HEADROOM_LOG", "debug").args(arguments.split_whitespace());
        command
    };
    let dir = tempfile::tempdir().unwrap();
    for format in ["text", "JSON"] {
        let mut up = program(&format!("up --listen 127.0.0.1:0 --memory 200M --log-format {format}"));
        let mut farm =
            Process::start(up.arg("--data-dir").arg(dir.path().join("data")), dir.path().join(format));
        let client = Client::connect(&farm.url()).await;
        let job = Job::sh("head -c 500M /dev/zero | tail -c 500M >/dev/null");
        let run = client.start_for("build\nFORGED\x1b[2J", "//a\nFORGED\u{9b}\u{202e}", &job).await;
        let id = run.latest.name.strip_prefix("operations/").unwrap().to_owned();
        run.finish().await;
        let log = farm.log();
        assert!(!log.contains("\nFORGED") && !log.contains(['\x1b', '\u{9b}', '\u{202e}']), "{log}");
        // The second phrase comes from the worker, and the others from the server.
        for phrase in ["is queued in pool", "an action was stopped for memory", "needs more memory than pool"]
        {
            let line = log.lines().find(|line| line.contains(phrase)).unwrap();
            assert_contains(line, &[&id, "operation", "invocation", "FORGED"]);
            if format == "JSON" {
                let event: Value = serde_json::from_str(line).unwrap();
                assert_eq!([&event["operation"], &event["invocation"]], [&id, r"build\nFORGED\u{1b}[2J"]);
                assert!(
                    event["timestamp"].is_string()
                        && event["level"].is_string()
                        && event["message"].is_string()
                );
            }
        }
    }
    assert_contains(&error_of(&mut program("server --log-format xml")), &["use text or json"]);
}
