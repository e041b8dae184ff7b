//! The bounds on connections. Strangers have a lobby of their own, so they cannot crowd users out.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use headroom_support::process;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub struct Seats {
    free: Arc<Semaphore>,
    most: usize,
    /// The connections that have yet to make a request that is let in, the oldest first.
    lobby: Mutex<BTreeMap<u64, CancellationToken>>,
    lobby_size: usize,
}

/// One connection's place: in the lobby at first, and then on a seat.
pub struct Place {
    seats: Arc<Seats>,
    number: u64,
    seat: OnceLock<OwnedSemaphorePermit>,
    /// Cancelled when the connection must make way for a newer one.
    pub pushed_out: CancellationToken,
}

impl Seats {
    /// Connections get no more than their part of the descriptors.
    pub fn new(most: usize) -> Arc<Self> {
        let files = process::file_limit();
        let most = most.min(files / 4);
        let free = Arc::new(Semaphore::new(most));
        Arc::new(Self { free, most, lobby: Mutex::default(), lobby_size: (files / 16).clamp(1, 2048) })
    }

    /// `number` must be greater each time.
    pub fn enter(self: &Arc<Self>, number: u64) -> Place {
        let (mut lobby, pushed_out) = (self.lobby.lock(), CancellationToken::new());
        lobby.insert(number, pushed_out.clone());
        if lobby.len() > self.lobby_size {
            lobby.pop_first().inspect(|(_, oldest)| oldest.cancel());
        }
        Place { seats: self.clone(), number, seat: OnceLock::new(), pushed_out }
    }
}

impl Place {
    pub fn is_seated(&self) -> bool {
        self.seat.get().is_some()
    }

    pub fn sit(&self) -> Result<(), Status> {
        if !self.is_seated() {
            let seat = self.seats.free.clone().try_acquire_owned().map_err(|_| {
                Status::resource_exhausted(format!(
                    "the server has {} connections, and takes no more. Try again, or raise its `max-connections` and `ulimit -n`",
                    self.seats.most
                ))
            })?;
            _ = self.seat.set(seat);
            self.seats.lobby.lock().remove(&self.number);
        }
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.seats.lobby.lock().remove(&self.number);
    }
}
