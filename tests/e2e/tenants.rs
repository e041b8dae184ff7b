//! Tests the isolation and the fair shares of instances and users on one farm.

use crate::harness::*;

#[tokio::test]
async fn knowing_anothers_digests_and_names_gives_a_tenant_nothing() {
    let farm = Farm::with_auth("up --allow-unsandboxed --slots 2", "");
    let ada = farm.client_with(&farm.token("ada --role execute --instance a")).await.of("a");
    let token = farm.token("bob --role execute,write --instance b");
    let bob = farm.client_with(&token).await.of("b");
    let job = Job::sh("cp secret hidden.o").file("secret", "plans").outputs(&["hidden.o"]);
    let output = ada.succeed(&job).await.output_files.remove(0);
    let running = ada.start(&Job::sh("mark runs; gate go").outputs(&["hidden2.o"])).await;
    farm.wait_for_marks("runs", 1).await;

    let ((action, blobs), plans) = (job.blobs(bob.function), bob.function.digest(b"plans"));
    assert!(!bob.has(plans).await);
    assert_refused(bob.result(action).await, Code::NotFound, "no cached result");
    assert_refused(bob.wait(&running.latest.name).await, Code::PermissionDenied, "limited to \"b\"");
    assert_refused(
        bob.wait(&running.latest.name.replacen("a/", "b/", 1)).await,
        Code::NotFound,
        "no operation",
    );
    // The worker has Ada's file in its cache, and Bob can upload a result that names her output. Neither gives him
    // access.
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
async fn a_user_with_nothing_running_goes_next_and_a_full_queue_refuses_only_its_user() {
    let farm =
        Farm::with_auth("up --allow-unsandboxed --slots 1", "[users.Early]\nweight = 5\nmax-queued = 40");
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
    farm.open_gate("go");
    newcomer.succeed().await;
    assert_eq!(farm.marks("order")[..2], ["early", "late"]);
}

#[tokio::test]
async fn the_values_of_variables_are_for_their_owner_and_admins() {
    let farm = Farm::with_auth("server --allow-unsandboxed", "");
    let _worker = farm.worker("node", "--env LICENSE_KEY=/licence-secret --env PATH=/usr/bin:/bin").await;
    assert!(!farm.start_worker(headroom(), "odd", "--env LICENSE_KEY=/odd-secret").exit().await.success());
    let [ada, bob] = ["ada", "bob"].map(|user| farm.token(&format!("{user} --role execute")));
    let job = |value| Job::sh("touch out").outputs(&["out"]).env("GITHUB_TOKEN", value);
    let client = farm.client_with(&ada).await;
    client.succeed(&job("first-secret")).await;
    let run = client.start(&job("second-secret")).await;
    let name = run.latest.name.clone();
    run.succeed().await;
    let digest = job("second-secret").blobs(DigestFunction::Sha256).0.to_wire().hash;

    let seen_with = |token: &std::path::Path| {
        let output =
            |arguments: &str| output_of(farm.command(&format!("{arguments} --token-file")).arg(token));
        let mut page = http::curl(&farm, "GET", &format!("/action?id={}", name.rsplit('/').next().unwrap()));
        let page =
            http::send(page.args(["-H", &format!("Authorization: Bearer {}", read_token(token))]), None)
                .text();
        [
            output("explain out"),
            output("explain out --json"),
            output("pool show default"),
            output("pool --json"),
            page,
        ]
        .concat()
    };
    let of_actions = ["first-secret", "second-secret", &digest];
    assert_contains(
        &seen_with(farm.connect.token_file.as_ref().unwrap()),
        &[&of_actions[..], &["licence-secret", "odd-secret"]].concat(),
    );
    assert_contains(&seen_with(&ada), &of_actions);
    let seen = seen_with(&bob);
    assert_contains(
        &seen,
        &["GITHUB_TOKEN", "--env LICENSE_KEY differs", "PATH=/usr/bin:/bin", &digest[..12]],
    );
    assert!(!seen.contains("-secret") && !seen.contains(&digest[..13]), "{seen}");

    // Neither a search nor the operation gives the rest of the digest away.
    let wrong_guess = format!("{}{}", &digest[..12], if &digest[12..13] == "0" { "1" } else { "0" });
    output_of(farm.command(&format!("explain {wrong_guess} --token-file")).arg(&bob));
    let followed = farm.client_with(&bob).await.wait(&name).await.unwrap().latest.encode_to_vec();
    assert!(!String::from_utf8_lossy(&followed).contains(&digest));
}

#[tokio::test]
async fn no_estimate_shows_a_tenant_what_another_has_built() {
    for (config, is_shared) in [("", false), ("[history]\nshare-between-instances = true", true)] {
        let farm = Farm::with_auth("up --allow-unsandboxed", config);
        for instance in ["physics", "chemistry"] {
            farm.client().await.of(instance).succeed(&Job::compile("invention.cc", "true")).await;
        }
        let explained = output_of(&mut farm.command("explain invention.cc --instance chemistry"));
        assert_eq!(
            explained.contains("the default, since nothing like it has run"),
            !is_shared,
            "{explained}"
        );
    }
}
