//! A store's limit and quotas, and what can never fit within them.

use headroom_proto::{ByteSize, InstancePattern, Invalid, invalid, limits, quoted};

use super::database::{instance_name, overhead};

/// Bazel assumes that a blob lives this long after its last use, in microseconds.
pub const EXPECTED_LIFETIME: u64 = 180 * super::index::MINUTE;

pub struct Bounds {
    pub limit: u64,
    pub quotas: Vec<(InstancePattern, ByteSize)>,
    /// The one that sets the limit.
    pub flag: &'static str,
}

impl Bounds {
    pub fn quota(&self, scope: &[u8]) -> Option<u64> {
        let name = instance_name(scope);
        let exact = self.quotas.iter().find(|(pattern, _)| pattern.as_str() == name);
        exact
            .or_else(|| self.quotas.iter().find(|(pattern, _)| pattern.matches(name)))
            .map(|(_, quota)| quota.0)
    }

    /// The largest blob that an instance could store even alone.
    pub fn largest(&self, scope: &[u8]) -> u64 {
        let room = self.limit.min(self.quota(scope).unwrap_or(u64::MAX));
        (room.saturating_sub(overhead(scope)) & !4095).min(limits::BLOB_BYTES)
    }

    pub fn check_fits(&self, scope: &[u8], size: u64) -> Result<(), Invalid> {
        if size <= self.largest(scope) {
            return Ok(());
        }
        let size = ByteSize(size);
        Err(match self.quota(scope).filter(|quota| *quota < self.limit) {
            _ if size.0 > limits::BLOB_BYTES => {
                invalid!("a blob of {size} is over the limit of {}. Split it", ByteSize(limits::BLOB_BYTES))
            }
            Some(quota) => invalid!(
                "a blob of {size} does not fit instance {}, whose quota is {}. Raise that in the server's config",
                quoted(instance_name(scope)),
                ByteSize(quota)
            ),
            None => invalid!(
                "a blob of {size} does not fit the store, whose limit is {}. Raise the server's {}",
                ByteSize(self.limit),
                self.flag
            ),
        })
    }

    /// What is full, to start a sentence, and the fix. `quota` has the scope, if it is one instance.
    pub fn describe(&self, quota: Option<(&[u8], u64)>) -> (String, String) {
        match quota {
            Some((scope, quota)) => (
                format!("instance {}, at its quota of {},", quoted(instance_name(scope)), ByteSize(quota)),
                "Raise that in the server's config".into(),
            ),
            None => (
                format!("the store, at its limit of {},", ByteSize(self.limit)),
                format!("Raise the server's {}", self.flag),
            ),
        }
    }
}
