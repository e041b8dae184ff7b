//! Parks real tools at random moments, hundreds of times, and compares what they make with what undisturbed runs make.
//!
//! The tests call the parking crate directly, since a worker parks only when memory is short. `SEED` changes the moments.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use headroom_park::{Error, Frozen};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::harness::*;

/// The number of times that each tool must be parked in runs that end with a result.
const MIN_PARKS: u32 = 100;
const SOURCE: &str = "#include <map>
    #include <sstream>
    #include <string>
    std::string join(const std::map<std::string, double>& all) {
      std::ostringstream text;
      for (auto& [key, value] : all) text << key << value;
      return text.str();
    }";
const PYTHON: &str = r#"
import hashlib, multiprocessing, os, queue, signal, subprocess, threading, time
def digest(seed):
    table = {number: str(number * seed) for number in range(60000)}
    time.sleep(0.01)
    return hashlib.sha256(repr(table).encode()).hexdigest()
handled, results = [], queue.Queue()
signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))
with multiprocessing.get_context("fork").Pool(2) as pool:
    threads = [threading.Thread(target=lambda seed=seed: results.put(digest(seed))) for seed in range(3)]
    for thread in threads: thread.start()
    forked = pool.map(digest, range(3, 9))
    for _ in range(5): subprocess.run(["sh", "-c", f"kill -USR1 {os.getpid()}"], check=True)
    for thread in threads: thread.join()
print(forked, sorted(results.queue), len(handled), file=open("out", "w"))
"#;

/// Lists the processes beneath `root`, parents first.
fn descendants(root: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{root}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).map(|pid| pid.parse().unwrap());
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}

/// Parks and resumes the descendants of `root`. Returns the bytes that this moved.
fn park_once(root: u32) -> Result<u64, Error> {
    let frozen = Frozen::new(|| descendants(root), &[])?;
    let (parked, moved) = frozen.write_out(tempfile::tempfile()?, || Ok(()))?;
    parked.thaw().map(|()| moved)
}

/// Runs the shell command `script`, which makes the file `out` in `dir`, until it has been parked often enough.
fn gives_the_same_output_when_parked(dir: &Path, script: &str, max_pause_ms: u64) {
    let command = || {
        let mut command = Command::new("sh");
        // The outer shell is never parked, like a worker's helper, so it always learns the script's exit status.
        command.args(["-c", r#"sh -c "$0"; exit $?"#, script]).current_dir(dir).stdin(Stdio::null());
        command
    };
    output_of(&mut command());
    let expected = fs::read(dir.join("out")).unwrap();
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, mut parks, mut moved, mut doubts) =
        (Xoshiro256PlusPlus::seed_from_u64(seed), 0, 0, Vec::new());
    while parks < MIN_PARKS {
        _ = fs::remove_file(dir.join("out"));
        let (mut child, mut parks_in_run, doubts_before) = (command().spawn().unwrap(), 0, doubts.len());
        while child.try_wait().unwrap().is_none() {
            // The pause only chooses the moment of parking.
            thread::sleep(Duration::from_micros(random.random_range(0..1000 * max_pause_ms)));
            let root = child.id();
            match thread::spawn(move || park_once(root)).join().unwrap() {
                Ok(bytes) => (parks_in_run, moved) = (parks_in_run + u32::from(bytes > 0), moved + bytes),
                Err(error) => {
                    doubts.push(error);
                    break;
                }
            }
        }
        let status = child.wait().unwrap();
        if doubts.len() == doubts_before {
            assert!(status.success());
            assert!(fs::read(dir.join("out")).unwrap() == expected, "{script} gave another output");
            parks += parks_in_run;
        }
        assert!(doubts.len() <= 5, "{doubts:?}");
    }
    println!("{script}: parked {parks} times, with {} moved. Given up: {doubts:?}", ByteSize(moved));
}

fn with_file(name: &str, text: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(name), text).unwrap();
    dir
}

#[test]
fn gcc() {
    gives_the_same_output_when_parked(
        with_file("a.cc", SOURCE).path(),
        "g++ -O2 -g -pipe -c a.cc -o out",
        30,
    );
}

#[test]
fn clang() {
    let script =
        format!("{}/bin/clang++ --sysroot=/ --gcc-toolchain=/usr -O2 -g -c a.cc -o out", tool("clang"));
    gives_the_same_output_when_parked(with_file("a.cc", SOURCE).path(), &script, 30);
}

#[test]
fn a_threaded_linker() {
    let archive = output_of(Command::new("g++").arg("-print-file-name=libstdc++.a"));
    let script = format!("{}/bin/ld.lld --threads=4 -r --whole-archive {archive} -o out", tool("clang"));
    gives_the_same_output_when_parked(tempfile::tempdir().unwrap().path(), &script, 8);
}

#[test]
fn python_with_threads_forks_and_signals() {
    gives_the_same_output_when_parked(with_file("a.py", PYTHON).path(), &format!("{} a.py", tool("pip")), 20);
}
