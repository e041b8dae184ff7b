//! Turns a failure of PostgreSQL or the bucket into an error, and logs a few such failures.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use headroom_support::{clock, text};

use crate::error::StoreError;

const MIN_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the error for a failure of the database or the bucket, and logs it unless another was logged lately.
pub fn outage(service: &str, why: &str) -> StoreError {
    static LAST_LOGGED: AtomicU64 = AtomicU64::new(0);
    let message = format!("the farm's {service} failed: {}", text::shortened(&text::one_line(why), 700));
    let now = clock::now_micros();
    let is_due = |last| (Duration::from_micros(now.abs_diff(last)) > MIN_LOG_INTERVAL).then_some(now);
    if LAST_LOGGED.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
        tracing::warn!("{message}");
    }
    StoreError::Unavailable(message)
}
