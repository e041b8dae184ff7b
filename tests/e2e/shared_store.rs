//! Tests what is specific to the shared store in PostgreSQL and S3: outages, damage, mistakes in its set-up, and
//! migration to it.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, time::Duration};

use headroom_proto::google::bytestream::ReadRequest;
use rustix::process::Signal;
use tonic::Status;

use crate::{
    harness::{
        proxy::{Link, Proxy},
        services::Service,
        *,
    },
    tls::Authority,
};

async fn read_first_chunk(client: &Client, digest: Digest) -> Result<(), Status> {
    let request = ReadRequest { resource_name: format!("blobs/{digest}"), ..Default::default() };
    client.byte_stream().read(request).await?.into_inner().message().await.map(drop)
}

async fn find(client: &Client, digest: Digest) -> Result<(), Status> {
    let request =
        reapi::FindMissingBlobsRequest { blob_digests: vec![digest.to_wire()], ..Default::default() };
    client.raw_cas().find_missing_blobs(request).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_of_either_service_is_unavailable_and_loses_nothing() {
    let shared_store = SharedStore::new();
    let (database, bucket) =
        (Proxy::to(shared_store.addresses()[0]).await, Proxy::to(shared_store.addresses()[1]).await);
    let start = || {
        Farm::start_with(shared_store.variables_for([database.address(), bucket.address()]), "", "server", "")
    };
    let (first, second) = shared_store.leader_and_follower(start);
    let _worker = first.worker("node", "").await;
    let (writer, reader) = (first.client().await, second.client().await);
    let (small, large, job) =
        (writer.put("small").await, writer.put(blob(1, 300_000).1).await, Job::sh("true"));
    let action = job.blobs(writer.function).0;
    writer.succeed(&job).await;

    bucket.set(Link::Down);
    assert_refused(read_first_chunk(&reader, large).await, Code::Unavailable, "the farm's bucket failed");
    assert_eq!(http::get(&second, &format!("/cas/{}", large.short(64))).code, 503);
    assert_eq!(http::put(&second, "/kv/key", &blob(2, 300_000).1).code, 503);
    read_first_chunk(&writer, large).await.unwrap();
    let response = writer.start(&Job::sh("head -c 300000 /dev/urandom")).await.finish().await;
    assert_eq!((response.status.unwrap().code, first.counts().await.lost), (Code::Unavailable as i32, 0));
    bucket.set(Link::Up);

    let long = Job::sh("mark runs; gate go; echo made");
    let name = writer.start(&long).await.latest.name;
    first.wait_for_marks("runs", 1).await;
    database.set(Link::Down);
    assert_refused(read_first_chunk(&reader, small).await, Code::Unavailable, "the farm's database failed");
    assert_refused(find(&reader, large).await, Code::Unavailable, "database");
    assert_refused(reader.result(action).await, Code::Unavailable, "database");
    assert_eq!(http::get(&second, "/kv/key").code, 503);
    until("the scheduler steps down", async || http::get(&first, "/readyz").code == 503).await;
    until("nor is the other ready", async || http::get(&second, "/readyz").code == 503).await;
    assert_refused(writer.wait(&name).await, Code::Unavailable, "no scheduler just now");
    first.open_gate("go");
    database.set(Link::Up);

    until("there is a scheduler", async || {
        reader.admin().get_status(headroom_proto::v1::GetStatusRequest::default()).await.is_ok()
    })
    .await;
    assert_eq!(stdout(&reader.succeed(&long).await), "made");
    assert_eq!(first.marks("runs").len(), 1);
    assert!(
        reader.cas().read(large).await.unwrap() == blob(1, 300_000).1 && reader.result(action).await.is_ok()
    );
}

#[tokio::test]
async fn a_damaged_object_is_a_miss_but_a_bucket_without_its_marker_is_unavailable() {
    let shared_store = SharedStore::new();
    let (first, second) = shared_store.leader_and_follower(|| shared_store.server("server", ""));
    let (writer, reader) = (first.client().await, second.client().await);
    let mut stored = Vec::new();
    for seed in 0..4 {
        let digest = writer.put(blob(seed, 100_000).1).await;
        let object = shared_store.sql("SELECT object FROM headroom_entries ORDER BY used DESC LIMIT 1");
        stored
            .push((digest, shared_store.objects().into_iter().find(|path| path.ends_with(&object)).unwrap()));
    }
    let marker = format!("{}/FORMAT", stored[0].1.rsplit_once('/').unwrap().0);
    for path in [&marker, &stored[0].1] {
        shared_store.s3(path, &["-X", "DELETE"]);
    }
    assert_refused(read_first_chunk(&reader, stored[0].0).await, Code::Unavailable, "the wrong one");
    assert_contains(
        &error_of(&mut server(&shared_store, &first)),
        &["not the one that has this database's blobs"],
    );
    assert!(reader.has(stored[0].0).await);

    for path in [&marker, &stored[1].1, &stored[2].1] {
        shared_store.s3(path, &["-X", "PUT", "--data", &"x".repeat(100_000)]);
    }
    for (digest, _) in &stored[..2] {
        assert_eq!(read_first_chunk(&reader, *digest).await.unwrap_err().code(), Code::NotFound);
        assert!(!writer.has(*digest).await);
    }
    assert_eq!(json_of(&mut second.command("cache verify"))["dropped"], 1);
    until("their objects are deleted", async || shared_store.objects() == [stored[3].1.clone()]).await;
    assert_contains(&error_of(&mut second.command("cache backup /nowhere")), &["pg_dump"]);
}

#[tokio::test]
async fn a_small_cache_serves_more_than_it_holds_and_a_value_is_never_stale() {
    let shared_store = SharedStore::new();
    let (first, second) =
        shared_store.leader_and_follower(|| shared_store.server("server --max-size 2M", ""));
    let _worker = second.worker("node", "").await;
    let job = (0..20)
        .fold(Job::sh("cat in* | wc -c"), |job, seed| job.file(&format!("in{seed}"), blob(seed, 300_000).1));
    let (action, blobs) = job.blobs(DigestFunction::Sha256);
    let client = first.client().await;
    for blob in blobs {
        client.cas().write(vec![blob]).await.unwrap();
    }
    assert_eq!(
        stdout(&client.execute(client.request(&job, action)).await.unwrap().succeed().await),
        "6000000"
    );
    for (seed, size) in [(1, 100_000), (2, 100_000), (3, 10_000), (4, 10)] {
        http::put(&first, "/kv/key", &blob(seed, size).1);
        assert!(http::get(&second, "/kv/key").body == blob(seed, size).1);
    }
}

#[tokio::test]
async fn copies_in_a_servers_cache_belong_to_no_instance() {
    let mut farm = SharedStore::new().server("server", "");
    let digest = farm.client().await.of("private").put(blob(1, 100_000).1).await;
    farm.server.end(Signal::TERM);
    fs::remove_file(farm.path("data/SHARED")).unwrap();
    farm.variables.clear();
    farm.restart(Signal::TERM);
    assert_eq!(farm.status().await.store.unwrap().entries, 1);
    assert!(!farm.client().await.has(digest).await);
}

#[tokio::test]
async fn requests_that_give_up_on_a_blocked_database_leave_no_more_connections() {
    let shared_store = SharedStore::new();
    let farm = shared_store.server("server", "");
    shared_store.sql(
        "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
         CREATE TRIGGER hang BEFORE INSERT ON headroom_entries EXECUTE FUNCTION hang()",
    );
    let client = farm.client().await;
    let blocked =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    for round in 0..4 {
        let writes = (0..16).map(|_| async { client.cas().write(vec![blob(round, 10)]).await });
        // The client gives up on its writes once the database has begun one, and they have had time to queue.
        let give_up = async {
            tokio::time::sleep(Duration::from_millis(500)).await;
            until("a write is blocked", async || shared_store.sql(blocked) != "0").await;
        };
        tokio::select! {
            outcomes = futures::future::join_all(writes) => panic!("the writes ended: {outcomes:?}"),
            () = give_up => {}
        }
        assert!(shared_store.sql(blocked).parse::<u32>().unwrap() <= 16, "{}", shared_store.sql(blocked));
    }
    until("the database gives them up", async || shared_store.sql(blocked) == "0").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_to_the_bucket_survives_a_long_stall() {
    let shared_store = SharedStore::new();
    let bucket = Proxy::to(shared_store.addresses()[1]).await;
    let farm = Farm::start_with(
        shared_store.variables_for([shared_store.addresses()[0], bucket.address()]),
        "",
        "server",
        "",
    );
    bucket.set(Link::Stalled);
    // The delay is the fault that is being injected.
    let slow = async {
        tokio::time::sleep(Duration::from_secs(22)).await;
        bucket.set(Link::Up);
    };
    let mut put = http::curl(&farm, "PUT", "/kv/key");
    let put = tokio::task::spawn_blocking(move || http::send(&mut put, Some(&blob(1, 1 << 20).1)).code);
    assert!(tokio::join!(put, slow).0.unwrap() < 300);
}

/// Returns a command for a server that is expected to fail, with a data directory within that of `dir_owner`.
fn server(shared_store: &SharedStore, dir_owner: &Farm) -> Command {
    let mut command = headroom();
    command
        .args(["server", "--listen", "127.0.0.1:0", "--data-dir"])
        .arg(dir_owner.path("other"))
        .envs(shared_store.variables());
    command
}

#[tokio::test]
async fn each_mistake_in_the_set_up_is_named_and_shows_no_secret() {
    let (shared_store, dir_owner) = (SharedStore::new(), Farm::server(""));
    let closed = format!("127.0.0.1:{}", services::free_port());
    for (name, value, phrases) in [
        ("PGPASSWORD", "hunter2", &["password authentication failed", "--database"][..]),
        ("HEADROOM_DATABASE", &format!("postgres://me:hunter2@{closed}/farm"), &["refused", "--database"]),
        ("HEADROOM_DATABASE", "", &["both --database and --bucket"]),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", &["403", "AWS_"]),
        ("AWS_SECRET_ACCESS_KEY", "", &["no credentials"]),
        ("AWS_ACCESS_KEY_ID", "a\nhunter2", &["more than one line"]),
        ("PGSSLMODE", "require", &["TLS"]),
        ("HEADROOM_S3_ENDPOINT", &format!("http://{closed}"), &["refused", "--s3-endpoint"]),
    ] {
        let stderr = error_of(server(&shared_store, &dir_owner).env(name, value));
        assert_contains(&stderr, phrases);
        assert!(!stderr.contains("hunter2") && !dir_owner.path("other/SHARED").exists(), "{stderr}");
    }
    assert_contains(
        &error_of(headroom().arg("up").envs(shared_store.variables())),
        &["`headroom server` and `headroom worker`"],
    );
    let _first = shared_store.server("server", "");
    assert_contains(
        &error_of(server(&shared_store, &dir_owner).env("HEADROOM_BUCKET", "farm/typo")),
        &["began with s3://farm/farm"],
    );
    shared_store.sql("INSERT INTO headroom_migrations VALUES (99)");
    assert_contains(&error_of(&mut server(&shared_store, &dir_owner)), &["format 99", "Upgrade"]);
}

#[tokio::test]
async fn the_databases_certificate_is_checked_if_its_address_says_so() {
    let (shared_store, dir_owner, dir) = (SharedStore::new(), Farm::server(""), tempfile::tempdir().unwrap());
    let (authority, other_authority) = (Authority::new(), Authority::new());
    let (cert, key) = authority.sign("database");
    fs::copy(cert, dir.path().join("server.crt")).unwrap();
    fs::copy(key, dir.path().join("server.key")).unwrap();
    fs::set_permissions(dir.path().join("server.key"), fs::Permissions::from_mode(0o600)).unwrap();
    let database = Service::start_in(dir, "postgresql", 1);
    let url = |address: &str, options: &str| format!("postgresql://headroom@{address}/farm?{options}");
    let checked = |mode: &str, by: &Authority| format!("sslmode={mode}&sslrootcert={}", by.path().display());
    // The certificate names only the address.
    let by_name = database.address.replace("127.0.0.1", "localhost");
    for url in [
        url(&database.address, "sslmode=require"),
        url(&database.address, &checked("verify-full", &authority)),
        url(&by_name, &checked("verify-ca", &authority)),
        url(&by_name, &checked("require", &authority)),
    ] {
        let farm = shared_store.server(&format!("server --database {url}"), "");
        assert!(farm.client().await.has(farm.client().await.put("a").await).await);
    }
    for (url, phrase) in [
        (url(&database.address, &checked("verify-full", &other_authority)), "certificate"),
        (url(&database.address, &checked("verify-ca", &other_authority)), "certificate"),
        (url(&database.address, &checked("require", &other_authority)), "certificate"),
        (url(&by_name, &checked("verify-full", &authority)), "not valid for name"),
        (url(shared_store.addresses()[0], "sslmode=verify-full"), "TLS"),
    ] {
        assert_contains(&error_of(server(&shared_store, &dir_owner).args(["--database", &url])), &[phrase]);
    }
}

#[tokio::test]
async fn migrate_moves_all_of_a_farms_data_with_a_run_in_progress() {
    let shared_store = SharedStore::new();
    let mut farm = Farm::with_auth("server --allow-unsandboxed", "");
    let _worker =
        farm.worker("node", &format!("--token-file {}", farm.token("nodes --role worker").display())).await;
    let client = farm.client().await.of("lab");
    let (job, long) = (Job::compile("kept.cc", "echo made"), Job::sh("mark runs; gate go"));
    client.start_for("build-1", "//:kept", &job).await.succeed().await;
    let blobs: Vec<_> = (0..300)
        .map(|seed| blob(seed, [20 << 20, 100_000, 10_000].get(seed as usize).copied().unwrap_or(50)))
        .collect();
    client.cas().write(blobs.clone()).await.unwrap();
    let bearer = format!("Authorization: Bearer {}", read_token(farm.connect.token_file.as_ref().unwrap()));
    let value = |farm: &Farm, method, body| {
        http::send(http::curl(farm, method, "/kv/key").args(["-H", &bearer]), body).body
    };
    value(&farm, "PUT", Some(&blobs[1].1));
    let name = client.start(&long).await.latest.name;
    farm.wait_for_marks("runs", 1).await;
    let (entries, history) =
        (farm.status().await.store.unwrap().entries, json_of(&mut farm.command("history --instance lab")));

    let data = farm.path("data");
    let run = |subcommand: &str| {
        let mut command = headroom();
        command
            .args(subcommand.split(' '))
            .args(["--listen", "127.0.0.1:0", "--data-dir"])
            .arg(&data)
            .envs(shared_store.variables());
        command
    };
    assert_contains(&error_of(&mut run("migrate")), &["Stop that one"]);
    farm.server.end(Signal::TERM);
    assert_contains(&error_of(&mut run("server")), &["`headroom migrate`"]);
    assert_contains(&error_of(&mut run("migrate --bucket-size 1M")), &["Raise --bucket-size"]);
    // The first migration fails after it has copied the entries, and the second resumes from there.
    shared_store.sql("ALTER TABLE headroom_records ADD CONSTRAINT broken CHECK (kind <> 'tokens')");
    assert_contains(&error_of(&mut run("migrate")), &["Nothing is lost"]);
    shared_store.sql("ALTER TABLE headroom_records DROP CONSTRAINT broken");
    shared_store.sql("INSERT INTO headroom_records VALUES ('tokens', 'revoked', '')");
    assert_contains(&error_of(&mut run("migrate")), &["tokens that this directory lacks"]);
    shared_store.sql("DELETE FROM headroom_records WHERE kind = 'tokens'");
    assert_contains(&output_of(&mut run("migrate")), &[&format!("Moved {entries} entries")]);
    assert_contains(&error_of(&mut run("migrate")), &["has been moved"]);
    assert_contains(&error_of(run("server").env_clear()), &["has been moved"]);

    fs::remove_dir_all(&data).unwrap();
    farm.variables = shared_store.variables();
    farm.restart(Signal::TERM);
    let client = farm.client().await.of("lab");
    assert_eq!(farm.status().await.store.unwrap().entries, entries);
    assert_eq!(json_of(&mut farm.command("history --instance lab")), history);
    assert_contains(
        &output_of(&mut farm.command("explain kept.cc --instance lab")),
        &["succeeded on node", "build-1"],
    );
    assert!(client.run(&job).await.cached_result && value(&farm, "GET", None) == blobs[1].1);
    for (digest, data) in &blobs {
        assert!(client.cas().read(*digest).await.unwrap() == *data);
    }
    let run = client.wait(&name).await.unwrap();
    farm.open_gate("go");
    run.succeed().await;
    assert_eq!(farm.marks("runs").len(), 1);
}
