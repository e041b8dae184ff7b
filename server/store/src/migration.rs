//! Moves an embedded store into a shared one. The move only reads the embedded store until its last step, so it can be
//! run again until it has ended.

use std::{path::Path, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use headroom_proto::{ByteSize, invalid};
use strum::VariantArray;

use crate::{
    back_end::BackEnd,
    blob_store::BlobStore,
    embedded::{EmbeddedConfig, EmbeddedStore, ExportedEntry},
    error::{Result, StoreError},
    handle::Store,
    progress::{Progress, ProgressReports},
    record_store::{RecordStore, Table},
    shared::{Candidate, Connections, Election, Lease, NewEntry, SharedConfig, SharedStore},
};
use headroom_support::Reloadable;

/// The most entries in a batch. Each of a batch's files is open, and each of its other entries is in memory.
const ENTRY_BATCH_SIZE: usize = 128;
const RECORD_BATCH_SIZE: usize = 500;
/// The most attempts to take the lease. A server that was killed holds it for a few seconds more.
const MAX_LEASE_ATTEMPTS: usize = 14;
/// The shortest wait between attempts. Jitter may double it, and even without jitter the attempts outlast a lease.
const MIN_LEASE_RETRY_DELAY: Duration = Duration::from_millis(400);

/// Starts moving the embedded store in `dir` to the shared store of `config`. Returns how many entries there are, and
/// the reports on them.
pub async fn migrate(dir: &Path, config: SharedConfig) -> Result<(u64, ProgressReports)> {
    if !EmbeddedStore::exists(dir).await? {
        return Err(invalid!("{} holds no farm to move. Check --data-dir", dir.display()).into());
    }
    // With its usual limit, the source might evict what it holds.
    let unlimited = EmbeddedConfig { max_size: Some(ByteSize(1 << 60)), ..EmbeddedConfig::default() };
    let source = EmbeddedStore::open_dir(dir, unlimited).await?;
    let held = source.status().await?;
    if held.used_bytes > config.max_size.0 {
        let (used, limit) = (ByteSize(held.used_bytes), config.max_size);
        return Err(invalid!(
            "{} holds {used}, and the shared store may hold {limit}. Raise --bucket-size",
            dir.display()
        )
        .into());
    }
    let (connections, cache) = (Connections::open(&config).await?, async { Ok(source.clone()) });
    let target =
        Arc::new(SharedStore::new(connections, cache, config.max_size, Reloadable::default()).await?);
    let lease = claim(&Election(target.clone())).await?;
    let (mut progress, final_report, reports) = Progress::start();
    tokio::spawn(async move {
        let work = async {
            check_tokens(&source, &target).await?;
            copy_entries(&source, &target, &mut progress).await?;
            copy_records(&source, &lease.records()).await?;
            source.retire().await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            why = lease.keep_renewing() => Err(StoreError::Unavailable(why)),
        };
        lease.resign().await;
        final_report.send(outcome.map(|()| progress.into_totals())).await;
    });
    Ok((held.entries, reports))
}

/// Takes the leader's lease. No server may schedule during the move, or it would miss the records.
async fn claim(election: &Election) -> Result<Lease> {
    let attempt = || async {
        let lease = election.claim(&Candidate::default()).await?;
        lease.ok_or_else(|| {
            StoreError::from(invalid!(
                "a server is using this database. Stop the farm's servers, and run this again"
            ))
        })
    };
    let backoff = ConstantBuilder::new()
        .with_delay(MIN_LEASE_RETRY_DELAY)
        .with_jitter()
        .with_max_times(MAX_LEASE_ATTEMPTS - 1);
    attempt.retry(backoff).when(|error| matches!(error, StoreError::Invalid(_))).await
}

/// Fails if `target` has a token that `source` lacks. The move only adds records, so a token that was revoked since an
/// earlier move would work again.
async fn check_tokens(source: &EmbeddedStore, target: &Arc<SharedStore>) -> Result<()> {
    let [source, target] =
        [BackEnd::embedded(source.clone()), BackEnd::shared(target.clone())].map(Store::new);
    let list = |keys: &mut Vec<Vec<u8>>, key: &[u8], (): ()| keys.push(key.into());
    let keys = target.fold_records(Table::Tokens, Vec::new(), Vec::new(), list).await?;
    if source.records::<()>(Table::Tokens, keys).await?.contains(&None) {
        return Err(invalid!(
            "the database has tokens that this directory lacks, so it is another farm's, or an earlier copy. Give --database a new one"
        ).into());
    }
    Ok(())
}

async fn copy_entries(source: &EmbeddedStore, target: &SharedStore, progress: &mut Progress) -> Result<()> {
    let mut from = Vec::new();
    loop {
        let (batch, mut new_entries) = (source.export_entries(from, ENTRY_BATCH_SIZE).await?, Vec::new());
        let Some(last) = batch.last() else { return Ok(()) };
        from = [&*last.key.0, &[0]].concat();
        for ExportedEntry { key, size, last_use, bytes } in batch {
            progress.count(size, bytes.is_none())?;
            new_entries.extend(bytes.map(|bytes| NewEntry { key, bytes, used: last_use }));
        }
        target.put_entries(new_entries).await?;
    }
}

async fn copy_records(source: &EmbeddedStore, target: &dyn RecordStore) -> Result<()> {
    if let Some(authority) = source.export_authority().await? {
        target.get_or_insert_authority(authority).await?;
    }
    for &table in Table::VARIANTS {
        let mut from = Vec::new();
        loop {
            let records = source.export_records(table, from, RECORD_BATCH_SIZE).await?;
            let Some((last, _)) = records.last() else { break };
            from = [last.as_slice(), &[0]].concat();
            target.write(table, Box::new(records.into_iter().map(|(key, value)| (key, Some(value))))).await?;
        }
    }
    // This check waits for PostgreSQL's disk, and so for all the writes before it.
    target.check_fence().await
}
