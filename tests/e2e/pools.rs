//! Tests which pool an action runs in, and what the user is told when no pool suits it.

use rustix::process::Signal;

use crate::harness::*;

async fn worker_of(client: &Client, job: Job) -> String {
    client.succeed(&job).await.execution_metadata.unwrap().worker
}

#[tokio::test]
async fn exec_properties_choose_one_pool() {
    let farm = Farm::server("[pools.gpu-pool]\nimages = ['docker://gcr.io/tensorflow-sigs/build@*']");
    let _workers = [
        farm.worker("plain", "--fact arch=x86_64").await,
        farm.worker("gpu", "--pool GPU-pool --fact arch=x86_64 --fact dockerRuntime=nvidia").await,
        farm.worker("power", "--pool power9 --fact arch=ppc64le --fact isa=vsx").await,
    ];
    let client = farm.client().await;
    let asking = |pairs: &[(&str, &str)]| {
        pairs.iter().fold(Job::sh("true"), |job, (name, value)| job.property(name, value))
    };
    for (pairs, expected) in [
        (&[][..], "plain"),
        (&[("OSFamily", "Linux"), ("dockerNetwork", "off"), ("mem", "100m")], "plain"),
        (&[("Pool", "gpu-pool"), ("dockerRuntime", "nvidia")], "gpu"),
        (&[("container-image", "docker://gcr.io/tensorflow-sigs/build@sha256:ab")], "gpu"),
        (&[("ISA", "power-isa-le"), ("ISA", "vsx")], "power"),
    ] {
        assert_eq!(worker_of(&client, asking(pairs)).await, expected, "{pairs:?}");
    }

    // Buck2 sets only the command's platform. Where both are set, the action's wins.
    let power = asking(&[("Pool", "power9")]).action.platform;
    assert_eq!(
        worker_of(&client, asking(&[]).with(|job| job.command.platform.clone_from(&power))).await,
        "power"
    );
    assert_eq!(
        worker_of(&client, asking(&[("Pool", "default")]).with(|job| job.command.platform = power)).await,
        "plain"
    );

    for (pairs, phrase) in [
        (&[("OSFamily", "Windows")][..], "asks for os=windows, which no pool has"),
        (&[("glibc", "<2")], "pool \"default\" has arch=x86_64, glibc=2."),
        (&[("glibcc", "2.17")], "Did you mean \"glibc\"?"),
        (&[("ISA", "power-isa-le"), ("ISA", "x86-64")], "pool \"power9\" has arch=ppc64le"),
        (&[("container-image", "docker://other")], "list it under `images`"),
        (&[("Pool", "powr9")], "Did you mean \"power9\"?"),
        (&[("memory", "2G")], "the largest worker in pool \"default\" has 1 GiB"),
    ] {
        let status = client.try_start(&asking(pairs)).await.unwrap_err();
        assert_eq!((status.code(), status.details()), (Code::FailedPrecondition, &[][..]));
        assert_contains(status.message(), &[phrase]);
    }
}

#[tokio::test]
async fn a_known_pool_with_no_worker_waits_a_bounded_time() {
    let mut farm = Farm::server("[scheduler]\npool-wait = '1s'");
    drop(farm.worker("gone", "--pool batch").await);
    until("the worker has left", async || farm.status().await.workers.is_empty()).await;
    farm.restart(Signal::TERM);
    let response = farm.client().await.run(&Job::sh("true").property("Pool", "batch")).await;
    assert_eq!(failure(&response).0, Code::FailedPrecondition);
    assert_contains(failure(&response).1, &["waited 1s for a worker in pool \"batch\"", "--pool batch"]);
}

#[tokio::test]
async fn a_worker_whose_facts_differ_from_its_pools_is_refused() {
    let farm = Farm::server("[pools.cuda]\nfacts = { cuda = '12.4' }");
    let _first = farm.worker("first", "--fact arch=x86_64").await;
    for (name, flags, phrase) in [
        ("a", "--fact arch=ppc", "differs from pool \"default\": arch is ppc64le, not x86_64"),
        ("b", "--pool cuda --fact cuda=", "has no fact \"cuda\""),
    ] {
        let mut worker = farm.start_worker(headroom(), name, flags);
        assert_eq!(worker.exit().await.code(), Some(1));
        assert_contains(&worker.log(), &["refused this worker", phrase]);
    }
}

#[tokio::test]
async fn accepting_a_new_fingerprint_invalidates_the_pools_results_and_disconnects_its_workers() {
    let mut farm = Farm::server("");
    let mut old = farm.worker("old", "--fact gcc=8.3 --env LICENCE=secret").await;
    let (client, job) = (farm.client().await, Job::sh("echo built"));
    let (action, uploaded) = (job.blobs(client.function).0, blob(1, 10).0);
    client.succeed(&job).await;
    client.put_result(uploaded, reapi::ActionResult::default()).await.unwrap();
    let before = json_of(&mut farm.command("pool"))[0]["fingerprint"].as_str().unwrap().to_owned();
    assert!(!output_of(&mut farm.command("pool show default")).contains("secret"));
    assert_contains(&error_of(&mut farm.command("pool accept default")), &["has refused no worker"]);
    assert_contains(&error_of(&mut farm.command("pool show defualt")), &["Did you mean \"default\"?"]);

    let mut refused = farm.start_worker(headroom(), "new", "--fact gcc=12.1");
    assert_eq!(refused.exit().await.code(), Some(1));
    let log = refused.log();
    assert_contains(&log, &["gcc is 12.1, not 8.3", "--env LICENCE is absent, not #"]);
    assert!(client.result(action).await.is_ok());
    let command = log.split("`headroom ").nth(1).unwrap().split('`').next().unwrap();
    assert_contains(
        &output_of(&mut farm.command(command)),
        &["gcc is 12.1, not 8.3", "1 workers were dismissed"],
    );
    assert_eq!(old.exit().await.code(), Some(1));
    assert_contains(&old.log(), &["gcc is 8.3, not 12.1"]);

    farm.restart(Signal::KILL);
    let client = farm.client().await;
    assert_eq!(client.result(action).await.unwrap_err().code(), Code::NotFound);
    assert!(client.result(uploaded).await.is_ok());
    let mut new = farm.worker("new", "--fact gcc=12.1").await;
    assert_eq!(worker_of(&client, job.clone()).await, "new");
    assert!(client.run(&job).await.cached_result);
    let stale = job.property("pool-fingerprint", &format!("default:{before}"));
    assert_refused(client.try_start(&stale).await, Code::FailedPrecondition, "Run `headroom init` again");

    assert_contains(&error_of(&mut farm.command("pool forget default")), &["has workers"]);
    new.end(Signal::TERM);
    output_of(&mut farm.command("pool forget default"));
    let _other = farm.worker("other", "--fact gcc=4.8").await;
    assert!(client.result(action).await.is_err());
}

#[tokio::test]
async fn up_accepts_a_change_to_its_own_workers_fingerprint() {
    let mut farm = Farm::up("");
    let job = Job::sh("echo $ADDED");
    assert_eq!(stdout(&farm.client().await.succeed(&job).await), "");
    farm.restart(Signal::TERM);
    assert!(farm.client().await.run(&job).await.cached_result);
    let config = std::fs::read_to_string(farm.path("farm.toml")).unwrap();
    std::fs::write(farm.path("farm.toml"), config + "ADDED = 'yes'").unwrap();
    farm.restart(Signal::TERM);
    assert_eq!(stdout(&farm.client().await.succeed(&job).await), "yes");
}

#[tokio::test]
async fn a_result_is_a_miss_once_its_action_belongs_in_another_pool() {
    let farm = Farm::server("");
    let (client, job) = (farm.client().await, Job::sh("true").property("OSFamily", "linux"));
    let _power = farm.worker("power", "--pool power9 --fact arch=ppc64le").await;
    assert_eq!(worker_of(&client, job.clone()).await, "power");
    let _plain = farm.worker("plain", "").await;
    assert_eq!(worker_of(&client, job).await, "plain");
}

#[tokio::test]
async fn workers_that_share_a_name_both_count() {
    let farm = Farm::server("");
    let _large = farm.worker("host", "--memory 2G --fact disk=fast").await;
    let _small = farm.start_worker(headroom(), "second", "--name host --memory 256M");
    until("both have joined", async || farm.status().await.workers.len() == 2).await;
    farm.client().await.succeed(&Job::sh("true").property("disk", "fast").property("memory", "1G")).await;
}

#[tokio::test]
async fn an_action_waits_for_a_worker_of_a_pool_whose_declared_facts_match() {
    let farm = Farm::server("[pools.cuda]\nfacts = { cuda = '12.4' }");
    let (_plain, client) = (farm.worker("plain", "--fact cuda=").await, farm.client().await);
    let too_new = client.try_start(&Job::sh("true").property("cuda", ">=13")).await;
    assert_refused(too_new, Code::FailedPrecondition, "cuda=12.4");
    let run = client.start(&Job::sh("true").property("cuda", ">=11.8").property("cuda-libs", "cufft")).await;
    let _late = farm.worker("late", "--pool cuda --fact cuda=12.4.131 --fact cuda-libs=cublas,cufft").await;
    assert_eq!(run.succeed().await.execution_metadata.unwrap().worker, "late");
}
