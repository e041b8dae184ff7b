//! What an action occupies on a worker, apart from memory.

use std::{iter::Sum, ops};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Seats {
    pub slots: u32,
    pub devices: Devices,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Devices {
    pub gpus: u32,
    pub tpu_chips: u32,
}

impl Devices {
    pub fn fit_in(self, room: Self) -> bool {
        self.gpus <= room.gpus && self.tpu_chips <= room.tpu_chips
    }
}

impl Seats {
    pub fn fit_in(self, room: Self) -> bool {
        self.slots <= room.slots && self.devices.fit_in(room.devices)
    }

    fn combine(self, other: Self, how: fn(u32, u32) -> u32) -> Self {
        let (own, theirs) = (self.devices, other.devices);
        let devices =
            Devices { gpus: how(own.gpus, theirs.gpus), tpu_chips: how(own.tpu_chips, theirs.tpu_chips) };
        Self { slots: how(self.slots, other.slots), devices }
    }
}

impl ops::Add for Seats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u32::saturating_add)
    }
}

/// Each amount stops at zero.
impl ops::Sub for Seats {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u32::saturating_sub)
    }
}

impl Sum for Seats {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), ops::Add::add)
    }
}
