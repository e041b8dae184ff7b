use super::*;

/// The order in which `jobs`, all waiting, get one slot.
fn order(jobs: Vec<JobSpec>, wait: u64, later: Vec<JobSpec>) -> String {
    let mut farm = Farm::new(&[(1000, 1)]);
    let blocker = farm.submit(unknown("", 100));
    for job in jobs {
        farm.submit(job);
    }
    farm.pass(wait);
    for job in later {
        farm.submit(job);
    }
    farm.finish(blocker);
    let mut started = Vec::new();
    while let Some(&job) = farm.running.keys().next() {
        started.push(farm.placed().replace("@0", ""));
        farm.finish(job);
    }
    started.join(" ")
}

#[test]
fn order_is_priority_then_age_then_length_then_arrival() {
    let old = || vec![known("brief", 100, 1), unknown("new", 100), known("long", 100, 100)];
    let later = || vec![known("longest", 100, 900), JobSpec { priority: -1, ..known("urgent", 100, 1) }];
    assert_eq!(order(old(), 1, later()), "urgent longest long brief new");
    assert_eq!(order(old(), 600, later()), "urgent brief new long longest");
}

#[test]
fn slots_cores_and_memory_each_limit_a_worker() {
    let placed = |jobs: &[(u64, u32)]| {
        let mut farm = Farm::new(&[(1000, 4)]);
        for &(memory, cpus) in jobs {
            let mut spec = unknown("job", memory);
            spec.estimate.cpus = cpus;
            farm.submit(spec);
        }
        farm.running.len()
    };
    assert_eq!(placed(&[(100, 1); 9]), 4);
    assert_eq!(placed(&[(100, 2); 9]), 2);
    assert_eq!(placed(&[(490, 1); 9]), 2);
    assert_eq!(placed(&[(491, 1); 9]), 1);
    // A guess never makes an action impossible.
    assert_eq!(placed(&[(5000, 64); 9]), 1);
}

#[test]
fn a_reservation_rises_with_usage_and_does_not_fall() {
    let mut farm = Farm::new(&[(1000, 4)]);
    let grower = farm.submit(unknown("grower", 100));
    farm.grow(grower, 900);
    farm.grow(grower, 200);
    farm.submit(unknown("next", 100));
    assert_eq!(farm.placed(), "grower@0");
    farm.finish(grower);
    assert_eq!(farm.placed(), "next@0");
}

#[test]
fn a_new_action_that_waited_takes_the_mean_of_its_finished_siblings() {
    let mut farm = Farm::new(&[(4000, 1)]);
    let specs = [unknown("a", 100), unknown("b", 100), unknown("c", 100), known("d", 100, 1)];
    let jobs = specs.map(|spec| farm.submit(JobSpec { group: Some(GroupId(1)), ..spec }));
    for (job, (reserved, peak)) in jobs.into_iter().zip([(100, 800), (800, 400), (600, 900), (100, 1)]) {
        assert_eq!(farm.reserved(job), reserved);
        farm.report(job, peak, Outcome::Answered);
    }
}

#[test]
fn small_actions_run_side_by_side_and_leave_the_large_worker_free() {
    let mut farm = Farm::new(&[(32_000, 8), (4000, 4), (8000, 4)]);
    for _ in 0..6 {
        farm.submit(known("s", 300, 5));
    }
    farm.submit(known("large", 30_000, 600));
    assert_eq!(farm.placed(), "s@1 s@1 s@1 s@1 s@2 s@2 large@0");
}

#[test]
fn only_what_will_not_delay_a_held_action_backfills() {
    let backfills = |spec: JobSpec| {
        let mut farm = Farm::new(&[(1000, 4)]);
        farm.submit(known("running", 400, 50));
        farm.submit(known("held", 700, 900));
        let candidate = farm.submit(spec);
        farm.running.contains_key(&candidate)
    };
    assert!(backfills(known("ends in time", 500, 40)));
    assert!(backfills(unknown("fits beside it", 250)));
    assert!(!backfills(known("ends too late", 500, 55)));
    assert!(!backfills(unknown("may never end", 500)));
}

#[test]
fn a_small_short_action_borrows_what_is_reserved_but_unused() {
    let borrows = |spec: JobSpec, usage: u64| {
        let mut farm = Farm::new(&[(1000, 4)]);
        let long = farm.submit(known("long", 950, 900));
        farm.pass(200);
        farm.grow(long, usage);
        let candidate = farm.submit(spec);
        farm.running.contains_key(&candidate)
    };
    assert!(borrows(known("small", 100, 5), 300));
    assert!(!borrows(known("small", 100, 5), 900));
    assert!(!borrows(known("slow", 100, 500), 300));
}

/// Ten small actions come each second, far more than the worker can run.
#[test]
fn a_large_action_starts_within_ten_minutes_and_the_drain_of_an_endless_stream() {
    let small = [unknown("new", 200), known("short", 200, 7), known("long", 200, 90)];
    let large = [unknown("new", 3800), known("short", 3800, 20), known("long", 3800, 1800)];
    for (small, large) in small.iter().flat_map(|small| large.iter().map(move |large| (small, large))) {
        let length = small.estimate.duration.map_or(30, |duration| duration.as_secs());
        let mut farm = Farm::new(&[(4000, 8)]);
        let (mut ends, mut widest) = (BTreeMap::new(), 0);
        let mut step = |farm: &mut Farm, second: u64, arrivals: u32| {
            for _ in 0..arrivals {
                farm.submit(small.clone());
            }
            farm.pass(1);
            widest = farm.running.len().max(widest);
            for job in farm.running.keys().copied().collect::<Vec<_>>() {
                if *ends.entry(job).or_insert(second + length) <= second {
                    farm.finish(job);
                }
            }
        };
        // Arrivals are staggered, so that the worker never empties by chance.
        for second in 0..16 {
            step(&mut farm, second, 1);
        }
        let ahead = (farm.labels.len() - farm.endings.len()) as u64;
        let job = farm.submit(large.clone());
        let limit = 600 + (ahead.div_ceil(8) + 1) * (length + 1);
        let waited = (0..=limit).find(|second| {
            step(&mut farm, 16 + second, 10);
            farm.running.contains_key(&job)
        });
        assert!(waited.is_some(), "{} behind {}", large.label, small.label);
        assert!(widest >= 7, "{widest}");
    }
}

#[test]
fn an_action_that_waits_for_gpus_holds_them_but_not_the_cores() {
    let mut farm = Farm::new(&[]);
    let facts = headroom_proto::platform::Facts::parse([("gpus", "2")]).unwrap();
    let spec =
        WorkerSpec { platform: Platform::new(facts.into(), Arc::default()), ..worker_spec(0, 4000, 8) };
    farm.handle(Event::Joined { worker: WorkerId(0), budget: spec.capacity, spec, leases: Vec::new() });
    let [a, b, ..] = [("a", 1), ("b", 1), ("both", 2), ("c", 1), ("compile", 0)].map(|(label, gpus)| {
        farm.submit(JobSpec { devices: Devices { gpus, tpu_chips: 0 }, ..unknown(label, 100) })
    });
    assert_eq!(farm.placed(), "a@0 b@0 compile@0");
    farm.finish(a);
    assert_eq!(farm.placed(), "b@0 compile@0");
    farm.finish(b);
    assert_eq!(farm.placed(), "both@0 compile@0");
}
