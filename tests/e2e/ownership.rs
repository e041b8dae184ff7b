//! Tests that a bucket records which database owns it, and that a copy of that database is refused until
//! `headroom adopt` says what it is.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

/// Returns a command that runs `arguments` on the store `shared_store`, with a data directory within that of `farm`.
fn command_on(shared_store: &SharedStore, farm: &Farm, arguments: &str) -> Command {
    let mut command = headroom();
    command.args(arguments.split(' ')).args(["--listen=127.0.0.1:0", "--data-dir"]).arg(farm.path("other"));
    command.envs(shared_store.variables());
    command
}

/// Starts a server on `copy`, asserts that it exits and leaves the objects of `original` alone, and returns its log.
///
/// The server has so small a size limit that it would evict everything if it did start.
async fn refusal_of(copy: &SharedStore, farm: &Farm, original: &SharedStore) -> String {
    let (mut server, objects) = (
        Process::start(&mut command_on(copy, farm, "server --bucket-size 1M"), farm.path("other.log")),
        original.objects(),
    );
    until("it is refused", async || {
        assert_eq!(original.objects(), objects);
        !is_alive(&server.pid().to_string())
    })
    .await;
    assert!(!server.exit().await.success());
    assert_eq!(original.objects(), objects);
    server.log()
}

#[tokio::test]
async fn a_copy_of_the_database_deletes_nothing_and_can_become_a_farm_of_its_own() {
    let shared_store = SharedStore::new();
    let (live, (digest, data)) = (shared_store.server("server", ""), blob(1, 3 << 20));
    live.client().await.put(data.clone()).await;
    let small = live.client().await.put("small").await;
    let staging = shared_store.restore(&shared_store.dump());
    assert_contains(
        &refusal_of(&staging, &live, &shared_store).await,
        &["does not own the farm's objects", "headroom adopt copy"],
    );
    assert_contains(&error_of(&mut command_on(&shared_store, &live, "adopt copy")), &["is no copy"]);

    assert_contains(
        &error_of(&mut command_on(&staging, &live, "adopt restored")),
        &["a server is using these objects"],
    );

    output_of(&mut command_on(&staging, &live, "adopt Copy"));
    let other = staging.server("server", "");
    let client = other.client().await;
    assert_eq!([client.has(small).await, client.has(digest).await], [true, false]);
    let original_objects = shared_store.objects();
    client.put(data.clone()).await;
    output_of(&mut other.command("cache delete --all"));
    until("its own objects are deleted", async || shared_store.objects() == original_objects).await;
    assert_eq!(json_of(&mut live.command("cache verify"))["dropped"], 0);
    assert!(live.client().await.cas().read(digest).await.unwrap() == data);
}

#[tokio::test]
async fn a_restored_database_takes_the_bucket_over_and_brings_no_revoked_token_back() {
    let shared_store = SharedStore::new();
    let mut farm = shared_store.server("server --auth", "");
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let (revoked, digest) =
        (farm.token("leaver --role read"), farm.client().await.put(blob(1, 3 << 20).1).await);
    let restored = shared_store.restore(&shared_store.dump());
    output_of(&mut farm.command("token revoke --user leaver"));
    farm.server.end(Signal::TERM);
    assert_contains(&refusal_of(&restored, &farm, &shared_store).await, &["headroom adopt restored"]);

    assert_contains(&output_of(&mut command_on(&restored, &farm, "adopt restored")), &["suspended 2 tokens"]);
    farm.variables = restored.variables();
    farm.restart(Signal::TERM);
    assert_contains(&error_of(farm.command("status --token-file").arg(&revoked)), &["suspended"]);
    output_of(farm.command("token reinstate --user admin").env_remove("HEADROOM_TOKEN_FILE"));
    assert!(farm.client().await.has(digest).await);
    assert_contains(&refusal_of(&shared_store, &farm, &restored).await, &["does not own"]);
}

#[tokio::test]
async fn a_snapshot_of_the_databases_disk_is_detected_before_it_deletes_anything() {
    let shared_store = SharedStore::new();
    let live = shared_store.server("server", "");
    live.client().await.put(blob(1, 3 << 20).1).await;
    let snapshot = shared_store.snapshot();
    assert_contains(&refusal_of(&snapshot, &live, &shared_store).await, &["a later state of"]);
    assert_eq!(json_of(&mut live.command("cache verify"))["dropped"], 0);
}
