//! Retries calls to the server, with exponential back-off and jitter.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use backon::{ExponentialBuilder, Retryable};

use crate::failure::Failure;

/// The delays between tries, which grow from 50 ms to at most a second and never run out. Jitter can double a delay,
/// so the cap here is half a second.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

/// The longest that a transfer is retried while the worker is connected and the server keeps failing the transfer.
const MAX_RETRY_TIME: Duration = Duration::from_secs(30);

/// Retries `transfer` while its failure is transient, so that a short outage does not cost a long compile. While the
/// worker has no stream to the server, the retries have no time limit.
pub async fn retry_transfer<T, F: Future<Output = Result<T, Failure>>>(
    is_joined: &AtomicBool,
    transfer: impl FnMut() -> F,
) -> Result<T, Failure> {
    let mut budget = RetryBudget::new(Instant::now());
    transfer
        .retry(BACKOFF)
        .adjust(move |failure: &Failure, delay| {
            let reason = failure.transient_reason()?;
            let delay =
                delay.filter(|delay| budget.spend(Instant::now(), *delay, is_joined.load(Relaxed)))?;
            tracing::debug!("{reason}; trying again");
            Some(delay)
        })
        .await
}

/// The part of [`MAX_RETRY_TIME`] that one transfer has used.
struct RetryBudget {
    spent: Duration,
    try_started_at: Instant,
}

impl RetryBudget {
    fn new(now: Instant) -> Self {
        Self { spent: Duration::ZERO, try_started_at: now }
    }

    /// Accounts for a try that failed at `now`, and for the `delay` before the next. Returns false if the budget was
    /// used up already.
    fn spend(&mut self, now: Instant, delay: Duration, is_joined: bool) -> bool {
        let may_retry = !is_joined || self.spent < MAX_RETRY_TIME;
        // A single long transfer that breaks off must not use up the whole budget.
        let cost = now.saturating_duration_since(self.try_started_at).min(MAX_RETRY_TIME / 4) + delay;
        self.spent = if is_joined { self.spent + cost } else { Duration::ZERO };
        self.try_started_at = now + delay;
        may_retry
    }
}

#[cfg(test)]
mod tests {
    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn delays_stay_between_50_ms_and_a_second() {
        let limits = Duration::from_millis(50)..=Duration::from_secs(1);
        assert_eq!(BACKOFF.build().take(1000).filter(|delay| limits.contains(delay)).count(), 1000);
    }

    #[test]
    fn retries_are_limited_only_while_joined() {
        let count_retries = |seconds_per_try, is_joined| {
            let (mut now, delay) = (Instant::now(), Duration::from_secs(1));
            let mut budget = RetryBudget::new(now);
            let mut fail = || {
                now += Duration::from_secs(seconds_per_try);
                let may_retry = budget.spend(now, delay, is_joined);
                now += delay;
                may_retry
            };
            (0..100).take_while(|_| fail()).count()
        };
        assert_eq!(count_retries(0, true), 30);
        assert_eq!(count_retries(600, true), 4);
        assert_eq!(count_retries(600, false), 100);
    }

    #[tokio::test]
    async fn only_transient_failures_are_retried() {
        let mut failures =
            vec![Failure::Fault("permanent".into()), Failure::StoreUnavailable("transient".into())];
        let transfer = || std::future::ready(failures.pop().map_or(Ok(()), Err));
        assert!(matches!(retry_transfer(&AtomicBool::new(true), transfer).await, Err(Failure::Fault(_))));
    }
}
