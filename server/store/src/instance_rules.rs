//! Holds what the config says of instances.

use headroom_proto::{ByteSize, InstancePattern};

/// The contents of the `[instances]` tables. An instance has the setting under its own name, or else the first whose
/// pattern matches.
#[derive(Debug, Default)]
pub struct InstanceRules {
    /// The most that each matching instance may store.
    pub quotas: Vec<(InstancePattern, ByteSize)>,
}

impl InstanceRules {
    pub(crate) fn quota(&self, instance: &str) -> Option<ByteSize> {
        setting_of(&self.quotas, instance).copied()
    }
}

fn setting_of<'a, T>(settings: &'a [(InstancePattern, T)], instance: &str) -> Option<&'a T> {
    let exact = settings.iter().find(|(pattern, _)| pattern.as_str() == instance);
    exact
        .or_else(|| settings.iter().find(|(pattern, _)| pattern.matches(instance)))
        .map(|(_, setting)| setting)
}
