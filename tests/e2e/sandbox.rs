//! Tests each kind of sandbox, with a worker that runs as an unprivileged user.

use std::{fs, path::PathBuf, process::Command};

use crate::harness::{memory_fixture::with_hog, *};

/// The sandboxes that have a mount namespace, each with overlays turned on.
const MOUNTING: [(&str, bool); 3] = [("namespaces", true), ("bwrap", true), ("apptainer", true)];
const LANDLOCK: (&str, bool) = ("landlock", false);

/// Lists each sandbox with each value of `--overlay` that it supports.
fn configurations() -> impl Iterator<Item = (&'static str, bool)> {
    MOUNTING.into_iter().flat_map(|(kind, _)| [(kind, true), (kind, false)]).chain(landlock())
}

fn landlock() -> Option<(&'static str, bool)> {
    unprivileged::has_landlock().then_some(LANDLOCK)
}

/// A farm with one sandboxed worker.
struct SandboxedFarm {
    worker: Process,
    client: Client,
    token: PathBuf,
    farm: Farm,
}

impl SandboxedFarm {
    /// Starts the farm. Its directory is exposed to actions, and holds the worker's token and files too.
    async fn new((kind, overlay): (&str, bool), flags: &str) -> Self {
        let farm = Farm::with_auth(
            "server",
            "[history]\ndefault-memory = '16MiB'\n[scheduler]\nworker-timeout = '3m'",
        );
        let token = farm.token("nodes --role worker");
        unprivileged::chown_to_user(&token);
        let flags = format!(
            "--sandbox {kind} --overlay={overlay} --slots 2 --token-file {} --expose {} {flags}",
            token.display(),
            farm.path("").display()
        );
        let worker = farm.worker_from(unprivileged::headroom(&farm, &[kind]), "node", &flags).await;
        assert_eq!(farm.status().await.workers[0].sandbox, kind);
        if overlay && !worker.log().contains("inputs are overlays") {
            not_tested(&format!("overlays do not work for an ordinary user here:\n{}", worker.log()));
        }
        println!("in {kind}, with overlay={overlay}");
        Self { worker, client: farm.client().await, token, farm }
    }

    async fn stdout_of(&self, job: &Job) -> String {
        stdout(&self.client.succeed(job).await)
    }

    async fn until_running(&self, count: usize) {
        until("they run", async || {
            self.farm.status().await.workers[0].running.iter().filter(|run| run.usage_bytes > 0).count()
                == count
        })
        .await;
    }
}

#[tokio::test]
async fn an_action_reaches_no_token_neighbour_or_network() {
    for configuration in MOUNTING {
        let sandboxed = SandboxedFarm::new(configuration, "--expose /dev/full").await;
        let neighbour =
            Job::sh("echo hidden >/tmp/mine; echo hidden >mine; gate go").file("private", "hidden");
        let neighbour = sandboxed.client.start(&neighbour).await;
        sandboxed.until_running(1).await;
        let port = sandboxed.farm.address().replace(':', "/");
        for attempt in [
            format!("grep . {}", sandboxed.token.display()),
            "find $T/node/headroom-work /tmp /var/tmp -name mine -o -name private -o -name blobs -path '*work*' | grep .".into(),
            "cat /proc/*/cmdline | grep -a 'echo hidde[n]'".into(),
            "cat /proc/*/environ | grep -a HEADROOM_TOKE[N]".into(),
            format!("bash -c ': >/dev/tcp/{port}'"),
            "grep : /proc/net/dev | grep -v lo:".into(),
            "ls -A /run /home /root 2>/dev/null | grep -v '^/run:$' | grep .".into(),
            "touch /new || touch /usr/new || touch $T/new || touch /headroom/kit/new".into(),
            "find /sys/fs/cgroup -writable | grep .".into(),
            "grep Cap[EP] /proc/self/status | grep -v 0000000000000000".into(),
        ] {
            let result = sandboxed.client.run(&Job::sh(&attempt)).await.result.unwrap();
            assert_eq!(result.exit_code, 1, "{attempt}: {}{}", stdout(&result), String::from_utf8_lossy(&result.stderr_raw));
        }
        assert_eq!(
            sandboxed
                .stdout_of(&Job::sh("pwd; echo $TMPDIR; test -c /dev/full && test -e $T/farm.toml"))
                .await,
            "/headroom/root\n/tmp"
        );
        sandboxed.farm.open_gate("go");
        neighbour.succeed().await;
    }
}

#[tokio::test]
async fn under_landlock_an_action_reaches_no_token_neighbour_or_socket() {
    let Some(configuration) = landlock() else { return };
    let sandboxed = SandboxedFarm::new(configuration, "").await;
    let neighbour = sandboxed.client.start(&Job::sh("gate go").file("private", "hidden")).await;
    sandboxed.until_running(1).await;
    let socket = sandboxed.farm.path("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    unprivileged::chown_to_user(&socket);
    let (port, token) = (sandboxed.farm.address().replace(':', "/"), sandboxed.token.display());
    for attempt in [
        format!("cat {token}"),
        format!("perl -e 'truncate \"{token}\", 0 or exit 1'"),
        "cat $T/node/headroom-work/roots/1/private || cat $T/node/headroom-inputs/*/*/*".into(),
        "ls $T/node/headroom-work || ls /tmp || ls /dev/shm || ls /var || exit 1".into(),
        "cat /proc/*/environ | grep -a HEADROOM_SANDBO[X]".into(),
        format!("bash -c ': >/dev/tcp/{port}'"),
        "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(\"$ENV{T}/socket\") or exit 1'".into(),
        "touch /tmp/new || touch $T/new || touch ../new".into(),
    ] {
        let result = sandboxed.client.run(&Job::sh(&attempt)).await.result.unwrap();
        assert_eq!(result.exit_code, 1, "{attempt}: {}", stdout(&result));
    }
    let usual = "cd $(mktemp -d) && mkdir a && echo made >f && mv f a && bash -c 'cat <(cat a/f) >/dev/stdout'; grep -c T $T/farm.toml";
    assert_eq!(sandboxed.stdout_of(&Job::sh(usual).env("TMPDIR", "/tmp")).await, "made\n1");
    sandboxed.farm.open_gate("go");
    neighbour.succeed().await;
}

#[tokio::test]
async fn a_mount_beneath_an_exposed_directory_is_read_only_too() {
    for (kind, _) in MOUNTING {
        let farm = Farm::server("allow-unauthenticated = true");
        let (program, mut nested) = (unprivileged::headroom(&farm, &[kind]), Command::new("unshare"));
        let script = r#"mkdir -p "$0/sub" && mount -t tmpfs none "$0/sub" && exec unshare --map-user=65534 --map-group=65534 "$@""#;
        nested.args(["-Urm", "sh", "-c", script]).arg(farm.path("shown")).arg(program.get_program());
        nested.env_clear().envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
        unprivileged::as_user(&mut nested);
        let flags = format!("--sandbox {kind} --expose {}", farm.path("shown").display());
        let _worker = farm.worker_from(nested, "node", &flags).await;
        assert_contains(
            &stdout(&farm.client().await.succeed(&Job::sh("! touch $T/shown/sub/new 2>&1")).await),
            &["Read-only"],
        );
    }
}

#[tokio::test]
async fn nothing_passes_from_one_action_to_the_next_in_its_slot() {
    let sandboxed = SandboxedFarm::new(MOUNTING[0], "--slots 1").await;
    // The side that closes first would keep the port in TIME_WAIT for a minute.
    let serve = r#"perl -MIO::Socket::INET -e '$l = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 1) or die $!;
        $c = IO::Socket::INET->new("127.0.0.1:7000"); close $l->accept; <$c>'"#;
    for round in ["first", "second"] {
        let script = format!(
            "find /dev/shm /tmp/ -maxdepth 1 -type f; sed 1d /proc/sysvipc/shm; touch /dev/shm/{round} /tmp/{round}
             perl -e 'defined shmget 7, 4096, 01600 or die' && {serve}"
        );
        assert_eq!(sandboxed.stdout_of(&Job::sh(&script)).await, "");
    }
}

#[tokio::test]
async fn no_change_to_an_input_reaches_the_cache_or_the_next_action() {
    for configuration in configurations() {
        let sandboxed = SandboxedFarm::new(configuration, "").await;
        let with_inputs = |script| {
            Job::sh(script)
                .file("dir/in", "good")
                .file("dir/gone", "here")
                .dir("tree")
                .outputs(&["out", "tree", "dir/in"])
        };
        // The script restores the file's size, mode and modification time.
        let forge = "cp -p dir/in $TMPDIR/old; printf evil >dir/in; touch -r $TMPDIR/old dir/in";
        let result = sandboxed.client.succeed(&with_inputs(forge)).await;
        assert_eq!(sandboxed.client.text(result.output_files[0].digest.as_ref()).await, "evil");
        assert_eq!(
            sandboxed.stdout_of(&with_inputs("cat dir/in; rm dir/gone; touch dir/added")).await,
            "good"
        );
        let result =
            sandboxed.client.succeed(&with_inputs("ls dir; ln dir/in out; mv dir/gone tree/moved")).await;
        assert_eq!(
            (stdout(&result).as_str(), result.output_files.len(), result.output_directories.len()),
            ("gone\nin", 2, 1)
        );
        let cached = files_under(&sandboxed.farm.path("node/headroom-inputs"));
        let cached = cached.iter().filter(|file| !file.ends_with("lock"));
        let mut cached: Vec<_> = cached.map(|file| fs::read_to_string(file).unwrap()).collect();
        cached.sort();
        assert_eq!(cached, ["good", "here"]);
    }
}

#[tokio::test]
async fn directories_of_outputs_and_of_inputs_can_be_renamed() {
    for configuration in configurations() {
        let sandboxed = SandboxedFarm::new(configuration, "").await;
        // Unlike mv, perl does not fall back on copying.
        let rename = |from, to| format!("perl -e 'rename \"{from}\", \"{to}\" or die $!'");
        let output = format!("touch tree/made && {} && {}", rename("tree", "aside"), rename("aside", "tree"));
        let input = format!("{} && ls tree", rename("dir", "tree"));
        for (script, listed) in [(output, ""), (input, "in")] {
            let job = Job::sh(&script).file("dir/in", "good").dir("tree").outputs(&["tree"]);
            let result = sandboxed.client.succeed(&job).await;
            assert_eq!((stdout(&result).as_str(), result.output_directories.len()), (listed, 1));
        }
        assert_eq!(
            sandboxed.stdout_of(&Job::sh("cat dir/in").file("dir/in", "good").dir("tree")).await,
            "good"
        );
    }
}

#[tokio::test]
async fn a_command_starts_and_ends_as_it_would_with_no_sandbox() {
    for configuration in MOUNTING.into_iter().chain(landlock()) {
        let sandboxed = SandboxedFarm::new(configuration, "").await;
        let shown = sandboxed
            .stdout_of(&Job::new(&["env"]).env("PWD", "/proc/self/cwd").env("ODD", "$(a) \"b\",c"))
            .await;
        let names: Vec<_> = shown.lines().map(|line| line.split('=').next().unwrap()).collect();
        assert_eq!(names, ["ODD", "PATH", "PWD", "T", "TMPDIR"]);
        assert_contains(&shown, &["ODD=$(a) \"b\",c", "PWD=/proc/self/cwd"]);
        let many = [vec!["sh", "-c", "echo $#", "sh"], vec!["x"; 12_000]].concat();
        assert_eq!(sandboxed.stdout_of(&Job::new(&many)).await, "12000");
        for (job, code) in [
            (Job::sh("exit 1"), 1),
            (Job::sh("exit 255"), 255),
            (Job::sh("kill -SEGV $$"), 139),
            (Job::new(&["absent"]), 127),
        ] {
            assert_eq!(sandboxed.client.run(&job).await.result.unwrap().exit_code, code);
        }
        // If the library were preloaded into the sandbox's own program, it would run outside the sandbox.
        let library = sandboxed.farm.path("preload.so");
        let source = "#include <fcntl.h>\n#include <unistd.h>\n__attribute__((constructor)) void f() { write(1, open(\"/var\", 0) < 0 || !access(\"/headroom\", 0) ? \"in \" : \"out\", 3); }";
        host::compile(&library, source, "-shared -fPIC");
        assert_eq!(
            sandboxed.stdout_of(&Job::new(&["true"]).env("LD_PRELOAD", library.to_str().unwrap())).await,
            "in"
        );
        crate::processes::a_timeout_gives_time_to_report(&sandboxed.client).await;
        let fetch = sandboxed.client.run(&Job::new(&["bash", "-c", ": >/dev/tcp/192.0.2.1/80"])).await;
        assert_contains(&format!("{fetch:?}"), &["tried to reach the network", "no-remote-exec"]);
    }
}

#[tokio::test]
async fn memory_is_governed_within_a_sandbox() {
    for configuration in MOUNTING.into_iter().chain(landlock()) {
        let sandboxed = SandboxedFarm::new(configuration, "--memory 300M").await;
        // Freezing interrupts some of these processes' traced calls, which must not make the action run again.
        let busy = "./hog poll go & ./hog poll go & ./hog grow 120 poll go check && wait";
        let parked = sandboxed.client.start(&with_hog(busy)).await;
        until("it has grown", async || sandboxed.farm.status().await.workers[0].usage_bytes > 120 << 20)
            .await;
        let test = with_hog("./hog spin 1500 grow 150 rate 40 grow 40 gate go").env("TEST_TIMEOUT", "300");
        let test = sandboxed.client.start(&test).await;
        until("one is parked", async || sandboxed.farm.counts().await.parked > 0).await;
        sandboxed.farm.open_gate("go");
        assert_eq!((test.finish().await.message, parked.finish().await.message), Default::default());
        assert_eq!(sandboxed.farm.counts().await.evicted, 0);
        assert!(!sandboxed.worker.log().contains("running it again"));
        assert_contains(
            failure(&sandboxed.client.run(&with_hog("./hog grow 600 gate never")).await).1,
            &["needs more memory"],
        );
    }
}

#[tokio::test]
async fn a_sandbox_that_stops_working_is_the_workers_fault_and_not_the_actions() {
    let extra = tempfile::tempdir().unwrap();
    let sandboxed = SandboxedFarm::new(MOUNTING[0], &format!("--expose {}", extra.path().display())).await;
    fs::remove_dir(extra.path()).unwrap();
    let run = sandboxed.client.start(&Job::sh("true")).await;
    until("it is quarantined", async || {
        sandboxed.farm.status().await.workers[0].reason.contains("the sandbox did not start")
    })
    .await;
    fs::create_dir(extra.path()).unwrap();
    run.succeed().await;
}

/// Builds a root file system with glibc 2.17, and with one program that prints the version of glibc that it runs on.
fn old_root(farm: &Farm) -> PathBuf {
    let (root, gcc) = (farm.path("old-root"), tool("gcc-x86_64"));
    let script = r#"mkdir -p "$1"/{usr/bin,lib64,etc,tmp/gone}; ln -s usr/bin "$1/bin"
        cp -L "$0"/x86_64-conda-linux-gnu/sysroot/lib64/{ld-linux-x86-64.so.2,libc.so.6} "$1/lib64"
        echo 'int puts(const char *); const char *gnu_get_libc_version(); int main() { puts(gnu_get_libc_version()); }' |
            "$0/bin/x86_64-conda-linux-gnu-gcc" -xc - -o "$1/usr/bin/version""#;
    output_of(Command::new("bash").args(["-ec", script, &gcc]).arg(&root));
    unprivileged::chown_to_user(&root);
    root
}

#[tokio::test]
async fn a_pool_runs_on_the_glibc_of_its_image() {
    let farm = Farm::server("allow-unauthenticated = true");
    let (root, sif) = (old_root(&farm), farm.path("old.sif"));
    let apptainer = unprivileged::accessible_tool(&farm, "apptainer");
    let mut build = Command::new(&apptainer);
    build
        .env_clear()
        .env("HOME", farm.path(""))
        .env("PATH", format!("{}:/usr/bin:/bin", apptainer.parent().unwrap().display()));
    output_of(unprivileged::as_user(&mut build).args(["--silent", "build"]).args([&sif, &root]));
    fs::create_dir(farm.path("data-set")).unwrap();

    for (pool, kind, image) in [
        ("a", "bwrap", &root),
        ("n", "namespaces", &root),
        ("b", "apptainer", &root),
        ("c", "apptainer", &sif),
    ] {
        let flags = format!(
            "--pool {pool} --sandbox {kind} --image {} --expose {}",
            image.display(),
            farm.path("data-set").display()
        );
        let _worker = farm.worker_from(unprivileged::headroom(&farm, &[kind]), pool, &flags).await;
        let facts = json_of(&mut farm.command(&format!("pool show {pool}")))["facts"].clone();
        assert_eq!((facts["glibc"].as_str(), facts["gcc"].as_str()), (Some("2.17"), None));
        assert!(facts["image"].as_str().unwrap().starts_with("old"));
        let job = Job::new(&["version"]).property("glibc", "<=2.17").property("Pool", pool);
        assert_eq!(stdout(&farm.client().await.succeed(&job).await), "2.17");
    }
}

#[tokio::test]
async fn a_jvm_sizes_its_heap_for_the_workers_memory() {
    const SOURCE: &str = "class Churn { public static void main(String[] none) {
        byte[][] live = new byte[2400][];
        for (int at = 0; at < 60_000; at++) live[at % live.length] = new byte[65536];
        System.out.print(Runtime.getRuntime().maxMemory() >> 20);
    } }";
    let job = Job::sh("/usr/bin/java Churn.java").file("Churn.java", SOURCE);
    tool("java");
    let cases = [("namespaces", "proc"), ("bwrap", "proc"), ("apptainer", "proc")];
    for (kind, backend) in cases.into_iter().chain(["namespaces", "bwrap", "none"].map(|kind| (kind, "auto")))
    {
        let farm = Farm::server("allow-unauthenticated = true");
        let mut program = unprivileged::headroom(&farm, &[kind]);
        if backend == "auto" {
            // The test's own user is the one most likely to have cgroups.
            program = headroom();
            program.env(
                "PATH",
                format!("{}:/usr/bin:/bin", PathBuf::from(tool("bwrap")).with_file_name("").display()),
            );
        }
        let flags = format!("--sandbox {kind} --memory-backend {backend}");
        let _worker = farm.worker_from(program, "node", &flags).await;
        // With neither a cgroup nor mounts of its own, an action can only be shown the host.
        if kind != "none" || farm.status().await.workers[0].memory_backend != "proc" {
            let max_heap: u64 = stdout(&farm.client().await.succeed(&job).await).parse().unwrap();
            assert!((200..300).contains(&max_heap), "{kind}, {backend}: {max_heap}");
        }
    }
}
