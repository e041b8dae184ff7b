//! These tests check runs that outlive a scheduler, and workers that drain.

use super::*;

const ADOPTED_LEASE: LeaseId = LeaseId { epoch: 0, serial: 7 };

impl TestFarm {
    /// Returns a farm that has adopted a run of 3000 MiB on worker 0, which has not joined yet.
    fn with_adopted_run() -> (Self, JobId) {
        let (mut farm, job) = (Self::new(&[]), JobId(0));
        let run = RunningLease {
            may_park: true,
            worker: WorkerId(0),
            lease: ADOPTED_LEASE,
            started: farm.now,
            reserved: ByteSize::mib(3000),
        };
        farm.labels.push("old".into());
        farm.running.insert(job, (run.worker, ADOPTED_LEASE));
        farm.handle(Event::Adopt { job, spec: guessed_job("old", 100), run });
        (farm, job)
    }

    fn rejoin(&mut self, leases: Vec<LeaseId>) -> Vec<Effect> {
        let (worker, spec) = (WorkerId(0), worker_spec(0, 4000, 2));
        self.budgets.insert(worker, spec.capacity);
        self.handle(Event::Joined { worker, budget: spec.capacity, spec, leases })
    }
}

#[test]
fn an_adopted_run_keeps_its_memory_and_its_report_counts() {
    let (mut farm, job) = TestFarm::with_adopted_run();
    farm.submit(guessed_job("new", 2000));
    farm.advance(10);
    farm.rejoin(vec![ADOPTED_LEASE]);
    farm.advance(100);
    assert_eq!((farm.placements().as_str(), farm.running[&job].1), ("old@0", ADOPTED_LEASE));
    farm.finish(job);
    assert_eq!((farm.placements().as_str(), &farm.endings[&job]), ("new@0", &Ending::Completed));
}

#[test]
fn an_adopted_run_starts_again_if_its_worker_lacks_it_or_stays_away() {
    let (mut farm, job) = TestFarm::with_adopted_run();
    farm.rejoin(Vec::new());
    assert_ne!(farm.running[&job].1, ADOPTED_LEASE);

    let (mut farm, _) = TestFarm::with_adopted_run();
    farm.join(1, 4000, 2);
    farm.advance(14);
    assert_eq!(farm.placements(), "old@0");
    farm.advance(1);
    assert_eq!(farm.placements(), "old@1");
    assert!(
        farm.rejoin(vec![ADOPTED_LEASE])
            .contains(&Effect::Stop { worker: WorkerId(0), lease: ADOPTED_LEASE })
    );
}

#[test]
fn an_adopted_run_waits_two_minutes_for_a_client() {
    for returns in [false, true] {
        let (mut farm, job) = TestFarm::with_adopted_run();
        farm.rejoin(vec![ADOPTED_LEASE]);
        farm.advance(119);
        assert!(farm.endings.is_empty());
        if returns {
            farm.handle(Event::Watched { job, watched: true });
        }
        farm.advance(1);
        assert_eq!(farm.endings.get(&job), (!returns).then_some(&Ending::Abandoned));
    }
}

#[test]
fn a_draining_worker_gets_no_work_and_is_told_again_when_it_reconnects() {
    let (mut farm, worker) = (TestFarm::new(&[(4000, 2)]), WorkerId(0));
    farm.handle(Event::Drain { worker, timeout: Some(Duration::from_secs(9)) });
    farm.submit(guessed_job("new", 100));
    farm.advance(2);
    assert!(
        farm.rejoin(Vec::new()).contains(&Effect::Drain { worker, timeout: Some(Duration::from_secs(7)) })
    );
    assert_eq!(farm.placements(), "");
}
