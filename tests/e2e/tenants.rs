//! Instances and users who share a farm.

use crate::harness::*;

#[tokio::test]
async fn knowing_anothers_digests_and_names_gives_a_tenant_nothing() {
    let farm = Farm::guarded("up --allow-unsandboxed --slots 2", "");
    let ada = farm.client_with(&farm.token("ada --role execute --instance a")).await.of("a");
    let token = farm.token("bob --role execute,write --instance b");
    let bob = farm.client_with(&token).await.of("b");
    let job = Job::sh("cp secret hidden.o").file("secret", "plans").outputs(&["hidden.o"]);
    let output = ada.succeed(&job).await.output_files.remove(0);
    let running = ada.start(&Job::sh("mark runs; gate go").outputs(&["hidden2.o"])).await;
    farm.marked("runs", 1).await;

    let ((action, blobs), plans) = (job.blobs(bob.function), bob.function.digest(b"plans"));
    assert!(!bob.has(plans).await);
    assert_refused(bob.result(action).await, Code::NotFound, "no cached result");
    assert_refused(bob.wait(&running.latest.name).await, Code::PermissionDenied, "limited to \"b\"");
    assert_refused(
        bob.wait(&running.latest.name.replacen("a/", "b/", 1)).await,
        Code::NotFound,
        "no operation",
    );
    // The worker has the file, and a result of his own can name it.
    bob.cas().write(blobs.into_iter().filter(|(digest, _)| *digest != plans).collect()).await.unwrap();
    assert_refused(bob.execute(bob.request(&job, action)).await, Code::FailedPrecondition, "lacks 1");
    bob.put_result(action, reapi::ActionResult { output_files: vec![output], ..Default::default() })
        .await
        .unwrap();
    assert_refused(bob.result(action).await, Code::NotFound, "no cached result");
    for arguments in ["status", "history", "cache stats"] {
        let shown = json_of(farm.command(arguments).args(["--instance", "b", "--token-file"]).arg(&token))
            .to_string();
        assert!(!["hidden", "\"ada\"", "\"a\""].iter().any(|word| shown.contains(word)), "{shown}");
    }
}

#[tokio::test]
async fn a_newcomer_goes_next_and_a_full_queue_refuses_only_its_user() {
    let farm =
        Farm::guarded("up --allow-unsandboxed --slots 1", "[users.Early]\nweight = 5\nmax-queued = 40");
    let early = farm.client_with(&farm.token("early --role execute")).await;
    let late = farm.client_with(&farm.token("late --role execute")).await;
    let mut runs = Vec::new();
    for number in 0..=40 {
        runs.push(early.start(&Job::sh(&format!("mark order early; gate go # {number}"))).await);
    }
    assert_refused(
        early.try_start(&Job::sh("true")).await,
        Code::ResourceExhausted,
        "\"early\" has 40 actions queued",
    );
    let newcomer = late.start(&Job::sh("mark order late")).await;
    let users: Vec<_> =
        farm.status().await.users.into_iter().map(|user| (user.weight, user.queued, user.running)).collect();
    assert_eq!(users, [(5, 40, 1), (1, 1, 0)]);
    farm.open("go");
    newcomer.succeed().await;
    assert_eq!(farm.marks("order")[..2], ["early", "late"]);
}
