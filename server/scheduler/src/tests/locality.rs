//! These tests check where a job with large inputs starts, and which worker fetches them early.

use super::*;

fn with_toolchain(spec: JobSpec) -> JobSpec {
    JobSpec { large_inputs: [LargeInput { id: 7, size: ByteSize::gib(1) }].into(), ..spec }
}

#[test]
fn jobs_join_their_inputs_until_memory_or_slots_run_short() {
    for (memory, expected) in [(100, "a@1 b@1 c@1 d@0"), (1500, "a@1 b@1 c@0 d@0")] {
        let mut farm = TestFarm::new(&[(4000, 3), (4000, 3)]);
        for label in ["a", "b", "c", "d"] {
            farm.submit(with_toolchain(guessed_job(label, memory)));
        }
        assert_eq!(farm.placements(), expected);
    }
}

#[test]
fn a_large_worker_is_kept_for_large_jobs_though_it_has_the_inputs() {
    let mut farm = TestFarm::new(&[(4000, 4), (16_000, 4)]);
    farm.submit(with_toolchain(measured_job("large", 8000, 10)));
    farm.submit(with_toolchain(guessed_job("small", 100)));
    assert_eq!(farm.placements(), "large@1 small@0");
}

#[test]
fn the_worker_that_is_free_soonest_fetches_a_waiting_jobs_inputs_once() {
    let mut farm = TestFarm::new(&[(4000, 1), (4000, 1)]);
    farm.submit(measured_job("long", 100, 50));
    let short = farm.submit(measured_job("short", 100, 5));
    let prefetches = [10, 11].map(|job| {
        let effects =
            farm.handle(Event::Submit { job: JobId(job), spec: with_toolchain(guessed_job("next", 100)) });
        let to =
            |effect: &Effect| if let Effect::Prefetch { worker, .. } = effect { Some(*worker) } else { None };
        effects.iter().filter_map(to).collect::<Vec<_>>()
    });
    assert_eq!(prefetches, [vec![farm.running[&short].0], vec![]]);
}
