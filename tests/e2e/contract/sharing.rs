//! Tests the results that instances share, and who never gets them.

use headroom_proto::v1;

use super::BACK_END;
use crate::harness::*;

const CONFIG: &str = r#"
[instances."class/*"]
share-results = "Class"
[instances."class/small"]
quota = "20M"
[instances."class/apart*"]
share-results = false
[instances."lab/*"]
share-results = "lab"
"#;

/// Returns a farm with one worker, and a client of each of `instances`.
async fn farm<const N: usize>(instances: [&str; N]) -> (Farm, [Client; N]) {
    let mut farm = BACK_END.server(CONFIG);
    let worker = farm.worker("local", "--slots 4 --memory 4G").await;
    farm.other_processes.insert(0, worker);
    let client = farm.client().await;
    (farm, instances.map(|instance| client.of(instance)))
}

/// An action whose outputs are a large file and a directory, and that prints its secret input.
fn job(script: &str) -> Job {
    let script = format!(
        "mark runs; {script}; cat deep/secret; cat large large >out; mkdir -p dir/sub; cat deep/secret deep/secret >dir/sub/file"
    );
    Job::sh(&script)
        .file("deep/secret", "the answer")
        .file("large", blob(1, 2 << 20).1)
        .outputs(&["out", "dir"])
}

fn output_digest(result: &reapi::ActionResult) -> Digest {
    DigestFunction::Sha256.parse(result.output_files[0].digest.as_ref(), "output").unwrap()
}

async fn used_mib(client: &Client) -> Vec<(String, u64)> {
    let stats = client.admin().get_cache_stats(v1::GetCacheStatsRequest {}).await.unwrap().into_inner();
    let mut sizes: Vec<_> =
        stats.instances.into_iter().map(|instance| (instance.name, instance.used_bytes >> 20)).collect();
    sizes.sort();
    sizes
}

#[tokio::test]
async fn a_result_is_made_once_and_stored_once_and_feeds_the_next_action() {
    let (farm, [ada, bob]) = farm(["class/ada", "class/bob"]).await;
    let first = ada.succeed(&job("true")).await;
    let second = bob.run(&job("true")).await;
    assert!(second.cached_result && farm.marks("runs").len() == 1);
    assert_eq!(second.result.as_ref().map(stdout).unwrap(), "the answer");
    for client in [&ada, &bob] {
        assert_eq!(client.get(first.output_files[0].digest.as_ref()).await.len(), 4 << 20);
        assert_eq!(
            client.get(Some(&client.function.digest(b"the answerthe answer").to_wire())).await.len(),
            20
        );
        client.result(job("true").blobs(client.function).0).await.unwrap();
    }
    // The two halves of the output have most of their chunks in common.
    let expected = [("actionResults/class", 2), ("class/ada", 2), ("class/bob", 2)]
        .map(|(name, mib)| (name.into(), mib));
    assert_eq!(used_mib(&bob).await, expected);

    // Bob does not upload the shared output when it is an input.
    let next = Job::sh("wc -c <in").file("in", blob(1, 2 << 20).1.repeat(2));
    let (action, mut blobs) = next.blobs(bob.function);
    blobs.retain(|(digest, _)| *digest != output_digest(&first));
    bob.cas().write(blobs).await.unwrap();
    assert_eq!(stdout(&bob.execute(bob.request(&next, action)).await.unwrap().succeed().await), "4194304");

    let hash = job("true").blobs(bob.function).0;
    assert_contains(
        &error_of(&mut farm.command(&format!("cache delete {hash} --instance class/eve"))),
        &["has no cached"],
    );
    output_of(&mut farm.command(&format!("cache delete {hash} --instance class/bob")));
    assert!(!bob.run(&job("true")).await.cached_result);
    assert_contains(&output_of(&mut farm.command("cache stats")), &["(shared: class)"]);
    assert_eq!(http::get(&farm, "/advice").code, 200);
    output_of(&mut farm.command("cache delete --shared class"));
    assert!(!ada.run(&job("true")).await.cached_result);
}

#[tokio::test]
async fn a_caller_who_lacks_any_input_learns_nothing() {
    let (farm, [ada, eve]) = farm(["class/ada", "class/eve"]).await;
    let (done, running) = (job("true"), job("gate go"));
    let output = output_digest(&ada.succeed(&done).await);
    let _run = ada.start(&running).await;
    farm.wait_for_marks("runs", 2).await;
    for (case, job) in [done, running].iter().enumerate() {
        let (action, blobs) = job.blobs(eve.function);
        for (index, (lacking, _)) in blobs.iter().enumerate().filter(|(_, (digest, _))| !digest.is_empty()) {
            let eve = eve.of(&format!("class/eve-{case}-{index}"));
            eve.cas()
                .write(blobs.iter().filter(|(digest, _)| digest != lacking).cloned().collect())
                .await
                .unwrap();
            assert_refused(eve.execute(eve.request(job, action)).await, Code::FailedPrecondition, "");
            assert_refused(eve.result(action).await, Code::NotFound, "");
            assert!(
                !eve.has(output).await && !eve.has(*lacking).await && eve.cas().read(output).await.is_err()
            );
        }
    }
    assert_eq!(http::get(&farm, &format!("/class/eve/cas/{}", output.short(64))).code, 404);

    // A result that names the output does not bring it within reach, and no client can name the group's instance.
    let file = reapi::OutputFile { path: "out".into(), digest: Some(output.to_wire()), ..Default::default() };
    eve.put_result(blob(9, 9).0, reapi::ActionResult { output_files: vec![file], ..Default::default() })
        .await
        .unwrap();
    assert_refused(eve.result(blob(9, 9).0).await, Code::NotFound, "");
    assert_refused(eve.of("actionResults/class").result(output).await, Code::InvalidArgument, "reserved");
}

#[tokio::test]
async fn nothing_is_shared_outside_the_group_or_from_an_upload() {
    let (farm, [ada, bob, outsiders @ ..]) =
        farm(["class/ada", "class/bob", "class/apart", "lab/eve", "classy", ""]).await;
    let output = output_digest(&ada.succeed(&job("true")).await);
    for outsider in outsiders {
        assert!(
            !outsider.has(output).await && !outsider.run(&job("true")).await.cached_result,
            "{}",
            outsider.instance
        );
    }
    assert_eq!(farm.marks("runs").len(), 5);

    let honest = Job::sh("echo honest");
    ada.upload(&honest).await;
    let forged = reapi::ActionResult { stdout_raw: b"forged".into(), ..Default::default() };
    ada.put_result(honest.blobs(ada.function).0, forged).await.unwrap();
    assert_eq!(stdout(&ada.succeed(&honest).await), "forged");
    assert_eq!(stdout(&bob.succeed(&honest).await), "honest");

    let uncached = Job::sh("mark uncached").with(|job| job.action.do_not_cache = true);
    tokio::join!(ada.succeed(&uncached), bob.succeed(&uncached));
    assert_eq!(farm.marks("uncached").len(), 2);
}

#[tokio::test]
async fn instances_join_each_others_running_actions() {
    let (farm, [ada, bob, cy, eve]) = farm(["class/ada", "class/bob", "class/cy", "lab/eve"]).await;
    let (passing, failing) = (job("gate go"), Job::sh("mark failing; gate go; echo broken; exit 3"));
    let (first, first_failing) = (ada.start(&passing).await, ada.start(&failing).await);
    farm.wait_for_marks("runs", 1).await;
    let runs = [bob.start(&passing).await, cy.start(&passing).await, eve.start(&passing).await];
    let second_failing = bob.start(&failing).await;
    assert!(runs[0].latest.name.starts_with("class/bob/operations/"));
    assert_eq!(bob.status().await.actions.unwrap().merged, 3);
    drop(first);
    farm.open_gate("go");
    for (run, client) in runs.into_iter().zip([&bob, &cy, &eve]) {
        assert!(client.has(output_digest(&run.succeed().await)).await);
    }
    for run in [first_failing, second_failing] {
        let result = run.finish().await.result.unwrap();
        assert_eq!((result.exit_code, stdout(&result)), (3, "broken".into()));
    }
    assert_eq!((farm.marks("runs").len(), farm.marks("failing").len()), (2, 1));

    // A run goes on for the instances that have joined it, and each can explain and cancel its own action.
    let cancelled = Job::compile("slow.cc", "mark slow; gate again").outputs(&[]);
    let runs = [ada.start(&cancelled).await, bob.start(&cancelled).await, cy.start(&cancelled).await];
    farm.wait_for_marks("slow", 1).await;
    let as_student = |name: &str, command: &str| {
        output_of(&mut farm.command(&format!("{command} slow.cc --instance class/{name}")))
    };
    assert_contains(&as_student("ada", "cancel"), &["cancelled 0 actions, and left 1"]);
    assert_contains(&as_student("bob", "explain"), &["waits for the same action of another instance"]);
    assert_contains(&as_student("bob", "cancel"), &["cancelled 1 action"]);
    farm.open_gate("again");
    let responses = futures::future::join_all(runs.map(Run::finish)).await;
    assert_eq!(
        responses.iter().map(|response| failure(response).0).collect::<Vec<_>>(),
        [Code::Ok, Code::FailedPrecondition, Code::Ok]
    );
    assert_eq!(farm.marks("slow").len(), 1);
}

#[tokio::test]
async fn an_output_stays_readable_if_one_instance_has_it_whole_and_another_as_chunks() {
    let (_farm, clients) = farm(["class/ada", "class/small"]).await;
    let (digest, data) = blob(1, 6 << 20);
    for client in &clients {
        let copy = Job::sh("cp in out").arguments(&[&client.instance]).file("in", &data).outputs(&["out"]);
        // The input comes whole, and is too large for the smaller instance to cut.
        assert_eq!(output_digest(&client.succeed(&copy).await), digest);
    }
    for client in &clients {
        assert!(client.cas().read(digest).await.unwrap() == data);
    }
}
