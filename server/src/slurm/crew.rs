//! One pool's jobs: the loop that compares them with the queue, and submits or ends them.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use headroom_proto::{connect::ServerUrl, text, v1};
use tokio::time::Instant;
use tonic::Status;

use super::{
    SlurmConfig, USER,
    commands::{self, Failure, Listed},
    logs,
    plan::{self, Health, Prospect, State},
    script,
    standing::Standing,
};
use crate::{
    auth::{Gate, Grant},
    execution::Farm,
    scheduler::{Demand, Hired, Offer, Want, WorkerId},
};

const ROUND: Duration = Duration::from_millis(500);
/// squeue is run soon after any change, and then less and less often.
const FIRST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(30);
/// A job that has run this long, or for `max-wait`, without its worker joining is cancelled.
const LONGEST_START: Duration = Duration::from_mins(20);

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
    farm: Farm,
    gate: Arc<Gate>,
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
    pub fn new(config: SlurmConfig, url: ServerUrl, farm: Farm, gate: Arc<Gate>) -> Self {
        Self {
            standings: config.sizes.iter().map(|_| Standing::default()).collect(),
            config,
            url,
            farm,
            gate,
            jobs: Vec::new(),
            is_certain: false,
            blindness: None,
            gave_up: false,
            next_poll: Instant::now(),
            poll_gap: FIRST_POLL,
            next_submission: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        while self.round().await.is_ok() {
            tokio::time::sleep(ROUND.min(self.config.submit_interval).max(Duration::from_millis(20))).await;
        }
    }

    async fn round(&mut self) -> Result<(), Status> {
        self.standings.iter_mut().for_each(Standing::forget_the_old);
        self.offer().await?;
        if self.next_poll <= Instant::now() && (!self.is_certain || !self.jobs.is_empty()) {
            self.poll().await?;
        }
        let demand = self.farm.demand(&self.config.pool).await?;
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
                    Some(worker) => self.farm.dismiss(worker).await?,
                    None => unwanted.push(job.id.clone()),
                }
                (job.state, job.has_served) = (State::Ending, true);
            }
        }
        if !unwanted.is_empty() && self.farm.is_in_term().await {
            self.cancel(&unwanted, true).await;
        }
        if let Some(size) = plan.submit.filter(|_| self.is_certain && self.next_submission <= now)
            && self.farm.is_in_term().await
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

    async fn offer(&mut self) -> Result<(), Status> {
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
        let offer = Offer {
            largest: usable.map(|(_, prospect)| prospect.capacity).max(),
            status: v1::SlurmStatus { jobs: jobs.collect(), error: error.unwrap_or_default() },
            gave_up: std::mem::take(&mut self.gave_up),
        };
        self.farm.offer(&self.config.pool, offer).await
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
    fn shortcoming(&self, size: usize, hired: &Hired, wants: &[Want]) -> Option<Failure> {
        let prospects = self.prospects();
        let is_let_down = |want: &&Want| {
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

    fn poll_soon(&mut self) {
        self.poll_gap = FIRST_POLL;
        self.next_poll = self.next_poll.min(Instant::now() + FIRST_POLL);
    }

    /// What the names of this pool's jobs start with. The size, the server's mark and the token's id follow.
    fn prefix(&self) -> String {
        format!("headroom:{}:", self.config.pool)
    }

    /// It tells this server's jobs from those of another that the same Unix user runs.
    fn mark(&self) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = if self.url.is_loopback() { host.as_str() } else { "" };
        hex::encode(&blake3::hash(format!("{host}{}", self.url).as_bytes()).as_bytes()[..3])
    }

    async fn poll(&mut self) -> Result<(), Status> {
        let listed = commands::list().await;
        self.next_poll = Instant::now() + self.poll_gap;
        self.poll_gap = (2 * self.poll_gap).min(LONGEST_POLL);
        match listed {
            Ok(listed) => {
                (self.is_certain, self.blindness) = (true, None);
                self.reconcile(listed).await;
            }
            Err(failure) => {
                self.blindness = Some(failure.message.clone());
                if failure.is_lasting {
                    (0..self.config.sizes.len())
                        .for_each(|size| self.fail(size, failure.clone(), Instant::now()));
                }
            }
        }
        self.offer().await
    }

    /// Makes `jobs` and the tokens agree with what Slurm has.
    async fn reconcile(&mut self, mut listed: Vec<Listed>) {
        let pool = self.config.pool.to_string();
        let own = self
            .gate
            .tokens
            .list()
            .into_iter()
            .filter(|token| token.user == USER && token.pools.contains(&pool));
        let mut unused: HashSet<_> = own.map(|token| token.id).collect();
        let mut before: HashMap<_, _> = self.jobs.drain(..).map(|job| (job.id.clone(), job)).collect();
        let (prefix, own_mark, mut strays) = (self.prefix(), self.mark(), Vec::new());
        let patience = LONGEST_START.min(self.config.max_wait);
        listed.sort_by_key(|job| job.id.parse::<u64>().ok());
        for Listed { id, state, name, reason } in listed {
            let parts: Vec<_> =
                name.strip_prefix(&prefix).into_iter().flat_map(|rest| rest.split(':')).collect();
            let [size, mark, token] = parts[..] else { continue };
            let size = self.config.sizes.iter().position(|known| known.name == size);
            let size = match (size, mark == own_mark, unused.contains(token)) {
                (Some(size), true, true) => size,
                (_, false, false) => continue,
                // It has no valid token, looks for the server elsewhere, or is of a size that is gone.
                _ => {
                    strays.extend((state != "COMPLETING").then_some(id));
                    continue;
                }
            };
            unused.remove(token);
            let mut job = before.remove(&id).unwrap_or_else(|| Job::new(id, size));
            job.reason = text::one_line(&reason).chars().take(200).collect();
            job.state = match state.as_str() {
                _ if job.worker.is_some() => job.state,
                "PENDING" => State::Pending,
                "RUNNING" | "CONFIGURING" if !job.has_served => State::Starting,
                _ => State::Ending,
            };
            job.starting_since =
                (job.state == State::Starting).then(|| job.starting_since.unwrap_or_else(Instant::now));
            let is_stuck = job.starting_since.is_some_and(|since| since.elapsed() > patience);
            if is_stuck {
                let (id, wait) = (&job.id, humantime::format_duration(patience));
                let why = format!(
                    "Job {id} ran for {wait} and its worker did not join. A line of `setup` may hang"
                );
                self.fail(size, Failure::lasting(why), job.submitted);
                (job.state, job.has_served) = (State::Ending, true);
            }
            // A suspended job has lost its actions, and would keep its place for as long as it sleeps.
            if is_stuck || job.worker.is_none() && matches!(&*state, "SUSPENDED" | "STOPPED") {
                strays.push(job.id.clone());
            }
            self.jobs.push(job);
        }
        // The newest of each size speaks for the rest, which spares the controller.
        let failed = before.into_values().filter(|job| !job.has_served);
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|job| (job.size, Reverse(job.submitted)));
        failed.dedup_by_key(|job| job.size);
        for job in failed {
            let failure = match commands::interruption(&job.id).await {
                Some(failure) => failure,
                None => logs::post_mortem(&self.config.log_dir, &job.id).await,
            };
            self.fail(job.size, failure, job.submitted);
        }
        // Another scheduler's jobs would look like strays.
        if strays.is_empty() && unused.is_empty() || !self.farm.is_in_term().await {
            return;
        }
        if !strays.is_empty() {
            self.cancel(&strays, false).await;
        }
        if !unused.is_empty() {
            // What cannot be revoked now is found again.
            _ = self.gate.tokens.revoke(&Vec::from_iter(unused), "").await;
        }
    }

    async fn cancel(&mut self, ids: &[String], only_if_pending: bool) {
        match commands::cancel(ids, only_if_pending).await {
            Ok(()) => tracing::info!("cancelled Slurm jobs that are not needed: {}", ids.join(", ")),
            Err(failure) => tracing::warn!("{}", failure.message),
        }
        self.poll_soon();
    }

    async fn submit(&mut self, index: usize) -> Result<(), Failure> {
        let (config, size) = (&self.config, &self.config.sizes[index]);
        let program = config.program.clone().map_or_else(own_program, Ok)?;
        logs::prepare(config.log_dir.clone()).await?;
        let grant = Grant::parse(USER, &["worker".into()], &[], &[config.pool.to_string()]);
        let grant = grant.map_err(|error| Failure::lasting(error.0))?;
        let (token, secret) = self.gate.tokens.create(grant, None).await.map_err(|status| {
            Failure::passing(format!("The server cannot make a job's token: {}", status.message()))
        })?;
        let name = format!("{}{}:{}:{}", self.prefix(), size.name, self.mark(), token.id);
        let script = script::script(config, &program, &self.url, &secret);
        let id = commands::submit(&script::arguments(config, size, &name), &script, &config.log_dir).await?;
        tracing::info!(
            "submitted Slurm job {id} for pool \"{}\", with {} and {} cores",
            config.pool,
            size.memory,
            size.cores
        );
        self.jobs.push(Job::new(id, index));
        Ok(())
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

/// After an upgrade in place, Linux marks the old file's name, and the new file has the plain one.
fn own_program() -> Result<PathBuf, Failure> {
    let path = std::env::current_exe().map_err(|error| {
        Failure::lasting(format!("The server cannot find its own program: {error}. Set `program`"))
    })?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or_else(|| path.clone(), Into::into))
}
