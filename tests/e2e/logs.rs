//! Tests `headroom logs`, an action's live output on its page, and `headroom reproduce`.

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    browser::Browser,
    *,
};

#[tokio::test]
async fn output_is_shown_as_it_comes_and_exactly_once() {
    let (mut farm, browser) = (Farm::server(""), Browser::start().await);
    let _worker = farm.worker("node1", "").await;
    let job =
        Job::compile("slow.cc", "echo '<b>first'; echo warned >&2; gate one; seq 50000; gate two; echo last");
    let name = farm.client().await.start(&job).await.latest.name;
    let printed = farm.path("printed");
    let mut follower =
        farm.command("logs -f slow.cc").stdout(fs::File::create(&printed).unwrap()).spawn().unwrap();
    let printed = || fs::read_to_string(&printed).unwrap();
    until("the first line comes", async || printed() == "<b>first\n").await;
    assert_eq!(output_of(&mut farm.command("logs slow.cc")), "<b>first");
    assert_contains(&error_of(&mut farm.command("logs slow.cc --instance other")), &["no action"]);
    browser.open(&format!("{}/action?id={}", farm.http(), name.rsplit('/').next().unwrap())).await;
    browser.shows(".log", "Standard error warned\nStandard output <b>first").await;

    farm.open_gate("one");
    browser.shows(".log", "49999 50000").await;
    browser.inspect("live-action").await;
    farm.restart(Signal::TERM);
    farm.open_gate("two");
    farm.client().await.wait(&name).await.unwrap().succeed().await;
    until("the command ends", async || follower.try_wait().unwrap().is_some()).await;
    let expected = format!("<b>first\n{}\nlast\n", output_of(Command::new("seq").arg("50000")));
    assert!(follower.wait().unwrap().success() && printed() == expected);
    assert!(output_of(&mut farm.command("logs slow.cc")) == expected.trim());
}

#[tokio::test]
async fn a_reproduced_action_gives_what_the_farm_gave() {
    let (farm, workspace) = (Farm::up(""), Workspace::of(DEFAULT_BAZEL, "example"));
    workspace.succeed(&farm, "build //:hello --remote_download_outputs=all").await;
    let reproduce = |what: &str, name: &str| {
        let mut command = farm.command(&format!("reproduce {what}"));
        command.arg(farm.path(name));
        command
    };
    output_of(&mut reproduce("greet.cc", "my compile"));
    output_of(&mut Command::new(farm.path("my compile/run.sh")));
    let object = "bazel-out/k8-fastbuild/bin/_objs/greet/greet.pic.o";
    assert!(
        fs::read(farm.path("my compile/root").join(object)).unwrap()
            == fs::read(workspace.path(object)).unwrap()
    );
    assert_contains(&error_of(&mut reproduce("greet.cc", "my compile")), &["is in use"]);

    let odd = "it's \"$(odd)\"\n";
    let job =
        Job::compile("odd.cc", r#"printf %s "$ODD$LEAKED$3"; ../tool; cat ../link; wc -c <../large; exit 3"#)
            .arguments(&[odd])
            .env("ODD", odd)
            .program("tool", "#!/bin/sh\necho tool")
            .link("link", "work/a b")
            .file("work/a b", "linked")
            .file("large", blob(1, 3 << 20).1)
            .with(|job| job.command.working_directory = "work".into());
    let result = farm.client().await.run(&job).await.result.unwrap();
    output_of(&mut reproduce("odd.cc", "odd"));
    let again = Command::new(farm.path("odd/run.sh")).env("LEAKED", "mine").output().unwrap();
    assert_eq!(
        (again.status.code(), String::from_utf8(again.stdout).unwrap().trim()),
        (Some(3), stdout(&result).as_str())
    );
    assert_contains(&stdout(&result), &[&format!("{odd}{odd}tool\nlinked3145728")]);
}
