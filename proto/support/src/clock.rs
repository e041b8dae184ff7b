//! Reads the wall clock as a time since 1970. A time before 1970 counts as zero.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use headroom_proto::wire;

/// Returns how long after the start of 1970 `time` is.
pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Returns the time since 1970.
pub fn now() -> Duration {
    since_epoch(SystemTime::now())
}

/// Returns the whole seconds since 1970.
pub fn now_seconds() -> u64 {
    now().as_secs()
}

/// Returns the milliseconds since 1970.
pub fn now_ms() -> u64 {
    wire::millis(now())
}

/// Returns the microseconds since 1970.
pub fn now_micros() -> u64 {
    now().as_micros().try_into().unwrap_or(u64::MAX)
}
