//! These tests check the order in which jobs start, and the workers that they start on.

use super::*;

/// Returns the order in which jobs get a single slot, when `later` are submitted `wait` seconds after `jobs`.
fn start_order(jobs: Vec<JobSpec>, wait: u64, later: Vec<JobSpec>) -> String {
    let mut farm = TestFarm::new(&[(1000, 1)]);
    let blocker = farm.submit(guessed_job("", 100));
    for job in jobs {
        farm.submit(job);
    }
    farm.advance(wait);
    for job in later {
        farm.submit(job);
    }
    farm.finish(blocker);
    let mut started = Vec::new();
    while let Some(&job) = farm.running.keys().next() {
        started.push(farm.placements().replace("@0", ""));
        farm.finish(job);
    }
    started.join(" ")
}

#[test]
fn order_is_priority_then_age_then_length_then_arrival() {
    let old = || vec![measured_job("brief", 100, 1), guessed_job("new", 100), measured_job("long", 100, 100)];
    let later = || {
        vec![measured_job("longest", 100, 900), JobSpec { priority: -1, ..measured_job("urgent", 100, 1) }]
    };
    assert_eq!(start_order(old(), 1, later()), "urgent longest long brief new");
    assert_eq!(start_order(old(), 600, later()), "urgent brief new long longest");
}

#[test]
fn slots_cores_and_memory_each_limit_a_worker() {
    let started = |jobs: &[(u64, u32)]| {
        let mut farm = TestFarm::new(&[(1000, 4)]);
        for &(memory, cpus) in jobs {
            let mut spec = guessed_job("job", memory);
            spec.estimate.cpus = cpus;
            farm.submit(spec);
        }
        farm.running.len()
    };
    assert_eq!(started(&[(100, 1); 9]), 4);
    assert_eq!(started(&[(100, 2); 9]), 2);
    assert_eq!(started(&[(490, 1); 9]), 2);
    assert_eq!(started(&[(491, 1); 9]), 1);
    // A guess never makes an action impossible.
    assert_eq!(started(&[(5000, 64); 9]), 1);
}

#[test]
fn a_reservation_rises_with_usage_and_does_not_fall() {
    let mut farm = TestFarm::new(&[(1000, 4)]);
    let grower = farm.submit(guessed_job("grower", 100));
    farm.grow(grower, 900);
    farm.grow(grower, 200);
    farm.submit(guessed_job("next", 100));
    assert_eq!(farm.placements(), "grower@0");
    farm.finish(grower);
    assert_eq!(farm.placements(), "next@0");
}

#[test]
fn a_new_action_that_waited_takes_the_mean_of_its_finished_siblings() {
    let mut farm = TestFarm::new(&[(4000, 1)]);
    let specs =
        [guessed_job("a", 100), guessed_job("b", 100), guessed_job("c", 100), measured_job("d", 100, 1)];
    let jobs = specs.map(|spec| farm.submit(JobSpec { group: Some(GroupId(1)), ..spec }));
    for (job, (reserved, peak)) in jobs.into_iter().zip([(100, 800), (800, 400), (600, 900), (100, 1)]) {
        assert_eq!(farm.reserved(job), reserved);
        farm.report(job, peak, Outcome::Completed);
    }
}

#[test]
fn a_bold_guess_from_a_heavy_sibling_falls_once_a_light_one_has_finished() {
    let mut farm = TestFarm::new(&[]);
    let spec = WorkerSpec { can_park: true, ..worker_spec(0, 1000, 8) };
    farm.handle(Event::Joined { worker: WorkerId(0), budget: spec.capacity, spec, leases: Vec::new() });
    let mut light = JobSpec { group: Some(GroupId(1)), ..guessed_job("light", 600) };
    light.estimate.bold_memory = ByteSize::mib(256);
    let jobs: Vec<_> = (0..24).map(|_| farm.submit(light.clone())).collect();
    assert_eq!(farm.running.len(), 3);
    farm.report(jobs[0], 20, Outcome::Completed);
    assert_eq!(farm.running.len(), 8);
}

#[test]
fn small_actions_run_side_by_side_and_leave_the_large_worker_free() {
    let mut farm = TestFarm::new(&[(32_000, 8), (4000, 4), (8000, 4)]);
    for _ in 0..6 {
        farm.submit(measured_job("s", 300, 5));
    }
    farm.submit(measured_job("large", 30_000, 600));
    assert_eq!(farm.placements(), "s@1 s@1 s@1 s@1 s@2 s@2 large@0");
}

#[test]
fn an_action_backfills_only_if_it_will_not_delay_the_reserving_action() {
    let backfills = |spec: JobSpec| {
        let mut farm = TestFarm::new(&[(1000, 4)]);
        farm.submit(measured_job("running", 400, 50));
        farm.submit(measured_job("held", 700, 900));
        let candidate = farm.submit(spec);
        farm.running.contains_key(&candidate)
    };
    assert!(backfills(measured_job("ends in time", 500, 40)));
    assert!(backfills(guessed_job("fits beside it", 250)));
    assert!(!backfills(measured_job("ends too late", 500, 55)));
    assert!(!backfills(guessed_job("may never end", 500)));
}

#[test]
fn a_small_short_action_borrows_what_is_reserved_but_unused() {
    let borrows = |spec: JobSpec, usage: u64| {
        let mut farm = TestFarm::new(&[(1000, 4)]);
        let long = farm.submit(measured_job("long", 950, 900));
        farm.advance(200);
        farm.grow(long, usage);
        let candidate = farm.submit(spec);
        farm.running.contains_key(&candidate)
    };
    assert!(borrows(measured_job("small", 100, 5), 300));
    assert!(!borrows(measured_job("small", 100, 5), 900));
    assert!(!borrows(measured_job("slow", 100, 500), 300));
}

/// Ten small actions come each second, far more than the worker can run.
#[test]
fn an_endless_stream_delays_a_large_action_by_ten_minutes_plus_the_work_ahead_of_it() {
    let small = [guessed_job("new", 200), measured_job("short", 200, 7), measured_job("long", 200, 90)];
    let large = [guessed_job("new", 3800), measured_job("short", 3800, 20), measured_job("long", 3800, 1800)];
    for (small, large) in small.iter().flat_map(|small| large.iter().map(move |large| (small, large))) {
        let length = small.estimate.duration.map_or(30, |duration| duration.as_secs());
        let mut farm = TestFarm::new(&[(4000, 8)]);
        let (mut ends, mut max_running) = (BTreeMap::new(), 0);
        let mut step = |farm: &mut TestFarm, second: u64, arrivals: u32| {
            for _ in 0..arrivals {
                farm.submit(small.clone());
            }
            farm.advance(1);
            max_running = farm.running.len().max(max_running);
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
        assert!(max_running >= 7, "{max_running}");
    }
}

#[test]
fn an_action_that_waits_for_gpus_reserves_them_but_not_the_cores() {
    let mut farm = TestFarm::new(&[]);
    let facts = headroom_proto::platform::Facts::parse([("gpus", "2")]).unwrap();
    let spec =
        WorkerSpec { platform: Platform::new(facts.into(), Arc::default()), ..worker_spec(0, 4000, 8) };
    farm.handle(Event::Joined { worker: WorkerId(0), budget: spec.capacity, spec, leases: Vec::new() });
    let [a, b, ..] = [("a", 1), ("b", 1), ("both", 2), ("c", 1), ("compile", 0)].map(|(label, gpus)| {
        farm.submit(JobSpec { devices: Devices { gpus, tpu_chips: 0 }, ..guessed_job(label, 100) })
    });
    assert_eq!(farm.placements(), "a@0 b@0 compile@0");
    farm.finish(a);
    assert_eq!(farm.placements(), "b@0 compile@0");
    farm.finish(b);
    assert_eq!(farm.placements(), "both@0 compile@0");
}
