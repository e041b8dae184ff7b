//! Replays each pool's recent actions for the advice page, and keeps the results for as long as they hold.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_scheduler::replay::{Forecast, WorkerSize, forecast, is_notable_saving, replay};
use headroom_support::blocking;
use parking_lot::Mutex;

use crate::invocations::PoolUsage;

/// While actions keep ending, a result is used for this many times as long as it took to compute.
const REUSE_FACTOR: u32 = 20;

/// What the replays say of one pool.
#[derive(Clone, Copy)]
pub struct PoolForecast {
    pub actions: usize,
    pub now: Forecast,
    /// The time on the workers that last kept an action waiting, if that is notably longer.
    pub earlier_time: Option<Duration>,
}

struct Cached {
    /// The id of the latest finished action, the number of them, and the connected workers.
    inputs: (Option<uuid::Uuid>, usize, Vec<WorkerSize>),
    reusable_until: Instant,
    forecast: Option<PoolForecast>,
}

/// The last result for each pool. Clones share them.
#[derive(Clone, Default)]
pub struct Forecasts(Arc<Mutex<HashMap<String, Cached>>>);

impl Forecasts {
    /// Returns the forecast for `pool`, which has these `connected` workers. With none, it is for those that it had.
    pub async fn of(
        &self,
        pool: &str,
        usage: &PoolUsage,
        connected: Vec<WorkerSize>,
    ) -> Option<PoolForecast> {
        let (inputs, began) =
            ((usage.finished.first().map(|row| row.id), usage.finished.len(), connected), Instant::now());
        if let Some(cached) = self.0.lock().get(pool)
            && (cached.inputs == inputs || cached.inputs.2 == inputs.2 && began < cached.reusable_until)
        {
            return cached.forecast;
        }
        let (actions, earlier, connected) =
            (usage.recorded_actions(), usage.workers_at_last_wait(), inputs.2.clone());
        let compute = move || {
            let now = forecast(&actions, if connected.is_empty() { &earlier } else { &connected })?;
            let earlier_time = (!earlier.is_empty()).then(|| replay(&actions, &earlier));
            Some(PoolForecast {
                actions: actions.len(),
                now,
                earlier_time: earlier_time.filter(|time| is_notable_saving(*time, now.time)),
            })
        };
        let forecast = blocking(compute).await.ok()?;
        let reusable_until = began + began.elapsed() * REUSE_FACTOR;
        self.0.lock().insert(pool.into(), Cached { inputs, reusable_until, forecast });
        forecast
    }

    /// Drops the results of all pools but those that `exists` accepts.
    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        self.0.lock().retain(|pool, _| exists(pool));
    }
}
