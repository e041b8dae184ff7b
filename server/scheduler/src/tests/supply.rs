//! Workers that are hired, and workers whose time runs out.

use super::*;

/// Its largest job has 16,000 MiB and lasts an hour.
fn hiring_farm() -> Farm {
    let hiring = ProvisioningLimits {
        largest: ByteSize::mib(16_000),
        lasts: Duration::from_hours(1),
        max_wait: Duration::from_mins(20),
    };
    let pools = Pools::new(vec![PoolConfig { hiring: Some(hiring), ..Default::default() }], Vec::new());
    let mut farm = Farm { scheduler: Scheduler::new(Policy::default(), pools, 1), ..Farm::new(&[]) };
    farm.offer(Some(16_000), "", false);
    farm
}

impl Farm {
    fn offer(&mut self, largest: Option<u64>, error: &str, gave_up: bool) {
        let status = v1::SlurmStatus { error: error.into(), ..Default::default() };
        let offer = ProvisioningOffer { largest: largest.map(ByteSize::mib), gave_up, status };
        self.handle(Event::Offered { pool: PoolName::default(), offer });
    }

    fn hire(&mut self, number: u128, capacity: u64, seconds: u64) {
        let (slurm_job, time_left) = (number.to_string(), Some(Duration::from_secs(seconds)));
        let spec = WorkerSpec { slurm_job, time_left, ..worker_spec(number, capacity, 4) };
        self.budgets.insert(WorkerId(number), spec.capacity);
        self.handle(Event::Joined {
            worker: WorkerId(number),
            budget: spec.capacity,
            spec,
            leases: Vec::new(),
        });
    }

    fn wanted(&self) -> Vec<u64> {
        self.scheduler.demand(&PoolName::default()).wants.iter().map(|want| want.capacity.0 >> 20).collect()
    }
}

#[test]
fn a_large_compile_waits_for_a_large_job_and_small_ones_do_not() {
    let mut farm = hiring_farm();
    farm.submit(known("big", 14_000, 600));
    farm.submit(unknown("small", 256));
    assert_eq!(farm.wanted(), [256, 14_000]);
    farm.hire(0, 2000, 3600);
    farm.pass(400);
    assert_eq!((farm.placed().as_str(), farm.wanted()), ("small@0", vec![14_000]));
    farm.hire(1, 16_000, 3600);
    assert_eq!((farm.placed().as_str(), farm.wanted()), ("big@1 small@0", vec![]));
}

#[test]
fn outgrowing_the_only_worker_asks_for_a_larger_one() {
    let mut farm = hiring_farm();
    farm.hire(0, 2000, 3600);
    let job = farm.submit(unknown("a.cc", 256));
    farm.evict(job, 2000);
    assert_eq!(farm.wanted(), [8000]);
    farm.hire(1, 16_000, 3600);
    farm.evict(job, 16_000);
    assert!(farm.failure(job).contains("the pool's largest"));
}

#[test]
fn a_guess_stops_waiting_when_no_larger_job_comes() {
    for is_refused in [true, false] {
        let mut farm = hiring_farm();
        farm.hire(0, 2000, 3600);
        farm.submit(unknown("a", 9000));
        farm.pass(1190);
        assert_eq!(farm.placed(), "");
        if is_refused {
            farm.offer(Some(2000), "sbatch failed", true);
        }
        farm.pass(if is_refused { 1 } else { 11 });
        assert_eq!(farm.placed(), "a@0");
    }
}

#[test]
fn slurms_errors_reach_those_who_wait_in_vain() {
    let mut farm = hiring_farm();
    let large = farm.submit(JobSpec { declared_memory: ByteSize::gib(9), ..unknown("large", 1) });
    let small = farm.submit(unknown("small", 1));
    farm.offer(Some(2000), "sbatch: no such node", true);
    assert!(farm.failure(large).contains("sbatch: no such node"));
    farm.offer(None, "sbatch: timed out", false);
    farm.pass(1190);
    assert!(farm.scheduler.why_waiting(small).unwrap().contains("sbatch: timed out"));
    farm.pass(12);
    assert!(
        farm.failure(small).contains("waited 20m for Slurm") && farm.failure(small).contains("timed out")
    );
}

#[test]
fn no_worker_takes_what_would_outlast_it() {
    let mut farm = hiring_farm();
    for number in 0..9 {
        farm.hire(number, 2000, 300);
    }
    farm.submit(known("long", 100, 600));
    farm.submit(known("short", 100, 60));
    assert_eq!((farm.placed().as_str(), farm.wanted()), ("short@8", vec![100]));
    let endless = farm.submit(known("endless", 100, 3500));
    farm.hire(9, 2000, 3600);
    farm.pass(1);
    assert_eq!(farm.placed(), "long@9 short@8");
    assert!(farm.failure(endless).contains("Raise `time`"));
}

#[test]
fn an_action_that_outlasts_a_whole_job_is_not_tried_for_ever() {
    let mut farm = hiring_farm();
    farm.hire(0, 2000, 3600);
    let job = farm.submit(unknown("a", 100));
    farm.pass(3599);
    farm.handle(Event::Left { worker: WorkerId(0) });
    farm.pass(1);
    assert!(farm.failure(job).contains("Raise `time`"));
}

#[test]
fn without_hiring_a_long_action_waits_as_for_any_worker() {
    let mut farm = Farm::new(&[]);
    farm.hire(0, 2000, 500);
    let job = farm.submit(known("long", 100, 600));
    farm.pass(299);
    assert!(farm.scheduler.why_waiting(job).unwrap().contains("has that long left"));
    farm.pass(3);
    assert!(farm.failure(job).contains("--time-limit"));
}

fn guessed(label: &str, seconds: u64) -> JobSpec {
    let mut spec = known(label, 100, seconds);
    spec.estimate.measured = false;
    spec
}

#[test]
fn a_guess_of_time_may_delay_an_action_but_never_fails_it() {
    let mut farm = Farm::new(&[]);
    farm.hire(0, 2000, 500);
    farm.submit(guessed("a", 600));
    farm.pass(1);
    assert_eq!(farm.placed(), "a@0");

    let mut farm = hiring_farm();
    farm.hire(0, 2000, 1800);
    farm.submit(guessed("longer-than-any-job", 7200));
    farm.submit(guessed("worth-a-new-job", 3000));
    farm.pass(2);
    assert_eq!((farm.placed().as_str(), farm.wanted()), ("longer-than-any-job@0", vec![100]));
    farm.pass(20 * 60 + 2);
    assert_eq!(farm.placed(), "longer-than-any-job@0 worth-a-new-job@0");
}
