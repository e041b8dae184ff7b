//! Keeps the catalogue of entries in PostgreSQL: what exists, where its bytes are, and when it was last used.

use std::{collections::HashMap, time::SystemTime};

use headroom_proto::{Digest, DigestFunction, Instance};
use tokio::sync::{RwLock, RwLockWriteGuard};
use tokio_postgres::Row;

use super::{outage::outage, postgres::Postgres};
use crate::{
    error::Result,
    key::{Key, entry_overhead},
    pins::Pins,
};

const LOOK_UP_BATCH_SIZE: usize = 4000;

/// Finds entries, and says which are due for a [`TOUCH`]. A use is recorded if the last recorded one is older than ten
/// minutes, or than 1/64 of the age of the instance's oldest entry.
const LOOK_UP: &str = "
    SELECT key, size, object, hash, CASE WHEN $3 THEN data END, used < (
      SELECT now() - least(interval '10 minutes', (now() - min(used)) / 64) FROM headroom_entries WHERE scope = $2)
    FROM headroom_entries WHERE key = ANY($1)";
/// Records a use, and returns the keys that have gone. Rows are always locked in the order of their keys. The change
/// need not outlast a crash.
const TOUCH: &str = "
    WITH locked AS (SELECT key FROM headroom_entries WHERE key = ANY($1) ORDER BY key FOR UPDATE),
      touched AS (UPDATE headroom_entries SET used = clock_timestamp() WHERE key = ANY(ARRAY(SELECT key FROM locked)))
    SELECT unnest($1::bytea[]) WHERE set_config('synchronous_commit', 'off', true) IS NOT NULL EXCEPT SELECT key FROM locked";
const REGISTER_ORPHANS: &str =
    "INSERT INTO headroom_strays SELECT unnest($1::text[]), now() + interval '1 day'";
/// Adds entries, and takes their objects off the list of orphans. An entry whose object is nearly due for deletion is
/// left out, since the deletion may be under way.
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
const REMOVE_ALL: &str = "
    DELETE FROM headroom_entries WHERE key = ANY(ARRAY(SELECT key FROM headroom_entries WHERE key = ANY($1) ORDER BY key FOR UPDATE))";
const PAGE: &str = "
    SELECT key, size, object, hash, CASE WHEN $3 AND size <= 65536 THEN data END FROM headroom_entries
    WHERE key > $1 AND key < $2 ORDER BY key LIMIT 1000";

/// The catalogue's row for one blob, result or value.
#[derive(Clone)]
pub struct CatalogEntry {
    pub key: Key,
    pub size: u64,
    /// The name of the object in the bucket, or `None` if the bytes are in the database.
    pub object: Option<String>,
    /// The SHA-256 of a value that is in the bucket.
    pub hash: Option<Vec<u8>>,
    /// The bytes, if they are in the database and were asked for.
    pub data: Option<Vec<u8>>,
}

impl CatalogEntry {
    fn from_row(row: &Row) -> Result<Self, tokio_postgres::Error> {
        Ok(Self {
            key: Key(row.try_get::<_, &[u8]>(0)?.into()),
            size: row.try_get::<_, i64>(1)?.unsigned_abs(),
            object: row.try_get(2)?,
            hash: row.try_get(3)?,
            data: row.try_get(4)?,
        })
    }

    /// Returns the digest of the entry's bytes, if that is known.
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

pub fn key_bytes<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<&'a [u8]> {
    keys.into_iter().map(|key| &*key.0).collect()
}

/// The table of entries, with this server's pins on them.
pub struct Catalog {
    database: Postgres,
    pub pins: Pins,
    /// The lock that is held for writing during each round of eviction.
    eviction_lock: RwLock<()>,
}

impl Catalog {
    pub fn new(database: Postgres) -> Self {
        Self { database, pins: Pins::default(), eviction_lock: RwLock::new(()) }
    }

    /// Locks out look-ups for one round of eviction, and releases the retained trees.
    pub async fn begin_eviction(&self) -> RwLockWriteGuard<'_, ()> {
        let evicting = self.eviction_lock.write().await;
        self.pins.release_retained();
        evicting
    }

    /// Finds entries of one instance, and records that they were used.
    pub async fn look_up(&self, keys: &[Key], with_data: bool) -> Result<HashMap<Key, CatalogEntry>> {
        // A round of eviction may have missed a pin that was just taken.
        drop(self.eviction_lock.read().await);
        let mut found = HashMap::new();
        for keys in keys.chunks(LOOK_UP_BATCH_SIZE) {
            let parse = |row: &Row| {
                Ok((CatalogEntry::from_row(row)?, row.try_get::<_, Option<bool>>(5)?.unwrap_or(false)))
            };
            let rows =
                self.database.read(LOOK_UP, &[&key_bytes(keys), &keys[0].scope(), &with_data], parse).await?;
            let gone = self
                .touch(
                    rows.iter().filter(|(_, is_stale)| *is_stale).map(|(entry, _)| &*entry.key.0).collect(),
                )
                .await?;
            found.extend(rows.into_iter().map(|(entry, _)| (entry.key.clone(), entry)));
            for key in gone {
                found.remove(&Key(key.into()));
            }
        }
        Ok(found)
    }

    /// Does the same as [`Self::look_up`] for blobs, in their order. A blob of another size counts as missing.
    pub async fn look_up_blobs(
        &self,
        instance: &Instance,
        digests: &[Digest],
    ) -> Result<Vec<Option<CatalogEntry>>> {
        let keys = Key::blobs(instance, digests);
        let found = self.look_up(&keys, true).await?;
        let entry = |(key, digest): (&Key, &Digest)| {
            found.get(key).filter(|entry| entry.size == digest.size).cloned()
        };
        Ok(keys.iter().zip(digests).map(entry).collect())
    }

    /// Does the same as [`Self::look_up`] for one entry, with its data.
    pub async fn look_up_one(&self, key: &Key) -> Result<Option<CatalogEntry>> {
        Ok(self.look_up(std::slice::from_ref(key), true).await?.remove(key))
    }

    /// Records a use of entries, and returns the keys of those that have gone.
    pub async fn touch(&self, keys: Vec<&[u8]>) -> Result<Vec<Vec<u8>>> {
        if keys.is_empty() { Ok(Vec::new()) } else { self.database.column(TOUCH, &[&keys]).await }
    }

    /// Lists objects as orphans. Call this before uploading them, so that they are deleted if no entry ever names
    /// them.
    pub async fn register_orphans(&self, objects: Vec<&str>) -> Result<()> {
        if objects.is_empty() {
            Ok(())
        } else {
            self.database.rows(REGISTER_ORPHANS, &[&objects]).await.map(drop)
        }
    }

    /// Adds or replaces entries. No key may come twice. Each entry comes with the time of its last use, or `None` for
    /// now.
    pub async fn insert(&self, entries: &[(CatalogEntry, Option<SystemTime>)]) -> Result<()> {
        fn column<'a, T>(
            entries: &'a [(CatalogEntry, Option<SystemTime>)],
            field: impl Fn(&'a CatalogEntry) -> T,
        ) -> Vec<T> {
            entries.iter().map(|(entry, _)| field(entry)).collect()
        }
        let added: Vec<i64> = self
            .database
            .column(
                INSERT,
                &[
                    &column(entries, |entry| &*entry.key.0),
                    &column(entries, |entry| entry.key.scope()),
                    &column(entries, |entry| entry.size.cast_signed()),
                    &column(entries, |entry| (entry.size + entry_overhead(entry.key.scope())).cast_signed()),
                    &entries.iter().map(|(_, used)| *used).collect::<Vec<_>>(),
                    &column(entries, |entry| entry.data.as_deref()),
                    &column(entries, |entry| entry.object.as_deref()),
                    &column(entries, |entry| entry.hash.as_deref()),
                ],
            )
            .await?;
        let are_all_added = added.first().is_some_and(|count| count.unsigned_abs() == entries.len() as u64);
        if are_all_added { Ok(()) } else { Err(outage("bucket", "an upload took most of a day")) }
    }

    /// Deletes the entry under `key`. Returns false if there was none.
    pub async fn remove(&self, key: &Key) -> Result<bool> {
        let removed = self
            .database
            .rows("DELETE FROM headroom_entries WHERE key = $1 RETURNING 1", &[&&*key.0])
            .await?;
        Ok(!removed.is_empty())
    }

    /// Deletes the entries under `keys`.
    pub async fn remove_all(&self, keys: Vec<&[u8]>) -> Result<()> {
        self.database.rows(REMOVE_ALL, &[&keys]).await.map(drop)
    }

    /// Deletes an entry whose bytes are lost or damaged, unless it names another object by now. Returns whether it was
    /// deleted.
    pub async fn discard(&self, entry: &CatalogEntry) -> Result<bool> {
        let sql =
            "DELETE FROM headroom_entries WHERE key = $1 AND object IS NOT DISTINCT FROM $2 RETURNING 1";
        let is_dropped = !self.database.rows(sql, &[&&*entry.key.0, &entry.object]).await?.is_empty();
        if is_dropped {
            self.pins.release_retained();
            let name =
                entry.key.digest(entry.size).map_or("a value".into(), |digest| format!("blob {digest}"));
            tracing::warn!("dropped {name}, which is corrupt or gone from the bucket");
        }
        Ok(is_dropped)
    }

    /// Returns the next page of the entries in `scope`, after the key `after`. Listing does not count as a use.
    pub async fn page(&self, scope: &[u8], after: &[u8], with_data: bool) -> Result<Vec<CatalogEntry>> {
        // No key has 0xFF after its scope, and no name that starts one has it at all.
        self.database
            .read(
                PAGE,
                &[&after.max(scope), &[scope, &[0xFF; 2]].concat(), &with_data],
                CatalogEntry::from_row,
            )
            .await
    }
}
