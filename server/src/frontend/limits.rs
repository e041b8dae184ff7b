//! Bounds the number of connections, and is the layer that applies the bound.
//!
//! Connections that have yet to authenticate have a bound of their own, so that strangers cannot crowd users out.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use axum::{extract::Request, middleware::Next, response::Response};
use headroom_support::process;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{auth::Grant, http::refuse};

/// Counts the server's connections.
pub struct ConnectionLimiter {
    /// Each authenticated connection holds one of these permits.
    permits: Arc<Semaphore>,
    max_authenticated: usize,
    /// The connections that have made no authenticated request yet, by serial number and so the oldest first.
    unauthenticated: Mutex<BTreeMap<u64, CancellationToken>>,
    max_unauthenticated: usize,
}

/// One connection's entry in the limiter. The connection counts as unauthenticated until it has a permit.
pub struct TrackedConnection {
    limiter: Arc<ConnectionLimiter>,
    serial: u64,
    permit: OnceLock<OwnedSemaphorePermit>,
    /// The limiter cancels this token when the connection must close to make room for a newer one.
    pub displaced: CancellationToken,
}

/// Counts the connection of an authenticated request, and refuses the request if the server has too many.
pub async fn limit_connections(mut request: Request, next: Next) -> Response {
    if let Some(connection) = request.extensions_mut().remove::<Arc<TrackedConnection>>()
        && request.extensions().get::<Arc<Grant>>().is_some()
        && let Err(status) = connection.mark_authenticated()
    {
        let (head, body) = request.into_parts();
        return refuse(&head.headers, body, status).await;
    }
    next.run(request).await
}

impl ConnectionLimiter {
    /// Allows `max` authenticated connections, or fewer if those would take over a quarter of the file descriptors.
    pub fn new(max: usize) -> Arc<Self> {
        let files = process::file_limit();
        let max_authenticated = max.min(files / 4);
        Arc::new(Self {
            permits: Arc::new(Semaphore::new(max_authenticated)),
            max_authenticated,
            unauthenticated: Mutex::default(),
            max_unauthenticated: (files / 16).clamp(1, 2048),
        })
    }

    /// Adds a new connection, and displaces the oldest unauthenticated one if there are too many. `serial` must be
    /// greater at each call.
    pub fn track(self: &Arc<Self>, serial: u64) -> TrackedConnection {
        let (mut unauthenticated, displaced) = (self.unauthenticated.lock(), CancellationToken::new());
        unauthenticated.insert(serial, displaced.clone());
        if unauthenticated.len() > self.max_unauthenticated {
            unauthenticated.pop_first().inspect(|(_, oldest)| oldest.cancel());
        }
        TrackedConnection { limiter: self.clone(), serial, permit: OnceLock::new(), displaced }
    }
}

impl TrackedConnection {
    pub fn is_authenticated(&self) -> bool {
        self.permit.get().is_some()
    }

    fn mark_authenticated(&self) -> Result<(), Status> {
        if !self.is_authenticated() {
            let permit = self.limiter.permits.clone().try_acquire_owned().map_err(|_| {
                Status::resource_exhausted(format!(
                    "the server has {} connections, and takes no more. Try again, or raise its `max-connections` and `ulimit -n`",
                    self.limiter.max_authenticated
                ))
            })?;
            _ = self.permit.set(permit);
            self.limiter.unauthenticated.lock().remove(&self.serial);
        }
        Ok(())
    }
}

impl Drop for TrackedConnection {
    fn drop(&mut self) {
        self.limiter.unauthenticated.lock().remove(&self.serial);
    }
}
