//! Holds what the config says of instances.

use headroom_proto::{ByteSize, Instance, InstancePattern};

/// The contents of the `[instances]` tables. An instance has the setting under its own name, or else the first whose
/// pattern matches.
#[derive(Debug, Default)]
pub struct InstanceRules {
    /// The most that each matching instance may store.
    pub quotas: Vec<(InstancePattern, ByteSize)>,
    /// The [sharing group](Instance::sharing_group) of each matching instance. `None` keeps an instance out of all.
    pub sharing_groups: Vec<(InstancePattern, Option<Instance>)>,
    /// The most that each of these sharing groups may store. Any other group may take half of the store.
    pub shared_quotas: Vec<(Instance, ByteSize)>,
}

impl InstanceRules {
    /// Returns the quota of `instance` in a store that holds `total` bytes.
    pub(crate) fn quota(&self, instance: &str, total: u64) -> Option<u64> {
        if instance == Instance::ARCHIVES {
            return None;
        } else if Instance::sharing_group_in(instance).is_none() {
            return setting_of(&self.quotas, instance).map(|quota| quota.0);
        }
        // Outputs leave their instance's quota when they are shared, so without a bound they could evict everything.
        let own = self.shared_quotas.iter().find(|(group, _)| group.as_str() == instance);
        Some(own.map_or(total / 2, |(_, quota)| quota.0))
    }

    pub(crate) fn sharing_group(&self, instance: &str) -> Option<Instance> {
        setting_of(&self.sharing_groups, instance)?
            .clone()
            .filter(|_| instance != Instance::ARCHIVES && Instance::sharing_group_in(instance).is_none())
    }
}

/// Returns the setting under the instance's own name, or else under the longest pattern that matches. Of equal patterns
/// the first counts.
fn setting_of<'a, T>(settings: &'a [(InstancePattern, T)], instance: &str) -> Option<&'a T> {
    let matching = settings.iter().filter(|(pattern, _)| pattern.matches(instance));
    let closest = matching
        .min_by_key(|(pattern, _)| (pattern.as_str() != instance, std::cmp::Reverse(pattern.as_str().len())));
    closest.map(|(_, setting)| setting)
}
