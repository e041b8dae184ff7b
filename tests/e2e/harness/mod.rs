//! What the tests share.

mod back_end;
pub mod bazel;
pub mod browser;
mod client;
mod farm;
pub mod host;
pub mod http;
mod job;
pub mod namespace;
pub mod ordinary;
pub mod proxy;
pub mod rig;
pub mod services;

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub use headroom_proto::{ByteSize, Digest, DigestFunction, reapi};
pub use prost::Message;
pub use tonic::Code;

pub use back_end::{BackEnd, Backing};
pub use client::{Client, Run, blob, failure, stdout};
pub use farm::{Farm, Process, headroom, program_under_test};
pub use job::Job;

/// Only a hung test waits this long.
pub const PATIENCE: Duration = Duration::from_mins(3);

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Says so past the capture of a passing test's output.
pub fn not_tested(why: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("\nNOT TESTED: {why}.\n").as_bytes()).unwrap();
}

/// The token in a file.
pub fn secret(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap().trim().into()
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// Runs a program that must succeed, and returns its standard output.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// Runs a program that must fail, and returns its standard error.
pub fn complaint_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8_lossy(&output.stderr).into()
}

/// What a subcommand prints with `--json`, whatever its exit code.
pub fn json_of(command: &mut Command) -> serde_json::Value {
    let output = command.arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// The path of a program, which is installed if need be.
pub fn tool(name: &str) -> String {
    output_of(Command::new(repository().join("tests/setup/tool")).arg(name))
}

pub fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Every file beneath `dir`.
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

#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, tonic::Status>, code: Code, phrase: &str) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status:?}");
    assert_says(status.message(), &[phrase]);
}
