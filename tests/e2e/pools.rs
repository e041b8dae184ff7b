//! Which pool an action runs in, and what the user is told when there is none.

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
        (&[("ISA", "power-isa-le"), ("ISA", "x86-64")], "pool \"power9\" has arch=ppc64le"),
        (&[("container-image", "docker://other")], "list it under `images`"),
        (&[("Pool", "powr9")], "Did you mean \"power9\"?"),
        (&[("memory", "2G")], "the largest worker in pool \"default\" has 1 GiB"),
    ] {
        let status = client.try_start(&asking(pairs)).await.unwrap_err();
        assert_eq!((status.code(), status.details()), (Code::FailedPrecondition, &[][..]));
        assert_says(status.message(), &[phrase]);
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
    assert_says(failure(&response).1, &["waited 1s for a worker in pool \"batch\"", "--pool batch"]);
}

#[tokio::test]
async fn a_worker_that_does_not_belong_is_refused() {
    let farm = Farm::server("[pools.cuda]\nfacts = { cuda = '12.4' }");
    let _first = farm.worker("first", "--fact arch=x86_64").await;
    for (name, flags, phrase) in [
        ("a", "--fact arch=ppc", "has arch=x86_64, but worker a has arch=ppc64le"),
        ("b", "--pool cuda", "has no fact \"cuda\""),
    ] {
        let mut worker = farm.start_worker(headroom(), name, flags);
        assert_eq!(worker.exit().await.code(), Some(1));
        assert_says(&worker.log(), &["refused this worker", phrase]);
    }
}
