//! Which jobs to submit and which to give up, for the actions that wait. There is no I/O here.

use std::cmp::Reverse;

use headroom_proto::{ByteSize, limits::memory_line};
use headroom_scheduler::WorkerRequest;

use super::{Size, SlurmConfig};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Pending,
    /// It runs, but its worker has not joined.
    Starting,
    Working {
        runs: usize,
    },
    Ending,
}

impl State {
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

/// How the submissions of one size go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// The last one failed, and the next must wait.
    Resting,
    /// So many have failed that a larger size stands in. It may or may not be time to try again.
    Broken {
        is_due: bool,
    },
}

/// What to expect of another job of one size.
#[derive(Debug, Clone, Copy)]
pub struct Prospect {
    pub capacity: ByteSize,
    pub health: Health,
}

/// Jobs are named by their index among those that were given.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The size to submit next.
    pub submit: Option<usize>,
    /// A job to end now, since it has the place of a larger one that some action cannot do without.
    pub make_room: Option<usize>,
    /// Pending jobs that no action waits for.
    pub spare: Vec<usize>,
}

/// The size that suits `want` best, and then any that stands in for it.
pub fn sizes_for(
    config: &SlurmConfig,
    want: &WorkerRequest,
    prospects: &[Prospect],
) -> impl Iterator<Item = usize> + use<> {
    let sizes = &config.sizes;
    // If the last jobs were all too small for it, the next may yet bring what it asks for.
    let is_known_to_fit = prospects.iter().any(|prospect| want.capacity <= prospect.capacity);
    let capacity =
        |size: usize| if is_known_to_fit { prospects[size].capacity } else { sizes[size].capacity() };
    let fitting = || (0..sizes.len()).filter(|size| want.capacity <= capacity(*size));
    let by_cores = |size: &usize| want.cpus.saturating_sub(sizes[*size].cores);
    let best = fitting().min_by_key(by_cores);
    let sound = fitting().filter(|size| !matches!(prospects[*size].health, Health::Broken { .. }));
    best.into_iter().chain(sound.min_by_key(by_cores).filter(|size| Some(*size) != best))
}

/// `jobs` has each one's size and state, the oldest first.
pub fn plan(
    config: &SlurmConfig,
    wants: &[WorkerRequest],
    jobs: &[(usize, State)],
    prospects: &[Prospect],
) -> Plan {
    let sizes = &config.sizes;
    let mut wanted = vec![Vec::new(); sizes.len()];
    for want in wants {
        sizes_for(config, want, prospects).for_each(|size| wanted[size].push(*want));
    }

    let mut plan = Plan::default();
    let of_size = |size| {
        jobs.iter().enumerate().filter(move |(_, job)| job.0 == size).map(|(index, job)| (index, job.1))
    };
    let mut lacking = Vec::new();
    for (size, wants) in wanted.iter_mut().enumerate() {
        let coming = || of_size(size).filter(|(_, state)| matches!(state, State::Pending | State::Starting));
        let (needed, count) = (jobs_for(wants, &sizes[size], config.gpus()), coming().count());
        let pending = coming().filter(|(_, state)| *state == State::Pending).map(|(index, _)| index);
        plan.spare.extend(pending.rev().take(count.saturating_sub(needed)));
        // One job at a time is enough to find out whether a size works again.
        let health = prospects[size].health;
        let may_try = health == Health::Ready || health == Health::Broken { is_due: true } && count == 0;
        if needed > count && may_try && of_size(size).count() < sizes[size].max_jobs as usize {
            lacking.push((size, count == 0 && wants.iter().any(|want| !want.is_served)));
        }
    }
    // Sizes take turns, so that many small actions cannot use up every job.
    let next = lacking
        .into_iter()
        .min_by_key(|(size, is_urgent)| (!is_urgent, of_size(*size).count(), Reverse(*size)));
    match next {
        Some((size, _)) if jobs.len() < config.max_jobs as usize => plan.submit = Some(size),
        Some((size, true)) if jobs.iter().all(|(_, state)| *state != State::Ending) => {
            let cost = |(index, (own, state)): (usize, &(usize, State))| match *state {
                State::Pending if *own < size || plan.spare.contains(&index) => Some((0, Reverse(index))),
                State::Working { runs } if *own <= size => Some((1 + runs, Reverse(index))),
                _ => None,
            };
            plan.make_room = jobs.iter().enumerate().filter_map(cost).min().map(|(_, Reverse(index))| index);
        }
        _ => {}
    }
    plan
}

/// How many jobs would start all of `wants` at once. Each takes the largest that are left, and then the smallest.
fn jobs_for(wants: &mut [WorkerRequest], size: &Size, gpus: u32) -> usize {
    wants.sort_unstable_by_key(|want| want.memory);
    let (mut left, mut jobs) = (&*wants, 0);
    while let [rest @ .., first] = left {
        let mut used = (first.memory, first.cpus.max(1), first.gpus);
        let mut takes = |want: &WorkerRequest| {
            let sum = (
                ByteSize(used.0.0.saturating_add(want.memory.0)),
                used.1.saturating_add(want.cpus.max(1)),
                used.2.saturating_add(want.gpus),
            );
            let fits = sum.0 <= memory_line(size.capacity()) && sum.1 <= size.cores && sum.2 <= gpus;
            used = if fits { sum } else { used };
            fits
        };
        left = rest;
        loop {
            left = match left {
                [rest @ .., largest] if takes(largest) => rest,
                [smallest, rest @ ..] if takes(smallest) => rest,
                _ => break,
            };
        }
        jobs += 1;
    }
    jobs
}

#[cfg(test)]
mod tests {
    use headroom_proto::PoolName;
    use headroom_support::config_file::Table;

    use super::{Health::*, State::*, *};

    const SMALL: usize = 0;
    const LARGE: usize = 1;

    /// Each want is in MiB. No worker could run those of over 4,000.
    fn plan_for(wants: &[u64], jobs: &[(usize, State)], health: [Health; 2]) -> Plan {
        let text = "max-jobs = 3\ncores = 4\nsizes.small.memory = '4G'\nsizes.large = { memory = '16G', max-jobs = 2 }";
        let config =
            crate::config::slurm::read(&PoolName::default(), Table::parse("", text).unwrap()).unwrap();
        let want = |mib: &u64| {
            let memory = ByteSize::mib(*mib);
            WorkerRequest {
                capacity: memory,
                floor: memory,
                memory,
                cpus: 1,
                gpus: 0,
                is_served: *mib < 4000,
            }
        };
        let prospects = [SMALL, LARGE]
            .map(|size| Prospect { capacity: config.sizes[size].capacity(), health: health[size] });
        plan(&config, &wants.iter().map(want).collect::<Vec<_>>(), jobs, &prospects)
    }

    /// The sizes that are submitted, until there are enough.
    fn submitted(wants: &[u64], health: [Health; 2]) -> Vec<usize> {
        let mut jobs = Vec::new();
        while let Some(size) = plan_for(wants, &jobs, health).submit {
            jobs.push((size, Pending));
        }
        jobs.into_iter().map(|(size, _)| size).collect()
    }

    #[test]
    fn jobs_are_as_many_and_as_large_as_the_actions_need() {
        for (wants, expected) in [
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
            assert_eq!(submitted(wants, [Ready; 2]), expected, "{wants:?}");
        }
    }

    #[test]
    fn a_larger_size_stands_in_only_for_one_that_keeps_failing() {
        assert!(submitted(&[200], [Resting, Ready]).is_empty());
        assert_eq!(submitted(&[200], [Broken { is_due: false }, Ready]), [LARGE]);
        assert_eq!(submitted(&[200; 9], [Broken { is_due: true }; 2]), [SMALL]);
    }

    #[test]
    fn the_newest_pending_jobs_are_spare() {
        let jobs = [(SMALL, Pending), (SMALL, Pending), (LARGE, Starting)];
        assert_eq!(plan_for(&[200], &jobs, [Ready; 2]).spare, [1]);
    }

    #[test]
    fn small_jobs_make_room_for_a_large_one_but_one_at_a_time() {
        let busy = |runs| (SMALL, Working { runs });
        let room = |jobs: &[_]| plan_for(&[200, 14_336], jobs, [Ready; 2]).make_room;
        assert_eq!(room(&[busy(4), busy(1), busy(4)]), Some(1));
        assert_eq!(room(&[busy(0), busy(1), (SMALL, Pending)]), Some(2));
        assert_eq!(room(&[busy(4), (SMALL, Ending), busy(4)]), None);
        assert_eq!(room(&[busy(4), (LARGE, Pending), busy(4)]), None);
    }
}
