//! These tests check what happens to a job whose run is stopped for memory or is lost.

use super::*;

#[test]
fn an_evicted_action_comes_back_first_with_a_tenth_more() {
    let mut farm = TestFarm::new(&[(1000, 2)]);
    let [old, young, _] = ["old", "young", "later"].map(|label| farm.submit(guessed_job(label, 100)));
    farm.grow(old, 700);
    farm.evict(young, 300);
    assert!(!farm.running.contains_key(&young));
    farm.finish(old);
    assert_eq!(farm.reserved(young), 330);
}

#[test]
fn a_new_action_evicted_at_a_high_peak_is_taken_to_be_as_large_as_its_sibling() {
    let mut farm = TestFarm::new(&[(4000, 2)]);
    let [first, second] = ["first", "second"]
        .map(|label| farm.submit(JobSpec { group: Some(GroupId(1)), ..guessed_job(label, 100) }));
    farm.grow(first, 3300);
    farm.evict(second, 620);
    farm.finish(first);
    assert_eq!(farm.reserved(second), 3300);
}

#[test]
fn an_action_that_outgrows_a_small_worker_moves_only_early_in_its_run() {
    for (estimate, age, expected) in [(100, 100, "grower@1"), (100, 400, "grower@0"), (2060, 100, "grower@0")]
    {
        let mut farm = TestFarm::new(&[(4000, 2), (32_000, 2)]);
        let grower = farm.submit(measured_job("grower", estimate, 500));
        farm.advance(age);
        farm.grow(grower, 2100);
        assert_eq!(farm.placements(), expected);
    }
}

#[test]
fn an_action_that_runs_out_of_memory_alone_tries_the_largest_worker_and_then_fails_once() {
    let mut farm = TestFarm::new(&[(500, 2), (16_000, 2)]);
    let job = farm.submit(guessed_job("hlo_evaluator.cc", 100));
    farm.evict(job, 501);
    assert_eq!(farm.placements(), "hlo_evaluator.cc@1");
    farm.evict(job, 16_001);
    assert_eq!(
        farm.failure(job),
        "hlo_evaluator.cc needs more memory than pool \"default\" has: it reached 15.6 GiB alone on node1 \
         (15.6 GiB, the pool's largest). Add a larger worker, or compile it without -g."
    );
}

#[test]
fn an_action_waits_a_bounded_time_for_the_largest_worker_to_come_back() {
    for comes_back in [true, false] {
        let mut farm = TestFarm::new(&[(500, 2), (16_000, 2)]);
        farm.handle(Event::Left { worker: WorkerId(1) });
        let job = farm.submit(guessed_job("big.cc", 100));
        farm.evict(job, 501);
        farm.advance(290);
        if comes_back {
            farm.join(1, 16_000, 2);
        }
        farm.advance(20);
        if comes_back {
            assert_eq!(farm.placements(), "big.cc@1");
        } else {
            assert!(farm.failure(job).contains("Bring that worker back"));
        }
    }
}

#[test]
fn after_eight_evictions_an_action_runs_alone_and_after_sixteen_it_fails() {
    let mut farm = TestFarm::new(&[(1000, 4)]);
    let job = farm.submit(guessed_job("unlucky", 100));
    let kill =
        Outcome::OutOfMemory(MemoryKill { alone: false, budget: ByteSize::mib(1000), suspected: false });
    for evictions in 0..16 {
        let neighbour = farm.submit(guessed_job("neighbour", 100));
        assert_eq!(farm.running.contains_key(&neighbour), evictions < 8);
        if evictions < 8 {
            farm.finish(neighbour);
        }
        farm.report(job, 50, kill.clone());
    }
    assert!(farm.failure(job).contains("16 times"));
}

#[test]
fn a_silent_workers_action_is_retried_elsewhere_and_its_late_report_is_ignored() {
    let mut farm = TestFarm::new(&[(1000, 1), (2000, 1)]);
    let job = farm.submit(guessed_job("job", 100));
    let (worker, lease) = farm.running[&job];
    farm.budgets.remove(&worker);
    farm.advance(14);
    assert_eq!(farm.placements(), "job@0");
    farm.advance(1);
    let late = Event::Finished { worker, lease, peak: ByteSize(1), outcome: Outcome::Completed };
    assert_eq!(farm.handle(late), []);
    assert_eq!(farm.placements(), "job@1");
}

#[test]
fn one_action_that_keeps_faulting_does_not_quarantine_its_worker_for_long() {
    let mut farm = TestFarm::new(&[(1000, 1)]);
    let job = farm.submit(guessed_job("bad", 100));
    farm.submit(guessed_job("good", 100));
    for _ in 0..5 {
        farm.report(job, 0, Outcome::Fault("its helper process was killed".into()));
        farm.advance(1);
    }
    assert!(farm.failure(job).contains("lost 5 times"));
    assert_eq!(farm.placements(), "good@0");
}
