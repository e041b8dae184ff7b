//! Holds a store's size limit and its instances' quotas, and rejects a blob that could never fit within them.

use headroom_proto::{ByteSize, Invalid, invalid, limits, quoted};
use headroom_support::Reloadable;

use crate::{
    instance_rules::InstanceRules,
    key::{ARCHIVES_SCOPE, entry_overhead, instance_name},
};

pub const MINUTE_MICROS: u64 = 60_000_000;
/// The time that Bazel assumes a blob lives after its last use.
pub const EXPECTED_LIFETIME_MICROS: u64 = 180 * MINUTE_MICROS;

/// The size limits of one store.
#[derive(Clone)]
pub struct SizeLimits {
    /// The most bytes that the whole store may hold.
    pub total: u64,
    pub rules: Reloadable<InstanceRules>,
    /// The flag that sets `total`, for use in messages.
    pub flag: &'static str,
}

impl SizeLimits {
    /// Returns the instance's quota, if it has one.
    pub fn quota(&self, scope: &[u8]) -> Option<u64> {
        self.rules.get().quota(instance_name(scope), self.total)
    }

    /// Returns the size of the largest blob that an instance could store if it stored nothing else.
    pub fn max_blob_size(&self, scope: &[u8]) -> u64 {
        if scope == *ARCHIVES_SCOPE {
            return limits::MAX_BLOB_BYTES;
        }
        let limit = self.total.min(self.quota(scope).unwrap_or(u64::MAX));
        (limit.saturating_sub(entry_overhead(scope)) & !4095).min(limits::MAX_BLOB_BYTES)
    }

    /// Fails, naming the limit to raise, if a blob of `size` bytes could never be stored in the instance.
    pub fn check_fits(&self, scope: &[u8], size: u64) -> Result<(), Invalid> {
        if size <= self.max_blob_size(scope) {
            return Ok(());
        }
        let size = ByteSize(size);
        Err(match self.quota(scope).filter(|quota| *quota < self.total) {
            _ if size.0 > limits::MAX_BLOB_BYTES => {
                invalid!(
                    "a blob of {size} is over the limit of {}. Split it",
                    ByteSize(limits::MAX_BLOB_BYTES)
                )
            }
            Some(quota) => invalid!(
                "a blob of {size} does not fit instance {}, whose quota is {}. Raise that in the server's config",
                quoted(instance_name(scope)),
                ByteSize(quota)
            ),
            None => invalid!(
                "a blob of {size} does not fit the store, whose limit is {}. Raise the server's {}",
                ByteSize(self.total),
                self.flag
            ),
        })
    }

    /// Returns the subject of a sentence that says what is full, and a sentence that says how to fix it. `quota` holds
    /// the scope and quota of the instance that is full, or is `None` if the whole store is.
    pub fn describe(&self, quota: Option<(&[u8], u64)>) -> (String, String) {
        match quota {
            Some((scope, quota)) => (
                format!("instance {}, at its quota of {},", quoted(instance_name(scope)), ByteSize(quota)),
                "Raise that in the server's config".into(),
            ),
            None => (
                format!("the store, at its limit of {},", ByteSize(self.total)),
                format!("Raise the server's {}", self.flag),
            ),
        }
    }
}
