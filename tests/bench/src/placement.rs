//! Times the scheduler alone, with simulated workers and a queue that is kept full.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use headroom_proto::{ByteSize, PoolName};
use headroom_scheduler::{
    Devices, Effect, Estimate, Event, GroupId, JobId, JobSpec, LeaseId, Outcome, Platform, Policy, Pools,
    Scheduler, Time, User, WorkerId, WorkerSpec,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random};

use crate::median;

const PLACEMENTS: u32 = 50_000;
const USERS: u64 = 20;

#[derive(clap::Args)]
pub struct Placement {
    #[arg(long, default_value_t = 2000)]
    workers: u32,
    #[arg(long, default_value_t = 200_000)]
    queued: u32,
}

struct Farm {
    scheduler: Scheduler,
    random: Random,
    now: Time,
    /// The duration of each job, indexed by its id.
    durations: Vec<Duration>,
    running: BinaryHeap<Reverse<(Time, WorkerId, LeaseId, ByteSize)>>,
    started: u32,
}

impl Placement {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.workers >= 10 && self.queued >= 10,
            "--workers and --queued must be at least 10, since a tenth is run too"
        );
        let mut rates = [Vec::new(), Vec::new()];
        for seed in 0..3 {
            for (rates, part) in rates.iter_mut().zip([10, 1]) {
                rates.push(placements_a_second(seed, self.workers / part, self.queued / part)?);
            }
        }
        println!("| Workers | Queued | Placements | Each |\n|---|---|---|---|");
        for (rate, part) in rates.map(median).into_iter().zip([10, 1]) {
            println!(
                "| {} | {} | {rate:.0}/s | {:.1} µs |",
                self.workers / part,
                self.queued / part,
                1e6 / rate
            );
        }
        Ok(())
    }
}

/// Measures the rate of placements. The time of each includes its action's submission and completion.
fn placements_a_second(seed: u64, workers: u32, queued: u32) -> Result<f64> {
    let policy = Policy { worker_timeout: Duration::from_hours(1000), ..Policy::default() };
    let mut farm = Farm {
        scheduler: Scheduler::new(policy, Pools::new(Vec::new(), Vec::new()), 1),
        random: Random::seed_from_u64(seed),
        now: Time::default(),
        durations: Vec::new(),
        running: BinaryHeap::new(),
        started: 0,
    };
    for number in 0..workers {
        let (slots, capacity) = [(8, 16), (16, 32), (16, 64), (32, 128)][number as usize % 4];
        let spec = WorkerSpec {
            name: number.to_string(),
            pool: PoolName::default(),
            platform: Platform::default(),
            slots,
            capacity: ByteSize::gib(capacity),
            ..WorkerSpec::default()
        };
        farm.handle(Event::Joined {
            worker: WorkerId(number.into()),
            budget: spec.capacity,
            spec,
            leases: Vec::new(),
        });
    }
    let fill = |farm: &mut Farm| {
        while farm.durations.len() < (farm.started + queued) as usize {
            farm.submit();
        }
    };
    fill(&mut farm);
    let (began, before) = (Instant::now(), farm.started);
    while farm.started < before + PLACEMENTS {
        let Reverse((end, worker, lease, peak)) = farm.running.pop().context("nothing runs")?;
        farm.now = end;
        farm.handle(Event::Finished { worker, lease, peak, outcome: Outcome::Completed });
        fill(&mut farm);
    }
    let rate = f64::from(farm.started - before) / began.elapsed().as_secs_f64();
    ensure!(farm.running.len() > 4 * workers as usize, "the workers were left idle");
    Ok(rate)
}

impl Farm {
    fn handle(&mut self, event: Event) {
        for effect in self.scheduler.handle(event, self.now) {
            if let Effect::Start { worker, lease, job, reserved, .. } = effect {
                let duration = usize::try_from(job.0)
                    .ok()
                    .and_then(|job| self.durations.get(job))
                    .copied()
                    .unwrap_or_default();
                self.running.push(Reverse((self.now + duration, worker, lease, reserved)));
                self.started += 1;
            }
        }
    }

    /// Submits a random job. Most are small and short, and one in fifty takes up to 12 GiB and ten minutes. A fifth
    /// have no history.
    fn submit(&mut self) {
        let weight = self.random.random_range(1..=100)
            * [1, 1, 1, 3][self.random.random_range(0..4)]
            * if self.random.random_ratio(1, 50) { 4 } else { 1 };
        let (duration, is_known) = (
            Duration::from_millis(weight * self.random.random_range(100..500)),
            self.random.random_ratio(4, 5),
        );
        let job = JobId(self.durations.len() as u64);
        self.durations.push(duration);
        let spec = JobSpec {
            label: "a.cc".into(),
            pool: PoolName::default(),
            constraints: Arc::default(),
            user: User { name: format!("user{}", job.0 % USERS).into(), weight: 1 },
            priority: 0,
            declared_memory: ByteSize::ZERO,
            devices: Devices::default(),
            estimate: Estimate {
                duration: is_known.then_some(duration),
                measured: is_known,
                ..Estimate::guess(ByteSize::mib(10 * weight))
            },
            is_parkable: true,
            large_inputs: Box::default(),
            group: Some(GroupId(job.0 / 8)),
        };
        self.handle(Event::Submit { job, spec });
    }
}
