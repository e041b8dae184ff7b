//! Keeps the catalogue of entries in PostgreSQL: what exists, where its bytes are, and when it was last used.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use futures::future::try_join_all;
use headroom_proto::{Digest, DigestFunction, Instance};
use tokio::sync::{RwLock, RwLockWriteGuard};
use tokio_postgres::Row;

use super::{batcher::Batcher, free_space::FreeSpace, outage::outage, postgres::Postgres};
use crate::{
    error::{Result, StoreError},
    key::{Key, entry_overhead},
    pins::Pins,
};

/// A blob of up to this size stays in the database, as most sources, directories and actions do. An object of its own
/// would cost more than the blob, and an object that many such blobs shared would have to be compacted.
pub const MAX_INLINE_BLOB_BYTES: u64 = 16 << 10;
const LOOK_UP_BATCH_SIZE: usize = 4000;
/// A look-up of this many keys, or fewer, shares its statement with others.
const MAX_SMALL_LOOK_UP_KEYS: usize = 8;

/// Finds entries, and says which are due for a [`TOUCH`]. A use is recorded if the last recorded one is older than ten
/// minutes. Unless there is ample free space, it is also recorded after 1/64 of the age of the instance's oldest entry.
const LOOK_UP: &str = "
    SELECT key, size, object, value_hash, CASE WHEN $3 THEN data END, used < (SELECT now() - least(interval '10 minutes',
      CASE WHEN NOT $4 THEN (SELECT (now() - min(used)) / 64 FROM headroom_entries WHERE scope = $2) END))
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
        ON CONFLICT (key) DO UPDATE SET (size, cost, used, data, object, value_hash) =
          (excluded.size, excluded.cost, excluded.used, excluded.data, excluded.object, excluded.value_hash)
        RETURNING 1)
    SELECT count(*) FROM added";
const REMOVE_ALL: &str = "
    DELETE FROM headroom_entries WHERE key = ANY(ARRAY(SELECT key FROM headroom_entries WHERE key = ANY($1) ORDER BY key FOR UPDATE))";
const PAGE: &str = "
    SELECT key, size, object, value_hash, CASE WHEN $3 AND size <= 65536 THEN data END FROM headroom_entries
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

/// An entry that is to be added.
pub struct NewRow {
    pub entry: CatalogEntry,
    /// The entry's bytes take this much space, once they are compressed.
    pub stored_bytes: u64,
    /// The time of the last use, or `None` for now.
    pub used: Option<SystemTime>,
}

pub fn key_bytes<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<&'a [u8]> {
    keys.into_iter().map(|key| &*key.0).collect()
}

/// The table of entries, with this server's pins on them.
pub struct Catalog {
    database: Postgres,
    free_space: Arc<FreeSpace>,
    pub pins: Pins,
    /// The lock that is held for writing during each round of eviction.
    eviction_lock: RwLock<()>,
    small_look_ups: Batcher<LookUp, Found>,
    small_inserts: Batcher<NewRow, ()>,
}

/// Some keys of one instance, and whether their data is wanted.
type LookUp = (Vec<Key>, bool);
type Found = HashMap<Key, CatalogEntry>;

impl Catalog {
    pub fn new(database: Postgres, free_space: Arc<FreeSpace>) -> Self {
        let (for_look_ups, for_inserts) = ((database.clone(), free_space.clone()), database.clone());
        Self {
            database,
            free_space,
            pins: Pins::default(),
            eviction_lock: RwLock::new(()),
            small_look_ups: Batcher::start(move |look_ups| look_up_together(for_look_ups.clone(), look_ups)),
            small_inserts: Batcher::start(move |rows| insert_together(for_inserts.clone(), rows)),
        }
    }

    /// Locks out look-ups for one round of eviction, and releases the retained trees.
    pub async fn begin_eviction(&self) -> RwLockWriteGuard<'_, ()> {
        let evicting = self.eviction_lock.write().await;
        self.pins.release_retained();
        evicting
    }

    /// Finds entries of one instance, and records that they were used.
    pub async fn look_up(&self, keys: &[Key], with_data: bool) -> Result<Found> {
        // A round of eviction may have missed a pin that was just taken.
        drop(self.eviction_lock.read().await);
        if (1..=MAX_SMALL_LOOK_UP_KEYS).contains(&keys.len()) {
            self.small_look_ups.ask((keys.into(), with_data)).await
        } else {
            look_up(&self.database, &self.free_space, keys, with_data).await
        }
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
        touch(&self.database, keys).await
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

    /// Adds or replaces entries. No key may come twice.
    pub async fn insert(&self, mut rows: Vec<NewRow>) -> Result<()> {
        // An entry with an object may be refused, and must not take others with it.
        let is_alone = rows.len() == 1;
        match rows
            .pop_if(|row| is_alone && row.entry.object.is_none() && row.stored_bytes <= MAX_INLINE_BLOB_BYTES)
        {
            Some(row) => self.small_inserts.ask(row).await,
            None => insert(&self.database, &rows).await,
        }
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

async fn look_up(
    database: &Postgres,
    free_space: &FreeSpace,
    keys: &[Key],
    with_data: bool,
) -> Result<Found> {
    let mut found = HashMap::with_capacity(keys.len());
    for keys in keys.chunks(LOOK_UP_BATCH_SIZE) {
        let parse = |row: &Row| {
            Ok((CatalogEntry::from_row(row)?, row.try_get::<_, Option<bool>>(5)?.unwrap_or(false)))
        };
        let rows = database
            .read(
                LOOK_UP,
                &[&key_bytes(keys), &keys[0].scope(), &with_data, &free_space.is_ample_for(keys[0].scope())],
                parse,
            )
            .await?;
        let stale = rows.iter().filter(|(_, is_stale)| *is_stale).map(|(entry, _)| &entry.key);
        let gone = touch(database, key_bytes(stale)).await?;
        found.extend(rows.into_iter().map(|(entry, _)| (entry.key.clone(), entry)));
        for key in gone {
            found.remove(&Key(key.into()));
        }
    }
    Ok(found)
}

/// Answers several look-ups, with one statement for all that are of one instance and want the same.
async fn look_up_together(
    (database, free_space): (Postgres, Arc<FreeSpace>),
    look_ups: Vec<LookUp>,
) -> Result<Vec<Found>> {
    let mut groups: HashMap<_, Vec<Key>> = HashMap::new();
    for (keys, with_data) in &look_ups {
        groups.entry((keys[0].scope(), *with_data)).or_default().extend_from_slice(keys);
    }
    let (database, free_space) = (&database, &free_space);
    let ask = |((scope, with_data), keys): (_, Vec<Key>)| async move {
        Ok::<_, StoreError>(((scope, with_data), look_up(database, free_space, &keys, with_data).await?))
    };
    let found: HashMap<_, _> = try_join_all(groups.into_iter().map(ask)).await?.into_iter().collect();
    let answer = |(keys, with_data): &LookUp| {
        let all = found.get(&(keys[0].scope(), *with_data));
        keys.iter().filter_map(|key| Some((key.clone(), all?.get(key)?.clone()))).collect()
    };
    Ok(look_ups.iter().map(answer).collect())
}

async fn touch(database: &Postgres, keys: Vec<&[u8]>) -> Result<Vec<Vec<u8>>> {
    if keys.is_empty() { Ok(Vec::new()) } else { database.column(TOUCH, &[&keys]).await }
}

async fn insert(database: &Postgres, entries: &[NewRow]) -> Result<()> {
    fn column<'a, T>(entries: &'a [NewRow], field: impl Fn(&'a CatalogEntry) -> T) -> Vec<T> {
        entries.iter().map(|row| field(&row.entry)).collect()
    }
    let added: Vec<i64> = database
        .column(
            INSERT,
            &[
                &column(entries, |entry| &*entry.key.0),
                &column(entries, |entry| entry.key.scope()),
                &column(entries, |entry| entry.size.cast_signed()),
                &entries
                    .iter()
                    .map(|row| (row.stored_bytes + entry_overhead(row.entry.key.scope())).cast_signed())
                    .collect::<Vec<_>>(),
                &entries.iter().map(|row| row.used).collect::<Vec<_>>(),
                &column(entries, |entry| entry.data.as_deref()),
                &column(entries, |entry| entry.object.as_deref()),
                &column(entries, |entry| entry.hash.as_deref()),
            ],
        )
        .await?;
    let are_all_added = added.first().is_some_and(|count| count.unsigned_abs() == entries.len() as u64);
    if are_all_added { Ok(()) } else { Err(outage("bucket", "an upload took most of a day")) }
}

/// Adds the rows of several writers. Of those that have the same key, the last stays.
async fn insert_together(database: Postgres, rows: Vec<NewRow>) -> Result<Vec<()>> {
    let answers = vec![(); rows.len()];
    let distinct: HashMap<_, _> = rows.into_iter().map(|row| (row.entry.key.clone(), row)).collect();
    insert(&database, &distinct.into_values().collect::<Vec<_>>()).await.map(|()| answers)
}
