//! These tests cover when a parked run is resumed, and when it is given up.

use super::*;

/// Returns a farm whose first worker has 1000 MiB, with `big` running at 700 MiB and `parked` parked at 400.
fn farm_with_a_parked_run(slots: u32, big: JobSpec) -> (TestFarm, JobId, JobId) {
    let mut farm = TestFarm::new(&[(1000, slots)]);
    let (big, parked) = (farm.submit(big), farm.submit(guessed_job("parked", 100)));
    farm.advance(60);
    farm.grow(big, 700);
    farm.park(parked, 400);
    assert!(farm.parked.contains(&parked));
    (farm, big, parked)
}

#[test]
fn a_parked_run_lends_its_slot_and_is_resumed_before_any_queued_job() {
    let (mut farm, big, parked) = farm_with_a_parked_run(2, guessed_job("big", 100));
    let [light, _] =
        [("light", 100), ("queued", 600)].map(|(name, size)| farm.submit(guessed_job(name, size)));
    assert_eq!(farm.placements(), "big@0 parked@0 light@0");
    farm.finish(big);
    assert!(farm.parked.is_empty() && farm.reserved(parked) == 416);
    farm.finish(light);
    assert_eq!(farm.placements(), "parked@0");
}

#[test]
fn jobs_that_began_after_a_run_was_parked_cannot_keep_it_parked() {
    let (mut farm, big, parked) = farm_with_a_parked_run(8, guessed_job("big", 100));
    farm.advance(1);
    let later = ["a", "b"].map(|name| farm.submit(guessed_job(name, 100)));
    for job in &later {
        farm.grow(*job, 300);
    }
    farm.finish(big);
    farm.submit(guessed_job("c", 100));
    assert_eq!(farm.placements(), "parked@0 a@0 b@0");
    farm.finish(later[0]);
    assert!(!farm.parked.contains(&parked));
}

#[test]
fn no_short_job_borrows_the_memory_of_a_run_that_is_being_resumed() {
    let mut farm = TestFarm::new(&[(1000, 2)]);
    let job = farm.submit(guessed_job("resuming", 100));
    farm.advance(600);
    farm.park(job, 900);
    farm.submit(measured_job("short", 150, 5));
    assert_eq!(farm.placements(), "resuming@0");
}

#[test]
fn a_run_waits_for_twice_the_room_each_time_that_it_is_parked() {
    let mut farm = TestFarm::new(&[(1000, 2)]);
    let job = farm.submit(guessed_job("job", 100));
    for expected in [416, 432, 464, 528, 656, 912, 980, 980] {
        farm.park(job, 400);
        assert_eq!(farm.reserved(job), expected);
    }
}

#[test]
fn a_parked_run_moves_only_if_a_new_run_would_end_sooner() {
    // The parked run has worked for 60 s, and waits for a run that ends after another 40 s or 940 s.
    for (seconds, moved_after) in [(100, None), (1000, Some(10))] {
        let (mut farm, _, parked) = farm_with_a_parked_run(2, measured_job("big", 700, seconds));
        farm.join(1, 1000, 2);
        let moved = (1..=39).find(|_| {
            farm.advance(1);
            farm.running[&parked].0 == WorkerId(1)
        });
        assert_eq!(moved, moved_after);
    }
}

#[test]
fn a_parked_run_that_other_programs_leave_no_room_for_ends_with_a_message() {
    let mut farm = TestFarm::new(&[(1000, 2)]);
    let job = farm.submit(guessed_job("job", 100));
    farm.budgets.insert(WorkerId(0), ByteSize::mib(300));
    farm.park(job, 400);
    farm.advance(299);
    assert!(farm.parked.contains(&job));
    farm.advance(310);
    assert!(farm.failure(job).contains("needs more memory than pool \"default\" has free"));
}

#[test]
fn a_job_whose_parking_failed_is_not_parked_again() {
    let mut farm = TestFarm::new(&[(1000, 2)]);
    let job = farm.submit(guessed_job("job", 100));
    let (worker, lease) = farm.running[&job];
    let outcome = Outcome::ParkingFailed("it has a timer".into());
    let effects = farm.handle(Event::Finished { worker, lease, peak: ByteSize::mib(400), outcome });
    assert!(
        effects.iter().any(|effect| matches!(effect, Effect::Start { may_park: false, .. })),
        "{effects:?}"
    );
}
