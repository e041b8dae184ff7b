//! The harness of the end-to-end tests. It starts real `headroom` processes on loopback, and speaks REAPI to them.
//!
//! A test imports `crate::harness::*`, starts a [`Farm`], describes an action as a [`Job`], and runs it with a
//! [`Client`]. Each process and temporary directory lives until its value is dropped.
//!
//! ```ignore
//! let farm = Farm::up(""); // This starts a server and one worker.
//! let client = farm.client().await;
//! let run = client.start(&Job::sh("mark started; gate go; cat in").file("in", "text")).await;
//! farm.wait_for_marks("started", 1).await; // The action is now running, and waits at the gate.
//! assert_contains(&output_of(&mut farm.command("status")), &["1/4"]);
//! farm.open_gate("go");
//! assert_eq!(stdout(&run.succeed().await), "text");
//! ```
//!
//! Do not sleep to wait for something. Use marks and gates as above (see [`Job::sh`]), or poll with [`until`].
//!
//! | To | Use |
//! |---|---|
//! | Start, stop and restart servers and workers | [`Farm`], [`Process`] |
//! | Run actions, and use the CAS and the action cache | [`Client`], [`Job`], [`Run`], [`blob`] |
//! | Run a subcommand | [`Farm::command`], with [`output_of`], [`error_of`] or [`json_of`] |
//! | Use PostgreSQL and S3, or test both kinds of store | [`SharedStore`], [`BackEnd`] |
//! | Build with real Bazel | [`bazel`] |
//! | Send HTTP requests, or open pages in Chromium | [`http`], [`browser`] |
//! | Fake a host's libraries, compilers and devices | [`host`] |
//! | Run a worker that is not root | [`unprivileged`] |
//! | Make actions use memory, on each memory backend | [`memory_fixture`] |
//! | Cut or stall a connection, or balance load | [`proxy`] |
//! | Fill a disk, or listen beyond loopback in a private network | [`namespace`] |
//! | Log in as several Unix users, with MUNGE | [`campus`] |
//! | Serve files for the server to download | [`site`] |
//! | Make container images, and serve them | [`registry`] |
//! | Run Slurm, Kubernetes or another service | [`services`] |

mod back_end;
pub mod bazel;
pub mod browser;
pub mod campus;
mod client;
mod farm;
pub mod host;
pub mod http;
mod job;
pub mod markdown;
pub mod memory_fixture;
pub mod namespace;
pub mod proxy;
pub mod registry;
pub mod services;
pub mod site;
pub mod unprivileged;

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub use headroom_proto::{ByteSize, Digest, DigestFunction, reapi};
pub use prost::Message;
pub use tonic::Code;

pub use back_end::{BackEnd, SharedStore};
pub use client::{Client, Run, blob, failure, stdout};
pub use farm::{Farm, Process, headroom, program_under_test};
pub use job::Job;

/// The longest that a test waits for anything. Only a hung test waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_mins(3);

/// Polls `holds` until it returns true. Panics after [`WAIT_TIMEOUT`], with `what` in the message.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Reports that this host cannot run a check, and why.
///
/// The message goes straight to standard error, since the test runner hides what a passing test prints.
pub fn not_tested(why: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("\nNOT TESTED: {why}.\n").as_bytes()).unwrap();
}

/// Reads the token in the file `path`.
pub fn read_token(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap().trim().into()
}

/// Returns the repository's top directory.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// Runs a program that must succeed, and returns its standard output without trailing whitespace.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// Runs a program that must fail, and returns its standard error.
pub fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8_lossy(&output.stderr).into()
}

/// Runs a subcommand with `--json` and parses what it prints, whatever its exit code.
pub fn json_of(command: &mut Command) -> serde_json::Value {
    let output = command.arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// Returns the path of a third-party tool. The script tests/setup/tool installs it first if need be.
pub fn tool(name: &str) -> String {
    output_of(Command::new(repository().join("tests/setup/tool")).arg(name))
}

/// Returns whether the process `pid` exists and is not a zombie.
pub fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Lists every file beneath `dir`, without following symlinks. A missing directory has no files.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let expand = |entry: std::fs::DirEntry| {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files_under(&entry.path())
        } else {
            vec![entry.path()]
        }
    };
    entries.flat_map(expand).collect()
}

/// Asserts that `text` contains each of `phrases`.
#[track_caller]
pub fn assert_contains(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

/// Asserts that a gRPC call failed with `code`, and with a message that contains `phrase`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, tonic::Status>, code: Code, phrase: &str) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status:?}");
    assert_contains(status.message(), &[phrase]);
}
