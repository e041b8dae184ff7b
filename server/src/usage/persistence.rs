//! Adds charges to the store, samples what each instance holds, and deletes old days.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use headroom_proto::v1;
use headroom_store::{Store, StoreError, Table};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Accounts, MAX_ROWS_PER_DAY, Names, add, today};

/// The key of a row is this byte, its block and its day as big-endian numbers, and a hash of its names. It is part of
/// data format 1.
const KEY_PREFIX: u8 = b'u';
/// The days of one block are read with one scan.
const DAYS_PER_BLOCK: u32 = 16;
/// The accounts go back this many days, which is three years.
pub const DAYS_KEPT: u32 = 1096;
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const SAMPLE_INTERVAL: Duration = Duration::from_mins(15);

fn block_prefix(block: u32) -> Vec<u8> {
    [&[KEY_PREFIX], &block.to_be_bytes()[..]].concat()
}

fn key(day: u32, names: &Names) -> Vec<u8> {
    let hash = blake3::hash(names.join("\0").as_bytes());
    [&block_prefix(day / DAYS_PER_BLOCK)[..], &day.to_be_bytes(), &hash.as_bytes()[..16]].concat()
}

impl Accounts {
    /// Opens the accounts, and starts a task that saves them until `shutdown` is cancelled.
    pub fn open(store: Store, shutdown: CancellationToken) -> Self {
        let accounts = Self { store, unsaved: Arc::default(), store_lock: Arc::default() };
        let background = accounts.clone();
        tokio::spawn(shutdown.run_until_cancelled_owned(async move {
            let (mut next_sample, mut pruned_on) = (Instant::now(), 0);
            loop {
                sleep(SAVE_INTERVAL).await;
                if next_sample <= Instant::now() && background.sample_storage().await.is_ok() {
                    next_sample = Instant::now() + SAMPLE_INTERVAL;
                }
                if pruned_on != today() && background.delete_old_days().await.is_ok() {
                    pruned_on = today();
                }
                if let Err(error) = background.save().await {
                    tracing::debug!("cannot store the accounts of usage: {error}");
                }
            }
        }));
        accounts
    }

    /// Adds the unsaved charges to the store. If that fails, they are kept for the next try.
    pub async fn save(&self) -> Result<(), StoreError> {
        let accounts = self.clone();
        // The write has a task of its own, so that the charges are not lost if the caller gives up.
        let save = tokio::spawn(async move {
            let _guard = accounts.store_lock.lock().await;
            let charges: Arc<[_]> = accounts.unsaved.lock().rows.drain().collect();
            let saved =
                if charges.is_empty() { Ok(()) } else { accounts.add_to_store(charges.clone()).await };
            for (row, charge) in charges.iter().filter(|_| saved.is_err()) {
                add(accounts.unsaved.lock().rows.entry(row.clone()).or_default(), charge);
            }
            saved
        });
        save.await.map_err(std::io::Error::other)?
    }

    async fn add_to_store(&self, charges: Arc<[((u32, Names), v1::UsageRow)]>) -> Result<(), StoreError> {
        let keys = charges.iter().map(|((day, names), _)| key(*day, names)).collect();
        let change = move |stored: Vec<Option<v1::UsageRow>>| {
            let changed = stored.into_iter().zip(&*charges).filter_map(|(stored, ((day, names), charge))| {
                let [user, instance, pool] = names.clone();
                let mut row = v1::UsageRow { user, instance, pool, ..stored.clone().unwrap_or_default() };
                add(&mut row, charge);
                (stored.as_ref() != Some(&row)).then(|| (key(*day, names), Some(row)))
            });
            (changed.collect(), ())
        };
        self.store.change_records(Table::Activity, keys, change).await
    }

    /// Charges each instance with what it holds now, in a row that has no user and no pool.
    pub(super) async fn sample_storage(&self) -> Result<(), StoreError> {
        for instance in self.store.stats(|_| true, MAX_ROWS_PER_DAY / 2).await?.instances {
            let charge = v1::UsageRow { storage_bytes: instance.used_bytes, ..Default::default() };
            self.charge([String::new(), instance.name, String::new()], &charge);
        }
        Ok(())
    }

    /// Passes each stored row of `days` to `visit`, with its key.
    pub(super) async fn fold<S: Send + 'static>(
        &self,
        days: RangeInclusive<u32>,
        mut state: S,
        visit: fn(&mut S, &[u8], v1::UsageRow),
    ) -> Result<S, StoreError> {
        for block in days.start() / DAYS_PER_BLOCK..=days.end() / DAYS_PER_BLOCK {
            let (days, prefix) = (days.clone(), block_prefix(block));
            let day_at = prefix.len();
            let visit_in_period = move |state: &mut S, key: &[u8], row| {
                let day = key.get(day_at..).and_then(<[u8]>::first_chunk).copied().map(u32::from_be_bytes);
                if day.is_some_and(|day| days.contains(&day)) {
                    visit(state, key, row);
                }
            };
            state = self.store.fold_records(Table::Activity, prefix, state, visit_in_period).await?;
        }
        Ok(state)
    }

    /// Deletes the days that are too old. The server may have been down for a year.
    async fn delete_old_days(&self) -> Result<(), StoreError> {
        let last = today().saturating_sub(DAYS_KEPT + 1);
        for first in (last.saturating_sub(366)..=last).step_by(DAYS_PER_BLOCK as usize) {
            let days = first..=last.min(first + DAYS_PER_BLOCK - 1);
            let old = self.fold(days, Vec::new(), |old, key, _| old.push((key.to_vec(), None::<()>))).await?;
            if !old.is_empty() {
                self.store.put_records(Table::Activity, old).await?;
            }
        }
        Ok(())
    }
}
