//! Tests `headroom status`, `headroom history` and `headroom run`.

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn status_shows_what_is_running_and_waiting() {
    let mut farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let _running = client
        .start(&Job::sh("mark runs; gate go").outputs(&["out/\u{1b}[2Jfirst"]).property("memory", "1G"))
        .await;
    let _waiting = client.start(&Job::sh("true")).await;
    farm.wait_for_marks("runs", 1).await;
    assert_contains(
        &output_of(&mut farm.command("status")),
        &["local", "1/1", "4 GiB", "1 GiB", "glibc=", "out/?[2Jfirst"],
    );
    let status = json_of(&mut farm.command("status"));
    assert_eq!(
        (&status["pools"][0]["queued"], &status["workers"][0]["reserved_bytes"]),
        (&1.into(), &(1 << 30).into())
    );

    farm.server.end(Signal::TERM);
    assert_contains(&error_of(&mut farm.command("status")), &["cannot reach", &farm.url, "headroom up"]);
}

#[tokio::test]
async fn history_is_listed_exported_imported_and_forgotten() {
    let (old, new) = (Farm::up(""), Farm::up(""));
    let job =
        |name: &str, script: &str| Job::sh(script).outputs(&[&format!("bazel-out/k8-opt/bin/xla/{name}")]);
    let client = old.client().await;
    client.succeed(&job("light.o", "true")).await;
    let heavy = job("heavy.o", "text=$(head -c 40000000 /dev/zero | tr '\\0' x); mark held; gate go");
    let run = client.start(&heavy).await;
    until("its memory is seen", async || {
        old.marks("held").len() == 1 && old.status().await.workers[0].usage_bytes > 38 << 20
    })
    .await;
    old.open_gate("go");
    run.succeed().await;
    let names = |farm: &Farm, arguments| {
        json_of(&mut farm.command(arguments))
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(&old, "history"), ["xla/heavy.o", "xla/light.o"]);
    assert_eq!(names(&old, "history --limit 1"), ["xla/heavy.o"]);
    assert_eq!(names(&old, "history li*"), ["xla/light.o"]);
    assert!(names(&old, "history --instance other").is_empty());

    let file = new.path("history.json");
    std::fs::write(&file, output_of(&mut old.command("history export"))).unwrap();
    let import = format!("history import {}", file.display());
    assert_contains(&output_of(&mut new.command(&import)), &["imported: 2"]);
    assert_contains(&output_of(&mut new.command(&import)), &["imported: 0, already known: 2"]);
    let _run = new.client().await.start(&job("heavy.o", "gate never")).await;
    let peak = json_of(&mut old.command("history"))[0]["peak_bytes"].as_u64().unwrap();
    assert_eq!(new.status().await.workers[0].reserved_bytes, ByteSize(peak).percent(102).0);

    std::fs::write(
        &file,
        r#"[{"output": "fine.o", "peak_bytes": 1}, {"name": "bad", "output": "x.o", "flags": "?"}]"#,
    )
    .unwrap();
    assert_contains(&error_of(&mut new.command(&import)), &["entry \"bad\"", "hex"]);
    std::fs::write(&file, "name,peak").unwrap();
    assert_contains(&error_of(&mut new.command(&import)), &["is not what `headroom history export` prints"]);
    assert_contains(&error_of(&mut new.command("history forget")), &["--all"]);
    assert_contains(&output_of(&mut new.command("history forget heavy.o")), &["forgotten: 1"]);
    assert_eq!(names(&new, "history"), ["xla/light.o"]);
    output_of(&mut new.command("history forget --all"));
    assert!(names(&new, "history").is_empty());
}

#[tokio::test]
async fn run_gives_a_commands_output_and_exit_code() {
    let farm = Farm::up("--fact glibc=2.17");
    let run = |flags: &str, script: &str| {
        let output = farm.command(&format!("run {flags}")).args(["--", "sh", "-c", script]).output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let script = "echo x >>$T/ran; echo \"$A\"; echo err >&2; exit 7";
    for _ in 0..2 {
        assert_eq!(
            run("--property glibc<=2.17 --env A=$(b);", script),
            (7, "$(b);\n".into(), "err\n".into())
        );
    }
    assert_eq!(farm.marks("ran").len(), 2);
    assert_contains(&run("--pool defalt", "true").2, &["Did you mean \"default\"?"]);
    assert_contains(
        &run("", "frobnicate").2,
        &["headroom: sh failed on local", "program frobnicate is not there"],
    );
    let (code, printed, stderr) = run("--timeout 1s", "echo begun; exec sleep 600");
    assert_eq!((code, printed.as_str()), (125, "begun\n"));
    assert_contains(&stderr, &["timeout"]);
    assert_contains(&run("--json", "echo hi").1, &[r#""worker": "local""#, r#""stdout": "hi\n""#]);
}
