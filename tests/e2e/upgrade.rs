//! Tests that all the data which an earlier release stored can still be read. tests/formats/1 holds what the release
//! of format 1 wrote.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;

use crate::harness::{host::FakeHost, *};

const CONFIG: &str = "[builds]\nmax-age = 'forever'";
/// The file in each archive that holds the admin token of its farm.
const ADMIN_SECRET: &str = "admin-secret";
/// Blob sizes that reach each place where blobs are kept: the index or the database, a pack, and a file or an object.
const SIZES: [usize; 3] = [50, 5000, 70_000];

fn fixture(name: &str) -> PathBuf {
    repository().join("tests/formats/1").join(name)
}

/// Returns `size` bytes that compress well, so that the fixtures stay small.
fn contents(size: usize) -> Vec<u8> {
    size.to_string().into_bytes().into_iter().cycle().take(size).collect()
}

fn compile() -> Job {
    Job::compile("kept.cc", "echo made")
}

fn uploaded() -> Digest {
    DigestFunction::Sha256.digest(b"an action that a client ran")
}

fn value(farm: &Farm, method: &str, body: Option<&[u8]>) -> Vec<u8> {
    let bearer = format!("Authorization: Bearer {}", read_token(farm.connect.token_file.as_ref().unwrap()));
    http::send(http::curl(farm, method, "/kv/key").args(["-H", &bearer]), body).body
}

fn tar(dir: &Path, arguments: &str, archive: &str) {
    output_of(
        Command::new("tar").arg("-C").arg(dir).arg("-f").arg(fixture(archive)).args(arguments.split(' ')),
    );
}

/// Stores one of every kind of entry and record, and stops the farm.
async fn fill(farm: &mut Farm) {
    farm.connect.token_file = Some(farm.token("admin --role admin --expires never"));
    fs::copy(farm.connect.token_file.as_ref().unwrap(), farm.path(ADMIN_SECRET)).unwrap();
    let (host, nodes) = (FakeHost::new(), farm.token("nodes --role worker --pool power9 --expires never"));
    let flags = format!("--pool power9 --fact site=kept --token-file {} {}", nodes.display(), host.flag());
    let worker = farm.worker("node", &flags).await;
    let client = farm.client().await.of("lab");
    client.start_for("build-1", "//:kept", &compile().property("Pool", "power9")).await.succeed().await;
    let mut result = reapi::ActionResult::default();
    for size in SIZES {
        let digest = Some(client.put(contents(size)).await.to_wire());
        result.output_files.push(reapi::OutputFile { path: size.to_string(), digest, ..Default::default() });
    }
    client.put_result(uploaded(), result).await.unwrap();
    value(farm, "PUT", Some(&contents(9000)));
    drop(worker);
    farm.server.end(Signal::TERM);
}

/// Asserts that the farm has everything that [`fill`] stored.
async fn assert_intact(farm: &mut Farm) {
    farm.connect.token_file = Some(farm.path(ADMIN_SECRET));
    let client = farm.client().await.of("lab");
    let result = client.result(uploaded()).await.unwrap();
    assert_eq!(result.output_files.len(), SIZES.len());
    for (file, size) in result.output_files.iter().zip(SIZES) {
        assert!(client.get(file.digest.as_ref()).await == contents(size));
    }
    assert!(value(farm, "GET", None) == contents(9000));
    let response = client.run(&compile().property("Pool", "power9")).await;
    assert!(response.cached_result && stdout(&response.result.unwrap()) == "made");
    for (command, phrases) in [
        ("history --instance lab", ["kept.cc", "power9"]),
        ("token list", ["admin", "nodes"]),
        ("pool show power9", ["site", "kept"]),
        ("explain kept.cc --instance lab", ["succeeded on node", "build-1"]),
    ] {
        assert_contains(&output_of(&mut farm.command(command)), &phrases);
    }
    assert_eq!(json_of(&mut farm.command("cache verify"))["dropped"], 0);
}

#[tokio::test]
async fn a_data_directory_of_format_1_opens_intact_and_so_does_a_backup_with_its_tokens_suspended() {
    let mut farm = Farm::start("server --auth", CONFIG);
    farm.server.end(Signal::TERM);
    fs::remove_dir_all(farm.path("data")).unwrap();
    tar(&farm.path(""), "-xzo", "data.tar.gz");
    farm.restart(Signal::TERM);
    assert_intact(&mut farm).await;

    farm.server.end(Signal::TERM);
    fs::remove_dir_all(farm.path("data")).unwrap();
    fs::rename(farm.path("backup"), farm.path("data")).unwrap();
    farm.restart(Signal::TERM);
    assert_contains(&error_of(&mut farm.command("status")), &["suspended"]);
    output_of(farm.command("token reinstate --all").env_remove("HEADROOM_TOKEN_FILE"));
    farm.restart(Signal::KILL);
    assert_intact(&mut farm).await;
}

#[tokio::test]
async fn a_shared_store_of_format_1_opens_intact_and_deletes_no_old_object_until_adopt_original() {
    let dir = tempfile::tempdir().unwrap();
    tar(dir.path(), "-xzo", "shared.tar.gz");
    let shared_store = SharedStore::new().restore(&fs::read_to_string(dir.path().join("dump.sql")).unwrap());
    for object in files_under(&dir.path().join("objects")) {
        let name = object.file_name().unwrap().to_str().unwrap();
        shared_store.s3(&shared_store.object(name), &["-T", object.to_str().unwrap()]);
    }
    let (older, mut farm) = (shared_store.objects(), shared_store.server("server --auth", CONFIG));
    fs::copy(dir.path().join(ADMIN_SECRET), farm.path(ADMIN_SECRET)).unwrap();
    assert_intact(&mut farm).await;

    farm.client().await.of("lab").put(blob(1, 100_000).1).await;
    output_of(&mut farm.command("cache delete --all --instance lab"));
    until("the newer object is deleted", async || shared_store.objects() == older).await;
    assert_contains(&farm.server.log(), &["headroom adopt original"]);
    output_of(headroom().args(["adopt", "original"]).envs(shared_store.variables()));
    until("only the value is left", async || shared_store.objects().len() == 1).await;
}

#[tokio::test]
#[ignore = "it writes tests/formats/1 again, and PROGRAM_UNDER_TEST must name the release of that format"]
async fn write_the_fixtures() {
    assert!(std::env::var_os("PROGRAM_UNDER_TEST").is_some());
    let pack = "-cz --owner=0 --group=0 --exclude=LOG*";
    let mut farm = Farm::start("server --auth --allow-unsandboxed", "");
    fill(&mut farm).await;
    farm.restart(Signal::TERM);
    output_of(farm.command("cache backup").arg(farm.path("backup")));
    farm.server.end(Signal::TERM);
    tar(&farm.path(""), &format!("{pack} data backup {ADMIN_SECRET}"), "data.tar.gz");

    let shared_store = SharedStore::new();
    let mut farm = shared_store.server("server --auth --allow-unsandboxed", "");
    fill(&mut farm).await;
    fs::write(farm.path("dump.sql"), shared_store.dump()).unwrap();
    fs::create_dir(farm.path("objects")).unwrap();
    for object in shared_store.objects().into_iter().chain([shared_store.object("FORMAT")]) {
        let copy = farm.path("objects").join(object.rsplit('/').next().unwrap());
        shared_store.s3(&object, &["-o", copy.to_str().unwrap()]);
    }
    tar(&farm.path(""), &format!("{pack} dump.sql objects {ADMIN_SECRET}"), "shared.tar.gz");
}
