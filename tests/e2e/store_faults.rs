//! Tests an embedded store that is corrupt, out of disk space or out of file descriptors, and its backups.

use std::{fs, os::unix::fs::FileExt, path::PathBuf};

use headroom_client::cas::CasError;
use headroom_proto::google::bytestream::ReadRequest;
use rustix::process::Signal;

use crate::harness::*;

/// Flips a bit at `offset` in the file of the blob `data`.
fn damage(farm: &Farm, data: &[u8], offset: usize) {
    let files = files_under(&farm.path("data/blobs"));
    let path = files.iter().find(|path| fs::read(path).unwrap().starts_with(data)).unwrap();
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(&[data[offset] ^ 1], offset as u64)
        .unwrap();
}

#[tokio::test]
async fn no_wrong_byte_of_a_corrupt_blob_is_sent_and_it_is_a_miss_from_then_on() {
    let farm = Farm::server("");
    let (client, (digest, data)) = (farm.client().await, blob(1, 900_000));
    for (access, offset) in ["stream", "part", "batch", "http", "value"]
        .into_iter()
        .flat_map(|access| [(access, 100), (access, 899_999)])
    {
        let path = if access == "value" { "/kv/key".into() } else { format!("/cas/{}", digest.short(64)) };
        http::put(&farm, &path, &data);
        damage(&farm, &data, offset);
        if access == "batch" {
            assert!(matches!(client.cas().read_batch(&[digest, digest]).await, Err(CasError::Missing(_))));
        } else if access == "http" || access == "value" {
            let reply = http::get(&farm, &path);
            assert!(reply.code == 404 || !reply.is_complete && data.starts_with(&reply.body), "{access}");
        } else {
            let start = if access == "part" { offset - 7 } else { 0 };
            let request = ReadRequest {
                resource_name: format!("blobs/{digest}"),
                read_offset: start as i64,
                read_limit: 0,
            };
            let mut received = Vec::new();
            let read = async {
                let mut chunks = client.byte_stream().read(request).await?.into_inner();
                while let Some(chunk) = chunks.message().await? {
                    received.extend(chunk.data);
                }
                Ok(())
            };
            assert_refused(read.await, Code::NotFound, "corrupt");
            assert!(data[start..].starts_with(&received));
        }
        assert_eq!(http::get(&farm, &path).code, 404, "{access}");
    }
}

#[tokio::test]
async fn verify_drops_what_is_corrupt_and_nothing_else() {
    let farm = Farm::server("");
    let (client, blobs) = (farm.client().await, [blob(1, 10), blob(2, 300_000), blob(3, 300_000)]);
    client.cas().write(blobs.to_vec()).await.unwrap();
    http::put(&farm, "/kv/key", &blob(4, 100_000).1);
    assert_contains(&output_of(&mut farm.command("cache verify")), &["read 4 entries"]);
    damage(&farm, &blobs[1].1, 299_999);
    assert_contains(&error_of(&mut farm.command("cache verify")), &["1 were corrupt"]);
    assert_eq!(
        client.cas().find_missing(&blobs.each_ref().map(|(digest, _)| *digest)).await.unwrap(),
        [blobs[1].0]
    );
    assert_eq!(json_of(&mut farm.command("cache verify"))["entries"], 3);
}

#[tokio::test]
async fn a_backup_that_is_taken_amid_writes_restores() {
    let mut farm = Farm::with_auth("up --allow-unsandboxed --max-size 32M", "");
    let (client, job) =
        (farm.client().await, Job::sh("head -c 200000 /dev/zero >made.o").outputs(&["made.o"]));
    client.succeed(&job).await;
    let noise = client.of("noise");
    let writing = tokio::spawn(async move {
        for seed in 0.. {
            noise.put(blob(seed % 60, if seed % 2 == 0 { 500 } else { 300_000 }).1).await;
        }
    });
    until("it is being written to", async || farm.status().await.store.unwrap().entries > 30).await;
    let mut backup = farm.command(&format!("cache backup {}", farm.path("backup").display()));
    tokio::task::spawn_blocking(move || output_of(&mut backup)).await.unwrap();
    writing.abort();
    for (place, phrase) in [
        ("backup", "is not empty"),
        ("data/inner", "outside the data directory"),
        ("farm.toml/x", "cannot use"),
    ] {
        assert_contains(&error_of(farm.command("cache backup").arg(farm.path(place))), &[phrase]);
    }

    farm.server.end(Signal::KILL);
    fs::rename(farm.path("data"), farm.path("lost")).unwrap();
    fs::rename(farm.path("backup"), farm.path("data")).unwrap();
    farm.restart(Signal::KILL);
    output_of(farm.command("token reinstate --all").env_remove("HEADROOM_TOKEN_FILE"));
    assert!(farm.client().await.run(&job).await.cached_result);
    assert_contains(&output_of(&mut farm.command("history")), &["made.o"]);
    assert_eq!(json_of(&mut farm.command("cache verify"))["dropped"], 0);
}

fn code_of(outcome: Result<(), CasError>) -> Code {
    match outcome {
        Ok(()) => Code::Ok,
        Err(CasError::Rpc(status)) => status.code(),
        Err(other) => panic!("{other}"),
    }
}

#[tokio::test]
async fn a_full_disk_refuses_writes_for_now_and_still_serves_reads() {
    let farm = Farm::start_in_namespace(
        "mkdir data; mount -t tmpfs -o size=48m none data",
        "server --max-size 32M",
        "",
    );
    let (client, kept) = (farm.client().await, [blob(1, 100), blob(2, 500_000)]);
    client.cas().write(kept.to_vec()).await.unwrap();
    let filler =
        PathBuf::from(format!("/proc/{}/root{}", farm.server.pid(), farm.path("data/filler").display()));
    fs::write(&filler, vec![1; 48 << 20]).unwrap_err();
    // RocksDB's write-ahead log may have some space preallocated, so the test writes until that is used up.
    let mut seed = 10;
    while client.cas().write(vec![blob(seed, 20_000)]).await.is_ok() {
        seed += 1;
    }
    for size in [2 << 20, 300_000, 20_000] {
        assert_eq!(code_of(client.cas().write(vec![blob(3, size)]).await), Code::ResourceExhausted, "{size}");
        assert!(!client.has(blob(3, size).0).await);
    }
    assert_eq!(http::put(&farm, "/kv/key", &blob(4, 20_000).1).code, 503);
    for (digest, data) in &kept {
        assert!(client.get(Some(&digest.to_wire())).await == *data);
    }
    fs::remove_file(filler).unwrap();
    until("it takes writes again", async || {
        client.cas().write(vec![blob(3, 20_000), blob(3, 300_000)]).await.is_ok()
    })
    .await;
    assert_eq!(json_of(&mut farm.command("cache verify"))["dropped"], 0);
}

#[tokio::test]
async fn a_lack_of_file_descriptors_gives_transient_errors() {
    let farm = Farm::start_in_namespace("ulimit -n 200", "server --max-size 64M", "");
    let (client, (digest, data)) = (farm.client().await, blob(1, 8 << 20));
    client.put(data.clone()).await;
    // The test uses up descriptors with connections that send nothing, and with downloads that it never reads.
    let silent: Vec<_> = (0..300).map(|_| std::net::TcpStream::connect(farm.address()).unwrap()).collect();
    let (mut stuck, slow_reader) = (Vec::new(), farm.client().await);
    let refusal = loop {
        match slow_reader
            .byte_stream()
            .read(ReadRequest { resource_name: format!("blobs/{digest}"), ..Default::default() })
            .await
        {
            Ok(download) => stuck.push(download),
            Err(status) => break status,
        }
    };
    assert_eq!((refusal.code(), stuck.len()), (Code::Unavailable, 100));
    assert_contains(refusal.message(), &["ulimit -n"]);
    assert_eq!(code_of(client.cas().write(vec![blob(2, 300_000)]).await), Code::Unavailable);
    // These writes are enough for RocksDB to need new files during the shortage.
    client.cas().write((0..100).map(|seed| blob(seed, 30_000)).collect()).await.unwrap();
    drop((stuck, silent));
    until("it recovers", async || client.cas().read(digest).await.is_ok_and(|read| read == data)).await;
}

#[tokio::test]
async fn a_restored_backup_brings_no_revoked_token_back() {
    let mut farm = Farm::with_auth("server", "");
    let [kept, revoked] = ["honest", "leaver"].map(|user| farm.token(&format!("{user} --role read")));
    output_of(farm.command("cache backup").arg(farm.path("backup")));
    output_of(&mut farm.command("token revoke --user leaver"));
    farm.server.end(Signal::TERM);
    fs::remove_dir_all(farm.path("data")).unwrap();
    fs::rename(farm.path("backup"), farm.path("data")).unwrap();
    farm.restart(Signal::TERM);

    let status = |farm: &Farm, token| farm.command("status --token-file").arg(token).output().unwrap();
    for token in [&kept, &revoked] {
        assert_contains(&String::from_utf8_lossy(&status(&farm, token).stderr), &["tokens are suspended"]);
    }
    let as_owner = |arguments| output_of(farm.command(arguments).env_remove("HEADROOM_TOKEN_FILE"));
    assert_eq!(as_owner("token list").matches("(suspended)").count(), 3);
    as_owner("token revoke --user leaver");
    assert_eq!(as_owner("token reinstate --all").lines().count(), 2);
    for _ in ["before a restart", "after one"] {
        assert!(status(&farm, &kept).status.success() && !status(&farm, &revoked).status.success());
        assert!(!output_of(&mut farm.command("token list")).contains("suspended"));
        farm.restart(Signal::KILL);
    }
}
