//! Moving an embedded store into a shared one. It only reads the former, so it can be run again until it has ended.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use headroom_proto::{ByteSize, invalid};
use rocksdb::{Direction, IteratorMode};

use super::{Candidate, LeaderLease, Shared, SharedConfig, writes::Arrival};
use crate::{
    ProgressReports, Reader, Result, Store, StoreConfig, StoreError, Table,
    database::{Column, Entry, Key},
    index::Index,
    layout,
    maintenance::{Tally, suspend_tokens},
};

/// Each of a batch's files is open, and each of its other entries is in memory.
const ENTRIES_AT_ONCE: usize = 128;
const RECORDS_AT_ONCE: usize = 500;
/// A server that was killed holds the lease for a few seconds more.
const LEASE_TRIES: usize = 14;

/// Starts the move. Returns how many entries there are, and the reports on them.
pub async fn migrate(dir: &Path, config: SharedConfig) -> Result<(u64, ProgressReports)> {
    if !tokio::fs::try_exists(dir.join(layout::DATABASE)).await? {
        return Err(invalid!("{} holds no farm to move. Check --data-dir", dir.display()).into());
    }
    // With its usual limit, it might evict what it holds.
    let source =
        Store::open(dir, StoreConfig { max_size: Some(ByteSize(1 << 60)), ..StoreConfig::default() }).await?;
    let held = source.status().await?;
    if held.used_bytes > config.max_size.0 {
        let (used, limit) = (ByteSize(held.used_bytes), config.max_size);
        return Err(invalid!(
            "{} holds {used}, and the shared store may hold {limit}. Raise --bucket-size",
            dir.display()
        )
        .into());
    }
    let shared = Arc::new(Shared::open(async { Ok(source.clone()) }, config, Vec::new()).await?);
    let lease = claim(&Store { shared: Some(shared), ..source }).await?;
    let ((mut tally, reports), dir) = (Tally::new(), dir.to_owned());
    tokio::spawn(async move {
        let work = async {
            check_tokens(&lease).await?;
            copy_entries(&lease.shared, &mut tally).await?;
            copy_records(&lease).await?;
            // Someone may go back to this directory, after tokens have been revoked in the shared store.
            let retire = move |index: &Arc<Index>| {
                layout::mark_as_cache(&dir)?;
                suspend_tokens(&index.database)
            };
            lease.shared.cache.run(retire).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            why = lease.keep() => Err(StoreError::Unavailable(why)),
        };
        lease.resign().await;
        tally.finish(outcome).await;
    });
    Ok((held.entries, reports))
}

/// No server may schedule meanwhile, or it would miss the records.
async fn claim(store: &Store) -> Result<LeaderLease> {
    for _ in 0..LEASE_TRIES {
        if let Some(lease) = store.claim(&Candidate::default()).await? {
            return Ok(lease);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Err(invalid!("a server is using this database. Stop the farm's servers, and run this again").into())
}

/// Records are only added, so a token that was revoked since an earlier move would work again.
async fn check_tokens(LeaderLease { shared, store, .. }: &LeaderLease) -> Result<()> {
    let list = |keys: &mut Vec<Vec<u8>>, key: &[u8], (): ()| keys.push(key.into());
    let there = store.fold_records(Table::Tokens, Vec::new(), Vec::new(), list).await?;
    if shared.cache.records::<()>(Table::Tokens, there).await?.contains(&None) {
        return Err(invalid!(
            "the database has tokens that this directory lacks, so it is another farm's, or an earlier copy. Give --database a new one"
        ).into());
    }
    Ok(())
}

async fn copy_entries(shared: &Shared, tally: &mut Tally) -> Result<()> {
    let mut from = Vec::new();
    loop {
        let read = shared.cache.run(move |index| {
            let open = |(key, entry): (Vec<u8>, Vec<u8>)| {
                let (key, entry) = (Key(key.into()), <Entry as prost::Message>::decode(&*entry)?);
                let bytes = match Reader::of_entry(index, &key, &entry)? {
                    Some(bytes) if bytes.is_sound(&key)? => Some(bytes),
                    _ => None,
                };
                Ok((key, entry, bytes))
            };
            page(index, Column::Entries, &from, ENTRIES_AT_ONCE)?
                .into_iter()
                .map(open)
                .collect::<Result<Vec<_>>>()
        });
        let (batch, mut arrivals) = (read.await?, Vec::new());
        let Some((last, ..)) = batch.last() else { return Ok(()) };
        from = [&*last.0, &[0]].concat();
        for (key, entry, bytes) in batch {
            tally.count(entry.size, bytes.is_none())?;
            let used = UNIX_EPOCH.checked_add(Duration::from_micros(entry.last_use));
            arrivals.extend(bytes.map(|bytes| Arrival { key, bytes, used }));
        }
        shared.put(arrivals).await?;
    }
}

async fn copy_records(LeaderLease { shared, store, .. }: &LeaderLease) -> Result<()> {
    if let Some(authority) = shared.cache.run(|index| Ok(index.authority()?)).await? {
        store.authority(authority).await?;
    }
    for table in Table::ALL {
        let mut from = Vec::new();
        loop {
            let records =
                shared.cache.run(move |index| page(index, table.into(), &from, RECORDS_AT_ONCE)).await?;
            let Some((last, _)) = records.last() else { break };
            from = [last.as_slice(), &[0]].concat();
            shared
                .put_records(
                    store.epoch,
                    table,
                    records.into_iter().map(|(key, value)| (key, Some(value))).collect(),
                )
                .await?;
        }
    }
    // This waits for PostgreSQL's disk, and so for all that went before.
    store.check_leadership().await
}

fn page(index: &Index, column: Column, from: &[u8], most: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let all = index
        .database
        .0
        .iterator_cf(index.database.column(column), IteratorMode::From(from, Direction::Forward));
    all.take(most).map(|item| Ok(item.map(|(key, value)| (key.into(), value.into()))?)).collect()
}
