//! Decides which jobs to submit and which to end, given the actions that wait. This module does no I/O.

use std::cmp::Reverse;

use headroom_proto::{ByteSize, limits::memory_threshold};
use headroom_scheduler::WorkerRequest;

use super::config::{JobSize, SlurmConfig};

/// The stages of a job's life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobState {
    /// The job waits in Slurm's queue.
    Pending,
    /// The job runs, but its worker has not joined.
    Starting,
    /// The job's worker is connected, and runs this many actions.
    Working { runs: usize },
    /// The job's worker is draining or has left, or the job is being cancelled.
    Ending,
}

impl JobState {
    /// Returns the state's name in the farm's status.
    pub fn name(self) -> &'static str {
        let [working, starting, pending, ending] = headroom_support::text::SLURM_STATES;
        match self {
            Self::Pending => pending,
            Self::Starting => starting,
            Self::Working { .. } => working,
            Self::Ending => ending,
        }
    }
}

/// The state of a size's back-off, which decides whether another job of that size may be submitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// The last job failed, and the next must wait.
    BackingOff,
    /// Several jobs in a row have failed, so a larger size is submitted instead. This size is still tried now and then.
    Failing {
        is_retry_due: bool,
    },
}

/// What to expect of the next job of one size.
#[derive(Debug, Clone, Copy)]
pub struct SizeForecast {
    pub capacity: ByteSize,
    pub health: Health,
}

/// The changes to make to a pool's jobs. Jobs and sizes are named by their indices in the arguments of [`plan`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The size of the next job to submit.
    pub submit: Option<usize>,
    /// A job to end now, because the pool is at `max-jobs` and some action cannot run without a larger job.
    pub displace: Option<usize>,
    /// The pending jobs that no action waits for.
    pub surplus: Vec<usize>,
}

/// Returns the size that suits `request` best and then, if that one is failing, the size to use instead.
pub fn sizes_for(
    config: &SlurmConfig,
    request: &WorkerRequest,
    forecasts: &[SizeForecast],
) -> impl Iterator<Item = usize> + use<> {
    let sizes = &config.sizes;
    // If the last jobs of every size were too small for the request, the next may still get all that it asks for.
    let is_known_to_fit = forecasts.iter().any(|forecast| request.capacity <= forecast.capacity);
    let capacity =
        |size: usize| if is_known_to_fit { forecasts[size].capacity } else { sizes[size].capacity() };
    let fitting = || (0..sizes.len()).filter(|size| request.capacity <= capacity(*size));
    let missing_cores = |size: &usize| request.cpus.saturating_sub(sizes[*size].cores);
    let best = fitting().min_by_key(missing_cores);
    let healthy = fitting().filter(|size| !matches!(forecasts[*size].health, Health::Failing { .. }));
    best.into_iter().chain(healthy.min_by_key(missing_cores).filter(|size| Some(*size) != best))
}

/// Compares the waiting actions' `requests` with `jobs`, which has each job's size and state, the oldest first.
pub fn plan(
    config: &SlurmConfig,
    requests: &[WorkerRequest],
    jobs: &[(usize, JobState)],
    forecasts: &[SizeForecast],
) -> Plan {
    let sizes = &config.sizes;
    let mut requests_by_size = vec![Vec::new(); sizes.len()];
    for request in requests {
        sizes_for(config, request, forecasts).for_each(|size| requests_by_size[size].push(*request));
    }

    let mut plan = Plan::default();
    let of_size = |size| {
        jobs.iter().enumerate().filter(move |(_, job)| job.0 == size).map(|(index, job)| (index, job.1))
    };
    let mut short_sizes = Vec::new();
    for (size, requests) in requests_by_size.iter_mut().enumerate() {
        let upcoming =
            || of_size(size).filter(|(_, state)| matches!(state, JobState::Pending | JobState::Starting));
        let (needed, count) = (jobs_needed(requests, &sizes[size], config.gpus()), upcoming().count());
        let pending = upcoming().filter(|(_, state)| *state == JobState::Pending).map(|(index, _)| index);
        plan.surplus.extend(pending.rev().take(count.saturating_sub(needed)));
        // A failing size gets one job at a time, which is enough to find out whether it works again.
        let health = forecasts[size].health;
        let may_try =
            health == Health::Ready || health == Health::Failing { is_retry_due: true } && count == 0;
        if needed > count && may_try && of_size(size).count() < sizes[size].max_jobs as usize {
            short_sizes
                .push((size, count == 0 && requests.iter().any(|request| !request.fits_connected_worker)));
        }
    }
    // Sizes take turns, so that many small actions cannot use up every job.
    let next = short_sizes
        .into_iter()
        .min_by_key(|(size, is_urgent)| (!is_urgent, of_size(*size).count(), Reverse(*size)));
    match next {
        Some((size, _)) if jobs.len() < config.max_jobs as usize => plan.submit = Some(size),
        Some((size, true)) if jobs.iter().all(|(_, state)| *state != JobState::Ending) => {
            let cost = |(index, (job_size, state)): (usize, &(usize, JobState))| match *state {
                JobState::Pending if *job_size < size || plan.surplus.contains(&index) => {
                    Some((0, Reverse(index)))
                }
                JobState::Working { runs } if *job_size <= size => Some((1 + runs, Reverse(index))),
                _ => None,
            };
            plan.displace = jobs.iter().enumerate().filter_map(cost).min().map(|(_, Reverse(index))| index);
        }
        _ => {}
    }
    plan
}

/// Returns how many jobs of `size` would start all of `requests` at once. Each job is packed with the largest requests
/// that are left, and then with the smallest.
fn jobs_needed(requests: &mut [WorkerRequest], size: &JobSize, gpus: u32) -> usize {
    requests.sort_unstable_by_key(|request| request.memory);
    let (mut left, mut jobs) = (&*requests, 0);
    while let [rest @ .., first] = left {
        let mut used = (first.memory, first.cpus.max(1), first.gpus);
        let mut try_add = |request: &WorkerRequest| {
            let sum = (
                ByteSize(used.0.0.saturating_add(request.memory.0)),
                used.1.saturating_add(request.cpus.max(1)),
                used.2.saturating_add(request.gpus),
            );
            let fits = sum.0 <= memory_threshold(size.capacity()) && sum.1 <= size.cores && sum.2 <= gpus;
            used = if fits { sum } else { used };
            fits
        };
        left = rest;
        loop {
            left = match left {
                [rest @ .., largest] if try_add(largest) => rest,
                [smallest, rest @ ..] if try_add(smallest) => rest,
                _ => break,
            };
        }
        jobs += 1;
    }
    jobs
}

#[cfg(test)]
mod tests {
    use std::{path::PathBuf, time::Duration};

    use headroom_proto::PoolName;

    use super::{Health::*, JobState::*, *};

    const SMALL: usize = 0;
    const LARGE: usize = 1;

    fn config() -> SlurmConfig {
        let size = |name: &str, gib, max_jobs| JobSize {
            name: name.into(),
            memory: ByteSize::gib(gib),
            cores: 4,
            partition: None,
            max_jobs,
        };
        SlurmConfig {
            pool: PoolName::default(),
            sizes: vec![size("small", 4, 3), size("large", 16, 2)],
            max_jobs: 3,
            time: Duration::from_hours(4),
            memory_request: None,
            account: None,
            qos: None,
            gres: None,
            setup: String::new(),
            scratch: None,
            program: None,
            server: None,
            log_dir: PathBuf::new(),
            sbatch_args: Vec::new(),
            worker_args: Vec::new(),
            idle_timeout: Duration::from_mins(2),
            max_wait: Duration::from_hours(1),
            submit_interval: Duration::from_secs(1),
        }
    }

    /// Plans for requests of these sizes in MiB. No connected worker can run a request of over 4,000 MiB.
    fn plan_for(requests: &[u64], jobs: &[(usize, JobState)], health: [Health; 2]) -> Plan {
        let config = config();
        let request = |mib: &u64| {
            let memory = ByteSize::mib(*mib);
            WorkerRequest {
                capacity: memory,
                min_memory: memory,
                memory,
                cpus: 1,
                gpus: 0,
                fits_connected_worker: *mib < 4000,
            }
        };
        let forecasts = [SMALL, LARGE]
            .map(|size| SizeForecast { capacity: config.sizes[size].capacity(), health: health[size] });
        plan(&config, &requests.iter().map(request).collect::<Vec<_>>(), jobs, &forecasts)
    }

    /// Returns the sizes that are submitted until there are enough jobs.
    fn submitted(requests: &[u64], health: [Health; 2]) -> Vec<usize> {
        let mut jobs = Vec::new();
        while let Some(size) = plan_for(requests, &jobs, health).submit {
            jobs.push((size, Pending));
        }
        jobs.into_iter().map(|(size, _)| size).collect()
    }

    #[test]
    fn jobs_are_as_many_and_as_large_as_the_actions_need() {
        for (requests, expected) in [
            (&[][..], &[][..]),
            (&[200; 4], &[SMALL]),
            (&[200; 5], &[SMALL, SMALL]),
            (&[2500, 2500, 200, 200], &[SMALL, SMALL]),
            (&[14_336], &[LARGE]),
            (&[14_336, 200], &[LARGE, SMALL]),
            (&[7000, 7000], &[LARGE]),
            (&[14_336; 9], &[LARGE, LARGE]),
            (&[200; 999], &[SMALL; 3]),
        ] {
            assert_eq!(submitted(requests, [Ready; 2]), expected, "{requests:?}");
        }
    }

    #[test]
    fn a_larger_size_replaces_only_one_that_keeps_failing() {
        assert!(submitted(&[200], [BackingOff, Ready]).is_empty());
        assert_eq!(submitted(&[200], [Failing { is_retry_due: false }, Ready]), [LARGE]);
        assert_eq!(submitted(&[200; 9], [Failing { is_retry_due: true }; 2]), [SMALL]);
    }

    #[test]
    fn the_newest_pending_jobs_are_surplus() {
        let jobs = [(SMALL, Pending), (SMALL, Pending), (LARGE, Starting)];
        assert_eq!(plan_for(&[200], &jobs, [Ready; 2]).surplus, [1]);
    }

    #[test]
    fn a_large_job_displaces_small_ones_but_one_at_a_time() {
        let busy = |runs| (SMALL, Working { runs });
        let displaced = |jobs: &[_]| plan_for(&[200, 14_336], jobs, [Ready; 2]).displace;
        assert_eq!(displaced(&[busy(4), busy(1), busy(4)]), Some(1));
        assert_eq!(displaced(&[busy(0), busy(1), (SMALL, Pending)]), Some(2));
        assert_eq!(displaced(&[busy(4), (SMALL, Ending), busy(4)]), None);
        assert_eq!(displaced(&[busy(4), (LARGE, Pending), busy(4)]), None);
    }
}
