//! Keeps a copy in memory of a table that other servers may change.

use std::time::Instant;

use tokio::sync::{Mutex, MutexGuard};

use crate::{
    error::{Result, StoreError},
    handle::Store,
    record_store::Table,
};

/// The state of a [`RevisionTracker`].
#[derive(Default)]
pub struct RevisionState {
    /// The revision that the copy has.
    revision: Option<i64>,
    /// The time at which the last check began, and the reason if it failed.
    last_check: Option<(Instant, Option<String>)>,
}

/// A record of which revision of a table has been copied to memory.
#[derive(Default)]
pub struct RevisionTracker(Mutex<RevisionState>);

impl RevisionTracker {
    /// Awaits `reload` if `table` has changed since the last reload. Calls that wait together share one check of the
    /// store, and its failure.
    pub async fn ensure(
        &self,
        store: &Store,
        table: Table,
        reload: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (called, mut state) = (Instant::now(), self.0.lock().await);
        if let Some((_, failure)) = state.last_check.as_ref().filter(|(began, _)| *began > called) {
            return failure.clone().map_or(Ok(()), |why| Err(StoreError::Unavailable(why)));
        }
        let began = Instant::now();
        let check = async {
            let revision = Some(store.revision(table).await?);
            if state.revision != revision {
                reload.await?;
                state.revision = revision;
            }
            Ok(())
        };
        let outcome: Result<()> = check.await;
        state.last_check = Some((began, outcome.as_ref().err().map(ToString::to_string)));
        outcome
    }

    /// Locks out reloads. Hold the guard while changing both the table and the copy.
    pub async fn hold(&self) -> MutexGuard<'_, RevisionState> {
        self.0.lock().await
    }
}
