//! These tests check workers that Slurm starts on demand, and workers that reach their time limit.

use super::*;

/// Returns a farm whose largest Slurm job has 16,000 MiB and lasts an hour.
fn provisioned_farm() -> TestFarm {
    let limits = ProvisioningLimits {
        max_capacity: ByteSize::mib(16_000),
        max_duration: Duration::from_hours(1),
        max_wait: Duration::from_mins(20),
    };
    let pools = Pools::new(vec![PoolConfig { provisioning: Some(limits), ..Default::default() }], Vec::new());
    let mut farm = TestFarm { scheduler: Scheduler::new(Policy::default(), pools, 1), ..TestFarm::new(&[]) };
    farm.offer(Some(16_000), "", false);
    farm
}

impl TestFarm {
    fn offer(&mut self, max_capacity: Option<u64>, error: &str, gave_up: bool) {
        let status = v1::SlurmStatus { error: error.into(), ..Default::default() };
        let offer = ProvisioningOffer { max_capacity: max_capacity.map(ByteSize::mib), gave_up, status };
        self.handle(Event::ProvisioningUpdated { pool: PoolName::default(), offer });
    }

    fn join_from_slurm(&mut self, number: u128, capacity: u64, seconds: u64) {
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

    fn requested_capacities(&self) -> Vec<u64> {
        self.scheduler
            .demand(&PoolName::default())
            .requests
            .iter()
            .map(|request| request.capacity.0 >> 20)
            .collect()
    }
}

#[test]
fn a_large_compile_waits_for_a_large_job_and_small_ones_do_not() {
    let mut farm = provisioned_farm();
    farm.submit(measured_job("big", 14_000, 600));
    farm.submit(guessed_job("small", 256));
    assert_eq!(farm.requested_capacities(), [256, 14_000]);
    farm.join_from_slurm(0, 2000, 3600);
    farm.advance(400);
    assert_eq!((farm.placements().as_str(), farm.requested_capacities()), ("small@0", vec![14_000]));
    farm.join_from_slurm(1, 16_000, 3600);
    assert_eq!((farm.placements().as_str(), farm.requested_capacities()), ("big@1 small@0", vec![]));
}

#[test]
fn outgrowing_the_only_worker_asks_for_a_larger_one() {
    let mut farm = provisioned_farm();
    farm.join_from_slurm(0, 2000, 3600);
    let job = farm.submit(guessed_job("a.cc", 256));
    farm.evict(job, 2000);
    assert_eq!(farm.requested_capacities(), [8000]);
    farm.join_from_slurm(1, 16_000, 3600);
    farm.evict(job, 16_000);
    assert!(farm.failure(job).contains("the pool's largest"));
}

#[test]
fn a_guess_stops_waiting_when_no_larger_job_comes() {
    for is_refused in [true, false] {
        let mut farm = provisioned_farm();
        farm.join_from_slurm(0, 2000, 3600);
        farm.submit(guessed_job("a", 9000));
        farm.advance(1190);
        assert_eq!(farm.placements(), "");
        if is_refused {
            farm.offer(Some(2000), "sbatch failed", true);
        }
        farm.advance(if is_refused { 1 } else { 11 });
        assert_eq!(farm.placements(), "a@0");
    }
}

#[test]
fn slurm_errors_reach_the_clients_of_actions_that_get_no_worker() {
    let mut farm = provisioned_farm();
    let large = farm.submit(JobSpec { declared_memory: ByteSize::gib(9), ..guessed_job("large", 1) });
    let small = farm.submit(guessed_job("small", 1));
    farm.offer(Some(2000), "sbatch: no such node", true);
    assert!(farm.failure(large).contains("sbatch: no such node"));
    farm.offer(None, "sbatch: timed out", false);
    farm.advance(1190);
    assert!(farm.scheduler.why_waiting(small).unwrap().contains("sbatch: timed out"));
    farm.advance(12);
    assert!(
        farm.failure(small).contains("waited 20m for Slurm") && farm.failure(small).contains("timed out")
    );
}

#[test]
fn no_worker_takes_an_action_that_would_exceed_its_time_limit() {
    let mut farm = provisioned_farm();
    for number in 0..9 {
        farm.join_from_slurm(number, 2000, 300);
    }
    farm.submit(measured_job("long", 100, 600));
    farm.submit(measured_job("short", 100, 60));
    assert_eq!((farm.placements().as_str(), farm.requested_capacities()), ("short@8", vec![100]));
    let endless = farm.submit(measured_job("endless", 100, 3500));
    farm.join_from_slurm(9, 2000, 3600);
    farm.advance(1);
    assert_eq!(farm.placements(), "long@9 short@8");
    assert!(farm.failure(endless).contains("Raise `time`"));
}

#[test]
fn an_action_that_outlasts_a_whole_job_is_not_tried_for_ever() {
    let mut farm = provisioned_farm();
    farm.join_from_slurm(0, 2000, 3600);
    let job = farm.submit(guessed_job("a", 100));
    farm.advance(3599);
    farm.handle(Event::Left { worker: WorkerId(0) });
    farm.advance(1);
    assert!(farm.failure(job).contains("Raise `time`"));
}

#[test]
fn without_provisioning_a_long_action_waits_as_for_any_worker() {
    let mut farm = TestFarm::new(&[]);
    farm.join_from_slurm(0, 2000, 500);
    let job = farm.submit(measured_job("long", 100, 600));
    farm.advance(299);
    assert!(farm.scheduler.why_waiting(job).unwrap().contains("has that long left"));
    farm.advance(3);
    assert!(farm.failure(job).contains("--time-limit"));
}

fn job_with_guessed_duration(label: &str, seconds: u64) -> JobSpec {
    let mut spec = measured_job(label, 100, seconds);
    spec.estimate.measured = false;
    spec
}

#[test]
fn a_guess_of_time_may_delay_an_action_but_never_fails_it() {
    let mut farm = TestFarm::new(&[]);
    farm.join_from_slurm(0, 2000, 500);
    farm.submit(job_with_guessed_duration("a", 600));
    farm.advance(1);
    assert_eq!(farm.placements(), "a@0");

    let mut farm = provisioned_farm();
    farm.join_from_slurm(0, 2000, 1800);
    farm.submit(job_with_guessed_duration("longer-than-any-job", 7200));
    farm.submit(job_with_guessed_duration("worth-a-new-job", 3000));
    farm.advance(2);
    assert_eq!(
        (farm.placements().as_str(), farm.requested_capacities()),
        ("longer-than-any-job@0", vec![100])
    );
    farm.advance(20 * 60 + 2);
    assert_eq!(farm.placements(), "longer-than-any-job@0 worth-a-new-job@0");
}
