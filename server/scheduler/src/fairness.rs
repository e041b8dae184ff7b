//! Sharing a pool between users: whoever holds least of what they hold most of goes first.

use std::{collections::BTreeMap, sync::Arc};

use headroom_proto::ByteSize;

use super::{seats::Seats, worker::Worker};

/// A whole pool, as a share.
const WHOLE: u128 = 1 << 40;

/// Whom an action is for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    pub name: Arc<str>,
    /// While both have actions waiting, a user of weight 2 gets twice as much as one of weight 1.
    pub weight: u32,
}

impl Default for User {
    fn default() -> Self {
        Self { name: Arc::default(), weight: 1 }
    }
}

/// A user's place in the order. The least goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    share: u64,
    /// Between equal shares, as on a pool of one slot, users take turns.
    turn: u64,
}

#[derive(Clone, Copy, Default)]
struct Amounts {
    seats: Seats,
    memory: ByteSize,
}

/// What a pool's connected workers have, and what each user holds of it.
#[derive(Default)]
pub struct Holdings {
    total: Amounts,
    /// By account number. Every change to a worker goes through all of its runs, which is too often to look up names.
    held: Vec<Amounts>,
}

impl Holdings {
    pub fn add(&mut self, worker: &Worker) {
        self.apply(worker, |sum, part| Amounts {
            seats: sum.seats + part.seats,
            memory: sum.memory + part.memory,
        });
    }

    pub fn subtract(&mut self, worker: &Worker) {
        self.apply(worker, |sum, part| Amounts {
            seats: sum.seats - part.seats,
            memory: sum.memory - part.memory,
        });
    }

    fn apply(&mut self, worker: &Worker, how: impl Fn(Amounts, Amounts) -> Amounts) {
        self.total = how(self.total, Amounts { seats: worker.seats, memory: worker.spec.capacity });
        for run in &worker.runs {
            self.held.resize(self.held.len().max(run.account + 1), Amounts::default());
            let held = &mut self.held[run.account];
            *held = how(*held, Amounts { seats: run.seats, memory: run.reserved });
        }
    }

    fn share(&self, account: usize, weight: u32) -> u64 {
        let list = |Amounts { seats, memory }| {
            [seats.slots.into(), memory.0, seats.devices.gpus.into(), seats.devices.tpu_chips.into()]
        };
        let held = self.held.get(account).copied().unwrap_or_default();
        let shares = list(held).into_iter().zip(list(self.total));
        let dominant =
            shares.filter_map(|(part, all)| (u128::from(part) * WHOLE).checked_div(all.into())).max();
        (dominant.unwrap_or(0) / u128::from(weight.max(1))).try_into().unwrap_or(u64::MAX)
    }
}

/// The users who have actions in progress.
#[derive(Default)]
pub struct Users {
    accounts: BTreeMap<Arc<str>, Account>,
    /// Those of closed accounts.
    spare_numbers: Vec<usize>,
    /// Goes up by two at each start, which leaves a turn free just ahead of the latest.
    clock: u64,
}

#[derive(Clone, Copy)]
pub struct Account {
    /// No other open account has it.
    number: usize,
    pub weight: u32,
    pub jobs: usize,
    pub queued: usize,
    turn: u64,
}

impl Users {
    /// A newcomer goes ahead of whoever was served last, but not of those who have waited longer.
    /// Otherwise two users who send one action at a time could keep a third waiting for ever.
    pub fn join(&mut self, user: &User) {
        let (open, turn) = (self.accounts.len(), self.clock.saturating_sub(1));
        let first = || Account {
            number: self.spare_numbers.pop().unwrap_or(open),
            weight: user.weight,
            jobs: 0,
            queued: 0,
            turn,
        };
        self.accounts.entry(user.name.clone()).or_insert_with(first).jobs += 1;
    }

    pub fn leave(&mut self, user: &User) {
        self.change(user, |account| account.jobs -= 1);
        if self.accounts.get(&user.name).is_some_and(|account| account.jobs == 0) {
            self.spare_numbers.extend(self.accounts.remove(&user.name).map(|account| account.number));
        }
    }

    pub fn number(&self, user: &User) -> usize {
        self.accounts.get(&user.name).map_or(0, |account| account.number)
    }

    pub fn served(&mut self, user: &User) {
        self.clock += 2;
        let turn = self.clock;
        self.change(user, |account| account.turn = turn);
    }

    pub fn change(&mut self, user: &User, change: impl FnOnce(&mut Account)) {
        if let Some(account) = self.accounts.get_mut(&user.name) {
            change(account);
        }
    }

    pub fn queued(&self, name: &str) -> usize {
        self.accounts.get(name).map_or(0, |account| account.queued)
    }

    pub fn standing(&self, user: &User, holdings: &Holdings) -> Standing {
        let of = |account: &Account| Standing {
            share: holdings.share(account.number, user.weight),
            turn: account.turn,
        };
        self.accounts.get(&user.name).map(of).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Account)> {
        self.accounts.iter()
    }
}
