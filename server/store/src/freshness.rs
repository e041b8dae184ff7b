//! Keeping a copy of a table that other servers may change.

use std::time::Instant;

use tokio::sync::{Mutex, MutexGuard};

use super::{Result, Store, StoreError, Table};

#[derive(Default)]
pub struct Seen {
    /// The one that the copy has.
    revision: Option<i64>,
    /// When the last look began, and why it failed.
    last_look: Option<(Instant, Option<String>)>,
}

#[derive(Default)]
pub struct RevisionTracker(Mutex<Seen>);

impl RevisionTracker {
    /// Awaits `reload` if `table` has changed. Those who call this together share one look at the store, and its failure.
    pub async fn ensure(
        &self,
        store: &Store,
        table: Table,
        reload: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (called, mut seen) = (Instant::now(), self.0.lock().await);
        if let Some((_, failure)) = seen.last_look.as_ref().filter(|(began, _)| *began > called) {
            return failure.clone().map_or(Ok(()), |why| Err(StoreError::Unavailable(why)));
        }
        let began = Instant::now();
        let look = async {
            let revision = Some(store.revision(table).await?);
            if seen.revision != revision {
                reload.await?;
                seen.revision = revision;
            }
            Ok(())
        };
        let outcome: Result<()> = look.await;
        seen.last_look = Some((began, outcome.as_ref().err().map(ToString::to_string)));
        outcome
    }

    /// Hold this while changing both the table and the copy.
    pub async fn hold(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().await
    }
}
