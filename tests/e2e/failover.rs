//! Tests several servers on one shared store: forwarding to the leader, and taking over from it.

use std::time::Instant;

use rustix::process::Signal;

use crate::{
    harness::{
        bazel::{Build, DEFAULT_BAZEL, Workspace},
        proxy::Proxy,
        *,
    },
    tls::Authority,
};

/// Starts the leader, a follower, and a load balancer that prefers the leader.
async fn two_servers(shared_store: &SharedStore) -> (Farm, Farm, Proxy) {
    let (first, second) = shared_store.leader_and_follower(|| shared_store.server("server", ""));
    let balancer = Proxy::to(&first.url).await;
    balancer.set_targets(&[&first.url, &second.url]);
    (first, second, balancer)
}

async fn wait_until_leader(farm: &Farm) {
    let (began, mut admin) = (Instant::now(), farm.client().await.admin());
    until("it is the scheduler", async || {
        let status = admin.get_status(headroom_proto::v1::GetStatusRequest::default()).await;
        status.is_ok_and(|status| status.get_ref().scheduler == farm.url)
    })
    .await;
    println!("took over in {:?}", began.elapsed());
}

/// Sends `signal` to the leader while compiles run, and checks that the build survives. Bazel reaches the farm
/// through the load balancer.
async fn a_bazel_build_survives(signal: Signal) {
    let shared_store = SharedStore::new();
    let (mut first, second, balancer) = two_servers(&shared_store).await;
    let _workers = (
        second.worker("direct", &format!("--server {}", balancer.url)).await,
        second.worker("forwarded", "").await,
    );
    let workspace = Workspace::of(DEFAULT_BAZEL, "example");
    let slow = |name| {
        format!(
            r#"genrule(name = "{name}", srcs = ["hello.cc", "greet.h", ":hello"], outs = ["{name}.o"], cmd = "echo {name} >>$$T/runs; " +
            "until [ -e $$T/go ]; do sleep 0.02; done; g++ -I. -c $(location hello.cc) -o $@")
"#
        )
    };
    let last =
        r#"genrule(name = "last", srcs = [":one", ":two"], outs = ["last.txt"], cmd = "wc -c $(SRCS) >$@")"#;
    workspace.append("BUILD", &format!("{}{}{last}", slow("one"), slow("two")));
    let mut command = workspace.command("build //:last --spawn_strategy=remote --jobs=8");
    // Without pings, Bazel would wait for a frozen server for ever.
    command.args([
        "--grpc_keepalive_time=10s",
        "--grpc_keepalive_timeout=3s",
        "--remote_executor",
        &balancer.url,
    ]);
    let build = Build::start(command);
    second.wait_for_marks("runs", 2).await;

    first.server.signal(signal);
    balancer.set_targets(&[&second.url]);
    wait_until_leader(&second).await;
    until("both workers are back with their runs", async || {
        second
            .status()
            .await
            .workers
            .iter()
            .filter(|worker| worker.state == "ready" && worker.running.len() == 1)
            .count()
            == 2
    })
    .await;
    if signal == Signal::STOP {
        first.server.signal(Signal::CONT);
        until("it has stepped down", async || first.server.log().contains("no longer the scheduler")).await;
        assert_eq!(first.status().await.scheduler, second.url);
    }
    second.open_gate("go");
    build.await.success().all("remote");
    assert_eq!(second.marks("runs").len(), 2);
    assert_eq!((second.counts().await.lost, shared_store.leader_url()), (0, second.url.clone()));
    assert_eq!(shared_store.sql("SELECT count(*) FROM headroom_records WHERE kind = 'journal'"), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bazel_build_survives_a_killed_leader_and_no_compile_runs_twice() {
    a_bazel_build_survives(Signal::KILL).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bazel_build_survives_a_leader_that_is_suspended_and_resumed() {
    a_bazel_build_survives(Signal::STOP).await;
}

#[tokio::test]
async fn a_stale_leader_starts_no_action() {
    let shared_store = SharedStore::new();
    let farm = shared_store.server("server", "");
    let _worker = farm.worker("node", "").await;
    let client = farm.client().await;
    let request = client.upload(&Job::sh("mark runs")).await;
    shared_store.revoke_lease_silently();
    let _run = client.execute(request).await;
    until("it has stepped down", async || farm.server.log().contains("no longer the scheduler")).await;
    if !farm.server.log().contains("another has taken over") {
        not_tested("the fence, since the lease ran out first");
    }
    assert!(farm.marks("runs").is_empty());
    assert_eq!(shared_store.sql("SELECT count(*) FROM headroom_records WHERE kind = 'journal'"), "0");
}

#[tokio::test]
async fn a_stale_leader_evicts_nothing() {
    let shared_store = SharedStore::new();
    let farm = shared_store.server("server --bucket-size 2M", "");
    wait_until_leader(&farm).await;
    shared_store.revoke_lease_silently();
    let client = farm.client().await;
    for seed in 0..10 {
        client.put(blob(seed, 300_000).1).await;
    }
    until("it has stepped down", async || farm.server.log().contains("no longer the scheduler")).await;
    assert_eq!(shared_store.sql("SELECT count(*) FROM headroom_entries"), "10");
}

#[tokio::test]
async fn a_database_that_loses_the_last_election_does_not_leave_two_leaders() {
    let shared_store = SharedStore::new();
    let (mut first, mut second) = shared_store.leader_and_follower(|| shared_store.server("server", ""));
    let epoch = || shared_store.sql("SELECT epoch FROM headroom_scheduler");
    let before = epoch();
    first.server.end(Signal::TERM);
    wait_until_leader(&second).await;
    second.server.signal(Signal::STOP);
    shared_store.sql(&format!("UPDATE headroom_scheduler SET epoch = {before}, expires = 'epoch'"));
    first.restart(Signal::TERM);
    wait_until_leader(&first).await;
    second.server.signal(Signal::CONT);
    until("it has stepped down", async || second.server.log().contains("no longer the scheduler")).await;
}

#[tokio::test]
async fn a_leader_that_stops_releases_its_lease_and_restarts_as_a_follower() {
    let shared_store = SharedStore::new();
    let (mut first, second) = shared_store.leader_and_follower(|| shared_store.server("server", ""));
    let _worker = second.worker("node", "").await;
    let (client, job) = (second.client().await, Job::compile("long.cc", "mark runs; gate go"));
    let name = client.start_for("build-1", "//:long", &job).await.latest.name;
    second.wait_for_marks("runs", 1).await;
    first.server.end(Signal::TERM);
    assert_ne!(shared_store.leader_url(), first.url);
    wait_until_leader(&second).await;
    first.restart(Signal::TERM);

    let run = first.client().await.wait(&name).await.unwrap();
    second.open_gate("go");
    run.succeed().await;
    assert_eq!(second.marks("runs").len(), 1);
    let (client, action) = (first.client().await, job.blobs(DigestFunction::Sha256).0);
    client.result(action).await.unwrap();
    until("the scheduler has counted the other's hit", async || second.counts().await.cache_hits == 1).await;
    assert_contains(&http::get(&first, "/actions?q=long.cc").text(), &["long.cc", "succeeded"]);
    assert_contains(&http::get(&second, "/metrics").text(), &["headroom_scheduler 1", "headroom_workers"]);
    let metrics = http::get(&first, "/metrics").text();
    assert!(metrics.contains("headroom_scheduler 0") && !metrics.contains("headroom_workers"), "{metrics}");
}

#[tokio::test]
async fn permissions_are_the_same_on_every_server_and_no_client_can_impersonate_a_server() {
    let (shared_store, authority) = (SharedStore::new(), Authority::new());
    let (first, mut second) = shared_store.leader_and_follower(|| {
        let (cert, key) = authority.sign("server");
        let flags = format!(
            "server --auth --allow-unsandboxed --tls-cert {} --tls-key {}",
            cert.display(),
            key.display()
        );
        let mut farm = shared_store.server(&flags, "public-instances = ['open']");
        farm.connect.ca_cert = Some(authority.path());
        farm
    });
    second.connect.token_file = Some(second.token("admin --role admin"));
    assert_contains(&error_of(&mut first.command("token create eve --role admin")), &["token"]);
    let (ada, nodes) = (second.token("ada --role execute --instance a"), second.token("nodes --role worker"));
    let _worker = second.worker("node", &format!("--token-file {}", nodes.display())).await;
    let (client, worker) = (second.client_with(&ada).await.of("a"), second.client_with(&nodes).await.of("a"));
    let input = client.put("plans").await;
    assert!(worker.cas().find_missing(&[input]).await.is_err(), "its pool has no work for that instance");
    assert_refused(client.of("b").wait("b/operations/x").await, Code::PermissionDenied, "limited to");
    client.succeed(&Job::sh("cp in out").file("in", "plans").outputs(&["out"])).await;

    let running = client.start(&Job::sh("mark runs; gate go")).await;
    second.wait_for_marks("runs", 1).await;
    output_of(&mut second.command("token revoke --user ada"));
    until("the other server knows", async || client.cas().find_missing(&[input]).await.is_err()).await;
    drop(running);

    for farm in [&first, &second] {
        let page = |header| http::send(http::curl(farm, "GET", "/builds").args(["-H", header]), None).code;
        assert_eq!([page("x-headroom-peer: guess"), page("x-headroom-caller: CgcaBWFkbWlu")], [503, 401]);
    }
}

#[tokio::test]
async fn a_leader_that_cannot_write_the_journal_resigns_and_sends_no_lease() {
    let shared_store = SharedStore::new();
    let farm = shared_store.server("server", "");
    let _worker = farm.worker("node", "").await;
    shared_store.sql("ALTER TABLE headroom_records ADD CONSTRAINT refuse CHECK (kind <> 'journal')");
    let job = Job::sh("mark runs");
    let _run = farm.client().await.start(&job).await;
    until("it has resigned", async || farm.server.log().contains("no longer the scheduler")).await;
    assert_contains(&farm.server.log(), &["refused the journal for 30s"]);

    shared_store.sql("ALTER TABLE headroom_records DROP CONSTRAINT refuse");
    wait_until_leader(&farm).await;
    farm.client().await.start(&job).await.succeed().await;
    assert_eq!(farm.wait_for_marks("runs", 1).await.len(), 1);
}
