//! The entries in PostgreSQL: what exists, where its bytes are, and when it was last used.

use std::{collections::HashMap, time::SystemTime};

use headroom_proto::{Digest, DigestFunction};
use tokio_postgres::Row;

use super::{Shared, outage};
use crate::{
    Result,
    database::{Key, overhead},
};

const KEYS_AT_ONCE: usize = 4000;

/// A use is written down if the last is older than ten minutes, or than 1/64 of the instance's oldest entry's age.
const LOOK_UP: &str = "
    SELECT key, size, object, hash, CASE WHEN $3 THEN data END, used < (
      SELECT now() - least(interval '10 minutes', (now() - min(used)) / 64) FROM headroom_entries WHERE scope = $2)
    FROM headroom_entries WHERE key = ANY($1)";
/// Returns those that have gone. Rows are always locked in the order of their keys. It need not outlast a crash.
const TOUCH: &str = "
    WITH locked AS (SELECT key FROM headroom_entries WHERE key = ANY($1) ORDER BY key FOR UPDATE),
      touched AS (UPDATE headroom_entries SET used = clock_timestamp() WHERE key = ANY(ARRAY(SELECT key FROM locked)))
    SELECT unnest($1::bytea[]) WHERE set_config('synchronous_commit', 'off', true) IS NOT NULL EXCEPT SELECT key FROM locked";
const ANNOUNCE: &str = "INSERT INTO headroom_strays SELECT unnest($1::text[]), now() + interval '1 day'";
/// An object that is nearly due may be being deleted.
const INSERT: &str = "
    WITH claimed AS (DELETE FROM headroom_strays WHERE object = ANY($7) AND due > now() + interval '1 hour' RETURNING object),
      added AS (
        INSERT INTO headroom_entries
        SELECT key, scope, size, cost, coalesce(used, clock_timestamp()), data, object, hash
        FROM unnest($1::bytea[], $2::bytea[], $3::bigint[], $4::bigint[], $5::timestamptz[], $6::bytea[], $7::text[], $8::bytea[])
          AS new (key, scope, size, cost, used, data, object, hash)
        WHERE object IS NULL OR object IN (SELECT object FROM claimed) ORDER BY key
        ON CONFLICT (key) DO UPDATE SET (size, cost, used, data, object, hash) =
          (excluded.size, excluded.cost, excluded.used, excluded.data, excluded.object, excluded.hash)
        RETURNING 1)
    SELECT count(*) FROM added";
const PAGE: &str = "
    SELECT key, size, object, hash, CASE WHEN $3 AND size <= 65536 THEN data END FROM headroom_entries
    WHERE key > $1 AND key < $2 ORDER BY key LIMIT 1000";

#[derive(Clone)]
pub struct Listing {
    pub key: Key,
    pub size: u64,
    /// Otherwise its bytes are in the database.
    pub object: Option<String>,
    pub hash: Option<Vec<u8>>,
    /// Only if they were asked for.
    pub data: Option<Vec<u8>>,
}

impl Listing {
    fn of(row: &Row) -> Result<Self, tokio_postgres::Error> {
        Ok(Self {
            key: Key(row.try_get::<_, &[u8]>(0)?.into()),
            size: row.try_get::<_, i64>(1)?.unsigned_abs(),
            object: row.try_get(2)?,
            hash: row.try_get(3)?,
            data: row.try_get(4)?,
        })
    }

    /// What its bytes hash to, if that is known.
    pub fn digest(&self) -> Option<Digest> {
        let own = || {
            Some(Digest {
                function: DigestFunction::Sha256,
                hash: self.hash.as_deref()?.try_into().ok()?,
                size: self.size,
            })
        };
        self.key.digest(self.size).or_else(own)
    }
}

pub fn raw<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<&'a [u8]> {
    keys.into_iter().map(|key| &*key.0).collect()
}

impl Shared {
    /// Finds entries of one instance, and records that they were used.
    pub(super) async fn look_up(&self, keys: &[Key], with_data: bool) -> Result<HashMap<Key, Listing>> {
        // A round of eviction may have missed a pin that was just taken.
        drop(self.evicting.read().await);
        let mut found = HashMap::new();
        for keys in keys.chunks(KEYS_AT_ONCE) {
            let parse =
                |row: &Row| Ok((Listing::of(row)?, row.try_get::<_, Option<bool>>(5)?.unwrap_or(false)));
            let rows = self.entries.read(LOOK_UP, &[&raw(keys), &keys[0].scope(), &with_data], parse).await?;
            let gone = self
                .touch(
                    rows.iter()
                        .filter(|(_, is_stale)| *is_stale)
                        .map(|(listing, _)| &*listing.key.0)
                        .collect(),
                )
                .await?;
            found.extend(rows.into_iter().map(|(listing, _)| (listing.key.clone(), listing)));
            for key in gone {
                found.remove(&Key(key.into()));
            }
        }
        Ok(found)
    }

    pub(super) async fn touch(&self, keys: Vec<&[u8]>) -> Result<Vec<Vec<u8>>> {
        if keys.is_empty() { Ok(Vec::new()) } else { self.entries.column(TOUCH, &[&keys]).await }
    }

    /// Do this before uploading objects, so that they are deleted if no entry ever names them.
    pub(super) async fn announce(&self, objects: Vec<&str>) -> Result<()> {
        if objects.is_empty() { Ok(()) } else { self.entries.rows(ANNOUNCE, &[&objects]).await.map(drop) }
    }

    /// Adds or replaces entries, with no key twice. They were last used now, unless a time is given.
    pub(super) async fn insert(&self, entries: &[(Listing, Option<SystemTime>)]) -> Result<()> {
        fn each<'a, T>(
            entries: &'a [(Listing, Option<SystemTime>)],
            field: impl Fn(&'a Listing) -> T,
        ) -> Vec<T> {
            entries.iter().map(|(listing, _)| field(listing)).collect()
        }
        let added: Vec<i64> = self
            .entries
            .column(
                INSERT,
                &[
                    &each(entries, |it| &*it.key.0),
                    &each(entries, |it| it.key.scope()),
                    &each(entries, |it| it.size.cast_signed()),
                    &each(entries, |it| (it.size + overhead(it.key.scope())).cast_signed()),
                    &entries.iter().map(|(_, used)| *used).collect::<Vec<_>>(),
                    &each(entries, |it| it.data.as_deref()),
                    &each(entries, |it| it.object.as_deref()),
                    &each(entries, |it| it.hash.as_deref()),
                ],
            )
            .await?;
        let is_whole = added.first().is_some_and(|count| count.unsigned_abs() == entries.len() as u64);
        if is_whole { Ok(()) } else { Err(outage("bucket", "an upload took most of a day")) }
    }

    /// Says whether it was there.
    pub async fn remove(&self, key: &Key) -> Result<bool> {
        let removed =
            self.entries.rows("DELETE FROM headroom_entries WHERE key = $1 RETURNING 1", &[&&*key.0]).await?;
        Ok(!removed.is_empty())
    }

    /// Drops an entry whose bytes are lost or damaged, unless it has others by now. Says whether it did.
    pub(super) async fn discard(&self, listing: &Listing) -> Result<bool> {
        let sql =
            "DELETE FROM headroom_entries WHERE key = $1 AND object IS NOT DISTINCT FROM $2 RETURNING 1";
        let is_dropped = !self.entries.rows(sql, &[&&*listing.key.0, &listing.object]).await?.is_empty();
        if is_dropped {
            self.pins.end_lingering();
            let name =
                listing.key.digest(listing.size).map_or("a value".into(), |digest| format!("blob {digest}"));
            tracing::warn!("dropped {name}, which is corrupt or gone from the bucket");
        }
        Ok(is_dropped)
    }

    /// The next entries after the key `after` that start with `scope`. It does not count as a use.
    pub(super) async fn page(&self, scope: &[u8], after: &[u8], with_data: bool) -> Result<Vec<Listing>> {
        // No key has 0xFF after its scope, and no name that starts one has it at all.
        self.entries
            .read(PAGE, &[&after.max(scope), &[scope, &[0xFF; 2]].concat(), &with_data], Listing::of)
            .await
    }
}
