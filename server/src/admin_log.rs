//! Records who changed what on the farm: tokens, the cache, pools, workers and others' builds.

use std::{collections::VecDeque, sync::Arc};

use headroom_proto::v1;
use headroom_store::{Store, StoreError, Table};
use headroom_support::{clock, text};
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::auth::Grant;

/// The key of an event is this byte, its [`Series`], and a UUID of version 7. It is part of data format 1.
const KEY_PREFIX: u8 = b'e';
/// Each series keeps this many events.
const MAX_EVENTS: usize = 50_000;
const MAX_TEXT_CHARS: usize = 500;
/// A listing has at most this many events, which fit in one reply.
const MAX_LISTED: usize = 1000;

/// Events are kept in two series, so that no user can push the admins' events out by logging in again and again.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Series {
    Admins = 0,
    Users = 1,
}

/// A handle to the log. Only the leader has one, and clones share it.
#[derive(Clone)]
pub struct AdminLog {
    store: Store,
    /// The ids of the stored events of each series, the oldest first. They are read at the first write.
    ids: Arc<Mutex<[Option<VecDeque<Uuid>>; 2]>>,
}

impl AdminLog {
    pub fn new(store: Store) -> Self {
        Self { store, ids: Arc::default() }
    }

    /// Records that `caller` has done something. `what` follows the caller's name in a sentence. The event also goes to
    /// the server's log, which is all that has it if the store fails.
    pub async fn record(&self, caller: &Grant, what: &str) {
        let user = if caller.is_anonymous { "(the server's owner)" } else { &caller.user };
        let what = text::shortened(&text::one_line(what), MAX_TEXT_CHARS).into_owned();
        tracing::info!("{user:?} {what}");
        let series =
            if caller.is_admin() || caller.is_bootstrap_admin { Series::Admins } else { Series::Users };
        let (log, event) = (self.clone(), v1::AdminEvent { at_ms: clock::now_ms(), user: user.into(), what });
        // The write has a task of its own, so that a caller cannot prevent it by hanging up.
        if let Ok(Err(error)) = tokio::spawn(async move { log.append(series, event).await }).await {
            tracing::warn!("cannot store that event in the admin log: {error}");
        }
    }

    /// Returns the latest `limit` events whose user or text contains `search`, the oldest first.
    pub async fn list(&self, search: &str, limit: usize) -> Result<Vec<v1::AdminEvent>, StoreError> {
        let (mut all, limit) = (Vec::new(), limit.clamp(1, MAX_LISTED));
        for series in [Series::Admins, Series::Users] {
            let search = search.trim().to_lowercase();
            let keep = move |latest: &mut VecDeque<_>, _: &[u8], event: v1::AdminEvent| {
                if [&event.user, &event.what].iter().any(|text| text.to_lowercase().contains(&search)) {
                    latest.push_back(event);
                    latest.drain(..latest.len().saturating_sub(limit));
                }
            };
            all.extend(
                self.store.fold_records(Table::Activity, prefix(series), VecDeque::new(), keep).await?,
            );
        }
        all.sort_by_key(|event| event.at_ms);
        Ok(all.split_off(all.len().saturating_sub(limit)))
    }

    async fn append(&self, series: Series, event: v1::AdminEvent) -> Result<(), StoreError> {
        let ids = &mut self.ids.lock().await[series as usize];
        let ids = if let Some(ids) = ids { ids } else { ids.insert(self.stored_ids(series).await?) };
        let (id, key) = (Uuid::now_v7(), |id: &Uuid| [prefix(series), id.as_bytes().into()].concat());
        let excess = (ids.len() + 1).saturating_sub(MAX_EVENTS);
        let changes = ids.range(..excess).map(|old| (key(old), None)).chain([(key(&id), Some(event))]);
        self.store.put_records(Table::Activity, changes.collect()).await?;
        ids.drain(..excess);
        ids.push_back(id);
        Ok(())
    }

    async fn stored_ids(&self, series: Series) -> Result<VecDeque<Uuid>, StoreError> {
        let add = |ids: &mut VecDeque<_>, key: &[u8], (): ()| {
            ids.extend(key.last_chunk().copied().map(Uuid::from_bytes));
        };
        self.store.fold_records(Table::Activity, prefix(series), VecDeque::new(), add).await
    }
}

fn prefix(series: Series) -> Vec<u8> {
    vec![KEY_PREFIX, series as u8]
}
