//! Runs that outlive a scheduler, and workers that drain.

use super::*;

const OLD: LeaseId = LeaseId { epoch: 0, serial: 7 };

impl Farm {
    /// A run of 3000 MiB on worker 0, which has not joined.
    fn inheriting() -> (Self, JobId) {
        let (mut farm, job) = (Self::new(&[]), JobId(0));
        let run = RunningLease {
            worker: WorkerId(0),
            lease: OLD,
            started: farm.now,
            reserved: ByteSize::mib(3000),
        };
        farm.labels.push("old".into());
        farm.running.insert(job, (run.worker, OLD));
        farm.handle(Event::Adopt { job, spec: unknown("old", 100), run });
        (farm, job)
    }

    fn rejoin(&mut self, leases: Vec<LeaseId>) -> Vec<Effect> {
        let (worker, spec) = (WorkerId(0), worker_spec(0, 4000, 2));
        self.budgets.insert(worker, spec.capacity);
        self.handle(Event::Joined { worker, budget: spec.capacity, spec, leases })
    }
}

#[test]
fn an_inherited_run_keeps_its_room_and_its_report_counts() {
    let (mut farm, job) = Farm::inheriting();
    farm.submit(unknown("new", 2000));
    farm.pass(10);
    farm.rejoin(vec![OLD]);
    farm.pass(100);
    assert_eq!((farm.placed().as_str(), farm.running[&job].1), ("old@0", OLD));
    farm.finish(job);
    assert_eq!((farm.placed().as_str(), &farm.endings[&job]), ("new@0", &Ending::Answered));
}

#[test]
fn an_inherited_run_starts_again_if_its_worker_lacks_it_or_stays_away() {
    let (mut farm, job) = Farm::inheriting();
    farm.rejoin(Vec::new());
    assert_ne!(farm.running[&job].1, OLD);

    let (mut farm, _) = Farm::inheriting();
    farm.join(1, 4000, 2);
    farm.pass(14);
    assert_eq!(farm.placed(), "old@0");
    farm.pass(1);
    assert_eq!(farm.placed(), "old@1");
    assert!(farm.rejoin(vec![OLD]).contains(&Effect::Stop { worker: WorkerId(0), lease: OLD }));
}

#[test]
fn an_inherited_run_waits_two_minutes_for_a_client() {
    for returns in [false, true] {
        let (mut farm, job) = Farm::inheriting();
        farm.rejoin(vec![OLD]);
        farm.pass(119);
        assert!(farm.endings.is_empty());
        if returns {
            farm.handle(Event::Watched { job, watched: true });
        }
        farm.pass(1);
        assert_eq!(farm.endings.get(&job), (!returns).then_some(&Ending::Abandoned));
    }
}

#[test]
fn a_draining_worker_gets_no_work_and_is_told_again_when_it_reconnects() {
    let (mut farm, worker) = (Farm::new(&[(4000, 2)]), WorkerId(0));
    farm.handle(Event::Drain { worker, timeout: Some(Duration::from_secs(9)) });
    farm.submit(unknown("new", 100));
    farm.pass(2);
    assert!(
        farm.rejoin(Vec::new()).contains(&Effect::Drain { worker, timeout: Some(Duration::from_secs(7)) })
    );
    assert_eq!(farm.placed(), "");
}
