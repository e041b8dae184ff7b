//! This property test checks what must hold after any sequence of events.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const WORKERS: [(u64, u32); 4] = [(1000, 2), (4000, 4), (4000, 4), (16_000, 3)];

/// A random change to the farm. The first field of a tuple variant picks a job, a lease or a worker.
#[derive(Debug, Clone)]
enum Step {
    Submit {
        memory: u64,
        seconds: Option<u64>,
        cpus: u32,
        declared: u64,
        priority: i32,
        group: u64,
    },
    Grow(usize, u64),
    Finish(usize),
    Park(usize, u64),
    Evict(usize, u64),
    Suspect(usize),
    Fault(usize),
    /// A worker reports under a lease that was granted at some time, and may be stale.
    Repeat(usize),
    Watch(usize, bool),
    Reprioritize(usize),
    /// The worker connects, and has kept its leases or not.
    Join(usize, bool),
    Disconnect(usize),
    Leave(usize),
    Drain(usize),
    Shrink(usize, u64),
    Advance(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![3 => 1..600_u64, 1 => 600..20_000_u64];
    let (index, worker) = (|| 0..1000_usize, || 0..WORKERS.len());
    let declared = prop_oneof![9 => Just(0), 1 => size()];
    let job = (size(), prop::option::of(0..200_u64), 1..4_u32, declared, -1..2, 0..3_u64);
    prop_oneof![
        12 => job.prop_map(|(memory, seconds, cpus, declared, priority, group)| {
            Step::Submit { memory, seconds, cpus, declared, priority, group }
        }),
        5 => (index(), size()).prop_map(|(job, usage)| Step::Grow(job, usage)),
        5 => index().prop_map(Step::Finish),
        4 => (index(), size()).prop_map(|(job, size)| Step::Park(job, size)),
        4 => (index(), size()).prop_map(|(job, peak)| Step::Evict(job, peak)),
        1 => index().prop_map(Step::Suspect),
        1 => index().prop_map(Step::Fault),
        1 => index().prop_map(Step::Repeat),
        2 => (index(), any::<bool>()).prop_map(|(job, watched)| Step::Watch(job, watched)),
        1 => index().prop_map(Step::Reprioritize),
        3 => (worker(), any::<bool>()).prop_map(|(worker, kept)| Step::Join(worker, kept)),
        1 => worker().prop_map(Step::Disconnect),
        1 => worker().prop_map(Step::Leave),
        1 => worker().prop_map(Step::Drain),
        1 => (worker(), 10..=100_u64).prop_map(|(worker, percent)| Step::Shrink(worker, percent)),
        3 => (1..40_u64).prop_map(Step::Advance),
    ]
}

/// Applies `step`. Returns `None` if there is no job, lease or worker to apply it to.
fn apply(farm: &mut TestFarm, step: &Step, granted: &[(WorkerId, LeaseId)]) -> Option<()> {
    let reachable: Vec<_> =
        farm.running.iter().filter(|(_, run)| farm.budgets.contains_key(&run.0)).collect();
    let reachable: Vec<_> =
        reachable.into_iter().map(|(job, _)| *job).filter(|job| !farm.parked.contains(job)).collect();
    let running = |index: usize| reachable.get(index % reachable.len().max(1)).copied();
    let submitted = farm.labels.len();
    let any_job = |index: usize| JobId((index % (submitted + 1)) as u64);
    let id = |worker: usize| WorkerId(worker as u128);
    match *step {
        Step::Submit { memory, seconds, cpus, declared, priority, group } => {
            let mut spec =
                seconds.map_or(guessed_job("job", memory), |seconds| measured_job("job", memory, seconds));
            spec.estimate.cpus = cpus;
            let (declared_memory, group) = (ByteSize::mib(declared), Some(GroupId(group)));
            farm.submit(JobSpec {
                user: user(&cpus.to_string(), cpus),
                priority,
                declared_memory,
                group,
                ..spec
            });
        }
        Step::Grow(job, usage) => farm.grow(running(job)?, usage),
        Step::Finish(job) => farm.finish(running(job)?),
        Step::Park(job, size) => farm.park(running(job)?, size),
        Step::Evict(job, peak) => farm.evict(running(job)?, peak),
        Step::Suspect(job) => {
            let kill = MemoryKill { alone: false, budget: ByteSize::mib(1000), suspected: true };
            farm.report(running(job)?, 100, Outcome::OutOfMemory(kill));
        }
        Step::Fault(job) => {
            let full = |cause| Outcome::DiskFull { reason: "the disk is full".into(), cause };
            let causes = [crate::DiskCause::Own, crate::DiskCause::Other];
            let outcome = causes.get(job % 3).copied().map_or(Outcome::Fault("it broke".into()), full);
            farm.report(running(job)?, 0, outcome);
        }
        Step::Repeat(lease) => {
            let (worker, lease) = *granted.get(lease % granted.len().max(1))?;
            farm.handle(Event::Finished { worker, lease, peak: ByteSize(1), outcome: Outcome::Completed });
        }
        Step::Watch(job, watched) => _ = farm.handle(Event::Watched { job: any_job(job), watched }),
        Step::Reprioritize(job) => {
            _ = farm.handle(Event::Reprioritize { job: any_job(job), priority: -2, user: user("late", 1) });
        }
        Step::Join(number, kept) => {
            let (worker, (capacity, slots)) = (id(number), WORKERS[number]);
            let leases = granted.iter().filter(|run| kept && run.0 == worker).map(|run| run.1).collect();
            let spec = worker_spec(worker.0, capacity, slots);
            farm.budgets.insert(worker, spec.capacity);
            farm.handle(Event::Joined { worker, budget: spec.capacity, spec, leases });
        }
        Step::Disconnect(worker) => {
            farm.budgets.remove(&id(worker));
            farm.handle(Event::Disconnected { worker: id(worker) });
        }
        Step::Leave(worker) => _ = farm.handle(Event::Left { worker: id(worker) }),
        Step::Drain(worker) => _ = farm.handle(Event::Drain { worker: id(worker), timeout: None }),
        Step::Shrink(worker, percent) => {
            *farm.budgets.get_mut(&id(worker))? = ByteSize::mib(WORKERS[worker].0).percent(percent);
            farm.advance(1);
        }
        Step::Advance(seconds) => farm.advance(seconds),
    }
    Some(())
}

/// Checks the scheduler's state against its effects, and that each worker with a new lease had the resources for it.
fn check_invariants(farm: &TestFarm, granted: &[(WorkerId, LeaseId)]) {
    let mut recorded = BTreeMap::new();
    for (id, worker) in &farm.scheduler.workers {
        recorded.extend(worker.runs.iter().map(|run| (run.job, (*id, run.lease))));
        assert!(
            worker
                .runs
                .iter()
                .map(|run| run.compute)
                .sum::<resources::ComputeResources>()
                .fit_in(worker.compute)
        );
        assert!(worker.runs.len() == 1 || !worker.runs.iter().any(|run| run.exclusive));
        let Some(newest) = worker.runs.last().filter(|run| !granted.contains(&(*id, run.lease))) else {
            continue;
        };
        assert!(worker.connected && worker.drain.is_none() && newest.reserved <= worker.budget);
        // A run that overcommits counts what the others use, rather than what they have reserved.
        let may_overcommit =
            farm.scheduler.jobs[&newest.job].spec.estimate.duration.is_some_and(|time| time.as_secs() <= 120)
                && newest.reserved <= worker.budget.percent(20);
        let others = worker.runs.iter().filter(|run| run.lease != newest.lease);
        let taken: ByteSize = others.map(|run| if may_overcommit { run.usage } else { run.reserved }).sum();
        assert!(worker.runs.len() == 1 || taken + newest.reserved <= worker.eviction_threshold());
    }
    assert_eq!(recorded, farm.running);
    let runs = farm.scheduler.workers.values().flat_map(|worker| &worker.runs);
    assert_eq!(
        runs.filter(|run| run.parked.is_some()).map(|run| run.job).collect::<BTreeSet<_>>(),
        farm.parked
    );
    let queued: usize = farm.scheduler.pool_states.values().map(|pool| pool.queue.len()).sum();
    assert_eq!(farm.scheduler.accounts.iter().map(|(_, account)| account.queued).sum::<usize>(), queued);
    assert_eq!(queued + farm.running.len() + farm.endings.len(), farm.labels.len());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn nothing_leaks_no_budget_is_exceeded_and_every_action_ends_once(steps in prop::collection::vec(step(), 1..150)) {
        let (mut farm, mut granted) = (TestFarm::new(&WORKERS), Vec::new());
        for step in &steps {
            apply(&mut farm, step, &granted);
            check_invariants(&farm, &granted);
            granted.extend(farm.running.values().filter(|run| !granted.contains(run)).copied().collect::<Vec<_>>());
        }
        // The remaining workers finish their jobs, and the other jobs fail when they have waited long enough.
        for worker in farm.scheduler.workers_where(|worker| worker.drain.is_some()) {
            farm.handle(Event::Left { worker });
        }
        for _ in 0..100 {
            while apply(&mut farm, &Step::Finish(0), &[]).is_some() {}
            if farm.endings.len() < farm.labels.len() {
                farm.advance(10);
            }
        }
        prop_assert_eq!(farm.endings.len(), farm.labels.len());
        check_invariants(&farm, &granted);
        prop_assert!(farm.scheduler.jobs.is_empty() && farm.scheduler.timers.is_empty());
        prop_assert_eq!(farm.scheduler.accounts.iter().count(), 0);
        prop_assert!((0..3).all(|group| farm.scheduler.groups.peak(Some(GroupId(group))) == ByteSize::ZERO));
    }
}
