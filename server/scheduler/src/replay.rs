//! This module replays recorded work through the scheduler, to find out what other workers would have saved.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, PoolName};

use crate::{
    Devices, Effect, Estimate, Event, JobId, JobSpec, LeaseId, Outcome, Policy, Pools, Scheduler, Time, User,
    WorkerId, WorkerSpec,
};

/// A change is worth making if it saves this share of the time, and at least [`MIN_SAVING`].
const MIN_SAVING_PERCENT: u32 = 10;
const MIN_SAVING: Duration = Duration::from_secs(1);
/// A size is enough if the work takes at most this share of what it would with unlimited memory.
const ENOUGH_PERCENT: u32 = 103;

/// One action that has run.
#[derive(Debug, Clone, Copy)]
pub struct RecordedAction {
    /// The client asked for the action `delay` after the end of the action at this earlier place in the list, or else that
    /// long after the start.
    pub after: Option<usize>,
    /// See `after`.
    pub delay: Duration,
    /// The time for which the action ran.
    pub duration: Duration,
    /// The most memory that the action used.
    pub peak: ByteSize,
}

/// The size of one worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerSize {
    /// The most memory that the worker can give to actions.
    pub capacity: ByteSize,
    /// The number of actions that the worker can run at once.
    pub slots: u32,
}

/// What some work takes on a pool's workers, and on others. A change that would save little is left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forecast {
    /// The time on the workers as they are.
    pub time: Duration,
    /// The least capacity with which memory holds nothing up, and the time if every worker had that.
    pub larger_workers: Option<(ByteSize, Duration)>,
    /// The size of the largest worker, and the time with one more like it.
    pub another_worker: Option<(WorkerSize, Duration)>,
}

/// Returns whether `after` is so much less than `before` that the change is worth making.
pub fn is_notable_saving(before: Duration, after: Duration) -> bool {
    before.saturating_sub(after) >= MIN_SAVING.max(before * MIN_SAVING_PERCENT / 100)
}

/// Replays `actions` on `workers`, and on larger and on more workers. Returns `None` if there are no workers.
pub fn forecast(actions: &[RecordedAction], workers: &[WorkerSize]) -> Option<Forecast> {
    let (largest, time) = (*workers.iter().max()?, replay(actions, workers));
    let with_capacity = |capacity: ByteSize| {
        let enlarge = |worker: &WorkerSize| WorkerSize { capacity: worker.capacity.max(capacity), ..*worker };
        replay(actions, &workers.iter().map(enlarge).collect::<Vec<_>>())
    };
    let mut peaks: Vec<_> = actions.iter().map(|action| action.peak).collect();
    peaks.sort_unstable();
    let max_slots = workers.iter().map(|worker| worker.slots as usize).max()?;
    let ample = peaks.into_iter().rev().take(max_slots).sum::<ByteSize>().percent(110);
    let step = if ample < ByteSize::gib(4) { ByteSize::mib(64) } else { ByteSize::gib(1) }.0;
    let (mut too_few, mut enough, best) = (0, ample.0.div_ceil(step), with_capacity(ample));
    let larger_workers = is_notable_saving(time, best).then(|| {
        let mut time_with_enough = best;
        while enough > too_few + 1 {
            let middle = too_few.midpoint(enough);
            match with_capacity(ByteSize(middle * step)) {
                time if time <= best * ENOUGH_PERCENT / 100 => (enough, time_with_enough) = (middle, time),
                _ => too_few = middle,
            }
        }
        (ByteSize(enough * step), time_with_enough)
    });
    let with_another = replay(actions, &[workers, &[largest]].concat());
    Some(Forecast {
        time,
        larger_workers,
        another_worker: is_notable_saving(time, with_another).then_some((largest, with_another)),
    })
}

/// Returns the time for which some action is queued or running when `actions` run on `workers`. The scheduler is told each
/// action's true peak.
pub fn replay(actions: &[RecordedAction], workers: &[WorkerSize]) -> Duration {
    let mut scheduler = Scheduler::new(Policy::default(), Pools::new(Vec::new(), Vec::new()), 1);
    for (id, &WorkerSize { capacity, slots }) in (0..).zip(workers) {
        let spec = WorkerSpec { name: id.to_string(), slots, capacity, ..WorkerSpec::default() };
        scheduler.handle(
            Event::Joined { worker: WorkerId(id), spec, budget: capacity, leases: Vec::new() },
            Time::default(),
        );
    }
    // Each step is the submission of an action, or else the end of its run.
    let mut steps = BinaryHeap::<Reverse<(Time, usize, Option<(WorkerId, LeaseId)>)>>::new();
    let mut successors = vec![Vec::new(); actions.len()];
    for (index, action) in actions.iter().enumerate() {
        match action.after.filter(|after| *after < index) {
            Some(after) => successors[after].push(index),
            None => steps.push(Reverse((Time(action.delay), index, None))),
        }
    }
    let (mut busy_time, mut last, mut in_progress) = (Duration::ZERO, Time::default(), 0);
    while let Some(Reverse((now, index, run))) = steps.pop() {
        if in_progress > 0 {
            busy_time += now.since(last);
        }
        last = now;
        let event = if let Some((worker, lease)) = run {
            in_progress -= 1;
            steps.extend(
                successors[index].iter().map(|next| Reverse((now + actions[*next].delay, *next, None))),
            );
            Event::Finished { worker, lease, peak: actions[index].peak, outcome: Outcome::Completed }
        } else {
            in_progress += 1;
            Event::Submit { job: JobId(index as u64), spec: spec_of(&actions[index]) }
        };
        for effect in scheduler.handle(event, now) {
            if let Effect::Start { worker, lease, job, .. } = effect
                && let Ok(index) = usize::try_from(job.0)
            {
                steps.push(Reverse((now + actions[index].duration, index, Some((worker, lease)))));
            }
        }
    }
    busy_time
}

fn spec_of(action: &RecordedAction) -> JobSpec {
    JobSpec {
        label: Arc::default(),
        pool: PoolName::default(),
        constraints: Arc::default(),
        user: User::default(),
        priority: 0,
        declared_memory: ByteSize::ZERO,
        devices: Devices::default(),
        // The history adds the same margin.
        estimate: Estimate { measured: true, ..Estimate::guess(action.peak.percent(102)) },
        group: None,
        is_parkable: false,
        large_inputs: Box::default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_mins(1);

    fn action(after: Option<usize>, mib: u64) -> RecordedAction {
        RecordedAction { after, delay: Duration::ZERO, duration: MINUTE, peak: ByteSize::mib(mib) }
    }

    #[test]
    fn only_a_change_that_would_have_saved_time_is_advised() {
        let worker = |mib| WorkerSize { capacity: ByteSize::mib(mib), slots: 2 };
        let late = RecordedAction { delay: 60 * MINUTE, ..action(None, 300) };
        for (actions, mib, minutes, larger, another) in [
            (vec![action(None, 300); 2], 512, 2, Some((640, 1)), Some(1)),
            (vec![action(None, 20); 8], 1024, 4, None, Some(2)),
            (vec![action(None, 300), action(Some(0), 300)], 512, 2, None, None),
            (vec![action(None, 300), late], 512, 2, None, None),
            (vec![], 512, 0, None, None),
        ] {
            let expected = Forecast {
                time: minutes * MINUTE,
                larger_workers: larger.map(|(mib, minutes)| (ByteSize::mib(mib), minutes * MINUTE)),
                another_worker: another.map(|minutes| (worker(mib), minutes * MINUTE)),
            };
            assert_eq!(forecast(&actions, &[worker(mib)]), Some(expected));
        }
    }
}
