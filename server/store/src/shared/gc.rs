//! Deletes orphans, which are the objects in the bucket that no entry names. Only the leader does this.
//!
//! The table `headroom_strays` lists each orphan with the time at which it is due for deletion. An object is listed
//! before it is uploaded, and again when its entry is evicted, deleted or replaced.

use std::{convert::Infallible, time::Duration};

use super::{
    ownership::{Deletable, OBJECT_PREFIX},
    store::SharedStore,
};
use crate::error::Result;

/// The wait after a round that deleted nothing.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const DUE_ORPHANS: &str =
    "SELECT object FROM headroom_strays WHERE due <= now() AND starts_with(object, $1) LIMIT 1000";

/// Keeps deleting the orphans that are due. A failure is logged where it happens, and the next round tries again.
pub async fn run(store: &SharedStore) -> Infallible {
    loop {
        if !matches!(delete_orphans(store).await, Ok(true)) {
            tokio::time::sleep(IDLE_INTERVAL).await;
        }
    }
}

/// Deletes a batch of the orphaned objects that are due. Returns false if there were none. No entry can come to
/// name an object that is due, so the deletion needs no fence.
async fn delete_orphans(store: &SharedStore) -> Result<bool> {
    let database = &store.records_pool;
    let is_any_due = !database.rows(DUE_ORPHANS, &[&""]).await?.is_empty();
    let prefix = match if is_any_due { store.ownership().check().await? } else { Deletable::None } {
        Deletable::None => return Ok(false),
        Deletable::Newer => OBJECT_PREFIX,
        Deletable::All => "",
    };
    let due: Vec<String> = database.column(DUE_ORPHANS, &[&prefix]).await?;
    if !due.is_empty() {
        store.bucket.delete(&due).await?;
        database.rows("DELETE FROM headroom_strays WHERE object = ANY($1)", &[&due]).await?;
    }
    Ok(!due.is_empty())
}
