//! Tests real Bazel with chunks, and measures the bytes that builds move and store.

use std::{fs, path::PathBuf};

use crate::harness::{bazel::Workspace, proxy::Proxy, *};

const MIB: usize = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-bazel runs it"]
async fn bazel_8_cuts_as_the_farm_does_and_gets_whole_files_whatever_its_disk_cache() {
    let (farm, workspace) = (Farm::up("--max-size 400M"), Workspace::empty("8.7.0"));
    let (client, link, data) = (farm.client().await, Proxy::to(&farm.url).await, blob(1, 20 * MIB).1);
    workspace.append(
        "BUILD",
        "genrule(name = 'copy', srcs = ['in'], outs = ['out'], cmd = 'echo line | cat - $< >$@')",
    );
    output_of(&mut workspace.init(&farm, &format!("--server {}", link.url)));
    // A user's own bazelrc would set the disk cache before the config does.
    let build = async |input: &[u8], flags: &str| {
        fs::write(workspace.path("in"), input).unwrap();
        let arguments =
            format!("build --disk_cache={} --config=headroom :copy {flags}", farm.path("disk").display());
        bazel::Build::start(workspace.command(&arguments)).await.success();
        assert!(fs::read(workspace.path("bazel-bin/out")).unwrap() == [b"line\n", input].concat());
        link.take_traffic()[0]
    };
    // The server cuts this blob, and Bazel the output, which it makes itself.
    assert!(client.chunks_of(client.put(data.clone()).await).await.is_some());
    let sent = build(&data, "--strategy=Genrule=local").await;
    assert!(
        sent < ByteSize::mib(3) && client.has(client.function.digest(&[b"line\n", &*data].concat())).await,
        "{sent}"
    );
    build(&[b"edited", &*data].concat(), "").await;
    // A blob of over a sixteenth of the store stays whole.
    build(&blob(2, 30 * MIB).1, "").await;
}

/// Returns what the store holds, once it has cut the blobs that came whole.
async fn settled_size(client: &Client, large: &[Digest]) -> ByteSize {
    for &digest in large {
        client.chunks_of(digest).await.unwrap();
    }
    client.stored().await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make bench-transfers runs it"]
async fn measure_ten_outputs() {
    let farm = Farm::up("");
    let (client, mut outputs) = (farm.client().await, Vec::new());
    for number in 0..10 {
        outputs
            .push(client.put([format!("line {number}\n").as_bytes(), &blob(1, 64 * MIB).1].concat()).await);
    }
    let stored = settled_size(&client, &outputs).await;
    println!("Ten outputs of 64 MiB that differ in their first line take {stored}");
    assert!(stored < ByteSize::mib(3 * 64));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make bench-transfers runs it"]
async fn measure_a_relink() {
    let libraries = PathBuf::from(tool("llvm-libraries")).join("lib");
    for (version, place, flags) in [
        ("7.7.1", "a worker", ""),
        ("7.7.1", "the client", "--strategy=Genrule=local"),
        ("8.7.0", "a worker", ""),
        ("8.7.0", "the client", "--strategy=Genrule=local"),
    ] {
        let (farm, workspace) = (Farm::server(""), Workspace::empty(version));
        let (client, [of_bazel, of_worker]) =
            (farm.client().await, [Proxy::to(&farm.url).await, Proxy::to(&farm.url).await]);
        let _worker = farm.worker("node", &format!("--memory 4G --server {}", of_worker.url)).await;
        let link = format!(
            "g++ -O2 $< -o $@ -fuse-ld=gold -Wl,--whole-archive {}/libLLVM*.a -Wl,--no-whole-archive,--unresolved-symbols=ignore-all,--allow-multiple-definition",
            libraries.display()
        );
        workspace.append(
            "BUILD",
            &format!("genrule(name = 'link', srcs = ['main.cc'], outs = ['llvm'], cmd = '{link}')"),
        );
        output_of(&mut workspace.init(&farm, &format!("--server {}", of_bazel.url)));
        let mut before = ByteSize::ZERO;
        for (round, added) in [("first link", ""), ("relink", r#"printf("It has %d arguments.\n", count);"#)]
        {
            fs::write(
                workspace.path("main.cc"),
                format!("#include <cstdio>\nint main(int count, char **) {{\n{added}\n}}\n"),
            )
            .unwrap();
            workspace.with_config(&format!("build :link {flags}")).await.success();
            let ([bazel_sent, bazel_got], [worker_sent, _]) =
                (of_bazel.take_traffic(), of_worker.take_traffic());
            let digest = client.function.digest(&fs::read(workspace.path("bazel-bin/llvm")).unwrap());
            let stored = settled_size(&client, &[digest]).await;
            println!(
                "Bazel {version}, {round} of {} on {place}: the worker sent {worker_sent}, Bazel sent {bazel_sent} and got {bazel_got}, and the store grew by {}",
                ByteSize(digest.size),
                stored - before
            );
            before = stored;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make bench-transfers runs it"]
async fn measure_locality() {
    for prefers in [false, true] {
        let farm = Farm::server(&format!("[scheduler]\nprefer-cached-inputs = {prefers}"));
        let (client, link, mut workers) = (farm.client().await, Proxy::to(&farm.url).await, Vec::new());
        for number in 0..4 {
            workers.push(
                farm.worker(
                    &format!("node{number}"),
                    &format!("--sandbox auto --slots 4 --memory 4G --server {}", link.url),
                )
                .await,
            );
        }
        let add = |job: Job, seed| job.program(&format!("toolchain/{seed}"), blob(seed, 128 * MIB).1);
        let first = client
            .upload(&(0..8).fold(Job::sh("sleep 1").with(|job| job.action.do_not_cache = true), add))
            .await;
        link.take_traffic();
        for at_once in [4, 4, 4, 16] {
            let run = async |_| client.execute(first.clone()).await.unwrap().succeed().await;
            futures::future::join_all((0..at_once).map(run)).await;
            println!(
                "With prefer-cached-inputs = {prefers}, {at_once} actions at once made the workers fetch {}",
                link.take_traffic()[1]
            );
        }
    }
}
