//! Decides which actions are parked or killed when memory runs short. Nothing here does I/O or reads a clock, so the
//! simulator uses it too.

use std::{cmp::Reverse, time::Duration};

use headroom_proto::{ByteSize, limits::memory_threshold};

/// The time that it takes to park one GiB of a compiler's memory and to resume it, on a recent core.
const PARKING_TIME_PER_GIB: Duration = Duration::from_secs(4);
/// The time that a killed action loses beside its CPU time, since it is queued and its inputs are staged again.
const RESTART_TIME: Duration = Duration::from_secs(1);
/// The memory that a parked action may keep without being killed for it. Its stacks and its libraries' data stay.
const PARKED_ALLOWANCE: ByteSize = ByteSize::mib(8);
/// The most by which usage may pass the budget while an action is being parked, as a share of the budget and beside
/// that. Both are within the slack of the kernel's limit.
const MAX_OVERSHOOT: (u64, ByteSize) = (1, ByteSize::mib(32));
/// The most memory that one process is assumed to fill in a second.
const MAX_GROWTH_PER_SECOND: ByteSize = ByteSize::gib(2);
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(4);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// An action that has started and has not been killed.
#[derive(Debug, Clone, Copy)]
pub struct RunningAction {
    /// The memory that the action uses now. For an action that is being resumed, this is what it will use.
    pub usage: ByteSize,
    /// The CPU time that the action has used, which a kill would waste.
    pub cpu: Duration,
    /// The time since the action started.
    pub age: Duration,
    /// How far the action is from running.
    pub phase: Phase,
    /// This says whether the action can be frozen and parked.
    pub is_parkable: bool,
}

/// The stage of parking that an action is at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The action runs.
    Running,
    /// The action is frozen with its memory in place, until another action's parking has made room.
    Paused,
    /// The action is frozen, and its memory is being written out.
    Parking,
    /// The action is frozen, and its memory is on disk.
    Parked,
    /// The action's memory is being read back.
    Resuming,
}

/// What the governor wants done to an action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    /// The action is killed. It was `alone` if it passed the budget by itself.
    Kill {
        /// This says whether the action alone uses more than the budget.
        alone: bool,
    },
    /// The action is frozen, if it is not paused already, and its memory is written out.
    Park,
    /// The action is frozen.
    Pause,
    /// The paused action runs again.
    Unpause,
}

impl RunningAction {
    /// Returns whether the action has its memory, or is getting it back.
    fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Parking | Phase::Parked)
    }

    /// Returns the memory that the action will use once any parking that is under way has ended.
    fn settled_usage(&self) -> ByteSize {
        match self.phase {
            Phase::Parking => ByteSize::ZERO,
            Phase::Parked => self.usage - PARKED_ALLOWANCE,
            _ => self.usage,
        }
    }

    fn parking_cost(&self) -> Duration {
        PARKING_TIME_PER_GIB.mul_f64(self.usage.0 as f64 / ByteSize::gib(1).0 as f64)
    }

    /// Returns whether a new run would take longer to get this far than parking and resuming take.
    fn is_worth_keeping(&self) -> bool {
        self.cpu + RESTART_TIME >= self.parking_cost()
    }

    fn can_be_parked(&self) -> bool {
        self.is_parkable && matches!(self.phase, Phase::Running | Phase::Paused)
    }
}

/// Returns true if `count` active actions that use `total` between them have more than `budget` allows.
fn is_over_budget(budget: ByteSize, total: ByteSize, count: usize) -> bool {
    total > if count > 1 { memory_threshold(budget) } else { budget }
}

/// Returns true if some of `actions` must give up their memory, beyond those that are being parked already.
pub fn needs_victim(budget: ByteSize, actions: &[RunningAction]) -> bool {
    let active = actions.iter().filter(|action| action.is_active()).count();
    is_over_budget(budget, actions.iter().map(RunningAction::settled_usage).sum(), active)
}

/// Returns true if a parked action of `size` can be resumed beside `others`.
pub fn can_resume(budget: ByteSize, size: ByteSize, others: &[RunningAction]) -> bool {
    let active = others.iter().filter(|action| action.phase != Phase::Parked);
    let (total, count) = active.fold((size, 1), |(total, count), action| (total + action.usage, count + 1));
    !is_over_budget(budget, total, count)
}

/// Returns what to do to which of `actions`, by index, on a worker that has `budget` now and `capacity` at most.
pub fn decide(budget: ByteSize, capacity: ByteSize, actions: &[RunningAction]) -> Vec<(usize, Decision)> {
    let active = actions.iter().filter(|action| action.is_active()).count();
    let mut decisions = Vec::new();
    let mut total: ByteSize = actions.iter().map(|action| action.usage).sum();
    for index in victims(budget, actions) {
        let action = &actions[index];
        let alone = active == 1 && action.is_active() && action.usage > budget;
        // An action that is too large only for a lowered budget waits for the other programs to give the memory back.
        if action.can_be_parked()
            && action.is_worth_keeping()
            && action.usage <= capacity
            && (!alone || budget < capacity)
        {
            decisions.push((index, Decision::Park));
        } else {
            total = total - action.usage;
            decisions.push((index, Decision::Kill { alone }));
        }
    }

    // Moving memory takes time, in which the other actions must not take more than there is.
    let is_moving_memory =
        actions.iter().any(|action| matches!(action.phase, Phase::Parking | Phase::Resuming))
            || decisions.iter().any(|(_, decision)| *decision == Decision::Park);
    let undecided: Vec<_> =
        (0..actions.len()).filter(|index| decisions.iter().all(|(other, _)| other != index)).collect();
    let is_uncontained = total > budget + budget.percent(MAX_OVERSHOOT.0) + MAX_OVERSHOOT.1
        && budget == capacity
        && undecided
            .iter()
            .any(|&index| actions[index].phase == Phase::Running && !actions[index].is_parkable);
    decisions.extend(undecided.into_iter().filter_map(|index| {
        let decision = match actions[index].phase {
            Phase::Running if is_moving_memory && total > budget && actions[index].is_parkable => {
                Decision::Pause
            }
            Phase::Paused if !is_moving_memory || total <= memory_threshold(budget) => Decision::Unpause,
            Phase::Parking if is_uncontained => Decision::Kill { alone: false },
            _ => return None,
        };
        Some((index, decision))
    }));
    decisions
}

/// Returns the indices of the actions that must give up their memory. While several actions are active, the one with
/// the most CPU time is spared, unless parking it costs less than killing others.
fn victims(budget: ByteSize, actions: &[RunningAction]) -> Vec<usize> {
    if !needs_victim(budget, actions) {
        return Vec::new();
    }
    let weight = |index: usize| (actions[index].settled_usage(), usize::from(actions[index].is_active()));
    let sum = |(total, count), (usage, active)| (total + usage, count + active);
    let (all, active) = (0..actions.len()).map(weight).fold((ByteSize::ZERO, 0), sum);
    let mut order: Vec<_> = (0..actions.len()).filter(|&index| actions[index].is_active()).collect();
    order.sort_by_key(|&index| (actions[index].cpu, actions[index].age));
    let protected = order.pop_if(|index| active > 1 || actions[*index].usage <= budget);
    // Killing a parked action frees only what could not be written out.
    let keeps_memory = |index: &usize| !actions[*index].is_active() && weight(*index).0 > ByteSize::ZERO;
    order.extend((0..actions.len()).filter(keeps_memory));
    let loses_work = |action: &RunningAction| !action.can_be_parked() && action.is_worth_keeping();
    order.sort_by_key(|&index| {
        let action = &actions[index];
        let (cpu, bytes) = (action.cpu.as_millis(), u128::from(action.settled_usage().0.max(1)));
        // A kill should lose little work for each byte that it frees. Parking should take a young action, since the
        // build waits longest for the old ones, but not so small a one that the next must follow at once.
        let cost =
            if action.is_parkable { ((cpu + 5000) << 40) / bytes.isqrt() } else { ((cpu + 1) << 40) / bytes };
        (loses_work(action), cost)
    });

    let (mut total, mut count, mut chosen) = (all, active, Vec::new());
    for index in order {
        if is_over_budget(budget, total, count) {
            (total, count) = (total - weight(index).0, count - weight(index).1);
            chosen.push(index);
        }
    }
    // A later victim may have freed enough by itself.
    chosen.sort_by_key(|&index| Reverse(actions[index].cpu));
    chosen.retain(|&index| {
        let with_it = sum((total, count), weight(index));
        let is_needed = is_over_budget(budget, with_it.0, with_it.1);
        if !is_needed {
            (total, count) = with_it;
        }
        is_needed
    });

    // An action that is being resumed can be parked again in a moment, and need not be killed now.
    chosen.retain(|&index| actions[index].phase != Phase::Resuming);
    let killed = chosen.iter().map(|&index| &actions[index]).filter(|action| loses_work(action));
    let lost: Duration = killed.map(|action| action.cpu).sum();
    let is_cheaper = |&index: &usize| {
        active > 1
            && actions[index].can_be_parked()
            && actions[index].parking_cost() < lost
            && !is_over_budget(budget, all - actions[index].usage, active - 1)
    };
    protected.filter(is_cheaper).map_or(chosen, |index| vec![index])
}

/// Returns the time until the next sample, which is how soon `count` actions that use `total` could reach the eviction
/// threshold.
pub fn next_sample_delay(budget: ByteSize, total: ByteSize, count: usize) -> Duration {
    let growth = MAX_GROWTH_PER_SECOND.0 * count.clamp(1, 8) as u64;
    Duration::from_millis((memory_threshold(budget) - total).0 / (growth / 1000))
        .clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const BUDGET: ByteSize = ByteSize::mib(1000);

    /// Builds actions from pairs of MiB and CPU seconds.
    fn running_actions(actions: &[(u64, u64)], is_parkable: bool) -> Vec<RunningAction> {
        let action = |&(usage, cpu)| RunningAction {
            usage: ByteSize::mib(usage),
            cpu: Duration::from_secs(cpu),
            age: Duration::ZERO,
            phase: Phase::Running,
            is_parkable,
        };
        actions.iter().map(action).collect()
    }

    #[test]
    fn without_parking_kills_what_is_cheapest_to_redo() {
        let check = |actions: &[(u64, u64)], expected: &[usize]| {
            let kills = expected.iter().map(|&index| (index, Decision::Kill { alone: actions.len() == 1 }));
            assert_eq!(
                decide(BUDGET, BUDGET, &running_actions(actions, false)),
                kills.collect::<Vec<_>>(),
                "{actions:?}"
            );
        };
        check(&[], &[]);
        check(&[(500, 9), (480, 1)], &[]);
        check(&[(500, 9), (481, 1)], &[1]);
        // The action with the most CPU time stays, even if it is the smaller.
        check(&[(100, 9), (900, 8)], &[1]);
        check(&[(600, 900), (200, 60), (200, 2)], &[2]);
        // Evicting the new action would not be enough, so it is spared.
        check(&[(600, 900), (450, 600), (10, 0)], &[1]);
        // Alone, an action has the whole budget.
        check(&[(990, 9), (1, 1)], &[1]);
        check(&[(1000, 9)], &[]);
        check(&[(1001, 9)], &[0]);
    }

    #[test]
    fn parks_unless_a_kill_is_cheaper_or_the_only_way() {
        use {Decision::*, Phase::*};
        const KILL: Decision = Kill { alone: false };
        let check = |budget, actions: &[(u64, u64, Phase, bool)], expected: &[(usize, Decision)]| {
            let action = |&(usage, cpu, phase, is_parkable)| RunningAction {
                phase,
                ..running_actions(&[(usage, cpu)], is_parkable)[0]
            };
            let running: Vec<_> = actions.iter().map(action).collect();
            assert_eq!(decide(ByteSize::mib(budget), BUDGET, &running), expected, "{actions:?}");
        };
        check(1000, &[(500, 9, Running, true), (490, 8, Running, true)], &[(1, Park)]);
        check(1000, &[(90, 9, Running, true), (900, 0, Running, true)], &[(1, KILL)]);
        // A compile is parked so that a test need not be killed, unless the test has barely begun.
        check(
            1000,
            &[(400, 90, Running, true), (300, 50, Running, true), (290, 9, Running, false)],
            &[(1, Park)],
        );
        check(1000, &[(800, 90, Running, true), (190, 30, Running, false)], &[(0, Park)]);
        check(1000, &[(800, 90, Running, true), (190, 1, Running, false)], &[(1, KILL)]);
        // The others wait if they outrun the parking, and a test that cannot wait has it cut short.
        check(1000, &[(600, 9, Running, true), (390, 8, Parking, true)], &[]);
        check(1000, &[(700, 9, Running, true), (310, 8, Parking, true)], &[(0, Pause)]);
        check(1000, &[(700, 9, Paused, true), (270, 8, Parking, true)], &[(0, Unpause)]);
        check(1000, &[(800, 9, Running, false), (300, 8, Parking, true)], &[(1, KILL)]);
        // A parked action is killed only for memory that could not be written out.
        check(1000, &[(999, 9, Running, true), (3, 8, Parked, true)], &[]);
        check(1000, &[(800, 9, Running, true), (300, 8, Parked, true)], &[(1, KILL)]);
        check(1000, &[(1001, 9, Running, true), (3, 8, Parked, true)], &[(0, Kill { alone: true })]);
        // An action waits for memory that other programs have taken.
        check(500, &[(600, 9, Running, true)], &[(0, Park)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn survivors_fit_and_include_the_one_with_most_work(actions in prop::collection::vec((0..700_u64, 0..100_u64), 2..9)) {
            let running = running_actions(&actions, false);
            let victims = victims(BUDGET, &running);
            let survivors: Vec<_> = (0..running.len()).filter(|index| !victims.contains(index)).map(|index| running[index]).collect();
            let total = survivors.iter().map(|action| action.usage).sum();
            prop_assert!(!is_over_budget(BUDGET, total, survivors.len()));
            prop_assert_eq!(survivors.iter().map(|action| action.cpu).max(), running.iter().map(|action| action.cpu).max());
            for index in victims {
                prop_assert!(is_over_budget(BUDGET, total + running[index].usage, survivors.len() + 1));
            }
        }
    }
}
