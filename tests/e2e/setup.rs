//! Tests the scripts that install the other tests' tools, on a machine that has none of them.

use std::{fs, process::Command, thread};

use crate::harness::{output_of, repository};

/// A fake apt-get. Like the real one, it refuses to run twice at once, and a program appears before it works.
const APT_GET: &str = r#"#!/bin/sh
cd "${0%/*}" && mkdir busy || exit 100
case $* in
  *chromium-driver*) program=chromedriver ;;
  *systemd*) program=systemd-analyze ;;
  *) program=lists ;;
esac
echo "$program" >>log
: >"$program" && chmod +x "$program"
sleep 0.1
printf '#!/bin/sh\necho whole' >"$program"
rmdir busy
"#;

#[test]
fn tools_requested_concurrently_are_each_installed_once_and_completely() {
    let dir = tempfile::tempdir().unwrap();
    let bin = dir.path();
    // A file that this process wrote could still be open in another test's child, and so refuse to run.
    let prepare = r#"for name in bash chmod dirname env flock mkdir rmdir sleep true; do ln -s "$(type -P $name)" .; done
        echo "$1" >apt-get && printf '#!/bin/sh\nshift; exec "$@"' >sudo && chmod +x apt-get sudo"#;
    output_of(Command::new("bash").args(["-ec", prepare, "bash", APT_GET]).current_dir(bin));
    thread::scope(|scope| {
        for name in ["chromedriver", "systemd-analyze"].repeat(3) {
            scope.spawn(move || {
                let mut tool = Command::new(repository().join("tests/setup/tool"));
                let path = output_of(tool.arg(name).env_clear().env("PATH", bin).env("HOME", bin));
                assert_eq!(output_of(&mut Command::new(path)), "whole");
            });
        }
    });
    let log = fs::read_to_string(bin.join("log")).unwrap();
    let mut installed: Vec<_> = log.lines().filter(|line| *line != "lists").collect();
    installed.sort_unstable();
    assert_eq!(installed, ["chromedriver", "systemd-analyze"]);
}
