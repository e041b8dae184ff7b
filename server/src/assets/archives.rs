//! Keeps the files that every user of the farm can fetch by their checksums. The store never evicts them.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::{ByteSize, Digest, DigestFunction, Instance, Invalid, invalid, quoted, v1};
use headroom_store::{Store, StoreError, Table};
use headroom_support::{clock, text};
use parking_lot::RwLock;

use super::{
    AssetError,
    checksum::{Checksum, digest_among},
    spool::Spool,
};

/// The key of an archive's record is this byte and the archive's SHA-256. It is part of data format 1.
const KEY_PREFIX: u8 = b'd';
const MAX_ARCHIVES: usize = 100_000;
const MIN_HASH_DIGITS: usize = 6;

/// One archive.
pub struct Archive {
    pub record: v1::Archive,
    checksums: Vec<Checksum>,
    /// The store has the archive under this SHA-256 digest.
    pub digest: Digest,
}

impl Archive {
    fn new(record: v1::Archive) -> Result<Self, Invalid> {
        let checksums: Vec<_> = record.checksums.iter().flat_map(|text| text.parse()).collect();
        Ok(Self {
            digest: digest_among(&checksums, DigestFunction::Sha256, record.size_bytes)?,
            checksums,
            record,
        })
    }

    pub fn digest_by(&self, function: DigestFunction) -> Result<Digest, Invalid> {
        digest_among(&self.checksums, function, self.digest.size)
    }

    fn key(&self) -> Vec<u8> {
        [&[KEY_PREFIX], &self.digest.hash[..]].concat()
    }
}

/// The archives in memory.
#[derive(Default)]
struct Index {
    by_checksum: HashMap<Checksum, Arc<Archive>>,
    count: usize,
    bytes: u64,
}

impl Index {
    fn insert(&mut self, archive: &Arc<Archive>) {
        self.remove(archive);
        self.by_checksum.extend(archive.checksums.iter().map(|checksum| (checksum.clone(), archive.clone())));
        (self.count, self.bytes) = (self.count + 1, self.bytes + archive.digest.size);
    }

    fn remove(&mut self, archive: &Archive) {
        if archive.checksums.iter().filter_map(|checksum| self.by_checksum.remove(checksum)).count() > 0 {
            (self.count, self.bytes) = (self.count - 1, self.bytes - archive.digest.size);
        }
    }
}

/// The farm's archives. Only the leader has this value.
pub struct Archives {
    store: Store,
    index: RwLock<Index>,
    /// This lock is held while an archive is added or deleted, so that two additions cannot both take the last room.
    write_lock: tokio::sync::Mutex<()>,
}

impl Archives {
    pub async fn load(store: Store) -> Result<Self, StoreError> {
        let restore = |index: &mut Index, _: &[u8], record| {
            _ = Archive::new(record).map(|archive| index.insert(&archive.into()));
        };
        let index = store.fold_records(Table::Activity, vec![KEY_PREFIX], Index::default(), restore).await?;
        Ok(Self { store, index: index.into(), write_lock: tokio::sync::Mutex::default() })
    }

    /// Returns the number of archives, and their size.
    pub fn totals(&self) -> (usize, ByteSize) {
        let index = self.index.read();
        (index.count, ByteSize(index.bytes))
    }

    /// Returns the archive that has `checksum`. An archive whose bytes have been lost is not found.
    pub async fn find(&self, checksum: &Checksum) -> Result<Option<Arc<Archive>>, StoreError> {
        let Some(archive) = self.index.read().by_checksum.get(checksum).cloned() else { return Ok(None) };
        Ok(self.store.contains(&Instance::archives(), archive.digest).await?.then_some(archive))
    }

    /// Returns every archive, the oldest first.
    pub fn list(&self) -> Vec<Arc<Archive>> {
        let index = self.index.read();
        let once_each = index
            .by_checksum
            .iter()
            .filter(|(checksum, archive)| archive.checksums.first() == Some(checksum));
        let mut all: Vec<_> = once_each.map(|(_, archive)| archive.clone()).collect();
        all.sort_by(|a, b| {
            (a.record.added_seconds, &a.record.name).cmp(&(b.record.added_seconds, &b.record.name))
        });
        all
    }

    /// Fails unless there is room for `size` more bytes within `max_size`.
    pub fn check_room(&self, size: u64, max_size: ByteSize) -> Result<(), AssetError> {
        let (count, used) = self.totals();
        if count < MAX_ARCHIVES && used.0.saturating_add(size) <= max_size.0 {
            return Ok(());
        }
        Err(AssetError::LimitReached(format!(
            "the farm's {count} archives take {used} of {max_size}, and have no room for {} more. Raise `max-size` under \
             [downloads] in the server's config, or run `headroom downloads delete`",
            ByteSize(size)
        )))
    }

    /// Keeps `file`, which `user` has brought from `name`.
    pub async fn add(
        &self,
        file: &Spool,
        name: &str,
        user: &str,
        max_size: ByteSize,
    ) -> Result<Arc<Archive>, AssetError> {
        let (_guard, digest) = (self.write_lock.lock().await, file.digest(DigestFunction::Sha256)?);
        let known = self.index.read().by_checksum.get(&Checksum::of(digest)).cloned();
        let archive = if let Some(known) = known {
            known
        } else {
            self.check_room(file.size, max_size)?;
            let archive = Arc::new(Archive::new(v1::Archive {
                sha256: digest.short(64),
                size_bytes: file.size,
                name: text::shortened(&text::one_line(name), 300).into(),
                user: user.into(),
                added_seconds: clock::now_seconds(),
                checksums: file
                    .checksums
                    .iter()
                    .filter(|checksum| checksum.is_strong())
                    .map(Checksum::to_string)
                    .collect(),
            })?);
            // The record comes first, so that no blob is ever kept for good without being listed and counted.
            self.store
                .put_records(Table::Activity, vec![(archive.key(), Some(archive.record.clone()))])
                .await?;
            self.index.write().insert(&archive);
            archive
        };
        file.store(&self.store, &Instance::archives(), DigestFunction::Sha256).await?;
        Ok(archive)
    }

    /// Deletes the archive whose SHA-256 starts with `typed`.
    pub async fn delete(&self, typed: &str) -> Result<Arc<Archive>, AssetError> {
        let (_guard, start) = (self.write_lock.lock().await, typed.trim().to_ascii_lowercase());
        let mut found = self.list().into_iter().filter(|archive| archive.record.sha256.starts_with(&start));
        match (found.next(), found.next()) {
            (Some(archive), None) if start.len() >= MIN_HASH_DIGITS => {
                self.store.delete_archive(archive.digest).await?;
                self.store.put_records(Table::Activity, vec![(archive.key(), None::<v1::Archive>)]).await?;
                self.index.write().remove(&archive);
                Ok(archive)
            }
            (Some(_), _) => Err(invalid!("give more of the archive's SHA-256 than {}", quoted(typed)).into()),
            (None, _) => Err(AssetError::NotFound(format!(
                "no archive's SHA-256 starts with {}. `headroom downloads list` shows them",
                quoted(typed)
            ))),
        }
    }
}
