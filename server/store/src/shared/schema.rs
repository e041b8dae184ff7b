//! Creates the tables in PostgreSQL, and applies the migrations that bring them up to date.

use headroom_proto::invalid;

use super::postgres::{Postgres, failure};
use crate::error::Result;

const MIGRATIONS: [&str; 2] = [include_str!("schema/1.sql"), include_str!("schema/2.sql")];
/// Takes a lock, so that servers that start together migrate one at a time. A server that stops midway must not keep
/// the lock.
const BEGIN: &str = "SET LOCAL client_min_messages = warning; SET LOCAL statement_timeout = 0;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT pg_advisory_xact_lock(hashtext('headroom'));
    CREATE TABLE IF NOT EXISTS headroom_migrations (version integer PRIMARY KEY, applied timestamptz NOT NULL DEFAULT now())";

/// Applies the missing migrations, all or none, and returns the farm's id.
pub async fn prepare(postgres: &Postgres) -> Result<String> {
    let mut client = postgres.connection().await?;
    let transaction = client.transaction().await.map_err(failure)?;
    transaction.batch_execute(BEGIN).await.map_err(failure)?;
    let latest =
        transaction.query_one("SELECT coalesce(max(version), 0) FROM headroom_migrations", &[]).await;
    let found: i32 = latest.and_then(|row| row.try_get(0)).map_err(failure)?;
    if usize::try_from(found).is_ok_and(|found| found > MIGRATIONS.len()) {
        let known = MIGRATIONS.len();
        return Err(invalid!(
            "the database has format {found}, and this Headroom reads up to {known}. Upgrade it"
        )
        .into());
    }
    for (version, migration) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
        transaction.batch_execute(migration).await.map_err(failure)?;
        transaction
            .execute("INSERT INTO headroom_migrations VALUES ($1)", &[&version])
            .await
            .map_err(failure)?;
    }
    let id = transaction.query_one("SELECT id FROM headroom_farm", &[]).await.and_then(|row| row.try_get(0));
    transaction.commit().await.and(id).map_err(failure)
}
