//! Tests a server that restarts while actions run.

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn a_run_survives_restarts_and_clients_that_wait_or_execute_again_join_it() {
    let mut farm = Farm::with_auth("server --allow-unsandboxed", "");
    let _worker =
        farm.worker("steady", &format!("--token-file {}", farm.token("nodes --role worker").display())).await;
    let job = Job::sh("mark runs; gate go; cp in out").file("in", "x").outputs(&["out"]);
    let name = farm.client().await.of("lab").start(&job).await.latest.name;
    farm.wait_for_marks("runs", 1).await;
    for signal in [Signal::KILL, Signal::TERM, Signal::KILL] {
        farm.restart(signal);
    }
    let client = farm.client().await.of("lab");
    let (waiting, again) = (client.wait(&name).await.unwrap(), client.start(&job).await);
    assert_eq!(again.latest.name, name);
    farm.open_gate("go");
    assert_eq!(waiting.succeed().await.output_files, again.succeed().await.output_files);
    assert_eq!(farm.marks("runs").len(), 1);
    assert_contains(&output_of(&mut farm.command("history --instance lab")), &["out"]);

    farm.restart(Signal::KILL);
    let client = farm.client().await.of("lab");
    assert_refused(client.wait(&name).await, Code::NotFound, "execute the action again");
    assert!(client.run(&job).await.cached_result);
}

#[tokio::test]
async fn a_run_that_ends_while_the_server_is_down_is_reported_even_if_it_failed() {
    let mut farm = Farm::server("");
    let _worker = farm.worker("steady", "").await;
    let job = Job::sh("mark pid $$; gate go; echo made; exit 3").with(|job| job.action.do_not_cache = true);
    let name = farm.client().await.start(&job).await.latest.name;
    let pid = farm.wait_for_marks("pid", 1).await.remove(0);
    farm.server.end(Signal::KILL);
    farm.open_gate("go");
    until("the command ends", async || !is_alive(&pid)).await;
    farm.restart(Signal::KILL);
    let client = farm.client().await;
    let result = client.wait(&name).await.unwrap().finish().await.result.unwrap();
    assert_eq!((result.exit_code, client.text(result.stdout_digest.as_ref()).await.as_str()), (3, "made\n"));
    assert_eq!(farm.marks("pid").len(), 1);
}

#[tokio::test]
async fn a_run_whose_worker_died_too_starts_again_elsewhere() {
    let mut farm = Farm::server("[scheduler]\nworker-timeout = '3s'");
    let mut first = farm.worker("first", "").await;
    let job = Job::sh("mark runs; [ $(wc -l <$T/runs) = 2 ] || gate never; cat in").file("in", "x");
    let name = farm.client().await.start(&job).await.latest.name;
    farm.wait_for_marks("runs", 1).await;
    farm.server.end(Signal::KILL);
    first.end(Signal::KILL);
    farm.restart(Signal::KILL);
    let _second = farm.worker("second", "").await;
    let response = farm.client().await.wait(&name).await.unwrap().finish().await;
    assert_contains(&response.message, &["did not return"]);
    assert_eq!(response.result.unwrap().exit_code, 0);
}

#[tokio::test]
async fn headroom_run_survives_a_restart() {
    let mut farm = Farm::server("");
    let _worker = farm.worker("steady", "").await;
    let script = format!(
        "cd '{}'; touch began; until [ -e go ]; do sleep 0.05; done; echo made",
        farm.path("").display()
    );
    let mut run = farm.command("run -- sh -c");
    let run = tokio::task::spawn_blocking(move || output_of(run.arg(script)));
    until("it runs", async || farm.path("began").exists()).await;
    farm.restart(Signal::KILL);
    farm.open_gate("go");
    assert_eq!(run.await.unwrap(), "made");
}
