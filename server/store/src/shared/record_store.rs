//! Implements [`RecordStore`] on PostgreSQL. A server that is not the leader can change no table but the tokens.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use headroom_support::try_blocking;

use super::postgres::Postgres;
use crate::{
    error::{Result, StoreError},
    record_store::{Changes, RecordStore, RecordVisitor, Table, ValueVisitor},
};

/// The key of the certificate authority among the farm's own values.
const AUTHORITY_KEY: &[u8] = b"AUTHORITY";
/// Writes records, and returns no row if the epoch is not the current one. The row lock keeps the epoch until this
/// commits, so a successor reads all that its predecessor wrote.
const PUT: &str = "
    WITH term AS (SELECT FROM headroom_scheduler WHERE epoch = $1 OR $2 = 'tokens' FOR KEY SHARE),
      given AS (SELECT * FROM unnest($3::bytea[], $4::bytea[]) AS given (key, value) WHERE EXISTS (SELECT FROM term)),
      deleted AS (DELETE FROM headroom_records WHERE kind = $2 AND key = ANY(ARRAY(SELECT key FROM given WHERE value IS NULL))),
      written AS (
        INSERT INTO headroom_records SELECT $2, key, value FROM given WHERE value IS NOT NULL
        ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value),
      announced AS (
        INSERT INTO headroom_revisions AS old SELECT $2, 1 FROM term WHERE $2 IN ('tokens', 'pools')
        ON CONFLICT (kind) DO UPDATE SET revision = old.revision + 1)
    SELECT CASE WHEN $5 THEN set_config('synchronous_commit', 'off', true) END FROM term";
const PAGE: &str =
    "SELECT key, value FROM headroom_records WHERE kind = $1 AND key >= $2 ORDER BY key LIMIT 2000";
const WRITE_BATCH_SIZE: usize = 4000;

/// The random number that identifies one term of a leader. PostgreSQL refuses a write that carries an earlier term's.
#[derive(Clone, Copy)]
pub struct Epoch(pub i64);

/// The records in PostgreSQL.
pub struct SharedRecords {
    database: Postgres,
    /// The term in which this store writes. Without one, the store can write only tokens.
    fence: Option<Epoch>,
}

impl SharedRecords {
    pub(super) fn new(database: Postgres) -> Self {
        Self { database, fence: None }
    }

    /// Returns a store that can write every table for as long as `epoch` is the current term.
    pub(super) fn fenced(self, epoch: Epoch) -> Self {
        Self { fence: Some(epoch), ..self }
    }
}

#[async_trait]
impl RecordStore for SharedRecords {
    async fn get(&self, table: Table, keys: Vec<Vec<u8>>, mut visit: ValueVisitor) -> Result<()> {
        let sql = "SELECT key, value FROM headroom_records WHERE kind = $1 AND key = ANY($2)";
        let found = self.database.read(sql, &[&kind(table), &keys], pair).await?;
        let found: HashMap<_, _> = found.into_iter().collect();
        keys.iter().try_for_each(|key| visit(found.get(key).map(Vec::as_slice)))
    }

    async fn write(&self, table: Table, changes: Changes) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = changes.collect::<BTreeMap<_, _>>().into_iter().unzip();
        let epoch = self.fence.map(|Epoch(epoch)| epoch);
        // A crash of PostgreSQL may lose the last writes to these tables, which spares each action two waits for its
        // disk.
        let may_be_lost = matches!(table, Table::History | Table::Activity);
        let batch_size = if may_be_lost { WRITE_BATCH_SIZE } else { usize::MAX };
        for start in (0..keys.len().max(1)).step_by(batch_size) {
            let part = start..keys.len().min(start.saturating_add(batch_size));
            let term = self
                .database
                .rows(PUT, &[&epoch, &kind(table), &&keys[part.clone()], &&values[part], &may_be_lost])
                .await?;
            if term.is_empty() {
                return Err(StoreError::NotLeader);
            }
        }
        Ok(())
    }

    async fn scan(&self, table: Table, prefix: Vec<u8>, mut visit: RecordVisitor) -> Result<()> {
        let mut from = prefix.clone();
        loop {
            let mut page = self.database.read(PAGE, &[&kind(table), &from], pair).await?;
            page.retain(|(key, _)| key.starts_with(&prefix));
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = [last.as_slice(), &[0]].concat();
            let visited = try_blocking(move || {
                page.iter().try_for_each(|(key, value)| visit(key, value)).map(|()| visit)
            });
            visit = visited.await?;
        }
    }

    async fn revision(&self, table: Table) -> Result<i64> {
        let sql = "SELECT revision FROM headroom_revisions WHERE kind = $1";
        Ok(self.database.column(sql, &[&kind(table)]).await?.pop().unwrap_or(0))
    }

    async fn check_fence(&self) -> Result<()> {
        self.write(Table::Journal, Box::new(std::iter::empty())).await
    }

    async fn get_or_insert_authority(&self, fresh: Vec<u8>) -> Result<Vec<u8>> {
        let sql = "INSERT INTO headroom_records AS old VALUES ('farm', $1, $2)
            ON CONFLICT (kind, key) DO UPDATE SET value = old.value RETURNING value";
        Ok(self.database.column(sql, &[&AUTHORITY_KEY, &fresh]).await?.pop().unwrap_or_default())
    }
}

/// Returns the value of the `kind` column for the records of `table`.
fn kind(table: Table) -> &'static str {
    table.into()
}

fn pair(row: &tokio_postgres::Row) -> Result<(Vec<u8>, Vec<u8>), tokio_postgres::Error> {
    Ok((row.try_get(0)?, row.try_get(1)?))
}
