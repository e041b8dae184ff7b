//! Tests that a cached result is served only while the host files that its action read are unchanged.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use rustix::process::Signal;

use crate::harness::{host::FakeHost, *};

/// Runs `job`, and returns what it printed and whether the result came from the cache.
async fn run_or_hit(farm: &Farm, job: &Job) -> (String, bool) {
    let response = farm.client().await.run(job).await;
    let result = response.result.unwrap();
    assert_eq!(result.exit_code, 0, "{}", String::from_utf8_lossy(&result.stderr_raw));
    (stdout(&result), response.cached_result)
}

/// Checks that `job` runs and prints `expected`, and is then a hit.
async fn runs_once(farm: &Farm, job: &Job, expected: &str) {
    assert_eq!(run_or_hit(farm, job).await, (expected.into(), false), "{:?}", job.command.arguments);
    assert_eq!(run_or_hit(farm, job).await, (expected.into(), true), "{:?}", job.command.arguments);
}

/// Replaces a file's text, and keeps its modification time.
fn edit(path: &Path, text: &str) {
    let date = path.metadata().unwrap().modified().unwrap();
    fs::write(path, text).unwrap();
    fs::File::open(path).unwrap().set_modified(date).unwrap();
}

fn preprocess(site: &FakeHost) -> Job {
    let [first, second] = ["first", "second"].map(|dir| format!("-I{}", site.path("sw").join(dir).display()));
    Job::new(&["gcc", "-E", "-P", &first, &second, "main.c"]).file("main.c", "#include <site.h>\nVALUE\n")
}

fn site() -> FakeHost {
    FakeHost::new()
        .file("sw/second/site.h", "#define VALUE 1")
        .file("sw/second/other.h", "")
        .file("sw/first/.keep", "")
}

async fn worker(farm: &Farm, site: &FakeHost, kind: &str) -> Process {
    let flags = format!("--sandbox {kind} --expose {}", site.path("sw").display());
    farm.worker_from(unprivileged::headroom(farm, &[kind]), "node", &flags).await
}

#[tokio::test]
async fn a_change_to_a_header_invalidates_the_results_that_used_it_and_no_others() {
    for kind in
        ["bwrap", "namespaces", "none"].into_iter().chain(unprivileged::has_landlock().then_some("landlock"))
    {
        println!("in {kind}");
        let (farm, site) = (Farm::server("allow-unauthenticated = true"), site());
        let (mut node, compile, other) =
            (worker(&farm, &site, kind).await, preprocess(&site), Job::sh("echo other"));
        runs_once(&farm, &compile, "1").await;
        runs_once(&farm, &other, "other").await;

        node.end(Signal::TERM);
        edit(&site.path("sw/second/site.h"), "#define VALUE 2");
        let _node = worker(&farm, &site, kind).await;
        runs_once(&farm, &compile, "2").await;
        edit(&site.path("sw/second/site.h"), "#define VALUE 3");
        runs_once(&farm, &compile, "3").await;
        fs::write(site.path("sw/first/site.h"), "#define VALUE 4").unwrap();
        runs_once(&farm, &compile, "4").await;

        // An unrelated package is updated, and the header that was used is installed again unchanged.
        fs::write(site.path("sw/second/other.h"), "changed").unwrap();
        fs::write(site.path("sw/first/new.h"), "added").unwrap();
        fs::write(site.path("sw/first/site.h"), "#define VALUE 4").unwrap();
        assert_eq!([run_or_hit(&farm, &compile).await.1, run_or_hit(&farm, &other).await.1], [true, true]);
    }
}

#[tokio::test]
async fn another_build_of_the_same_compiler_invalidates_its_results() {
    let (farm, site) = (Farm::server("allow-unauthenticated = true"), FakeHost::new());
    let build = |value| {
        let source = format!("#include <unistd.h>\nint main(int n, char **words) {{ words[n] = \"-DVALUE={value}\"; char *all[99] = {{0}};
            for (int i = 0; i <= n; i++) all[i] = words[i]; all[0] = \"/usr/bin/gcc\"; execv(all[0], all); }}");
        host::compile(&site.path("gcc/new"), &source, "");
        fs::rename(site.path("gcc/new"), site.path("gcc/bin/gcc")).unwrap();
    };
    build(1);
    let flags = format!("--sandbox auto --env PATH={}:/usr/bin", site.path("gcc/bin").display());
    let _worker = farm.worker_from(unprivileged::headroom(&farm, &[]), "node", &flags).await;
    let job = Job::new(&["gcc", "-E", "-P", "main.c"]).file("main.c", "VALUE\n");
    runs_once(&farm, &job, "1").await;
    build(2);
    runs_once(&farm, &job, "2").await;
}

#[tokio::test]
async fn a_host_file_is_tracked_however_the_action_reaches_it() {
    let (farm, site) =
        (Farm::server("allow-unauthenticated = true"), FakeHost::new().file("sw/a/data", "old"));
    let site = site
        .link("sw/current", "a")
        .link("sw/dangling", "old")
        .file("sw/b/data", "old")
        .script("sw/a/sh", "echo old");
    let _node = worker(&farm, &site, "namespaces").await;
    let sw = site.path("sw").display().to_string();
    let jobs = [
        Job::sh("cat through/data").link("through", &format!("{sw}/a")),
        Job::sh(&format!("ln -s {sw}/a /tmp/link; cat /tmp/link/data; rm /tmp/link")),
        Job::sh(&format!("cd {sw}/b; cat ../a/data")),
        Job::sh(&format!("cat /proc/self/cwd/../..{sw}/a/data")),
        Job::sh(&format!("find {sw}/a -name data -exec cat {{}} +")),
        Job::sh(&format!("ls {sw}/a | grep -x new || echo old")),
        Job::sh(&format!("test -e {sw}/a/new && echo new || echo old")),
        Job::sh(&format!("{sw}/a/sh")),
        Job::sh(&format!("cat {sw}/current/data")),
        Job::sh(&format!("cat /proc/self/root{sw}/a/data")),
        Job::sh(&format!("cd {sw}/a; cat /proc/$$/cwd/data")),
        Job::sh(&format!("exec 5<{sw}/b; cat /dev/fd/5/../a/data")),
        Job::sh(&format!("readlink {sw}/dangling")),
        // The tracer cannot follow this mount, so the result depends on all of the host's software.
        Job::sh(&format!("unshare -Urm sh -c 'mount --bind {sw}/a /var/tmp; cat /var/tmp/data'")),
    ];
    for job in &jobs {
        runs_once(&farm, job, "old").await;
    }
    edit(&site.path("sw/a/data"), "new");
    fs::remove_file(site.path("sw/dangling")).unwrap();
    let site = site.link("sw/dangling", "new");
    fs::write(site.path("sw/a/new"), "").unwrap();
    host::write_script(&site.path("sw/a/sh"), "echo new");
    for job in &jobs {
        until(&format!("{:?} runs again", job.command.arguments), async || {
            run_or_hit(&farm, job).await.0 == "new"
        })
        .await;
    }
    fs::remove_file(site.path("sw/current")).unwrap();
    std::os::unix::fs::symlink("b", site.path("sw/current")).unwrap();
    runs_once(&farm, &jobs[8], "old").await;
}

#[tokio::test]
async fn a_result_is_not_cached_if_its_files_changed_while_it_ran() {
    let (farm, site) = (Farm::server("allow-unauthenticated = true"), site());
    let _node = worker(&farm, &site, "none").await;
    let job = Job::sh(&format!("cat {}; mark read; gate go", site.path("sw/second/site.h").display()));
    let run = farm.client().await.start(&job).await;
    farm.wait_for_marks("read", 1).await;
    edit(&site.path("sw/second/site.h"), "new");
    farm.open_gate("go");
    assert_eq!(stdout(&run.succeed().await), "#define VALUE 1");
    runs_once(&farm, &job, "new").await;
}

#[tokio::test]
async fn a_result_waits_for_a_worker_to_check_it_and_runs_again_only_if_it_must() {
    let (farm, site) = (Farm::server("allow-unauthenticated = true"), site());
    let mut node = worker(&farm, &site, "namespaces").await;
    let (compile, other, client) = (preprocess(&site), Job::sh("echo other"), farm.client().await);
    runs_once(&farm, &compile, "1").await;
    runs_once(&farm, &other, "other").await;
    node.end(Signal::TERM);
    edit(&site.path("sw/second/site.h"), "#define VALUE 2");
    assert!(client.result(compile.blobs(DigestFunction::Sha256).0).await.is_err());
    let runs = [client.start(&compile).await, client.start(&other).await];
    let _node = worker(&farm, &site, "namespaces").await;
    for (run, expected) in runs.into_iter().zip([("2", false), ("other", true)]) {
        let response = run.finish().await;
        assert_eq!((stdout(&response.result.unwrap()).as_str(), response.cached_result), expected);
    }
}

#[tokio::test]
async fn a_new_library_or_a_newly_readable_file_invalidates_the_results_that_lacked_it() {
    if !unprivileged::is_root() {
        return not_tested("only root has a worker whose actions run as another user");
    }
    let (farm, site) =
        (Farm::server(""), FakeHost::new().file("sw/data", "opened").library("sw/lib/libsite.so.1", &[]));
    host::compile(
        &site.path("sw/load"),
        "#include <dlfcn.h>\nint main() { return !dlopen(\"libsite.so.1\", RTLD_NOW); }",
        "",
    );
    let (cache, sw) = (site.path("ld.so.cache"), site.path("sw").display().to_string());
    let configure = |directories: &[&str]| {
        output_of(
            Command::new("/sbin/ldconfig").args(["-X", "-i", "-C"]).arg(farm.path("cache")).args(directories),
        );
        fs::write(&cache, fs::read(farm.path("cache")).unwrap()).unwrap();
    };
    configure(&[]);
    let mut program = Command::new("unshare");
    program
        .args(["-m", "sh", "-c", r#"mount --bind "$0" /etc/ld.so.cache && exec "$@""#])
        .arg(&cache)
        .arg(program_under_test());
    let _node = farm.worker_from(program, "node", &format!("--sandbox auto --expose {sw}")).await;
    let set_mode =
        |mode| fs::set_permissions(site.path("sw/data"), fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o600);
    let jobs = [format!("{sw}/load && echo opened || echo closed"), format!("cat {sw}/data || echo closed")];
    for expected in ["closed", "opened"] {
        for job in &jobs {
            runs_once(&farm, &Job::sh(job), expected).await;
        }
        configure(&[&format!("{sw}/lib")]);
        set_mode(0o644);
    }
}

#[tokio::test]
async fn a_pool_that_allows_unchecked_hits_serves_only_what_was_confirmed_since_its_last_change() {
    let config = "allow-unauthenticated = true\n[pools.default]\nallow-unchecked-hits = true";
    let (mut farm, site) = (Farm::server(config), site());
    let mut node = worker(&farm, &site, "namespaces").await;
    let (asked, unasked) = (preprocess(&site), preprocess(&site).arguments(&["-O2"]));
    for job in [&asked, &unasked] {
        runs_once(&farm, job, "1").await;
    }
    edit(&site.path("sw/second/site.h"), "#define VALUE 2");
    runs_once(&farm, &asked, "2").await;
    node.end(Signal::TERM);
    farm.restart(Signal::TERM);
    let client = farm.client().await;
    let hits = async |job: &Job| client.result(job.blobs(DigestFunction::Sha256).0).await.is_ok();
    assert_eq!([hits(&asked).await, hits(&unasked).await], [true, false]);
}

#[tokio::test]
async fn a_kernel_that_cannot_trace_notices_any_change_to_the_software() {
    let (farm, site) = (Farm::server(""), site());
    host::compile(&farm.path("old-kernel"), include_str!("harness/old-kernel.c"), "-DOLD");
    let mut program = Command::new(farm.path("old-kernel"));
    program.arg(program_under_test());
    let node = farm
        .worker_from(program, "node", &format!("--sandbox none --expose {}", site.path("sw").display()))
        .await;
    let compile = preprocess(&site);
    runs_once(&farm, &compile, "1").await;
    edit(&site.path("sw/second/site.h"), "#define VALUE 2");
    until("the change is noticed", async || run_or_hit(&farm, &compile).await.0 == "2").await;
    assert_contains(&node.log(), &["actions cannot be traced here"]);
}

/// A program that counts the system calls that a signal makes fail. Like dash's handler, its handler does not ask for
/// calls to be restarted.
const INTERRUPTED: &str = r#"
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>
void tick(int number) {}
int main() {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, 0);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, 0);
  int failed = 0;
  for (int i = 0; i < 50000; i++) failed += access("/usr", F_OK) != 0;
  printf("%d", failed);
}"#;

#[tokio::test]
async fn tracing_makes_no_system_call_fail() {
    let farm = Farm::up("--sandbox auto");
    host::compile(&farm.path("program"), INTERRUPTED, "");
    runs_once(
        &farm,
        &Job::new(&["./program"]).program("program", fs::read(farm.path("program")).unwrap()),
        "0",
    )
    .await;
}

#[tokio::test]
async fn killing_what_an_action_left_running_costs_no_second_run() {
    for sandbox in ["namespaces", "none"] {
        let farm = Farm::up(&format!("--sandbox {sandbox}"));
        for round in 0..20 {
            let job = Job::new(&[
                "bash",
                "-c",
                "for n in 1 2 3; do while [ -e / ]; do :; done & done; echo $0",
                &round.to_string(),
            ]);
            farm.client().await.succeed(&job).await;
        }
        assert!(!farm.server.log().contains("running it again"), "{}", farm.server.log());
    }
}

#[tokio::test]
async fn a_march_native_result_is_a_hit_only_for_the_same_kind_of_processor() {
    let farm = Farm::server("");
    let host = |flags| {
        FakeHost::new().file("/proc/cpuinfo", &format!("model\t: 85\nflags\t\t: sse2 avx2 {flags}\n"))
    };
    let (wide, narrow) = (host("avx512f"), host(""));
    let compile = "gcc -E -P -xc /dev/null";
    let native = [
        Job::sh(&format!("{compile} -march=native")),
        Job::new(&["gcc", "@options"]).file("options", "-E -P -xc /dev/null -march=native"),
        Job::sh(&format!("echo -march=nat'ive' >f; echo @f >g; {compile} @$PWD/g")),
        Job::new(&["./cc"]).program("cc", format!("#!/bin/sh\n{compile} -march=native")),
    ];
    let (plain, mut first) = (Job::sh(compile), farm.worker("wide", &wide.flag()).await);
    for job in native.iter().chain([&plain]) {
        runs_once(&farm, job, "").await;
    }
    let _second = farm.worker("narrow", &narrow.flag()).await;
    let client = farm.client().await;
    for job in &native {
        assert!(
            client.result(job.blobs(DigestFunction::Sha256).0).await.is_err(),
            "{:?}",
            job.command.arguments
        );
    }
    first.end(Signal::TERM);
    for job in &native {
        runs_once(&farm, job, "").await;
    }
    assert!(run_or_hit(&farm, &plain).await.1);
}
