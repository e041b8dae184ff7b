//! This module measures how long queued jobs wait, broken down by what they wait for.

use std::time::Duration;

use strum::{EnumCount, IntoStaticStr};

use crate::time::Time;

/// The resource that a queued job waits for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, EnumCount, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum WaitCause {
    /// A slot is free, but too little memory is.
    Memory,
    /// Too few slots are free.
    #[default]
    Cores,
    /// Too few GPUs or TPU chips are free.
    Devices,
    /// No worker that could run the job accepts work.
    Worker,
}

impl WaitCause {
    /// Every cause, in the order of [`WaitTimes`].
    pub const ALL: [Self; Self::COUNT] = [Self::Memory, Self::Cores, Self::Devices, Self::Worker];

    /// Returns the name of the cause in metrics, in the status and in stored records.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The time spent waiting for each of [`WaitCause::ALL`].
pub type WaitTimes = [Duration; WaitCause::COUNT];

/// A timer that adds up how long a subqueue has waited for each cause.
#[derive(Default)]
pub struct WaitTimer {
    /// The cause to which time is being added.
    pub cause: WaitCause,
    /// The time at which `cause` was last set.
    since: Time,
    /// The totals up to `since`.
    earlier: WaitTimes,
}

impl WaitTimer {
    /// Returns the totals at `now`. Only the difference between two readings is meaningful.
    pub fn read(&self, now: Time) -> WaitTimes {
        let mut waits = self.earlier;
        waits[self.cause as usize] += now.since(self.since);
        waits
    }

    pub fn set_cause(&mut self, cause: WaitCause, now: Time) {
        *self = Self { cause, since: now, earlier: self.read(now) };
    }
}
