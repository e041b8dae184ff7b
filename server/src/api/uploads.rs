//! Uploads that a client can resume: those in progress, and a bounded number whose stream broke.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use headroom_proto::resource::UploadName;
use headroom_store::Upload;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use tonic::Status;

const MAX_OPEN: usize = 32_768;
const MAX_PARKED: usize = 128;
const PARKED_FOR: Duration = Duration::from_mins(10);

pub struct Uploads {
    table: Mutex<Table>,
    idle_limit: Duration,
}

struct Table {
    /// Each with the token that tells its latest stream to give way.
    open: HashMap<UploadName, (Arc<Slot>, CancellationToken)>,
    parked: LruCache<UploadName, (Arc<Slot>, Instant)>,
    /// Parked uploads take room in the store, and cannot be evicted.
    most_bytes: u64,
}

#[derive(Default)]
struct Slot {
    upload: Arc<tokio::sync::Mutex<Option<Upload>>>,
    received: AtomicU64,
}

/// One stream's hold on an upload. Dropping it parks whatever is left in `upload`.
pub struct Claim {
    pub upload: OwnedMutexGuard<Option<Upload>>,
    turn: Turn,
}

/// A stream's place in line. It is a thing apart, since a stream can break while it waits.
struct Turn {
    uploads: Arc<Uploads>,
    name: UploadName,
    slot: Arc<Slot>,
    superseded: CancellationToken,
}

impl Uploads {
    /// An eighth of `store_limit` may be parked, or half if that is one upload.
    pub fn start(store_limit: u64, idle_limit: Duration) -> Arc<Self> {
        let table =
            Table { open: HashMap::new(), parked: LruCache::unbounded(), most_bytes: store_limit / 8 };
        let uploads = Arc::new(Self { table: Mutex::new(table), idle_limit });
        let weak = Arc::downgrade(&uploads);
        tokio::spawn(async move {
            while weak.upgrade().map(|uploads| uploads.table.lock().trim()).is_some() {
                tokio::time::sleep(PARKED_FOR / 10).await;
            }
        });
        uploads
    }

    /// Waits for the next piece of an upload, but not for ever. A client retries on this code.
    pub async fn unless_idle<T>(&self, next: impl Future<Output = T>) -> Result<T, Status> {
        tokio::time::timeout(self.idle_limit, next).await.map_err(|_| {
            Status::aborted(format!(
                "the upload sent nothing for {}",
                humantime::format_duration(self.idle_limit)
            ))
        })
    }

    /// Takes an upload over. A retry can arrive while the stream that it replaces is still open.
    pub async fn claim(self: &Arc<Self>, name: &UploadName) -> Result<Claim, Status> {
        let turn = {
            let mut table = self.table.lock();
            if table.open.len() >= MAX_OPEN {
                return Err(Status::resource_exhausted(format!(
                    "the server has {MAX_OPEN} uploads in progress. Try again"
                )));
            }
            let open = table.open.remove(name).inspect(|(_, earlier)| earlier.cancel()).map(|(slot, _)| slot);
            let slot = open.or_else(|| table.parked.pop(name).map(|(slot, _)| slot)).unwrap_or_default();
            let superseded = CancellationToken::new();
            table.open.insert(name.clone(), (slot.clone(), superseded.clone()));
            Turn { uploads: self.clone(), name: name.clone(), slot, superseded }
        };
        Ok(Claim { upload: turn.slot.upload.clone().lock_owned().await, turn })
    }

    pub fn received(&self, name: &UploadName) -> u64 {
        let table = self.table.lock();
        let slot = table
            .open
            .get(name)
            .map(|(slot, _)| slot)
            .or_else(|| table.parked.peek(name).map(|(slot, _)| slot));
        slot.map_or(0, |slot| slot.received.load(Relaxed))
    }
}

impl Table {
    fn parked_bytes(&self) -> u64 {
        self.parked.iter().map(|(_, (slot, _))| slot.received.load(Relaxed)).sum()
    }

    fn trim(&mut self) {
        while self.parked.len() > MAX_PARKED
            || self.parked_bytes() > self.most_bytes * if self.parked.len() > 1 { 1 } else { 4 }
            || self.parked.peek_lru().is_some_and(|(_, (_, since))| since.elapsed() > PARKED_FOR)
        {
            self.parked.pop_lru();
        }
    }
}

impl Claim {
    /// Ends when a newer stream wants the upload.
    pub async fn superseded(&self) {
        self.turn.superseded.cancelled().await;
    }

    /// Makes the progress so far known to QueryWriteStatus.
    pub fn publish(&self) {
        self.turn.slot.received.store(self.upload.as_ref().map_or(0, Upload::received), Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.publish();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut table = self.uploads.table.lock();
        if !self.superseded.is_cancelled() {
            table.open.remove(&self.name);
            if self.slot.received.load(Relaxed) > 0 {
                table.parked.put(self.name.clone(), (self.slot.clone(), Instant::now()));
                table.trim();
            }
        }
    }
}
