//! Tests how an action's command is started, what it is given, and what is left of it afterwards.

use crate::harness::*;

#[tokio::test]
async fn programs_are_found_as_the_action_says() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let with_tools = |program: &str, directory: &str| {
        let job = Job::new(&[program])
            .program("bin/tool", "#!/bin/sh\necho ran")
            .file("bin/data", "")
            .program("bin/bare", "echo ran");
        job.with(|job| job.command.working_directory = directory.into())
    };
    for job in [
        with_tools("bin/tool", "."),
        with_tools("bin/bare", ""),
        with_tools("bare", "").env("PATH", "bin"),
        with_tools("../bin/tool", "missing"),
        with_tools("tool", "").env("PATH", "/nowhere:bin"),
    ] {
        assert_eq!(stdout(&client.succeed(&job).await), "ran");
    }
    assert_eq!(
        stdout(&client.succeed(&Job::new(&["cat", "/proc/self/cmdline"])).await),
        "cat\0/proc/self/cmdline\0"
    );
    assert_eq!(
        stdout(&client.succeed(&Job::new(&["echo", "$(no); \"shell\"\n*"])).await),
        "$(no); \"shell\"\n*"
    );

    for (job, code, phrase) in [
        (
            with_tools("sh", "").env("PATH", "bin"),
            127,
            "no such program on this worker in the action's PATH, which is bin",
        ),
        (with_tools("./absent", ""), 127, "neither an input nor on this worker"),
        (with_tools("bin/data", ""), 126, "Permission denied"),
        (Job::sh("kill -SEGV $$"), 139, ""),
    ] {
        let result = client.run(&job).await.result.unwrap();
        assert_eq!(result.exit_code, code);
        assert_contains(&String::from_utf8_lossy(&result.stderr_raw), &[phrase]);
    }
}

#[tokio::test]
async fn the_environment_is_the_commands_and_the_documented_defaults() {
    let farm = Farm::up("--slots 1 --env SITE=site --env BOTH=site");
    let client = farm.client().await;
    let listing = stdout(&client.succeed(&Job::new(&["env"]).env("BOTH", "own")).await);
    let names: Vec<_> = listing.lines().map(|line| line.split_once('=').unwrap().0).collect();
    assert_eq!(names, ["BOTH", "PATH", "SITE", "T", "TMPDIR"]);
    assert_contains(&listing, &["BOTH=own", "SITE=site", "PATH=/usr/local/bin:/usr/bin:/bin"]);

    let job = Job::sh(
        "ls -A $TMPDIR; touch $TMPDIR/left; readlink /proc/self/fd/0; test -f /proc/self/fd/1 -a -f /proc/self/cwd/in",
    );
    for content in ["first", "second"] {
        assert_eq!(stdout(&client.succeed(&job.clone().file("in", content)).await), "/dev/null");
    }
}

#[tokio::test]
async fn every_process_is_gone_before_outputs_are_read() {
    for backend in ["auto", "proc"] {
        let farm = Farm::up(&format!("--memory-backend {backend}"));
        let client = farm.client().await;
        let script = "(setsid sh -c 'echo $$ >>$T/pid; while :; do echo more >>out; done' &); (sleep 600 & mark pid $!)
                      until [ -s out ]; do :; done";
        let result = client.succeed(&Job::sh(script).outputs(&["out"])).await;
        assert!(farm.marks("pid").len() == 2 && !farm.marks("pid").iter().any(|pid| is_alive(pid)));
        assert!(client.text(result.output_files[0].digest.as_ref()).await.ends_with("more\n"));

        // An action that kills its slot's helper process is run again by a new helper.
        client
            .succeed(&Job::sh("mark runs $$; [ $(wc -l <$T/runs) = 2 ] || { kill -9 $PPID; gate never; }"))
            .await;
        assert!(!is_alive(&farm.marks("runs")[0]));
        assert_eq!(client.run(&Job::sh("kill 0")).await.result.unwrap().exit_code, 143);
    }
}

#[tokio::test]
async fn the_workers_path_follows_the_actions_own() {
    let farm = Farm::up("--env PATH=/site/bin:/bin");
    let result = farm.client().await.succeed(&Job::sh("echo $PATH").env("PATH", "/bin:/usr/bin")).await;
    assert_eq!(stdout(&result), "/bin:/usr/bin:/site/bin");
}

fn timing_out(script: &str) -> Job {
    let timeout = headroom_proto::google::protobuf::Duration { seconds: 2, nanos: 0 };
    Job::sh(script).outputs(&["report"]).with(|job| job.action.timeout = Some(timeout))
}

/// Checks that an action which times out can still write an output after SIGTERM. The sandbox tests call this too.
pub async fn a_timeout_gives_time_to_report(client: &Client) {
    let script = "trap 'sleep 0.2; echo stacks >report; exit 0' TERM; setsid sleep 600 & sleep 600 & wait";
    let response = client.run(&timing_out(script)).await;
    assert_eq!(failure(&response).0, Code::DeadlineExceeded);
    assert_eq!(client.text(response.result.unwrap().output_files[0].digest.as_ref()).await, "stacks\n");
}

#[tokio::test]
async fn a_timeout_sends_sigterm_and_then_sigkill() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let ignores_sigterm = client.start(&timing_out("trap '' TERM; mark pid $$; gate never")).await;
    a_timeout_gives_time_to_report(&client).await;
    assert_eq!(failure(&ignores_sigterm.finish().await).0, Code::DeadlineExceeded);
    assert!(!is_alive(&farm.marks("pid")[0]));
}
