//! Decides when a worker exits by itself: once it is idle, or before its wall time is up.

use std::{future::pending, time::Duration};

use headroom_support::clock;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::drain::Drain;

/// The most time that a worker spends draining before its time limit, which is otherwise the last tenth of its time. An
/// action that has never been timed may turn out to be long.
const MAX_DRAIN_TIME: Duration = Duration::from_mins(5);
/// The most time that is kept for handing actions back and removing files, which is otherwise a twentieth of the
/// worker's time.
const MAX_CLEANUP_TIME: Duration = Duration::from_secs(30);
/// The time that the server has to acknowledge an idle worker's last reports.
const IDLE_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    idle_timeout: Option<Duration>,
    /// The times at which the worker stops taking actions, and hands back those that still run.
    end: Option<(Instant, Instant)>,
}

impl Lifetime {
    /// Starts the worker's lifetime now. A Slurm job's end shortens `time_limit`.
    pub fn new(idle_timeout: Option<Duration>, time_limit: Option<Duration>) -> Self {
        let now = Instant::now();
        let limit = time_limit.into_iter().chain(slurm_time_left()).min();
        let before =
            |limit: Duration, divisor, max| now.checked_add(limit.saturating_sub((limit / divisor).min(max)));
        let end = limit
            .and_then(|limit| before(limit, 10, MAX_DRAIN_TIME).zip(before(limit, 20, MAX_CLEANUP_TIME)));
        Self { idle_timeout, end }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.end.map(|(_, end)| end.saturating_duration_since(Instant::now()))
    }

    /// Begins the drain when it is due, and never returns.
    pub async fn watch(self, drain: &Drain, mut is_busy: watch::Receiver<bool>) {
        let idle = async {
            let Some(wait) = self.idle_timeout else { return };
            while is_busy.wait_for(|is_busy| !is_busy).await.is_ok() {
                if timeout(wait, is_busy.changed()).await.is_err() {
                    tracing::info!("exiting, after {wait:?} with nothing to do");
                    return drain.begin(Some(IDLE_DRAIN_TIMEOUT), false);
                }
            }
        };
        let limit = async {
            let Some((drain_at, _)) = self.end else { return };
            sleep_until(drain_at).await;
            tracing::info!("draining, since its time is nearly up");
            drain.begin(self.time_left(), false);
        };
        tokio::join!(idle, limit, pending::<()>());
    }
}

/// Returns the time until the Slurm job ends, which Slurm has given since 23.02. An end in the past is ignored, since
/// it means that the job's limit was raised.
fn slurm_time_left() -> Option<Duration> {
    let end = Duration::from_secs(std::env::var("SLURM_JOB_END_TIME").ok()?.trim().parse().ok()?);
    end.checked_sub(clock::now())
}
