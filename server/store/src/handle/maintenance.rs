//! Does what an operator asks of a store that is in use: counts, clears, verifies and backs it up.

use std::path::PathBuf;

use headroom_proto::{Instance, v1};

use super::store::Store;
use crate::{
    blob_store::{BlobStore, MaintenanceJob},
    error::{Result, StoreError},
    progress::{Progress, ProgressReports},
};

impl Store {
    /// Returns the store's size, its limit and its counts of evictions.
    pub async fn status(&self) -> Result<v1::StoreStatus> {
        self.blobs.status().await
    }

    /// Returns the status, and the usage of the `max` largest instances whose names `is_listed` accepts.
    pub async fn stats(
        &self,
        is_listed: impl Fn(&str) -> bool + Send + 'static,
        max: usize,
    ) -> Result<v1::CacheStats> {
        self.blobs.stats(Box::new(is_listed), max).await
    }

    /// Starts deleting all that `instance` holds, except the inputs of its actions in progress.
    pub fn clear(&self, instance: &Instance) -> Result<ProgressReports> {
        self.start_job(|progress| Ok(self.blobs.clone().clear(instance, progress)))
    }

    /// Starts reading every entry, and dropping the corrupt ones. The reads do not count as uses.
    pub fn verify_all(&self) -> Result<ProgressReports> {
        self.start_job(|progress| Ok(self.blobs.clone().verify_all(progress)))
    }

    /// Starts making `dir` a data directory with all that the store holds now. Fails for a shared store.
    pub fn back_up(&self, dir: PathBuf) -> Result<ProgressReports> {
        self.start_job(|progress| self.blobs.clone().back_up(dir, progress))
    }

    /// Runs the job that `prepare` makes, in the background. Fails if another job is running.
    fn start_job(&self, prepare: impl FnOnce(Progress) -> Result<MaintenanceJob>) -> Result<ProgressReports> {
        let (progress, final_report, reports) = Progress::start();
        let job = prepare(progress)?;
        let lock = self.maintenance_lock.clone().try_lock_owned().map_err(|_| {
            StoreError::Full("the store is being cleared, verified or backed up. Wait until that ends".into())
        })?;
        let (trees, cas) = (self.trees.clone(), self.cas.clone());
        tokio::spawn(async move {
            let no_replacements = cas.replacement_lock.write().await;
            let outcome = job.await;
            drop(no_replacements);
            drop(cas);
            trees.clear();
            drop(lock);
            final_report.send(outcome).await;
        });
        Ok(reports)
    }
}
