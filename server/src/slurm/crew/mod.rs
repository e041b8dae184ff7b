//! One pool's jobs: the loop that compares them with the queue, and submits or ends them.

mod roster;

use std::{collections::HashMap, sync::Arc, time::Duration};

use headroom_client::connect::ServerUrl;
use headroom_proto::v1;
use headroom_scheduler::{Demand, ProvisionedWorker, ProvisioningOffer, WorkerId, WorkerRequest};
use tokio::time::Instant;

use super::{
    SlurmConfig,
    commands::Failure,
    plan::{self, Health, Prospect, State},
    standing::Standing,
};
use crate::{
    auth::Authenticator,
    execution::{ExecutionError, ExecutionService},
};

const ROUND: Duration = Duration::from_millis(500);

struct Job {
    id: String,
    size: usize,
    state: State,
    reason: String,
    worker: Option<WorkerId>,
    /// If it has not, its end is a failure.
    has_served: bool,
    submitted: Instant,
    starting_since: Option<Instant>,
    spare_since: Option<Instant>,
}

pub struct Crew {
    config: SlurmConfig,
    url: ServerUrl,
    execution: ExecutionService,
    authenticator: Arc<Authenticator>,
    /// The oldest first.
    jobs: Vec<Job>,
    /// For each size.
    standings: Vec<Standing>,
    /// Whether `jobs` is whole. It is not at the start, nor after sbatch failed, since the job may exist all the same.
    is_certain: bool,
    /// Why the last squeue failed.
    blindness: Option<String>,
    gave_up: bool,
    next_poll: Instant,
    poll_gap: Duration,
    next_submission: Instant,
}

impl Crew {
    pub fn new(
        config: SlurmConfig,
        url: ServerUrl,
        execution: ExecutionService,
        authenticator: Arc<Authenticator>,
    ) -> Self {
        Self {
            standings: config.sizes.iter().map(|_| Standing::default()).collect(),
            config,
            url,
            execution,
            authenticator,
            jobs: Vec::new(),
            is_certain: false,
            blindness: None,
            gave_up: false,
            next_poll: Instant::now(),
            poll_gap: roster::FIRST_POLL,
            next_submission: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        while self.round().await.is_ok() {
            tokio::time::sleep(ROUND.min(self.config.submit_interval).max(Duration::from_millis(20))).await;
        }
    }

    async fn round(&mut self) -> Result<(), ExecutionError> {
        self.standings.iter_mut().for_each(Standing::forget_the_old);
        self.offer().await?;
        if self.next_poll <= Instant::now() && (!self.is_certain || !self.jobs.is_empty()) {
            self.poll().await?;
        }
        let demand = self.execution.demand(&self.config.pool).await?;
        let offered = self.prospects();
        self.meet(&demand);
        if offered
            .iter()
            .zip(self.prospects())
            .any(|(before, now)| now.capacity < before.capacity.percent(90))
        {
            // Actions that waited for more than a size brings may now take what there is.
            return self.offer().await;
        }
        let jobs: Vec<_> = self.jobs.iter().map(|job| (job.size, job.state)).collect();
        let plan = plan::plan(&self.config, &demand.wants, &jobs, &self.prospects());

        let (now, mut unwanted) = (Instant::now(), Vec::new());
        for (index, job) in self.jobs.iter_mut().enumerate() {
            job.spare_since = plan.spare.contains(&index).then(|| job.spare_since.unwrap_or(now));
            // Its place in Slurm's queue is worth keeping between two builds.
            let is_overdue = job.spare_since.is_some_and(|since| since + self.config.idle_timeout <= now);
            if is_overdue || plan.make_room == Some(index) {
                match job.worker {
                    Some(worker) => self.execution.drain_worker(worker).await?,
                    None => unwanted.push(job.id.clone()),
                }
                (job.state, job.has_served) = (State::Ending, true);
            }
        }
        if !unwanted.is_empty() && self.execution.is_still_leader().await {
            self.cancel(&unwanted, true).await;
        }
        if let Some(size) = plan.submit.filter(|_| self.is_certain && self.next_submission <= now)
            && self.execution.is_still_leader().await
        {
            self.next_submission = now + self.config.submit_interval;
            if let Err(failure) = self.submit(size).await {
                self.is_certain = false;
                self.fail(size, failure, now);
            }
            self.poll_soon();
        }
        Ok(())
    }

    async fn offer(&mut self) -> Result<(), ExecutionError> {
        let usable = self.prospects().into_iter().enumerate().filter(|(size, prospect)| {
            !matches!(prospect.health, Health::Broken { .. })
                || self.jobs.iter().any(|job| job.size == *size && job.state != State::Ending)
        });
        let jobs = self.jobs.iter().map(|job| v1::SlurmJob {
            id: job.id.clone(),
            size: self.config.sizes[job.size].name.clone(),
            state: job.state.name().into(),
            reason: if job.state == State::Pending { job.reason.clone() } else { String::new() },
        });
        let complaint = self.standings.iter().filter_map(Standing::complaint).max();
        let error = self.blindness.clone().or(complaint.map(|(_, message)| message.into()));
        let offer = ProvisioningOffer {
            largest: usable.map(|(_, prospect)| prospect.capacity).max(),
            status: v1::SlurmStatus { jobs: jobs.collect(), error: error.unwrap_or_default() },
            gave_up: std::mem::take(&mut self.gave_up),
        };
        self.execution.offer(&self.config.pool, offer).await
    }

    fn prospects(&self) -> Vec<Prospect> {
        let all = self.config.sizes.iter().zip(&self.standings);
        all.map(|(size, standing)| Prospect {
            capacity: standing.capacity(size.capacity()),
            health: standing.health(),
        })
        .collect()
    }

    fn fail(&mut self, size: usize, failure: Failure, tried: Instant) {
        if self.standings[size].complaint().is_none_or(|(_, earlier)| earlier != failure.message) {
            tracing::warn!("pool \"{}\": {}", self.config.pool, failure.message);
        }
        self.gave_up |= self.standings[size].fail(failure, tried);
    }

    /// Matches the connected workers with their jobs.
    fn meet(&mut self, demand: &Demand) {
        let workers: HashMap<_, _> = demand.workers.iter().map(|hired| (&hired.job, hired)).collect();
        let (mut has_lost_one, mut budgets, mut arrivals) =
            (false, vec![None; self.standings.len()], Vec::new());
        for job in &mut self.jobs {
            let hired = workers.get(&job.id);
            match hired {
                Some(hired) if hired.is_draining => job.state = State::Ending,
                Some(hired) => job.state = State::Working { runs: hired.runs },
                None if job.worker.is_some() => (job.state, has_lost_one) = (State::Ending, true),
                None => {}
            }
            if let Some(hired) = hired {
                budgets[job.size] = budgets[job.size].max(Some(hired.budget));
                if !std::mem::replace(&mut job.has_served, true) {
                    arrivals.push((job.size, job.submitted, *hired));
                }
            }
            job.worker = hired.map(|hired| hired.worker);
        }
        for (standing, budget) in self.standings.iter_mut().zip(budgets) {
            if let Some(budget) = budget {
                standing.brings(budget);
            }
        }
        for (size, submitted, hired) in arrivals {
            match self.shortcoming(size, hired, &demand.wants) {
                Some(failure) => self.fail(size, failure, submitted),
                None => self.standings[size].succeed(),
            }
        }
        if has_lost_one {
            self.poll_soon();
        }
    }

    /// Why a worker that has just joined is of no use to an action that waits for its size.
    fn shortcoming(
        &self,
        size: usize,
        hired: &ProvisionedWorker,
        wants: &[WorkerRequest],
    ) -> Option<Failure> {
        let prospects = self.prospects();
        let is_let_down = |want: &&WorkerRequest| {
            // A guess gives way once the scheduler hears what this size brings.
            let is_guess = want.floor <= hired.budget && hired.budget < want.capacity;
            !want.is_served
                && !is_guess
                && plan::sizes_for(&self.config, want, &prospects).next() == Some(size)
        };
        let needed = wants.iter().filter(is_let_down).map(|want| want.floor).max()?;
        let (job, budget, asked) = (&hired.job, hired.budget, self.config.sizes[size].capacity());
        Some(if needed > budget {
            Failure::lasting(format!(
                "Job {job} has {budget} for actions in place of {asked}, and one needs {needed}. Its log says why"
            ))
        } else {
            // Another node may do.
            Failure::passing(format!("Job {job} lacks the facts or the time that a waiting action needs"))
        })
    }
}

impl Job {
    fn new(id: String, size: usize) -> Self {
        Self {
            id,
            size,
            state: State::Pending,
            reason: String::new(),
            worker: None,
            has_served: false,
            submitted: Instant::now(),
            starting_since: None,
            spare_since: None,
        }
    }
}
