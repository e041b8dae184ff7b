//! Tests which sandbox a worker chooses on each kind of host, and the user that its actions run as.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::harness::{host::FakeHost, *};

/// Starts `headroom up` with an empty PATH and no default for `--sandbox`. Returns the process, a client, and the
/// sandbox that was chosen.
async fn up(mut program: Command, home: &Farm, flags: &str) -> (Process, Client, String) {
    program.args(["up", "--listen=0", "--allow-unauthenticated"]).args(flags.split_whitespace());
    program
        .env_remove("HEADROOM_SANDBOX")
        .env_remove("XDG_CACHE_HOME")
        .env("PATH", "")
        .env("HOME", home.path(""));
    let mut up = Process::start(&mut program, home.path("up.log"));
    let client = Client::connect(&up.url()).await;
    let sandbox = client.status().await.workers[0].sandbox.clone();
    (up, client, sandbox)
}

/// Returns a command that runs `headroom` on a kernel that refuses user namespaces. If `kernel` is "OLD", the kernel
/// also lacks the system calls that are newer than Linux 3.10.
fn restricted(farm: &Farm, kernel: &str) -> Command {
    let wrapper = farm.path(&format!("kernel-{kernel}"));
    host::compile(
        &wrapper,
        include_str!("harness/old-kernel.c"),
        &format!("-Wall -Werror -DNO_NAMESPACES -D{kernel}"),
    );
    let mut command = Command::new(wrapper);
    command.arg(program_under_test()).env("PATH", "").env("HOME", farm.path(""));
    command
}

#[tokio::test]
async fn with_nothing_installed_actions_run_in_a_sandbox() {
    let home = Farm::server("");
    fs::write(home.path("diary"), "private").unwrap();
    let (_up, client, sandbox) = up(unprivileged::headroom(&home, &[]), &home, "").await;
    let job = Job::sh(&format!("cat {} || pwd", home.path("diary").display()));
    assert_eq!(
        (stdout(&client.succeed(&job).await).as_str(), sandbox.as_str()),
        ("/headroom/root", "namespaces")
    );
}

#[tokio::test]
async fn a_kernel_with_no_call_since_linux_3_10_still_shows_the_host_read_only() {
    let home = Farm::server("");
    host::compile(&home.path("old-kernel"), include_str!("harness/old-kernel.c"), "-DOLD");
    fs::create_dir_all(home.path("shown/a mount")).unwrap();
    let mut program = Command::new("/usr/bin/unshare");
    let script =
        r#"/usr/bin/mount -t tmpfs -o nodev,mode=777 none "shown/a mount" && exec ./old-kernel "$0" "$@""#;
    program.args(["-Urm", "/bin/sh", "-c", script, program_under_test()]).current_dir(home.path(""));
    let shown = home.path("shown").display().to_string();
    let (_up, client, sandbox) = up(program, &home, &format!("--expose {shown}")).await;
    let job = Job::sh(&format!(
        "cd {shown}; for dir in . 'a mount'; do touch \"$dir/new\" 2>&1 | grep -c Read-only; done"
    ));
    assert_eq!((stdout(&client.succeed(&job).await).as_str(), sandbox.as_str()), ("1\n1", "namespaces"));
    // This worker is root only within its user namespace, and cannot change its user.
    assert_eq!(stdout(&client.succeed(&Job::sh("cat /etc/shadow | wc -c")).await), "0");
}

#[tokio::test]
async fn a_host_that_forbids_user_namespaces_gets_landlock_and_doctor_prints_the_fix() {
    if !unprivileged::has_landlock() {
        return;
    }
    let (home, ubuntu) = (
        Farm::server(""),
        FakeHost::new().file("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n"),
    );
    let flags = format!("--work-dir {}", home.path("work").display());
    let (_up, client, sandbox) = up(restricted(&home, "NEW"), &home, &flags).await;
    let job = Job::sh("cat /etc/shadow || echo more >>in && cat in").file("in", "some ");
    assert_eq!((stdout(&client.succeed(&job).await).as_str(), sandbox.as_str()), ("some more", "landlock"));

    let mut doctor = restricted(&home, "NEW");
    doctor.args(["doctor", &ubuntu.flag(), "--work-dir"]).arg(home.path("doctor"));
    let profile = format!(
        "echo 'abi <abi/4.0>, profile headroom \"{}\" flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/headroom",
        fs::canonicalize(program_under_test()).unwrap().display()
    );
    assert_contains(
        &output_of(&mut doctor),
        &["only Landlock works here", &profile, "sudo apparmor_parser --replace"],
    );
}

#[tokio::test]
async fn a_host_where_no_sandbox_works_needs_an_explicit_sandbox_none() {
    let home = Farm::server("");
    let stderr = error_of(restricted(&home, "OLD").args(["up", "--listen=0"]));
    assert_contains(
        &stderr,
        &["no sandbox works here", "cannot create a user namespace", "Linux 5.19", "--sandbox none"],
    );
    assert_eq!(restricted(&home, "OLD").arg("doctor").output().unwrap().status.code(), Some(6));
    let (_up, client, sandbox) = up(restricted(&home, "OLD"), &home, "--sandbox none").await;
    assert_eq!(
        (stdout(&client.succeed(&Job::sh("echo ran")).await).as_str(), sandbox.as_str()),
        ("ran", "none")
    );
}

#[tokio::test]
async fn a_worker_started_as_root_runs_actions_as_an_unprivileged_user() {
    if !unprivileged::is_root() {
        return not_tested("only root can start a worker as root");
    }
    let sandboxes = ["bwrap", "bwrap --overlay=false", "namespaces", "namespaces --overlay=false"];
    for sandbox in sandboxes.into_iter().chain(unprivileged::has_landlock().then_some("landlock")) {
        let farm = Farm::server("");
        fs::write(farm.path("roots-own"), "secret").unwrap();
        fs::set_permissions(farm.path("roots-own"), fs::Permissions::from_mode(0o640)).unwrap();
        let mut program = headroom();
        program.env("PATH", std::path::Path::new(&tool("bwrap")).parent().unwrap());
        let _worker = farm
            .worker_from(
                program,
                "node",
                &format!("--sandbox {sandbox} --expose {}", farm.path("").display()),
            )
            .await;
        let client = farm.client().await;
        let reads =
            Job::sh("cat /etc/shadow $T/roots-own | wc -c; id -u; id -G; grep CapEff /proc/self/status");
        assert_eq!(
            stdout(&client.succeed(&reads).await),
            "0\n65534\n65534\nCapEff:\t0000000000000000",
            "{sandbox}"
        );
        let writes = "set -e; echo b >>dir/in; touch new dir/new $TMPDIR/new; rm $(mktemp -p /dev/shm); cp dir/in out/f
                      chmod 400 out/f; echo said >/dev/stdout";
        let result = client.succeed(&Job::sh(writes).file("dir/in", "a").outputs(&["out/f"])).await;
        assert_eq!(
            (client.text(result.output_files[0].digest.as_ref()).await.trim(), &*stdout(&result)),
            ("ab", "said")
        );
    }
    let farm = Farm::up("--sandbox auto --action-user 54321");
    assert_eq!(stdout(&farm.client().await.succeed(&Job::sh("id -u")).await), "54321");
}
