//! Tests quotas, clearing and verifying the cache, and the records that survive a restart of every server.

use rustix::process::Signal;

use super::BACK_END;
use crate::harness::*;

#[tokio::test]
async fn an_instance_stays_within_its_quota_and_can_be_cleared() {
    let farm = BACK_END
        .with_size_limit("64M", "[instances.'lab/*']\nquota = '2 mb'\n[instances.'lab/big']\nquota = '8M'");
    let client = farm.client().await;
    let (kept, small) = (client.put(blob(0, 100_000).1).await, client.of("lab/small"));
    for seed in 0..30 {
        for instance in ["lab/small", "lab/big"] {
            client.of(instance).put(blob(seed, 200_000).1).await;
        }
    }
    BACK_END.wait_for_eviction(&client).await;
    let stats = json_of(&mut farm.command("cache stats"));
    let used = |index: usize| {
        (
            stats["instances"][index]["name"].as_str().unwrap(),
            stats["instances"][index]["entries"].as_u64().unwrap(),
        )
    };
    assert_eq!([used(0), used(1), used(2)], [("lab/big", 30), ("lab/small", 10), ("", 1)]);
    assert_contains(
        &small.cas().write(vec![blob(1, 3 << 20)]).await.unwrap_err().to_string(),
        &["\"lab/small\", whose quota is 2 MiB"],
    );
    let _pinned = small.start(&Job::sh("true").file("in", blob(1, 1_500_000).1)).await;
    let surplus = small.cas().write(vec![blob(2, 1_000_000)]).await;
    if BACK_END == BackEnd::Embedded {
        assert_contains(
            &surplus.unwrap_err().to_string(),
            &["instance \"lab/small\", at its quota of 2 MiB", "pinned"],
        );
    }
    BACK_END.wait_for_eviction(&client).await;
    assert!(!small.has(blob(2, 1_000_000).0).await);
    output_of(&mut farm.command("cache delete --all --instance lab/small"));
    assert!(small.has(blob(1, 1_500_000).0).await);

    assert_contains(
        &output_of(&mut farm.command("cache delete --all --instance lab/big")),
        &["deleted 30 of"],
    );
    assert!(client.has(kept).await && !client.of("lab/big").has(blob(29, 200_000).0).await);
}

#[tokio::test]
async fn verify_reads_every_entry_and_drops_no_valid_one() {
    let farm = BACK_END.server("");
    let client = farm.client().await;
    let blobs: Vec<_> = (0..1200).map(|seed| blob(seed, if seed < 4 { 100_000 } else { 8 })).collect();
    client.cas().write(blobs).await.unwrap();
    let (other, large) = (client.of("other"), client.of("other").put(blob(1, 20 << 20).1).await);
    let chunks = other.chunks_of(large).await.unwrap().len() as u64;
    http::put(&farm, "/kv/key", &blob(2, 100_000).1);
    client.put_result(blob(3, 9).0, reapi::ActionResult::default()).await.unwrap();
    let report = json_of(&mut farm.command("cache verify"));
    assert_eq!((report["entries"].as_u64(), report["dropped"].as_u64()), (Some(1203 + chunks), Some(0)));
}

#[tokio::test]
async fn tokens_pools_history_and_invocations_survive_a_restart_of_every_server() {
    let mut farm =
        BACK_END.start("server --auth --allow-unsandboxed", "[pools.lab]\nallow-unchecked-hits = true");
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let (nodes, revoked) = (farm.token("nodes --role worker --pool lab"), farm.token("gone --role read"));
    let worker = farm.worker("node", &format!("--pool lab --token-file {}", nodes.display())).await;
    let job = Job::compile("kept.cc", "true").file("in", blob(1, 100_000).1).property("pool", "lab");
    farm.client().await.start_for("build-1", "//:kept", &job).await.succeed().await;
    output_of(&mut farm.command("token revoke --user gone"));
    drop(worker);
    farm.other_processes.clear();
    farm.restart(Signal::TERM);

    assert!(farm.client().await.run(&job).await.cached_result);
    assert_contains(&output_of(&mut farm.command("pool")), &["lab"]);
    assert_contains(&output_of(&mut farm.command("history")), &["kept.cc"]);
    assert_contains(&output_of(&mut farm.command("explain //:kept")), &["succeeded on node", "build-1"]);
    assert_refused(
        farm.client_with(&revoked).await.result(blob(1, 1).0).await,
        Code::Unauthenticated,
        "revoked",
    );
}
