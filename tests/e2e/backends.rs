//! Holds what `make test-backends` runs: the memory tests in virtual machines, and a measurement that needs a quiet
//! host.

use std::{fs, process::Command};

use crate::harness::{
    memory_fixture::{MemoryFixture, cc1plus, hog},
    *,
};

fn memory_tests_pass_in_a_guest(cgroups: &str, backends: &str) {
    let tests = std::env::current_exe().unwrap();
    let program = program_under_test();
    let files = format!("{} {program} {} {}", tests.display(), hog().display(), cc1plus());
    let command = format!(
        "PROGRAM_UNDER_TEST={program} GUEST_BACKENDS='{backends}' GUEST_CC1PLUS={} {} --include-ignored --nocapture --test-threads=1 memory:: parking::",
        cc1plus(),
        tests.display()
    );
    let guest =
        Command::new(repository().join("tests/guest/run.sh")).args([cgroups, &files, &command]).status();
    assert!(guest.unwrap().success());
}

#[test]
#[ignore = "make test-backends runs it"]
fn memory_tests_pass_on_cgroup2_and_proc() {
    memory_tests_pass_in_a_guest("2", "cgroup2 proc");
}

#[test]
#[ignore = "make test-backends runs it"]
fn memory_tests_pass_on_cgroup1() {
    memory_tests_pass_in_a_guest("1", "cgroup1");
}

#[tokio::test]
#[ignore = "make test-backends runs it"]
async fn with_proc_alone_growth_of_a_gib_a_second_is_stopped_within_5_percent_of_the_budget() {
    let fixture = MemoryFixture::new("proc", "--memory 1G").await;
    let mut reached = Vec::new();
    for run in 0..20 {
        let run = fixture.start(&format!("./hog count touched rate 1024 grow 2000 # {run}")).await;
        assert_contains(failure(&run.finish().await).1, &["needs more memory"]);
        reached.push(u64::from_ne_bytes(fs::read(fixture.farm.path("touched")).unwrap().try_into().unwrap()));
    }
    reached.sort_unstable();
    println!("MiB touched before the kill, with a budget of 1024: {reached:?}");
    assert!(reached[0] > 1000 && reached[19] <= 1024 * 105 / 100);
}
