//! The farm's records in PostgreSQL. A server that is no longer the scheduler can change none of them but tokens.

use std::collections::{BTreeMap, HashMap};

use super::Shared;
use crate::{Result, StoreError, Table};

/// The lock keeps the epoch until this commits, so a successor reads all that its predecessor wrote.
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
const RECORDS_AT_ONCE: usize = 4000;

impl Shared {
    pub async fn records(&self, table: Table, keys: &[Vec<u8>]) -> Result<Vec<Option<Vec<u8>>>> {
        let sql = "SELECT key, value FROM headroom_records WHERE kind = $1 AND key = ANY($2)";
        let found = self.records.read(sql, &[&table.name(), &keys], pair).await?;
        let found: HashMap<_, _> = found.into_iter().collect();
        Ok(keys.iter().map(|key| found.get(key).cloned()).collect())
    }

    /// `None` deletes one.
    pub async fn put_records(
        &self,
        epoch: i64,
        table: Table,
        records: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    ) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        // A crash of PostgreSQL may take the last moment of these, which spares each action two waits for its disk.
        let may_be_lost = matches!(table, Table::History | Table::Activity);
        let at_once = if may_be_lost { RECORDS_AT_ONCE } else { usize::MAX };
        for start in (0..keys.len().max(1)).step_by(at_once) {
            let part = start..keys.len().min(start.saturating_add(at_once));
            let term = self
                .records
                .rows(PUT, &[&epoch, &table.name(), &&keys[part.clone()], &&values[part], &may_be_lost])
                .await?;
            if term.is_empty() {
                return Err(StoreError::NotLeader);
            }
        }
        Ok(())
    }

    /// Stores one of the farm's own values unless it has one already, and returns whichever it now has.
    pub async fn keep_first(&self, key: &[u8], value: &[u8]) -> Result<Vec<u8>> {
        let sql = "INSERT INTO headroom_records AS old VALUES ('farm', $1, $2)
            ON CONFLICT (kind, key) DO UPDATE SET value = old.value RETURNING value";
        Ok(self.records.column(sql, &[&key, &value]).await?.pop().unwrap_or_default())
    }

    /// The next few that start with `prefix`, from the key `from` on.
    pub async fn page_of_records(
        &self,
        table: Table,
        prefix: &[u8],
        from: &[u8],
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut page = self.records.read(PAGE, &[&table.name(), &from], pair).await?;
        page.retain(|(key, _)| key.starts_with(prefix));
        Ok(page)
    }

    pub async fn revision(&self, table: Table) -> Result<i64> {
        let found = self
            .records
            .column("SELECT revision FROM headroom_revisions WHERE kind = $1", &[&table.name()])
            .await;
        Ok(found?.pop().unwrap_or(0))
    }
}

fn pair(row: &tokio_postgres::Row) -> Result<(Vec<u8>, Vec<u8>), tokio_postgres::Error> {
    Ok((row.try_get(0)?, row.try_get(1)?))
}
