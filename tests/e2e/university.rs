//! Runs a farm as a university does, on real MUNGE and Slurm, with ordinary Unix users.

use std::{fs, time::Instant};

use crate::harness::{
    bazel::{DEFAULT_BAZEL, workload},
    campus::{Campus, LOGIN_NODE},
    markdown::{CodeBlock, Page, assert_printed, first_missing_line},
    *,
};

/// Runs `commands` as `user` in a new workspace that holds the example, and returns all that they print.
fn build_example(campus: &Campus, user: &str, commands: &str) -> String {
    let (init, example) = (workload("offline/init.sh"), workload("example"));
    let (init, example, major) = (init.display(), example.display(), &DEFAULT_BAZEL[..1]);
    campus.run(user, &format!("'{init}' {major} project; cp -R '{example}/.' project"));
    let output = campus.shell(user, &format!("exec >&2; cd project\n{commands}")).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "these commands failed:\n{commands}\n{printed}");
    assert_contains(&campus.run(user, "project/bazel-bin/hello"), &["ello"]);
    printed
}

#[tokio::test]
async fn the_how_to_goes_from_a_login_node_to_a_class_that_compiles_once() {
    let Some(campus) = Campus::start(&["builds", "ada", "ben", "cleo", "eve"], true) else { return };
    campus.set_groups(&[("students", "ada,ben"), ("teachers", "cleo")]);
    campus.install_bazel();
    // The cluster has no modules, and the system's compiler stands in for one.
    fs::write(campus.path("home/builds/.bash_profile"), "module() { export PATH=/usr/bin:/bin; }").unwrap();
    let executed = || {
        let usage = json_of(&mut campus.shell("builds", "headroom status --json"));
        usage["actions"]["executed"].as_u64().unwrap_or_else(|| panic!("{usage}"))
    };

    let (how_to, mut server, mut printed) = (Page::read("docs/cluster.md"), None, String::new());
    for (CodeBlock { info, code }, expected) in how_to.steps() {
        match info.as_str() {
            "toml" => fs::write(campus.path("home/builds/farm.toml"), code).unwrap(),
            "sh server" => {
                let mut command = campus.shell("builds", &format!("exec >&2; exec {code}"));
                let server = server.insert(Process::start(&mut command, campus.path("server.log")));
                until("the server listens", async || first_missing_line(&server.log(), expected).is_none())
                    .await;
            }
            "sh builds" => printed += &campus.run("builds", code),
            "sh ada" => {
                assert_printed(code, &build_example(&campus, "ada", code), expected);
                let for_ada = executed();
                assert!(for_ada > 0);
                assert_printed(code, &build_example(&campus, "ben", code), &expected.replace("ada", "ben"));
                assert_eq!(executed(), for_ada, "the second student's build has executed actions");
                // The teachers' instance shares nothing.
                assert_contains(&build_example(&campus, "cleo", code), &["Instance: teachers"]);
                assert!(executed() > for_ada);
                let refusal = error_of(&mut campus.shell("eve", &format!("headroom login {LOGIN_NODE}")));
                assert_contains(&refusal, &["none of the groups", "students, teachers"]);
            }
            _ => panic!("the test does not know where to run a block marked {info:?}:\n{code}"),
        }
    }
    assert_contains(&printed, &["students/ada", "students/ben", "teachers", "logged in with MUNGE"]);
}

#[tokio::test]
#[ignore = "make bench-users runs it"]
async fn a_thousand_users_log_in_and_ask() {
    let names: Vec<_> = (0..1000).map(|number| format!("student{number}")).collect();
    let users: Vec<_> = names.iter().map(String::as_str).chain(["builds"]).collect();
    let Some(campus) = Campus::start(&users, false) else { return };
    campus.set_groups(&[("students", &names.join(","))]);
    let (_server, url) = campus.server(
        "builds",
        "[groups.students]\nroles = 'execute'\ninstances = 'students/$USER'\nquota = '1G'\n\
         [instances.'students/*']\nshare-results = 'students'",
    );
    let login = format!("headroom login {url}");
    campus.run("builds", &format!("{login}; headroom token create node --role worker --output node.token"));
    let worker = format!("exec headroom worker --server {url} --token-file node.token --memory 1G");
    let _worker = Process::start(&mut campus.shell("builds", &worker), campus.path("worker.log"));
    std::thread::scope(|scope| {
        for part in names.chunks(250) {
            let (campus, login) = (&campus, &login);
            scope.spawn(move || {
                for user in part {
                    campus.run(user, &format!("{login}; headroom run echo $USER"));
                }
            });
        }
    });
    let usage = campus.run("builds", "headroom usage --csv");
    assert_eq!(usage.lines().filter(|line| line.contains(",default,")).count(), names.len(), "{usage}");

    for user in ["student500", "builds"] {
        for command in [&login, "headroom status", "headroom usage"] {
            let time = |_| {
                if command == login {
                    campus.run(user, "headroom logout");
                }
                let start = Instant::now();
                campus.run(user, command);
                start.elapsed()
            };
            let mut times: Vec<_> = (0..9).map(time).collect();
            times.sort();
            println!("{user}: {command}: median {:.0?}, longest {:.0?}", times[4], times[8]);
        }
    }
}
