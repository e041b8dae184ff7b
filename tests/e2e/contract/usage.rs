//! Tests `headroom usage`.

use rustix::process::Signal;
use serde_json::Value;

use super::BACK_END;
use crate::harness::{host::FakeHost, memory_fixture::with_hog, *};

fn rows(farm: &Farm, flags: &str) -> Vec<Value> {
    json_of(&mut farm.command(&format!("usage {flags}")))["rows"].as_array().unwrap().clone()
}

fn seconds(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap() * 3600.0
}

#[tokio::test]
async fn runs_hits_and_storage_are_charged_to_their_users() {
    let mut farm =
        BACK_END.start("server --auth --allow-unsandboxed", "[instances.'class/*']\nshare-results = 'class'");
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let host = FakeHost::new().gpus(2);
    let worker = farm.worker("node", &format!("--pool gpu {}", host.flag())).await;
    let tokens = ["ada --instance class/ada", "=bob --instance class/bob"]
        .map(|who| farm.token(&format!("{who} --role execute")));
    let (ada, bob) = (
        farm.client_with(&tokens[0]).await.of("class/ada"),
        farm.client_with(&tokens[1]).await.of("class/bob"),
    );
    let job = with_hog("./hog grow 256 spin 600 gate measured").property("gpus", "2");
    let run = ada.start(&job).await;
    until("it is measured", async || farm.status().await.workers[0].usage_bytes > 255 << 20).await;
    farm.open_gate("measured");
    let (result, usage) = ada.measure(run).await;
    let times = result.execution_metadata.unwrap();
    let [start, end] = [times.execution_start_timestamp, times.execution_completed_timestamp]
        .map(|time| time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9).unwrap());
    ada.result(job.blobs(ada.function).0).await.unwrap();
    bob.succeed(&job).await;
    bob.cas().write(vec![blob(1, 3 << 20)]).await.unwrap();
    until("the hit is counted", async || rows(&farm, "--by pool")[0]["cache_hits"] == 2).await;
    drop(worker);
    if BACK_END == BackEnd::Embedded {
        farm.restart(Signal::TERM);
    }

    let all = rows(&farm, "");
    let find = |user: &str| all.iter().find(|row| row["user"] == user).unwrap();
    let (adas, bobs, wall) = (find("ada"), find("=bob"), end - start);
    assert_eq!([&adas["instance"], &adas["pool"], &bobs["pool"]], ["class/ada", "gpu", "gpu"]);
    assert_eq!([&adas["runs"], &adas["cache_hits"], &bobs["runs"], &bobs["cache_hits"]], [1, 1, 0, 1]);
    assert!(
        (seconds(adas, "cpu_hours") * 1000.0 - usage.cpu_ms as f64).abs() < 1.0 && usage.cpu_ms >= 500,
        "{adas}"
    );
    let held = seconds(adas, "gpu_hours") / 2.0;
    assert!(
        held >= wall - 0.01 && (0.25..0.27).contains(&(seconds(adas, "memory_gib_hours") / held)),
        "{adas}"
    );
    assert!((wall - 0.01..=held + 0.01).contains(&seconds(bobs, "saved_hours")), "{bobs}");
    assert_eq!(bobs["storage_bytes"].as_u64().unwrap() >> 20, 3);
    assert_eq!(rows(&farm, "--until yesterday"), [] as [Value; 0]);

    let own = json_of(farm.command("usage --by USER --token-file").arg(&tokens[1]));
    assert!(own["rows"].as_array().unwrap().iter().map(|row| &row["user"]).eq(["=bob"]), "{own}");
    let csv = output_of(&mut farm.command("usage --csv --by user,instance"));
    assert!(
        csv.starts_with("user,instance,pool,runs,cpu_hours,") && csv.contains("\n'=bob,class/bob,,0,"),
        "{csv}"
    );
    assert_eq!(
        output_of(&mut farm.command("usage --csv --since 2020-01-01 --until 2020-12-31")),
        csv.lines().next().unwrap()
    );
    assert_contains(&output_of(&mut farm.command("usage")), &["CPU H", "(shared: class)"]);
    assert_contains(&error_of(&mut farm.command("usage --since today --until 7d")), &["after it ends"]);
}

#[tokio::test]
async fn a_report_covers_the_instance_and_the_months_that_it_is_asked_for() {
    let farm = BACK_END.with_worker().await;
    for instance in ["ada", "bob"] {
        farm.client().await.of(instance).succeed(&Job::sh("true")).await;
    }
    let report = json_of(&mut farm.command("usage --instance bob --since 1M"));
    assert_eq!(
        (report["rows"].as_array().unwrap().len(), &report["rows"][0]["instance"]),
        (1, &"bob".into())
    );
    assert_ne!(report["since"], report["until"]);
    assert_contains(&error_of(&mut farm.command("usage --since 3m")), &["counts minutes"]);
}
