//! Tests what a client is told when an action fails because its pool lacks something.

use std::fs;

use crate::harness::{
    host::{FakeHost, compile},
    *,
};

/// An action, its exit code, part of its standard error, and parts of the explanation.
type Case = (Job, i32, &'static str, &'static [&'static str]);

async fn check(client: &Client, cases: Vec<Case>) {
    for (job, code, printed, phrases) in cases {
        let response = client.run(&job).await;
        let result = response.result.unwrap();
        assert_contains(&client.text(result.stderr_digest.as_ref()).await, &[printed]);
        assert_contains(&response.message, &["failed on local in pool \"default\""]);
        assert_contains(&response.message, phrases);
        assert_eq!((result.exit_code, response.status), (code, None), "{}", response.message);
    }
}

#[tokio::test]
async fn real_failures_to_load_are_explained_and_keep_their_code_and_output() {
    let files = (FakeHost::new())
        .library("/old/libsolver.so.1", &["SOLVER_1.0"])
        .library("/new/libsolver.so.1", &["SOLVER_1.0", "SOLVER_1.10"])
        .library("/future/libm.so.6", &["GLIBC_2.99"])
        .library("/gone/libgone.so.2", &["GONE_1"]);
    let program = |function: &str, flags: &str| {
        compile(
            &files.path("program"),
            &format!("int {function}(void); int main() {{ return {function}(); }}"),
            flags,
        );
        Job::new(&["./tool"]).program("tool", fs::read(files.path("program")).unwrap())
    };
    let against = |function, library| program(function, files.path(library).to_str().unwrap());
    let farm = Farm::up(&format!("--env LD_LIBRARY_PATH={}", files.path("old").display()));
    let _newer = farm
        .worker("b", &format!("--pool newer --env LD_LIBRARY_PATH={}", files.path("new").display()))
        .await;
    let client = farm.client().await;

    let mut foreign = fs::read("/bin/true").unwrap();
    // This sets the ELF header's machine to EM_S390.
    foreign[18] = 22;
    let cases: Vec<Case> = vec![
        (
            against("f1", "new/libsolver.so.1"),
            1,
            "version `SOLVER_1.10' not found",
            &[
                "tool needs SOLVER_1.10",
                "old/libsolver.so.1 lacks",
                "up to SOLVER_1.0",
                "--env LD_LIBRARY_PATH",
                "Pools that have it: newer.",
            ],
        ),
        (
            against("f0", "future/libm.so.6"),
            1,
            "GLIBC_2.99",
            &["libm.so.6 lacks", "glibc=2.", "headroom init --pool default"],
        ),
        (against("f0", "gone/libgone.so.2"), 127, "cannot open shared", &["finds no libgone.so.2"]),
        (
            program("getpid", "-Wl,--dynamic-linker=/lib/ld-other.so.1"),
            127,
            "cannot run",
            &["interpreter /lib/ld-other.so.1"],
        ),
        (
            Job::new(&["./tool"]).program("tool", &foreign),
            126,
            "s390x",
            &["not built for this pool's architecture (arch="],
        ),
        (
            Job::new(&["bash", "-c", "./tool"]).program("tool", &foreign),
            126,
            "Exec format",
            &["./tool is not built for"],
        ),
    ];
    check(&client, cases).await;
}

#[tokio::test]
async fn missing_tools_are_explained_and_other_failures_are_not() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let cases: Vec<Case> = vec![
        (
            Job::new(&["./tool"]).program("tool", "#!/usr/bin/env python9\n"),
            127,
            "python9",
            &["interpreter python9 is not there"],
        ),
        (
            Job::new(&["/opt/gcc/bin/gcc"]),
            127,
            "cannot run",
            &["/opt/gcc/bin/gcc is not there", "The pool's compiler is /"],
        ),
        (
            Job::new(&["bash", "-c", "seq 100000 >&2; swig"]),
            127,
            "command not found",
            &["program swig is not there"],
        ),
        (
            Job::new(&["./tool"]).program("tool", "#!/bin/sh\nnvcc\n").env("PATH", "/none"),
            127,
            "not found",
            &["program nvcc is not there. Install it"],
        ),
        (
            Job::new(&["bash", "-c", "/opt/swig; exit"]),
            127,
            "No such file",
            &["program /opt/swig is not there"],
        ),
        (Job::sh("echo stop >&2; kill -ILL $$"), 132, "stop", &["illegal instruction", "isa="]),
    ];
    check(&client, cases).await;
    for script in ["echo 'int x = ;' | gcc -xc -c -", "echo 'x: command not found' >&2", "kill -SEGV $$"] {
        assert_eq!(client.run(&Job::sh(script)).await.message, "");
    }
}
