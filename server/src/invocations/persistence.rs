//! Loads the records from the store at start-up, and writes them back in the background.

use std::{sync::Arc, time::Duration};

use headroom_proto::{ByteSize, v1, wire};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use parking_lot::Mutex;
use prost::Message;
use uuid::Uuid;

use super::{
    BuildKey, Invocations, InvocationsConfig, State,
    index::InvocationIndex,
    unsaved::{Retention, Unsaved},
};

/// The key of an action's record is this byte and a UUID. It is part of data format 1.
pub const ACTION_PREFIX: u8 = b'a';
/// The key of a build's record is this byte and a [`BuildKey`]. It is part of data format 1.
pub const BUILD_PREFIX: u8 = b'b';
/// While an action is in progress, its key has this first byte instead.
const IN_PROGRESS_PREFIX: u8 = b'p';
/// The key of a build's report has this first byte, and is otherwise that of the build.
const REPORT_PREFIX: u8 = b'r';
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

impl Invocations {
    /// Loads the builds and what was in progress, and starts a task that loads the other actions and then saves every
    /// second. The task ends once every other handle has been dropped.
    pub async fn open(store: Store, config: &InvocationsConfig) -> Result<Self, StoreError> {
        // The default follows the store's size, since the records are on the store's disk.
        let default_max_bytes = (store.status().await?.max_bytes / 32).min(ByteSize::mib(100).0);
        let retention = Retention {
            max_age_ms: wire::millis(config.max_age),
            max_bytes: config.max_size.map_or(default_max_bytes, |size| size.0),
        };
        let restore = |index: &mut InvocationIndex, _: &[u8], build| index.restore_build(build);
        let index = store
            .fold_records(Table::Activity, vec![BUILD_PREFIX], InvocationIndex::default(), restore)
            .await?;
        let restore = |index: &mut InvocationIndex, _: &[u8], record| index.restore_in_progress(record);
        let index = store.fold_records(Table::Activity, vec![IN_PROGRESS_PREFIX], index, restore).await?;
        let invocations =
            Self { index: Arc::new(Mutex::new(index)), store, retention, store_lock: Arc::default() };
        let (background, guard) = (invocations.clone(), invocations.store_lock.clone().lock_owned().await);
        tokio::spawn(async move {
            let restore = |index: &mut Arc<Mutex<InvocationIndex>>, _: &[u8], record| {
                index.lock().restore_action(&record);
            };
            if let Err(error) = background
                .store
                .fold_records(Table::Activity, vec![ACTION_PREFIX], background.index.clone(), restore)
                .await
            {
                tracing::warn!("cannot read the records of earlier builds: {error}");
            }
            drop(guard);
            while Arc::strong_count(&background.index) > 1 {
                tokio::time::sleep(SAVE_INTERVAL).await;
                background.save().await;
            }
        });
        Ok(invocations)
    }

    /// Does the same as [`Self::save`], and also stores the latest memory samples of the running actions.
    pub async fn save_all(&self) {
        {
            let index = &mut *self.index.lock();
            index.changed_actions.extend(
                index
                    .records
                    .iter()
                    .filter(|(_, record)| State::of(record) == State::Running)
                    .map(|(id, _)| *id),
            );
        }
        self.save().await;
    }

    /// Stores the records that have ended or changed, and deletes those that are past the limits.
    pub async fn save(&self) {
        let _guard = self.store_lock.lock().await;
        loop {
            let Unsaved { actions, in_progress, builds, reports, is_last_batch } =
                self.index.lock().take_unsaved(self.retention, clock::now_ms());
            let ids: Vec<_> = actions.iter().map(|(id, _)| *id).collect();
            let keyed = |prefix| move |(id, record): (Uuid, _)| (record_key(prefix, id.as_bytes()), record);
            let actions = actions
                .into_iter()
                .map(keyed(ACTION_PREFIX))
                .chain(in_progress.into_iter().map(keyed(IN_PROGRESS_PREFIX)));
            let builds = builds.into_iter().map(|(key, record)| (record_key(BUILD_PREFIX, &key.0), record));
            let keyed_reports = reports
                .iter()
                .map(|(key, report)| (record_key(REPORT_PREFIX, &key.0), report.as_deref().cloned()));
            let written = [
                self.put(actions.collect()).await,
                self.put(keyed_reports.collect()).await,
                self.put(builds.collect()).await,
            ];
            if let Some(error) = written.into_iter().find_map(Result::err) {
                tracing::debug!("cannot store the records of builds: {error}");
            }
            self.index.lock().unload(&ids);
            self.index.lock().unload_reports(&reports);
            if is_last_batch {
                return;
            }
        }
    }

    async fn put<T: Message + 'static>(&self, records: Vec<(Vec<u8>, Option<T>)>) -> Result<(), StoreError> {
        if records.is_empty() { Ok(()) } else { self.store.put_records(Table::Activity, records).await }
    }

    /// Returns the report of `build`, or `None` if its client sent no events.
    pub async fn report(&self, build: &v1::BuildRecord) -> Result<Option<Arc<v1::BuildReport>>, StoreError> {
        let key = BuildKey::new(&build.instance, &build.invocation);
        if let Some(report) = self.index.lock().unsaved_reports.get(&key) {
            return Ok(Some(report.clone()));
        }
        let mut stored = self.store.records(Table::Activity, vec![record_key(REPORT_PREFIX, &key.0)]).await?;
        Ok(stored.pop().flatten().map(Arc::new))
    }

    /// Returns the whole record of action `id`, from memory or else from the store.
    pub async fn action(&self, id: Uuid) -> Result<Option<v1::ActionRecord>, StoreError> {
        if let Some(record) = self.in_memory(id) {
            return Ok(Some(record));
        }
        Ok(self
            .store
            .records(Table::Activity, vec![record_key(ACTION_PREFIX, id.as_bytes())])
            .await?
            .pop()
            .flatten())
    }
}

fn record_key(prefix: u8, id: &[u8; 16]) -> Vec<u8> {
    [&[prefix], id.as_slice()].concat()
}
