//! Tests actions in container images, with a real registry and workers that run as an unprivileged user.

use std::{fs, path::PathBuf};

use rustix::process::Signal;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    registry::Registry,
    *,
};

async fn worker(farm: &Farm, name: &str, sandbox: &str, flags: &str) -> Process {
    let token = farm.token(&format!("{name} --role worker"));
    unprivileged::chown_to_user(&token);
    let flags = format!("--sandbox {sandbox} --token-file {} {flags}", token.display());
    farm.worker_from(unprivileged::headroom(farm, &[sandbox]), name, &flags).await
}

fn job(image: &str, script: &str) -> Job {
    Job::new(&["sh", "-c", script]).property("container-image", &format!("docker://{image}"))
}

/// Returns the reason why `job` did not run, whether the server or a worker gave it.
async fn refusal(client: &Client, job: &Job) -> String {
    match client.try_start(job).await {
        Ok(run) => failure(&run.finish().await).1.into(),
        Err(status) => {
            assert_eq!(status.code(), Code::FailedPrecondition, "{status:?}");
            status.message().into()
        }
    }
}

fn listed(farm: &Farm) -> Vec<String> {
    let images = json_of(&mut farm.command("image list"));
    images
        .as_array()
        .unwrap()
        .iter()
        .map(|image| image["name"].as_str().unwrap().rsplit('/').next().unwrap().into())
        .collect()
}

#[tokio::test]
async fn bazel_builds_with_an_images_compiler_and_moving_the_tag_is_a_miss() {
    let registry = Registry::start().await;
    let system = format!("cp -a '{}'/. .; ln -s bash bin/sh; echo one >release", tool("debian-gcc-11"));
    registry.push("lab/build:1", None, &registry.layer(&system));
    let farm = Farm::with_auth("server", &registry.config());
    let _worker = worker(&farm, "node", "namespaces", "").await;
    let (workspace, image) = (Workspace::empty(DEFAULT_BAZEL), registry.name("lab/build:1"));
    workspace.append("gcc.cc", "#include <cstdio>\nint main() { std::printf(\"%d \", __GNUC__); }");
    workspace.append("BUILD", "cc_binary(name = 'gcc', srcs = ['gcc.cc'])");
    workspace.append(
        "BUILD",
        "genrule(name = 'run', tools = ['gcc'], outs = ['out'], cmd = '($(location gcc); cat /release) >$@')",
    );
    assert_contains(
        &output_of(&mut workspace.init(&farm, &format!("--image {image}"))),
        &["the image's gcc 11."],
    );
    let build = async |expected: &str, runner: &str| {
        workspace.run("clean");
        assert_eq!(workspace.with_config("build //:run").await.success().all(runner), 3);
        assert_eq!(fs::read_to_string(workspace.path("bazel-bin/out")).unwrap(), expected);
    };
    build("11 one\n", "remote").await;
    build("11 one\n", "remote cache hit").await;
    assert_eq!(registry.downloads(), 2, "a config and a layer");

    registry.push("lab/build:1", Some("lab/build:1"), &registry.layer("echo two >release"));
    build("11 two\n", "remote").await;
    assert_eq!(registry.downloads(), 4, "the first layer is not pulled again");

    let client = farm.client().await;
    client.succeed(&job(&image, "true").property("gcc", "11")).await;
    let again = workspace.init(&farm, "").output().unwrap();
    assert_contains(&String::from_utf8_lossy(&again.stderr), &["To have that back", "--image"]);
    assert_contains(
        &refusal(&client, &job(&image, "true").property("gcc", ">=12")).await,
        &["its image has 11."],
    );
}

#[tokio::test]
async fn an_action_sees_only_its_image_in_each_sandbox() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", &registry.config());
    fs::write(farm.path("secret"), "the host's").unwrap();
    registry.push_busybox("lab/base");
    registry.push(
        "lab/lower",
        Some("lab/base"),
        &registry.layer("mkdir data; echo 1 >data/old; echo 1 >gone"),
    );
    let top = format!(
        "mkdir data etc; echo 2 >data/new; chmod 600 data/new; touch data/.wh..wh..opq .wh.gone; \
         ln -s '{}' etc/passwd; echo /evil.so >etc/ld.so.preload",
        farm.path("secret").display()
    );
    registry.push("lab/top", Some("lab/lower"), &registry.layer(&top));
    registry.crane("mutate @lab/top --env GREETING=hello");
    let (client, image) = (farm.client().await, registry.name("lab/top"));
    let script = "echo $GREETING $OF_WORKER; ls /data; cat /data/new in /etc/passwd; test -e /gone -o -e /usr -o -e /etc/ld.so.preload || echo >/data/new || echo ok";
    for sandbox in ["namespaces", "bwrap", "apptainer"] {
        let _worker = worker(&farm, sandbox, sandbox, "--env OF_WORKER=1").await;
        let result = client.succeed(&job(&image, script).file("in", "input\n").env("SANDBOX", sandbox)).await;
        assert_eq!(stdout(&result), "hello\nnew\n2\ninput\nok", "{sandbox}");
    }
    assert_eq!(registry.downloads(), 4, "a config and three layers");
}

#[tokio::test]
async fn an_exposed_path_appears_in_a_large_directory_and_behind_the_images_links() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", &registry.config());
    registry.push_busybox("lab/base");
    let fill = "mkdir -p etc real/include; ln -s /real usr; ln -s /gone real/include/errno.h; (cd real/include; touch $(seq 1100))";
    registry.push("lab/large", Some("lab/base"), &registry.layer(fill));
    let (client, image) = (farm.client().await, registry.name("lab/large"));
    let expected = fs::read_to_string("/usr/include/errno.h").unwrap();
    let script = "test -e /usr/include/1100 -a -e /usr/include/linux/errno.h && cat /usr/include/errno.h";
    for sandbox in ["namespaces", "bwrap", "apptainer"] {
        let flags =
            "--expose /usr/include/errno.h --expose /usr/include/linux --expose /usr/include/linux/errno.h";
        let _worker = worker(&farm, sandbox, sandbox, flags).await;
        let result = client.succeed(&job(&image, script).env("SANDBOX", sandbox)).await;
        assert_eq!(stdout(&result), expected.trim_end(), "{sandbox}");
    }
}

#[tokio::test]
async fn with_the_registry_down_a_tag_stands_for_the_registrys_last_answer() {
    let mut registry = Registry::start().await;
    let mut farm = Farm::with_auth("server", &registry.config());
    let (first, client) = (worker(&farm, "node", "namespaces", "").await, farm.client().await);
    registry.push_busybox("lab/base");
    let job =
        |name, step: &str| job(&format!("{}/lab/{name}", registry.address), "cat /release").env("STEP", step);
    let push = |name: &str, release| {
        registry.push(name, Some("lab/base"), &registry.layer(&format!("echo {release} >release")));
    };
    for (build, release) in [("old", "1"), ("new", "2")] {
        push("lab/build", release);
        assert_eq!(
            stdout(&client.start_for(build, "//:a", &job("build", "1")).await.succeed().await),
            release
        );
    }
    assert_eq!(stdout(&client.start_for("old", "//:b", &job("build", "2")).await.succeed().await), "1");

    // The farm hears that this tag has moved, to an image that it cannot get.
    push("lab/moved", "1");
    client.succeed(&job("moved", "1")).await;
    push("lab/moved", "3");
    fs::write(registry.top_layer("lab/moved"), "damaged").unwrap();
    assert!(client.try_start(&job("moved", "2")).await.is_err());

    let (known, moved) = (job("build", "3"), job("moved", "3"));
    registry.process.end(Signal::KILL);
    drop(first);
    farm.restart(Signal::TERM);
    let (_second, client) = (worker(&farm, "second", "namespaces", "").await, farm.client().await);
    assert_eq!(stdout(&client.succeed(&known).await), "2");
    assert_eq!(client.try_start(&moved).await.err().unwrap().code(), Code::Unavailable);
    let error = error_of(
        &mut farm.command(&format!("run -p container-image={} -- true", registry.name("lab/moved"))),
    );
    assert!(error.contains("cannot read from its registry") && !error.contains("cannot reach"), "{error}");
}

#[tokio::test]
async fn a_registry_that_hangs_holds_up_no_other_pull() {
    let (registry, silent) =
        (Registry::start().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = silent.local_addr().unwrap();
    let farm =
        Farm::with_auth("server", &registry.config().replace("['", &format!("['http://{address}', '")));
    let (_worker, client) = (worker(&farm, "node", "namespaces", "").await, farm.client().await);
    registry.push_busybox("lab/base");
    let stuck = job(&format!("{address}/lab/base@sha256:{}", "a".repeat(64)), "true");
    let other = async {
        let _connection = silent.accept().await.unwrap();
        client.succeed(&job(&registry.name("lab/base"), "true")).await;
    };
    tokio::select! {
        _ = client.try_start(&stuck) => panic!("the pull that hangs has ended first"),
        () = other => {}
    }
}

#[tokio::test]
async fn a_queued_action_keeps_an_image_that_is_replaced_or_deleted() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", "[pools.default]");
    registry.push_busybox("lab/base");
    let (client, mut runs) = (farm.client().await, Vec::new());
    for release in ["1", "2"] {
        registry.push("lab/build", Some("lab/base"), &registry.layer(&format!("echo {release} >release")));
        registry.crane("pull @lab/build saved");
        output_of(
            &mut farm
                .command(&format!("image import {} example.org/build", registry.path("saved").display())),
        );
        runs.push((
            client.start_for(release, "//:a", &job("example.org/build", "cat /release")).await,
            release,
        ));
    }
    output_of(&mut farm.command("image delete example.org/build"));
    assert_eq!(listed(&farm), [""; 0]);
    let _worker = worker(&farm, "node", "namespaces", "").await;
    for (run, release) in runs {
        assert_eq!(stdout(&run.succeed().await), release);
    }
}

#[tokio::test]
async fn an_import_checks_the_file_against_its_name_and_its_config() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", "");
    registry.push_busybox("lab/base");
    for variant in ["v6", "v7"] {
        registry.crane(&format!("mutate @lab/base --set-platform linux/arm/{variant} --tag @lab/{variant}"));
    }
    registry.crane("index append --manifest @lab/v6 --manifest @lab/v7 --tag @lab/index");
    registry.crane("pull @lab/index layout --format oci");
    let import =
        |file, name: &str| farm.command(&format!("image import {} {name}", registry.path(file).display()));
    let named = |image| format!("example.org/a@{}", registry.crane(&format!("digest @lab/{image}")).trim());
    assert_contains(&error_of(&mut import("layout", &named("base"))), &["does not have the digest"]);
    assert_eq!(output_of(&mut import("layout", &named("index"))).lines().count(), 1);

    registry.crane(&format!("pull @lab/base@{} unnamed", registry.crane("digest @lab/base").trim()));
    assert_contains(&error_of(&mut import("unnamed", "")), &["it has no name"]);

    // Older versions of Docker name a layer by an id, so only the config has its hash.
    let old = r#"mkdir id; tar -cf id/layer.tar -T /dev/null
        printf '{"rootfs": {"diff_ids": ["sha256:%s"]}}' $(sha256sum <id/layer.tar | cut -c-64) >config.json
        echo '[{"Config": "config.json", "RepoTags": ["a:1", "a:2"], "Layers": ["id/layer.tar"]}]' >manifest.json"#;
    let import = |script: &str| farm.command(&format!("image import {}", registry.layer(script).display()));
    assert_contains(&output_of(&mut import(old)), &["a:1", "a:2"]);
    assert_contains(
        &error_of(&mut import(&format!("{old}; echo >>id/layer.tar"))),
        &["id/layer.tar is damaged"],
    );
}

#[tokio::test]
async fn images_that_are_off_the_list_or_bad_are_refused_with_the_reason() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", &registry.config());
    let (_worker, client) =
        (worker(&farm, "node", "namespaces", "--image-cache-size 16M").await, farm.client().await);
    registry.push_busybox("lab/base");
    registry.crane("copy @lab/base @other/base");
    registry.crane("mutate @lab/base --set-platform linux/s390x --tag @lab/mainframe");
    registry.crane("index append --manifest @lab/mainframe --tag @lab/index");
    let add = |name: &str, layer: PathBuf| registry.push(name, Some("lab/base"), &layer);
    add("lab/escape", registry.layer_with("touch escaped", "-P --transform s,escaped,../../../escaped,"));
    add("lab/huge", registry.layer("head -c 20M /dev/zero >zeros"));
    add("lab/etc", registry.layer("ln -s /bin etc"));
    add("lab/var", registry.layer("ln -s /bin var"));
    add("lab/latin", registry.layer(r"touch $(printf '\351')"));
    add("lab/damaged", registry.layer("echo sound >file"));
    let (damaged, mut bytes) =
        (registry.top_layer("lab/damaged"), fs::read(registry.top_layer("lab/damaged")).unwrap());
    bytes[20] ^= 1;
    fs::write(damaged, bytes).unwrap();

    for (name, phrase) in [
        ("other/base", "may not pull it"),
        ("lab/base:absent", "Check the name and the tag"),
        ("lab/Not A Name", "is not the name of an image"),
        ("lab/mainframe", "it is for linux/s390x"),
        ("lab/index", "it is for linux/s390x"),
        ("lab/damaged", "is damaged"),
        ("lab/escape", "could lead out of the image"),
        ("lab/huge", "--image-cache-size"),
        ("lab/etc", "a link at /etc"),
        ("lab/var", "a link at /var"),
        ("lab/latin", "is not UTF-8"),
    ] {
        assert_contains(&refusal(&client, &job(&registry.name(name), "true")).await, &[phrase]);
    }
    assert!(
        !registry.process.log().lines().any(|line| line.contains("headroom/") && line.contains("/other/"))
    );
    assert!(!listed(&farm).contains(&"damaged:latest".into()));
    assert!(!files_under(&farm.path("")).iter().any(|path| path.ends_with("escaped")));
    client.succeed(&job(&registry.name("lab/base"), "true")).await;
}

#[tokio::test]
async fn only_a_worker_whose_sandbox_has_mounts_gets_an_image() {
    let farm = Farm::start("up --sandbox none", "[images]\nallow = ['http://127.0.0.1:1/*']");
    let message = refusal(&farm.client().await, &job("127.0.0.1:1/build", "true")).await;
    assert_contains(&message, &["whose sandbox is namespaces, bwrap or apptainer"]);
}

#[tokio::test]
async fn a_build_that_starts_after_a_tag_has_moved_does_not_join_an_action_in_the_old_image() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", &format!("{}[pools.default]", registry.config()));
    registry.push_busybox("lab/base");
    let (client, job) = (farm.client().await, job(&registry.name("lab/build"), "cat /release"));
    let mut runs = Vec::new();
    for (build, release) in [("first", "1"), ("second", "1"), ("third", "2")] {
        if build != "second" {
            registry.push(
                "lab/build",
                Some("lab/base"),
                &registry.layer(&format!("echo {release} >release")),
            );
        }
        runs.push((client.start_for(build, "//:a", &job).await, release));
    }
    let _worker = worker(&farm, "node", "namespaces", "").await;
    for (run, release) in runs {
        assert_eq!(stdout(&run.succeed().await), release);
    }
    assert_eq!(farm.counts().await.executed, 2);
}

#[tokio::test]
async fn an_imported_image_needs_no_registry_and_outlasts_a_restart_on_both_stores() {
    let registry = Registry::start().await;
    registry.push_busybox("lab/base");
    for (release, format) in [("1", "tarball"), ("2", "oci")] {
        registry.push("lab/build", Some("lab/base"), &registry.layer(&format!("echo {release} >release")));
        registry.crane(&format!("pull @lab/build {format} --format {format}"));
    }
    fs::write(registry.path("text"), "no image").unwrap();
    for back_end in [BackEnd::Embedded, BackEnd::Shared] {
        let mut farm = back_end.start("server --auth", "");
        farm.connect.token_file = Some(farm.token("admin --role admin"));
        let import = |farm: &Farm, file, name| {
            farm.command(&format!("image import {} {name}", registry.path(file).display()))
        };
        let (first, job) =
            (worker(&farm, "node", "namespaces", "").await, job("example.org/lab/build:1", "cat /release"));
        assert_contains(&error_of(&mut import(&farm, "text", "a")), &["is not a tar file"]);
        assert_contains(&error_of(&mut import(&farm, "oci", "")), &["it has no name"]);
        for (release, format) in [("1", "tarball"), ("2", "oci")] {
            output_of(&mut import(&farm, format, "docker://example.org/lab/build:1"));
            assert_eq!(stdout(&farm.client().await.succeed(&job).await), release);
        }
        farm.restart(Signal::TERM);
        output_of(&mut farm.command("cache delete --all"));
        assert_eq!(listed(&farm), ["build:1"]);
        drop(first);
        let _second = worker(&farm, "second", "namespaces", "").await;
        assert_eq!(stdout(&farm.client().await.succeed(&job).await), "2");
        output_of(&mut farm.command("image delete example.org/lab/build:1"));
        assert_contains(&refusal(&farm.client().await, &job).await, &["headroom image import"]);
    }
}

#[tokio::test]
async fn the_server_and_the_worker_evict_the_images_that_were_used_longest_ago() {
    let registry = Registry::start().await;
    let farm = Farm::with_auth("server", &format!("{}max-size = '8M'", registry.config()));
    let (_worker, client) =
        (worker(&farm, "node", "namespaces", "--image-cache-size 12M").await, farm.client().await);
    registry.push_busybox("lab/base");
    for (name, mib) in [("a", 3), ("b", 3), ("c", 3), ("large", 9)] {
        registry.push(
            &format!("lab/{name}"),
            Some("lab/base"),
            &registry.layer(&format!("head -c {mib}M /dev/urandom >{name}")),
        );
    }
    for (number, name) in ["a", "b", "a", "c"].into_iter().enumerate() {
        client
            .succeed(&job(&registry.name(&format!("lab/{name}")), &format!("test -e /{name} # {number}")))
            .await;
    }
    assert_eq!(listed(&farm), ["a:latest", "c:latest"]);
    let unpacked: Vec<_> =
        files_under(&farm.path("")).into_iter().filter(|path| path.ends_with("bin/busybox")).collect();
    assert_eq!(unpacked.len(), 2, "{unpacked:?}");
    assert_contains(
        &refusal(&client, &job(&registry.name("lab/large"), "true")).await,
        &["Raise `max-size` under [images]"],
    );
}
