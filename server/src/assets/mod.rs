//! Serves downloads to builds that have no route to the internet.
//!
//! A file whose checksum is known becomes one of the farm's [`archives`], which every user can fetch by that checksum.
//! Any other file stays in the instance that asked for it or pushed it, under one of that instance's [`associations`].

mod allow;
mod archives;
mod associations;
mod checksum;
mod download;
mod error;
mod fetch;
mod request;
mod spool;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::Stream;
use headroom_proto::{ByteSize, Digest, google::protobuf::Timestamp, v1};
use headroom_store::{Store, StoreError};
use headroom_support::Reloadable;
use tokio::sync::{Mutex, Semaphore};

use allow::AllowRule;
use archives::Archives;
pub use associations::{Content, Kind};
use checksum::Checksum;
pub use error::AssetError;
pub use fetch::{Fetched, Fetcher};
pub use request::AssetRequest;
use spool::Spool;

/// This many files are downloaded or imported at once. Each takes room on the server's disk until it is stored.
const TRANSFER_CONCURRENCY: usize = 8;
/// This many requests may wait for downloads.
const MAX_WAITING: usize = 4096;

/// The contents of the `[downloads]` table.
#[derive(Debug)]
pub struct DownloadsConfig {
    /// The config has the table, so `headroom init` sends Bazel's downloads to the farm.
    pub is_configured: bool,
    pub allow: Vec<AllowRule>,
    /// The archives may take this much in all. The default is half of the store's size.
    pub max_size: Option<ByteSize>,
    pub max_file_size: ByteSize,
    /// One download may take this long.
    pub timeout: Duration,
}

impl Default for DownloadsConfig {
    fn default() -> Self {
        Self {
            is_configured: false,
            allow: Vec::new(),
            max_size: None,
            max_file_size: ByteSize::gib(4),
            timeout: Duration::from_mins(30),
        }
    }
}

/// The part of the server that serves downloads. Only the leader has one, so that a file is fetched once for all servers.
pub struct Assets {
    config: Reloadable<DownloadsConfig>,
    store: Store,
    archives: Archives,
    default_max_size: ByteSize,
    /// Files are kept in this directory while they arrive.
    spool_directory: PathBuf,
    /// Requests for one file take turns with its lock, so that all but the first find it stored, or find that it failed.
    file_locks: parking_lot::Mutex<HashMap<String, Weak<Mutex<Option<fetch::Failure>>>>>,
    transfers: Semaphore,
    waiting: Arc<Semaphore>,
}

impl Assets {
    pub async fn open(
        store: Store,
        config: Reloadable<DownloadsConfig>,
        spool_directory: PathBuf,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            default_max_size: ByteSize(store.status().await?.max_bytes / 2),
            archives: Archives::load(store.clone()).await?,
            config,
            store,
            spool_directory,
            file_locks: parking_lot::Mutex::default(),
            transfers: Semaphore::new(TRANSFER_CONCURRENCY),
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
        })
    }

    pub fn stats(&self) -> v1::ArchiveStats {
        let (count, used) = self.archives.totals();
        v1::ArchiveStats {
            serves_downloads: self.config.get().is_configured || count > 0,
            archives: count as u64,
            used_bytes: used.0,
            max_bytes: self.max_size().0,
        }
    }

    pub fn list(&self) -> Vec<v1::Archive> {
        self.archives.list().iter().map(|archive| archive.record.clone()).collect()
    }

    /// Deletes the archive whose SHA-256 starts with `typed`, and returns its record.
    pub async fn delete(&self, typed: &str) -> Result<v1::Archive, AssetError> {
        Ok(self.archives.delete(typed).await?.record.clone())
    }

    /// Adds the file that `pieces` make up, and that must have `digest`, to the archives. Returns false, and reads
    /// nothing, if it is there already.
    pub async fn import(
        &self,
        user: &str,
        name: &str,
        digest: Digest,
        pieces: impl Stream<Item = Result<Vec<u8>, AssetError>>,
    ) -> Result<bool, AssetError> {
        let checksum = Checksum::of(digest);
        if self.archives.find(&checksum).await?.is_some() {
            return Ok(false);
        }
        self.archives.check_room(digest.size, self.max_size())?;
        let changed = || {
            AssetError::WrongChecksum("the file changed while it was being imported. Import it again".into())
        };
        let _permit = self.transfers.acquire().await;
        let file =
            Spool::receive(self.spool_directory.clone(), pieces, ByteSize(digest.size), changed).await?;
        checksum.check(&file.checksums).map_err(|_| changed())?;
        self.archives.add(&file, name, user, self.max_size()).await.map(|_| true)
    }

    /// Makes each URI of `request` stand for `content`, in the request's instance.
    pub async fn push(&self, request: &AssetRequest, kind: Kind, content: Content) -> Result<(), StoreError> {
        for name in request.names(kind) {
            associations::put(&self.store, &request.instance, &name, content.clone()).await?;
        }
        Ok(())
    }

    /// Returns what the first known URI of `request` stands for in its instance, unless that was stored before `oldest`.
    pub async fn find_associated(
        &self,
        request: &AssetRequest,
        kind: Kind,
        oldest: Option<Timestamp>,
    ) -> Result<Option<Fetched>, StoreError> {
        for name in request.names(kind) {
            if let Some((digest, expires_at)) =
                associations::find(&self.store, &request.instance, &name, oldest).await?
            {
                return Ok(Some(Fetched { uri: name.uri.into(), digest, expires_at }));
            }
        }
        Ok(None)
    }

    fn max_size(&self) -> ByteSize {
        self.config.get().max_size.unwrap_or(self.default_max_size)
    }
}
