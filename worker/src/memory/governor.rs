//! Decides which actions are evicted when memory runs short. Nothing here does I/O or reads a clock, so the simulator
//! uses it too.

use std::{cmp::Reverse, time::Duration};

use headroom_proto::{ByteSize, limits::memory_threshold};

/// The most memory that one process is assumed to fill in a second.
const MAX_GROWTH_PER_SECOND: ByteSize = ByteSize::gib(2);
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(4);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// A running action.
#[derive(Debug, Clone, Copy)]
pub struct RunningAction {
    /// The memory that the action uses now.
    pub usage: ByteSize,
    /// The CPU time that the action has used, which an eviction would waste.
    pub cpu: Duration,
    /// The time since the action started.
    pub age: Duration,
}

/// Returns true if `count` actions that use `total` between them need an eviction.
pub fn is_over_budget(budget: ByteSize, total: ByteSize, count: usize) -> bool {
    total > if count > 1 { memory_threshold(budget) } else { budget }
}

/// Returns the indices of the actions to evict. The action with the most CPU time is evicted only if it runs alone.
pub fn victims(budget: ByteSize, running: &[RunningAction]) -> Vec<usize> {
    let (mut total, mut count) = (running.iter().map(|action| action.usage).sum(), running.len());
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_key(|&index| (running[index].cpu, running[index].age));
    if count > 1 {
        order.pop();
    }
    // The action that loses the least work for each byte freed comes first.
    let cost =
        |action: &RunningAction| ((action.cpu.as_millis() + 1) << 40) / u128::from(action.usage.0.max(1));
    order.sort_by_key(|&index| cost(&running[index]));

    let mut chosen = Vec::new();
    for index in order {
        if is_over_budget(budget, total, count) {
            (total, count) = (total - running[index].usage, count - 1);
            chosen.push(index);
        }
    }
    // A later victim may have freed enough by itself.
    chosen.sort_by_key(|&index| Reverse(running[index].cpu));
    chosen.retain(|&index| {
        let needed = is_over_budget(budget, total + running[index].usage, count + 1);
        if !needed {
            (total, count) = (total + running[index].usage, count + 1);
        }
        needed
    });
    chosen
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
    fn running_actions(actions: &[(u64, u64)]) -> Vec<RunningAction> {
        let contender = |&(usage, cpu)| RunningAction {
            usage: ByteSize::mib(usage),
            cpu: Duration::from_secs(cpu),
            age: Duration::ZERO,
        };
        actions.iter().map(contender).collect()
    }

    #[test]
    fn evicts_what_is_cheapest_to_redo() {
        let check = |actions: &[(u64, u64)], expected: &[usize]| {
            assert_eq!(victims(BUDGET, &running_actions(actions)), expected, "{actions:?}");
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn survivors_fit_and_include_the_one_with_most_work(actions in prop::collection::vec((0..700_u64, 0..100_u64), 2..9)) {
            let running = running_actions(&actions);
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
