//! This module counts what an action occupies on a worker apart from memory: slots, GPUs and TPU chips.

use std::{iter::Sum, ops};

/// A number of accelerators of each kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Devices {
    /// The number of GPUs.
    pub gpus: u32,
    /// The number of TPU chips.
    pub tpu_chips: u32,
}

impl Devices {
    pub(crate) fn fit_in(self, available: Self) -> bool {
        self.gpus <= available.gpus && self.tpu_chips <= available.tpu_chips
    }
}

/// A number of slots and devices. An action takes a slot for each core that it keeps busy. Arithmetic saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ComputeResources {
    pub slots: u32,
    pub devices: Devices,
}

impl ComputeResources {
    pub fn fit_in(self, available: Self) -> bool {
        self.slots <= available.slots && self.devices.fit_in(available.devices)
    }

    fn combine(self, other: Self, operation: fn(u32, u32) -> u32) -> Self {
        let devices = Devices {
            gpus: operation(self.devices.gpus, other.devices.gpus),
            tpu_chips: operation(self.devices.tpu_chips, other.devices.tpu_chips),
        };
        Self { slots: operation(self.slots, other.slots), devices }
    }
}

impl ops::Add for ComputeResources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u32::saturating_add)
    }
}

impl ops::Sub for ComputeResources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u32::saturating_sub)
    }
}

impl Sum for ComputeResources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), ops::Add::add)
    }
}
