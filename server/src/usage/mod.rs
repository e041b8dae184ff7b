//! Keeps the accounts of what each user has used, by day, instance and pool.
//!
//! Charges are added up in memory, and [`persistence`] adds them to the store every few seconds. No build ever waits for
//! that write, or fails because of it.

mod persistence;
mod report;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{ByteSize, reapi::ActionResult, v1};
use headroom_store::Store;
use headroom_support::clock;
use parking_lot::Mutex;
use prost::Message;

use crate::invocations::RequestContext;

/// A day has at most this many rows, since a token for `physics/*` can make any number of instances.
const MAX_ROWS_PER_DAY: usize = 50_000;
/// Once a day is full, its further charges go to an instance and a pool of this name.
const OVERFLOW: &str = "(other)";
/// A hit is taken to save at most this long, since a client can write any time in a result.
const MAX_SAVED: Duration = Duration::from_hours(24);
const MS_PER_HOUR: f64 = 3_600_000.0;

/// The user, the instance and the pool of a row.
type Names = [String; 3];

/// A handle to the accounts. Only the leader has one, and clones share it.
#[derive(Clone)]
pub struct Accounts {
    store: Store,
    unsaved: Arc<Mutex<Unsaved>>,
    /// This lock is held while charges are added to the store.
    store_lock: Arc<tokio::sync::Mutex<()>>,
}

/// The charges that the store does not have yet.
#[derive(Default)]
struct Unsaved {
    rows: HashMap<(u32, Names), v1::UsageRow>,
    /// These rows have been charged on this day, since the server started.
    seen: (u32, HashSet<Names>),
}

/// Some hits in the action cache, and the time for which their actions once ran.
#[derive(Clone, Copy, Default)]
pub struct Hits {
    pub count: u64,
    pub saved_ms: u64,
}

impl Hits {
    /// Returns one hit on `result`.
    pub fn on(result: &ActionResult) -> Self {
        let saved = || {
            let metadata = result.execution_metadata.as_ref()?;
            let [start, end] = [metadata.execution_start_timestamp?, metadata.execution_completed_timestamp?]
                .map(|time| i128::from(time.seconds) * 1000 + i128::from(time.nanos / 1_000_000));
            let frozen = measured_usage(result).map_or(0, |usage| usage.frozen_ms);
            u64::try_from((end - start - i128::from(frozen)).min(MAX_SAVED.as_millis().cast_signed())).ok()
        };
        Self { count: 1, saved_ms: saved().unwrap_or(0) }
    }
}

/// Returns what the worker measured of the run that gave `result`, if the farm ran it.
pub fn measured_usage(result: &ActionResult) -> Option<v1::Usage> {
    let last = result.execution_metadata.as_ref()?.auxiliary_metadata.last()?;
    v1::Usage::decode(last.value.as_slice()).ok().filter(|_| last.type_url.ends_with("/headroom.v1.Usage"))
}

/// Removes those measurements from a result that goes to a client. A tool that prints results as JSON, as BuildBox's do,
/// fails on auxiliary metadata of a type that it does not know.
pub fn remove_measured_usage(result: &mut ActionResult) {
    if let Some(metadata) = &mut result.execution_metadata {
        metadata.auxiliary_metadata.retain(|any| !any.type_url.ends_with("/headroom.v1.Usage"));
    }
}

/// Returns the number of days from 1970 to today, in UTC.
fn today() -> u32 {
    (clock::now_seconds() / 86_400).try_into().unwrap_or(u32::MAX)
}

/// Adds `charge` to `row`. Storage is a level and not an amount, so the row keeps the greater.
fn add(row: &mut v1::UsageRow, charge: &v1::UsageRow) {
    row.runs += charge.runs;
    row.cpu_hours += charge.cpu_hours;
    row.memory_gib_hours += charge.memory_gib_hours;
    row.gpu_hours += charge.gpu_hours;
    row.tpu_chip_hours += charge.tpu_chip_hours;
    row.storage_bytes = row.storage_bytes.max(charge.storage_bytes);
    row.cache_hits += charge.cache_hits;
    row.saved_hours += charge.saved_hours;
}

impl Accounts {
    /// Charges a run that has ended, and that leased these `gpus` and `tpu_chips`. `cpu_ms` is its measured CPU time, if it
    /// has one.
    pub fn charge_run(&self, action: &v1::ActionRecord, cpu_ms: Option<u64>, [gpus, tpu_chips]: [u32; 2]) {
        let Some(run) = action.runs.last() else { return };
        let ran_ms = run.ended_at_ms.saturating_sub(run.started_at_ms).saturating_sub(run.parked_ms);
        let hours = ran_ms as f64 / MS_PER_HOUR;
        let charge = v1::UsageRow {
            runs: 1,
            cpu_hours: cpu_ms.unwrap_or(ran_ms) as f64 / MS_PER_HOUR,
            memory_gib_hours: hours * run.peak_bytes as f64 / ByteSize::gib(1).0 as f64,
            gpu_hours: hours * f64::from(gpus),
            tpu_chip_hours: hours * f64::from(tpu_chips),
            ..Default::default()
        };
        self.charge([&action.user, &action.instance, &action.pool].map(String::clone), &charge);
    }

    /// Credits hits on results that `pool` made. The pool is empty for results that clients uploaded.
    pub fn credit_hits(&self, context: &RequestContext, pool: &str, hits: Hits) {
        let credit = v1::UsageRow {
            cache_hits: hits.count,
            saved_hours: hits.saved_ms as f64 / MS_PER_HOUR,
            ..Default::default()
        };
        if hits.count > 0 {
            self.charge([&context.user, context.instance.as_str(), pool].map(String::from), &credit);
        }
    }

    fn charge(&self, mut names: Names, charge: &v1::UsageRow) {
        let (Unsaved { rows, seen }, day) = (&mut *self.unsaved.lock(), today());
        if seen.0 != day {
            *seen = (day, HashSet::new());
        }
        if !seen.1.contains(&names) {
            if seen.1.len() < MAX_ROWS_PER_DAY {
                seen.1.insert(names.clone());
            } else {
                (names[1], names[2]) = (OVERFLOW.into(), OVERFLOW.into());
            }
        }
        // The rows pile up only while the store fails.
        let (is_full, key) = (rows.len() >= 4 * MAX_ROWS_PER_DAY, (day, names));
        if !is_full || rows.contains_key(&key) {
            add(rows.entry(key).or_default(), charge);
        }
    }
}
