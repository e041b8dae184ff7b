//! Tests that workers move few bytes: they keep and share their inputs, send only new chunks, and get the actions whose
//! inputs they have.

use std::{fs, os::unix::fs::MetadataExt};

use rustix::process::Signal;

use crate::harness::{proxy::Proxy, *};

const MIB: usize = 1 << 20;
/// Leases, heartbeats and directories stay well below this in each test.
const CHATTER: ByteSize = ByteSize::kib(200);

/// Starts a worker that reaches the server through `link`.
async fn worker_behind(link: &Proxy, farm: &Farm, name: &str, flags: &str) -> Process {
    farm.worker(name, &format!("--server {} {flags}", link.url)).await
}

fn received(link: &Proxy) -> ByteSize {
    link.take_traffic()[1]
}

/// Returns an action that reads a large program and 30 headers.
fn reader(name: &str) -> Job {
    let job = Job::sh("cat clang include/* | cksum").arguments(&[name]).program("clang", blob(0, 6 * MIB).1);
    (1..=30).fold(job, |job, seed| job.file(&format!("include/{seed}.h"), blob(seed, 50_000).1))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_worker_fetches_only_what_is_damaged_and_a_neighbour_nothing() {
    let farm = Farm::server("");
    let (client, link) = (farm.client().await, Proxy::to(&farm.url).await);
    let flags = format!("--sandbox auto --cache-dir {}", farm.path("cache").display());
    let mut worker = worker_behind(&link, &farm, "first", &flags).await;
    let expected = stdout(&client.succeed(&reader("cold")).await);
    assert!(received(&link) > ByteSize::mib(7));

    for (name, signal) in [("stopped", Signal::TERM), ("killed", Signal::KILL)] {
        worker.end(signal);
        worker = worker_behind(&link, &farm, "first", &flags).await;
        assert_eq!(stdout(&client.succeed(&reader(name)).await), expected);
        assert!(received(&link) < CHATTER, "{name}");
    }

    let _busy = client.start(&Job::sh("sleep 600")).await;
    until("it is busy", async || farm.status().await.workers[0].slots_used == 1).await;
    let mut neighbour = worker_behind(&link, &farm, "second", &flags).await;
    assert_eq!(stdout(&client.succeed(&reader("beside")).await), expected);
    assert!(received(&link) < CHATTER);

    // A power loss leaves files with the right size and date, and other bytes.
    neighbour.end(Signal::KILL);
    let headers =
        files_under(&farm.path("cache")).into_iter().filter(|file| file.metadata().unwrap().len() == 50_000);
    for header in headers {
        let date = header.metadata().unwrap().modified().unwrap();
        fs::write(&header, vec![0; 50_000]).unwrap();
        fs::File::open(&header).unwrap().set_modified(date).unwrap();
    }
    let _neighbour = worker_behind(&link, &farm, "second", &flags).await;
    assert_eq!(stdout(&client.succeed(&reader("damaged")).await), expected);
    assert!((1_500_000..1_500_000 + CHATTER.0).contains(&received(&link).0));
}

#[tokio::test]
async fn kept_inputs_are_bounded_optional_and_hidden_from_actions() {
    let farm = Farm::server("");
    let (client, cache) = (farm.client().await, farm.path("node/headroom-inputs"));
    let kept = || files_under(&cache).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>();
    let mut worker =
        farm.worker("node", &format!("--sandbox auto --expose {}", farm.path("").display())).await;
    client.succeed(&reader("first")).await;
    let look = format!(
        "test -e {} && ! ls {}/*/*",
        farm.path("farm.toml").with_file_name("").display(),
        cache.display()
    );
    client.succeed(&Job::sh(&look)).await;
    let flags = format!(
        "--sandbox auto --pool other --keep-inputs=false --expose {} --cache-dir {}",
        farm.path("").display(),
        farm.path("node").display()
    );
    let mut neighbour = farm.worker("neighbour", &flags).await;
    client.succeed(&Job::sh(&look).property("pool", "other")).await;
    neighbour.end(Signal::TERM);

    // A cleaner deletes the cache, and the worker makes it again as it was.
    fs::remove_dir_all(&cache).unwrap();
    client.succeed(&Job::sh("true").file("new", blob(99, 8 * MIB).1)).await;
    assert_eq!(cache.metadata().unwrap().mode() & 0o777, 0o700);
    assert!(fs::File::open(cache.join("1/lock")).unwrap().try_lock().is_err());
    worker.end(Signal::TERM);
    assert!(kept() > 7 << 20);
    farm.worker("node", "--cache-size 1M").await.end(Signal::TERM);
    assert!(kept() <= 1 << 20);

    let mut worker = farm.worker("node", "--keep-inputs=false").await;
    client.succeed(&reader("second")).await;
    worker.end(Signal::TERM);
    assert!(kept() == 0 && !farm.path("node/headroom-work").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_changed_chunks_of_an_input_and_an_output_cross_the_network() {
    let farm = Farm::server("");
    let (client, link) = (farm.client().await, Proxy::to(&farm.url).await);
    let (_worker, library) = (worker_behind(&link, &farm, "node", "").await, blob(1, 16 * MIB).1);
    for (first_line, is_first) in [("one", true), ("another", false)] {
        let input = [first_line.as_bytes(), &library].concat();
        let result =
            client.succeed(&Job::sh(r"tr '\0' x <in >out").file("in", &input).outputs(&["out"])).await;
        let expected: Vec<_> = input.iter().map(|&byte| if byte == 0 { b'x' } else { byte }).collect();
        assert!(client.get(result.output_files[0].digest.as_ref()).await == expected);
        let traffic = link.take_traffic();
        assert!(
            traffic.iter().all(|bytes| if is_first { bytes.0 > 16 << 20 } else { bytes.0 < 3 << 20 }),
            "{traffic:?}"
        );
        // Other instances' files are nearer in size to the second input.
        for (seed, name) in [(2, "b"), (3, "c")].into_iter().filter(|_| is_first) {
            let job = Job::sh("true").file("in", blob(seed, library.len() + "another".len()).1);
            farm.client().await.of(name).succeed(&job).await;
        }
        link.take_traffic();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_action_goes_to_the_worker_with_its_inputs_or_has_them_fetched_while_it_waits() {
    let farm = Farm::server("");
    let (client, link) = (farm.client().await, Proxy::to(&farm.url).await);
    let mut warm = worker_behind(&link, &farm, "warm", "").await;
    let with_tool = |name: &str| Job::sh("true").arguments(&[name]).file("tool", blob(1, 17 * MIB).1);
    let holder = client.start(&Job::sh("mark holding; gate go")).await;
    farm.wait_for_marks("holding", 1).await;
    let (waiting, mut fetched) = (client.start(&with_tool("waits")).await, ByteSize::ZERO);
    until("the tool has come", async || {
        fetched = fetched + received(&link);
        fetched > ByteSize::mib(17)
    })
    .await;
    farm.open_gate("go");
    holder.succeed().await;
    waiting.succeed().await;

    // The cold worker is a little smaller, and would be chosen otherwise. A restarted worker says what it has.
    warm.end(Signal::TERM);
    let (_cold, _warm) =
        (farm.worker("cold", "--memory 1000M").await, worker_behind(&link, &farm, "warm", "").await);
    let worker_of = async |job: Job| client.succeed(&job).await.execution_metadata.unwrap().worker;
    assert_eq!([worker_of(Job::sh("true")).await, worker_of(with_tool("placed")).await], ["cold", "warm"]);
    assert!(received(&link) < CHATTER);
}
