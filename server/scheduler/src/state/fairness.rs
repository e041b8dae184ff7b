//! This module shares a pool between users, by weighted dominant resource fairness.
//!
//! A user's dominant share is the largest fraction that the user holds of the pool's slots, memory, GPUs or TPU chips.
//! The user whose dominant share, divided by weight, is smallest goes first.

use std::{collections::BTreeMap, sync::Arc};

use headroom_proto::ByteSize;

use super::worker::Worker;
use crate::{resources::ComputeResources, spec::User};

/// The fixed-point value of a share that is the whole pool.
const FULL_SHARE: u128 = 1 << 40;

/// A user's position in the fair-share order. The lowest rank goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FairShareRank {
    share: u64,
    /// The tie-breaker, which makes users with equal shares take turns, as on a pool of one slot.
    turn: u64,
}

#[derive(Clone, Copy, Default)]
struct Allocation {
    compute: ComputeResources,
    memory: ByteSize,
}

/// The resources of a pool's connected workers, and the part of them that each user holds.
#[derive(Default)]
pub struct PoolAllocations {
    total: Allocation,
    /// The allocation of each user, by account index. Every change to a worker visits all of its runs, which is too
    /// often to look up names.
    by_account: Vec<Allocation>,
}

impl PoolAllocations {
    pub fn add_worker(&mut self, worker: &Worker) {
        self.apply(worker, |sum, part| Allocation {
            compute: sum.compute + part.compute,
            memory: sum.memory + part.memory,
        });
    }

    pub fn remove_worker(&mut self, worker: &Worker) {
        self.apply(worker, |sum, part| Allocation {
            compute: sum.compute - part.compute,
            memory: sum.memory - part.memory,
        });
    }

    fn apply(&mut self, worker: &Worker, operation: impl Fn(Allocation, Allocation) -> Allocation) {
        self.total =
            operation(self.total, Allocation { compute: worker.compute, memory: worker.spec.capacity });
        for run in &worker.runs {
            self.by_account.resize(self.by_account.len().max(run.account_index + 1), Allocation::default());
            let held = &mut self.by_account[run.account_index];
            *held = operation(*held, Allocation { compute: run.compute, memory: run.reserved });
        }
    }

    fn weighted_dominant_share(&self, account_index: usize, weight: u32) -> u64 {
        let amounts = |Allocation { compute, memory }| {
            [compute.slots.into(), memory.0, compute.devices.gpus.into(), compute.devices.tpu_chips.into()]
        };
        let held = self.by_account.get(account_index).copied().unwrap_or_default();
        let shares = amounts(held).into_iter().zip(amounts(self.total));
        let dominant = shares
            .filter_map(|(part, total)| (u128::from(part) * FULL_SHARE).checked_div(total.into()))
            .max();
        (dominant.unwrap_or(0) / u128::from(weight.max(1))).try_into().unwrap_or(u64::MAX)
    }
}

/// The accounts of the users who have jobs. An account is closed when its last job ends.
#[derive(Default)]
pub struct Accounts {
    by_name: BTreeMap<Arc<str>, Account>,
    /// The indices of closed accounts, which new accounts reuse.
    free_indices: Vec<usize>,
    /// The turn of the user who last had a job started. The counter goes up by two at each start, which leaves a turn
    /// free just ahead of the latest.
    last_turn: u64,
}

#[derive(Clone, Copy)]
pub struct Account {
    /// A small number that no other open account has.
    index: usize,
    pub weight: u32,
    /// The number of the user's jobs, whether queued or running.
    pub jobs: usize,
    pub queued: usize,
    turn: u64,
}

impl Accounts {
    /// Counts a job for `user`, and opens an account if the user has none.
    ///
    /// A new user goes ahead of the user who was served last, but not of those who have waited longer. Otherwise two
    /// users who send one action at a time could keep a third waiting for ever.
    pub fn add_job(&mut self, user: &User) {
        let (next_index, turn) = (self.by_name.len(), self.last_turn.saturating_sub(1));
        let new_account = || Account {
            index: self.free_indices.pop().unwrap_or(next_index),
            weight: user.weight,
            jobs: 0,
            queued: 0,
            turn,
        };
        let account = self.by_name.entry(user.name.clone()).or_insert_with(new_account);
        // The config may have given the user another weight since the account was opened.
        (account.jobs, account.weight) = (account.jobs + 1, user.weight);
    }

    pub fn remove_job(&mut self, user: &User) {
        self.update(user, |account| account.jobs -= 1);
        if self.by_name.get(&user.name).is_some_and(|account| account.jobs == 0) {
            self.free_indices.extend(self.by_name.remove(&user.name).map(|account| account.index));
        }
    }

    pub fn index_of(&self, user: &User) -> usize {
        self.by_name.get(&user.name).map_or(0, |account| account.index)
    }

    /// Records that a job of `user` has started, which puts the user last among those with equal shares.
    pub fn record_start(&mut self, user: &User) {
        self.last_turn += 2;
        let turn = self.last_turn;
        self.update(user, |account| account.turn = turn);
    }

    pub fn update(&mut self, user: &User, update: impl FnOnce(&mut Account)) {
        if let Some(account) = self.by_name.get_mut(&user.name) {
            update(account);
        }
    }

    pub fn queued(&self, name: &str) -> usize {
        self.by_name.get(name).map_or(0, |account| account.queued)
    }

    pub fn fair_share_rank(&self, user: &User, allocations: &PoolAllocations) -> FairShareRank {
        let rank = |account: &Account| FairShareRank {
            share: allocations.weighted_dominant_share(account.index, user.weight),
            turn: account.turn,
        };
        self.by_name.get(&user.name).map(rank).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Account)> {
        self.by_name.iter()
    }
}
