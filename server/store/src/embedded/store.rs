//! Opens an embedded store, and runs the blocking work of its index off the async threads.

use std::{path::Path, sync::Arc};

use headroom_support::try_blocking;

use super::{
    backup,
    index::{EmbeddedConfig, Index},
    layout,
    upload::EmbeddedUpload,
    writer::Writer,
};
use crate::{error::Result, key::Key, reader::Reader, size_limits::SizeLimits, upload::Expected};

/// A handle to a store in one data directory. Clones share the store.
#[derive(Clone)]
pub struct EmbeddedStore {
    pub(super) index: Arc<Index>,
    pub(super) writer: Writer,
}

impl EmbeddedStore {
    /// Opens or creates the data directory `dir`.
    pub async fn open_dir(dir: &Path, config: EmbeddedConfig) -> Result<Self> {
        let dir = dir.to_owned();
        let index = try_blocking(move || {
            let lock = layout::prepare(&dir)?;
            layout::check_mode(&dir, config.is_cache)?;
            let index = Index::open(&dir, lock, config)?;
            backup::suspend_if_restored(&index.database).map(|()| index)
        });
        let store = Self { index: Arc::new(index.await?), writer: Writer::start() };
        // The limit may be lower than last time.
        let index = store.index.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = index.shrink() {
                tracing::warn!("cannot shrink the store to its limit: {error}");
            }
        });
        Ok(store)
    }

    pub fn limits(&self) -> &SizeLimits {
        &self.index.limits
    }

    /// Starts an upload, without checking its size first.
    pub fn start_upload(&self, key: Key, expected: Expected, announced_size: u64) -> EmbeddedUpload {
        EmbeddedUpload::new(self.index.clone(), self.writer.clone(), key, expected, announced_size)
    }

    /// Opens an entry that a shared store has staged here. A blob stays as the cached copy, and a value is removed.
    pub async fn open_staged(&self, key: Key) -> Result<Option<Reader>> {
        self.run(move |index| {
            let reader = index.open_key(&key)?;
            if !key.is_blob() {
                index.remove(&key, |_| true)?;
            }
            Ok(reader)
        })
        .await
    }

    /// Runs `work` on a thread that may block.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Index>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let index = self.index.clone();
        try_blocking(move || work(&index)).await
    }
}
