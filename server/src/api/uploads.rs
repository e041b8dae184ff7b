//! Tracks the uploads that a client can resume: the active ones, and a bounded number whose stream was interrupted.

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

const MAX_ACTIVE_UPLOADS: usize = 32_768;
const MAX_INTERRUPTED_UPLOADS: usize = 128;
const MAX_INTERRUPTED_AGE: Duration = Duration::from_mins(10);

/// The server's resumable uploads, by resource name.
pub struct Uploads {
    table: Mutex<UploadTable>,
    idle_timeout: Duration,
}

struct UploadTable {
    /// The uploads that have a stream, each with the token that tells its latest stream to stop.
    active: HashMap<UploadName, (Arc<SharedUpload>, CancellationToken)>,
    /// The uploads that have no stream, each with the time at which its last stream ended.
    interrupted: LruCache<UploadName, (Arc<SharedUpload>, Instant)>,
    /// The interrupted uploads may hold this much in all. They take space in the store, which cannot evict them.
    max_interrupted_bytes: u64,
}

/// An upload that passes from one stream to the next.
#[derive(Default)]
struct SharedUpload {
    upload: Arc<tokio::sync::Mutex<Option<Upload>>>,
    /// This copy of the upload's progress can be read while a stream holds the lock.
    received: AtomicU64,
}

/// A stream's exclusive use of an upload. When the claim is dropped, an unfinished upload is kept as interrupted.
pub struct Claim {
    pub upload: OwnedMutexGuard<Option<Upload>>,
    registration: Registration,
}

/// A stream's entry among the active uploads. It is separate from [`Claim`] because a stream can break while it waits
/// for the lock, and its entry must still be removed.
struct Registration {
    uploads: Arc<Uploads>,
    name: UploadName,
    shared: Arc<SharedUpload>,
    superseded: CancellationToken,
}

impl Uploads {
    /// Creates the table, and starts a task that expires interrupted uploads. Those may hold an eighth of
    /// `store_limit`, or half of it if there is only one.
    pub fn start(store_limit: u64, idle_timeout: Duration) -> Arc<Self> {
        let table = UploadTable {
            active: HashMap::new(),
            interrupted: LruCache::unbounded(),
            max_interrupted_bytes: store_limit / 8,
        };
        let uploads = Arc::new(Self { table: Mutex::new(table), idle_timeout });
        let weak = Arc::downgrade(&uploads);
        tokio::spawn(async move {
            while weak.upgrade().map(|uploads| uploads.table.lock().evict_interrupted()).is_some() {
                tokio::time::sleep(MAX_INTERRUPTED_AGE / 10).await;
            }
        });
        uploads
    }

    /// Waits for the next piece of an upload. After the idle timeout it fails with ABORTED, on which a client retries.
    pub async fn with_idle_timeout<T>(&self, next: impl Future<Output = T>) -> Result<T, Status> {
        tokio::time::timeout(self.idle_timeout, next).await.map_err(|_| {
            Status::aborted(format!(
                "the upload sent nothing for {}",
                humantime::format_duration(self.idle_timeout)
            ))
        })
    }

    /// Takes an upload over, and tells any earlier stream to stop. A retry can arrive while the stream that it replaces
    /// is still open.
    pub async fn claim(self: &Arc<Self>, name: &UploadName) -> Result<Claim, Status> {
        let registration = {
            let mut table = self.table.lock();
            if table.active.len() >= MAX_ACTIVE_UPLOADS {
                return Err(Status::resource_exhausted(format!(
                    "the server has {MAX_ACTIVE_UPLOADS} uploads in progress. Try again"
                )));
            }
            let active =
                table.active.remove(name).inspect(|(_, earlier)| earlier.cancel()).map(|(shared, _)| shared);
            let shared =
                active.or_else(|| table.interrupted.pop(name).map(|(shared, _)| shared)).unwrap_or_default();
            let superseded = CancellationToken::new();
            table.active.insert(name.clone(), (shared.clone(), superseded.clone()));
            Registration { uploads: self.clone(), name: name.clone(), shared, superseded }
        };
        Ok(Claim { upload: registration.shared.upload.clone().lock_owned().await, registration })
    }

    /// Returns how many bytes of the upload `name` have arrived, or zero if it is unknown.
    pub fn received(&self, name: &UploadName) -> u64 {
        let table = self.table.lock();
        let shared = table
            .active
            .get(name)
            .map(|(shared, _)| shared)
            .or_else(|| table.interrupted.peek(name).map(|(shared, _)| shared));
        shared.map_or(0, |shared| shared.received.load(Relaxed))
    }
}

impl UploadTable {
    fn interrupted_bytes(&self) -> u64 {
        self.interrupted.iter().map(|(_, (shared, _))| shared.received.load(Relaxed)).sum()
    }

    /// Drops the oldest interrupted uploads until the rest are within the limits on number, size and age.
    fn evict_interrupted(&mut self) {
        while self.interrupted.len() > MAX_INTERRUPTED_UPLOADS
            || self.interrupted_bytes()
                > self.max_interrupted_bytes * if self.interrupted.len() > 1 { 1 } else { 4 }
            || self
                .interrupted
                .peek_lru()
                .is_some_and(|(_, (_, since))| since.elapsed() > MAX_INTERRUPTED_AGE)
        {
            self.interrupted.pop_lru();
        }
    }
}

impl Claim {
    /// Waits until a newer stream claims the upload.
    pub async fn superseded(&self) {
        self.registration.superseded.cancelled().await;
    }

    /// Makes the progress so far known to QueryWriteStatus.
    pub fn publish_progress(&self) {
        self.registration.shared.received.store(self.upload.as_ref().map_or(0, Upload::received), Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.publish_progress();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut table = self.uploads.table.lock();
        if !self.superseded.is_cancelled() {
            table.active.remove(&self.name);
            if self.shared.received.load(Relaxed) > 0 {
                table.interrupted.put(self.name.clone(), (self.shared.clone(), Instant::now()));
                table.evict_interrupted();
            }
        }
    }
}
