//! Queues the large blobs that are stored whole, until the server has a quiet moment in which to cut them into chunks.

use std::{collections::HashSet, time::Duration};

use headroom_proto::{Digest, Instance};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};

/// A blob that finds the queue full is queued at its next use, as is one that a restart has dropped from the queue.
const MAX_QUEUED: usize = 4096;
/// Cutting takes the cores that uploads need, so it waits until no large blob has been arriving for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// No blob waits longer than this for a quiet moment.
const MAX_WAIT: Duration = Duration::from_secs(20);

pub struct WholeBlob {
    pub instance: Instance,
    pub digest: Digest,
    queued_at: Instant,
}

pub struct Backlog {
    sender: mpsc::Sender<WholeBlob>,
    queued: Mutex<HashSet<(Instance, Digest)>>,
    last_upload_at: Mutex<Instant>,
}

impl Backlog {
    pub fn new() -> (Self, mpsc::Receiver<WholeBlob>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        (Self { sender, queued: Mutex::default(), last_upload_at: Mutex::new(Instant::now()) }, receiver)
    }

    /// Queues a blob, unless it is queued already.
    pub fn push(&self, instance: &Instance, digest: Digest) {
        if let Ok(place) = self.sender.try_reserve()
            && self.queued.lock().insert((instance.clone(), digest))
        {
            place.send(WholeBlob { instance: instance.clone(), digest, queued_at: Instant::now() });
        }
    }

    /// Returns the size of all the queued blobs.
    pub fn bytes(&self) -> u64 {
        self.queued.lock().iter().map(|(_, digest)| digest.size).sum()
    }

    /// Lets a blob that has left the queue be queued again.
    pub fn forget(&self, blob: &WholeBlob) {
        self.queued.lock().remove(&(blob.instance.clone(), blob.digest));
    }

    /// Records that a piece of a large blob has arrived.
    pub fn note_upload(&self) {
        *self.last_upload_at.lock() = Instant::now();
    }

    /// Returns when to cut `blob`, if nothing more arrives until then.
    pub fn due_at(&self, blob: &WholeBlob) -> Instant {
        (*self.last_upload_at.lock() + QUIET_TIME).min(blob.queued_at + MAX_WAIT)
    }
}
