//! Works out how much memory actions may use: the worker's capacity, and its budget while other programs use the host.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, limits::memory_margin};
use sysinfo::{MemoryRefreshKind, System};

use super::cgroup::Cgroup;

/// The time for which a shortage must last before it lowers the budget. The memory of a process that is exiting belongs
/// to no action and is not yet free.
const MIN_SHORTAGE_DURATION: Duration = Duration::from_millis(500);

pub struct HostMemory {
    pub capacity: ByteSize,
    /// The limit that set the capacity, in words for the log.
    pub source: &'static str,
    /// The memory that is left free even when other programs need much.
    reserve: ByteSize,
    system: System,
    limited_groups: Vec<Cgroup>,
    readings: VecDeque<(Instant, ByteSize)>,
}

impl HostMemory {
    pub fn detect(configured: Option<ByteSize>, mut groups: Vec<Cgroup>) -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let ram = ByteSize(system.total_memory());
        groups.retain(|group| group.limit().is_some_and(|limit| limit < ram));
        let (limit, source) =
            [
                (groups.iter().filter_map(Cgroup::limit).min(), "the cgroup's limit, less a margin"),
                (slurm_allocation(|name| std::env::var(name).ok()), "the Slurm allocation, less a margin"),
            ]
            .into_iter()
            .filter_map(|(limit, source)| Some((limit?, source)))
            .fold((ram, "the host's memory, less a margin"), |min, other| {
                if other.0 < min.0 { other } else { min }
            });
        let (capacity, source) = match (configured, limit - memory_margin(limit)) {
            (Some(configured), detected) if configured <= detected => (configured, "as configured"),
            (Some(configured), detected) => {
                tracing::warn!("--memory is {configured}, but actions can have only {detected}: {source}");
                (detected, source)
            }
            (None, detected) => (detected, source),
        };
        Self {
            capacity,
            source,
            reserve: memory_margin(limit).percent(25),
            system,
            limited_groups: groups,
            readings: VecDeque::new(),
        }
    }

    /// Returns how much memory actions may use now. `in_use` is the memory that they have in RAM.
    pub fn budget(&mut self, in_use: ByteSize) -> ByteSize {
        self.system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let in_groups =
            self.limited_groups.iter().filter_map(|group| Some(group.limit()? - group.usage()?.resident));
        let available = in_groups.fold(ByteSize(self.system.available_memory()), ByteSize::min);
        let now = Instant::now();
        self.readings.push_back((now, in_use + available - self.reserve));
        while self.readings.get(1).is_some_and(|(time, _)| now - *time >= MIN_SHORTAGE_DURATION) {
            self.readings.pop_front();
        }
        self.readings.iter().map(|(_, budget)| *budget).max().unwrap_or_default().min(self.capacity)
    }
}

/// Returns the memory that Slurm granted, which it may do without a cgroup to enforce it. A grant of zero means the
/// whole node, and gives `None`.
fn slurm_allocation(variable: impl Fn(&str) -> Option<String>) -> Option<ByteSize> {
    let size = |name| ByteSize::parse_in(&variable(name)?, ByteSize::mib(1)).ok().filter(|size| size.0 > 0);
    let cores = || variable("SLURM_CPUS_ON_NODE")?.trim().parse::<u64>().ok().filter(|cores| *cores > 0);
    size("SLURM_MEM_PER_NODE")
        .or_else(|| Some(ByteSize(size("SLURM_MEM_PER_CPU")?.0.saturating_mul(cores()?))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_slurm_allocation() {
        let check = |variables: &[(&str, &str)], expected: Option<u64>| {
            let variable = |name: &str| {
                variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
            };
            assert_eq!(slurm_allocation(variable), expected.map(ByteSize::mib), "{variables:?}");
        };
        check(&[], None);
        check(&[("SLURM_MEM_PER_NODE", "8192")], Some(8192));
        check(&[("SLURM_MEM_PER_NODE", "0")], None);
        check(&[("SLURM_MEM_PER_CPU", "2G"), ("SLURM_CPUS_ON_NODE", "3")], Some(6144));
    }
}
