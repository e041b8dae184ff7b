//! Tests real Bazel builds on a farm with injected faults, and on a store that is too small for its traffic.

use std::{
    collections::BTreeMap,
    fmt::Write,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    namespace::Namespace,
    proxy::{Link, Proxy},
    *,
};

const PARTS: usize = 8;
/// The most faults that one build suffers. Bazel's twenty retries are for the whole life of an action, and are never
/// refilled.
const FAULTS_PER_BUILD: usize = 8;

/// Creates the workspace. Each of its parts is a large file, a source that is generated from that file, and the
/// source's compile. All of them depend on the file `salt`. The large files together are an output and then an input that
/// moves as chunks.
fn workload() -> Workspace {
    let workspace = Workspace::of(DEFAULT_BAZEL, "example");
    let mut rules = String::new();
    for part in 0..PARTS {
        _ = write!(
            rules,
            r#"
genrule(name = "data{part}", srcs = ["salt"], outs = ["{part}.bin"],
        cmd = "[ -e $$T/local ] || sleep 1; seq -f \"%.0f {part} $$(cksum <$<)\" 50000 >$@")
genrule(name = "source{part}", srcs = ["{part}.bin"], outs = ["{part}.cc"],
        cmd = "[ -e $$T/local ] || sleep 0.5; echo \"const char *sum{part} = \\\"$$(cksum <$<)\\\";\" >$@")"#
        );
    }
    let list =
        |suffix: &str| (0..PARTS).map(|part| format!("\"{part}.{suffix}\"")).collect::<Vec<_>>().join(", ");
    _ = write!(
        rules,
        "\ncc_binary(name = \"sums\", srcs = [\"hello.cc\", {}], deps = [\":greet\"])",
        list("cc")
    );
    _ = write!(
        rules,
        "\ngenrule(name = \"whole\", srcs = [{}], outs = [\"whole.bin\"], cmd = \"cat $(SRCS) >$@\")\
         \ngenrule(name = \"joined\", srcs = [\"whole.bin\"], outs = [\"joined.bin\"], cmd = \"tail -n +2 $< >$@\")",
        list("bin")
    );
    workspace.append("BUILD", &rules);
    workspace
}

fn outputs(workspace: &Workspace) -> [Digest; 2] {
    ["bazel-bin/sums", "bazel-bin/joined.bin"]
        .map(|path| DigestFunction::Sha256.digest(&fs::read(workspace.path(path)).unwrap()))
}

/// Runs the same build on this host, with the same toolchain, and returns the digests of its outputs.
async fn built_locally(workspace: &Workspace, farm: &Farm) -> [Digest; 2] {
    workspace.run("clean");
    fs::create_dir_all(farm.path("quick/local")).unwrap();
    let local =
        format!("--remote_executor= --spawn_strategy=local --action_env=T={}", farm.path("quick").display());
    let build =
        Build::start(workspace.command(&format!("build :sums :joined --config=headroom {local}"))).await;
    build.success().all("local");
    let outputs = outputs(workspace);
    workspace.run("clean");
    outputs
}

/// A farm whose processes, connections and disks the test can make fail.
struct Chaos {
    /// The workers, each with its own proxy to the server.
    workers: Vec<(Process, Proxy)>,
    /// The proxy through which Bazel reaches the server.
    clients: Proxy,
    token: PathBuf,
    farm: Farm,
    /// The disks of the two workers, and then the server's.
    disks: [Namespace; 3],
}

impl Chaos {
    fn start_worker(&self, number: usize, link: &Proxy) -> Process {
        let (disk, work) = (&self.disks[number], self.farm.path(&format!("node{number}")));
        _ = std::os::unix::fs::symlink(disk.path("disk"), work);
        let flags = format!(
            "--sandbox auto --slots 2 --drain-timeout 1s --server {} --token-file {}",
            link.url,
            self.token.display()
        );
        self.farm.start_worker(disk.enter(&headroom()), &format!("node{number}"), &flags)
    }

    /// Injects one random fault for a while, undoes it, and returns its name.
    async fn inject_fault(&mut self, random: &mut Random) -> &'static str {
        let (number, kind) = (random.random_range(0..self.workers.len()), random.random_range(0..11));
        // A worker may be frozen or stalled for longer than the server's `worker-timeout`.
        let duration = Duration::from_millis(if [5, 8].contains(&kind) {
            random.random_range(100..4500)
        } else {
            random.random_range(50..1200)
        });
        let signal = if kind % 2 == 0 { Signal::KILL } else { Signal::TERM };
        let (worker, link) = &mut self.workers[number];
        match kind {
            0 | 1 => {
                self.farm.server.end(signal);
                sleep(duration).await;
                self.farm.restart(signal);
            }
            2 | 3 => {
                worker.signal(signal);
                worker.exit().await;
                self.workers[number].0 = self.start_worker(number, &self.workers[number].1);
            }
            4 | 5 => {
                let process = if kind == 4 { &mut self.farm.server } else { worker };
                process.signal(Signal::STOP);
                sleep(duration).await;
                process.signal(Signal::CONT);
            }
            9 | 10 => {
                let disk = &self.disks[if kind == 9 { number } else { 2 }];
                tokio::task::block_in_place(|| disk.fill_disk());
                sleep(duration).await;
                disk.free_disk();
            }
            _ => {
                let link = if kind == 6 { &self.clients } else { link };
                link.set(if kind == 8 { Link::Stalled } else { Link::Down });
                sleep(duration).await;
                link.set(Link::Up);
            }
        }
        [
            "server killed",
            "server stopped",
            "worker killed",
            "worker stopped",
            "server frozen",
            "worker frozen",
            "clients cut",
            "worker cut",
            "worker stalled",
            "worker's disk full",
            "server's disk full",
        ][kind]
    }
}

async fn builds_survive(seed: u64, min_faults: usize, shared_store: Option<SharedStore>) {
    let (disks, workspace) = ([(); 3].map(|()| Namespace::with_disk()), workload());
    let variables = shared_store.as_ref().map(SharedStore::variables).unwrap_or_default();
    let mut farm = Farm::start_with(variables, "", "server --auth", "[scheduler]\nworker-timeout = '3s'");
    farm.server.end(Signal::TERM);
    fs::remove_dir_all(farm.path("data")).unwrap();
    std::os::unix::fs::symlink(disks[2].disk_from_outside(), farm.path("data")).unwrap();
    farm.restart(Signal::TERM);
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let (clients, token) = (Proxy::to(&farm.url).await, farm.token("nodes --role worker"));
    let mut chaos = Chaos { workers: Vec::new(), clients, token, farm, disks };
    for number in 0..2 {
        let link = Proxy::to(&chaos.farm.url).await;
        chaos.workers.push((chaos.start_worker(number, &link), link));
    }
    until("both have joined", async || chaos.farm.status().await.workers.len() == 2).await;
    let user = chaos.farm.token("ada --role execute");
    output_of(
        &mut workspace
            .init(&chaos.farm, &format!("--server {} --token-file {}", chaos.clients.url, user.display())),
    );

    let (writer, done) = (chaos.farm.client().await, Arc::new(AtomicBool::new(false)));
    // The largest of these blobs are cut into chunks, most of which they have in common.
    let size =
        |seed: u64| [100, 40_000, 200_000, 1_200_000, 10_000, 2_500_000 + seed as usize][seed as usize % 6];
    let blob = move |seed: u64| blob(if seed % 6 == 5 { 0 } else { seed }, size(seed));
    let writing = tokio::spawn({
        let done = done.clone();
        async move {
            let mut acknowledged = Vec::new();
            for seed in (0..).take_while(|_| !done.load(Relaxed)) {
                acknowledged.extend(writer.cas().write(vec![blob(seed)]).await.ok().map(|()| seed));
                sleep(Duration::from_millis(200)).await;
            }
            acknowledged
        }
    });

    let (mut random, mut faults, mut builds) = (Random::seed_from_u64(seed), BTreeMap::<_, usize>::new(), 0);
    while faults.values().sum::<usize>() < min_faults {
        builds += 1;
        fs::write(workspace.path("salt"), format!("{seed} {builds}")).unwrap();
        let expected = built_locally(&workspace, &chaos.farm).await;
        let build = tokio::spawn(Build::start(workspace.command("build :sums :joined --config=headroom")));
        until("it is under way", async || build.is_finished() || !chaos.farm.status().await.users.is_empty())
            .await;
        let mut injected = Vec::new();
        while injected.len() < FAULTS_PER_BUILD {
            sleep(Duration::from_millis(random.random_range(0..700))).await;
            if build.is_finished() {
                break;
            }
            injected.push(chaos.inject_fault(&mut random).await);
        }
        println!("seed {seed}, build {builds}: {}", injected.join(", "));
        let build = build.await.unwrap().success();
        assert!(!build.runner_counts().contains_key("local"), "{}", build.log);
        assert_eq!(outputs(&workspace), expected);
        for fault in injected {
            *faults.entry(fault).or_default() += 1;
        }
    }

    done.store(true, Relaxed);
    let (acknowledged, client) = (writing.await.unwrap(), chaos.farm.client().await);
    assert!(!acknowledged.is_empty());
    for &seed in &acknowledged {
        client.cas().read(blob(seed).0).await.unwrap();
    }
    assert_eq!(json_of(&mut chaos.farm.command("cache verify"))["dropped"], 0);
    println!("{builds} builds passed, and {} blobs were kept, through {faults:?}", acknowledged.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_few_builds_survive_random_faults() {
    builds_survive(1, 12, None).await;
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).ok().filter(|text| !text.is_empty()).map_or(default, |text| text.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-chaos runs it"]
async fn many_builds_survive_random_faults() {
    builds_survive(setting("SEED", 2), setting("FAULTS", 200) as usize, None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-chaos runs it"]
async fn many_builds_on_a_shared_store_survive_random_faults() {
    builds_survive(setting("SEED", 2), setting("FAULTS", 200) as usize, Some(SharedStore::new())).await;
}

/// Returns the disk space that `dir` takes, as `du` counts it.
fn disk_use(dir: &Path) -> u64 {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            entry
                .metadata()
                .ok()
                .map(|found| found.blocks() * 512 + if found.is_dir() { disk_use(&entry.path()) } else { 0 })
        })
        .sum()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-chaos runs it"]
async fn a_store_that_is_a_fraction_of_the_traffic_keeps_to_its_limit_and_builds_pass() {
    const LIMIT: u64 = 96 << 20;
    let (farm, workspace) = (Farm::server(&format!("max-size = {LIMIT}")), workload());
    let _worker = farm.worker("node", "--slots 4").await;
    farm.open_gate("local");
    output_of(&mut workspace.init(&farm, ""));
    let (peak, data) = (Arc::new(AtomicU64::new(0)), farm.path("data"));
    let watched = Arc::downgrade(&peak);
    std::thread::spawn(move || {
        while watched.upgrade().map(|peak| peak.fetch_max(disk_use(&data), Relaxed)).is_some() {
            std::thread::sleep(Duration::from_millis(10));
        }
    });

    // Another instance writes blobs: first of sizes that go in packs, then of sizes that get files, then both.
    let (others, mut seed) = (farm.client().await.of("others"), 0);
    let mut traffic = async |sizes: &[usize], total: usize| {
        for _ in 0..total.div_ceil(sizes.iter().sum::<usize>() * 16) {
            let blobs = sizes.repeat(16).into_iter().map(|size| {
                seed += 1;
                blob(seed, size)
            });
            others.cas().write(blobs.collect()).await.unwrap();
        }
    };
    for (round, sizes) in
        [&[30_000, 2000][..], &[70_000, 1_500_000], &[500, 60_000, 400_000]].into_iter().enumerate()
    {
        fs::write(workspace.path("salt"), round.to_string()).unwrap();
        let (build, ()) =
            tokio::join!(workspace.with_config("build :sums :joined"), traffic(sizes, 24 << 20));
        build.success();
        traffic(sizes, 160 << 20).await;
    }
    // The outputs that Bazel did not download have been evicted by now.
    workspace.append("hello.cc", "// Edited.");
    workspace.with_config("build :sums :joined").await.success();
    let (peak, store) = (peak.load(Relaxed), farm.status().await.store.unwrap());
    println!(
        "disk use reached {}% of the limit, and entries take {}%",
        100 * peak / LIMIT,
        100 * store.used_bytes / LIMIT
    );
    assert!(store.evicted > 0 && (LIMIT * 9 / 10..=LIMIT * 11 / 10).contains(&peak), "{}", ByteSize(peak));
}
