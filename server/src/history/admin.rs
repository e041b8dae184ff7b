//! Lists, imports and deletes the history, for `headroom history` and the advice page.

use std::{cmp::Reverse, collections::BTreeMap};

use globset::GlobMatcher;
use headroom_proto::{ByteSize, Instance, Invalid, PoolName, invalid, quoted, v1};
use headroom_scheduler::estimator::{
    Key, Record, Signature, Tiers, Variant, key_prefix, output_key, printable, record_variant,
};
use headroom_store::{StoreError, Table};

use super::{History, timestamp};

/// A filter on the outputs of one instance.
#[derive(Debug, Clone)]
pub struct Selection {
    pub instance: Instance,
    pub pool: Option<PoolName>,
    /// This glob must match the action's name or its primary output.
    pub pattern: Option<GlobMatcher>,
}

impl Selection {
    fn matches(&self, record: &Record) -> bool {
        self.pool.as_ref().is_none_or(|pool| pool.as_str() == record.pool)
            && self
                .pattern
                .as_ref()
                .is_none_or(|glob| glob.is_match(&record.label) || glob.is_match(&record.output))
    }
}

impl History {
    /// Returns the `limit` outputs with the highest peaks, each with an entry for every set of flags that it was built
    /// with.
    pub async fn list(
        &self,
        selection: Selection,
        limit: usize,
    ) -> Result<Vec<v1::HistoryEntry>, StoreError> {
        let prefix = key_prefix(&selection.instance);
        let keep = move |heaviest: &mut BTreeMap<_, _>, key: &[u8], record: Record| {
            let peak = record.variants.iter().map(|variant| variant.peak.max(variant.unfinished_peak)).max();
            if let Some(peak) = peak.filter(|_| !record.output.is_empty() && selection.matches(&record)) {
                heaviest.insert((Reverse(peak), key.to_vec()), record);
                if heaviest.len() > limit {
                    heaviest.pop_last();
                }
            }
        };
        let heaviest = self.store.fold_records(Table::History, prefix, BTreeMap::new(), keep).await?;
        let entries = heaviest.values().flat_map(|record| {
            record.variants.iter().map(|variant| v1::HistoryEntry {
                name: record.label.clone(),
                pool: record.pool.clone(),
                output: record.output.clone(),
                flags: format!("{:016x}", variant.flags),
                peak_bytes: variant.peak,
                at_least_bytes: variant.unfinished_peak,
                duration_ms: variant.duration_ms,
                cpus: variant.cpus,
                updated_seconds: record.updated,
            })
        });
        Ok(entries.collect())
    }

    /// Adds entries that [`Self::list`] returned on some farm, and returns how many were new. What this farm has
    /// measured for itself is kept. If any entry is invalid, none is added.
    pub async fn import(&self, instance: &Instance, entries: &[v1::HistoryEntry]) -> Result<u64, StoreError> {
        let mut incoming: BTreeMap<Key, Record> = BTreeMap::new();
        for entry in entries {
            let (pool, variant) =
                parse_entry(entry).map_err(|error| error.within(format!("entry {}", quoted(&entry.name))))?;
            let output = printable(&entry.output);
            let record = incoming.entry(output_key(instance, &pool, &output)).or_insert_with(|| Record {
                pool: pool.to_string(),
                label: printable(if entry.name.is_empty() { &output } else { &entry.name }),
                output,
                ..Record::default()
            });
            record.variants.push(variant);
        }

        let mut free_records = self.free_records.lock().await;
        let stored = self.store.records::<Record>(Table::History, incoming.keys().cloned().collect()).await?;
        let (mut imported, mut added, mut records) = (0, 0, Vec::new());
        for ((key, mut record), stored) in incoming.into_iter().zip(stored) {
            added += usize::from(stored.is_none());
            let Record { variants: measured, downstream_ms, was_evicted, .. } = stored.unwrap_or_default();
            record = Record { downstream_ms, was_evicted, ..record };
            let oldest_first = measured.iter().copied().chain(std::mem::take(&mut record.variants)).rev();
            for variant in oldest_first {
                record_variant(&mut record, variant, timestamp());
            }
            imported += (record.variants.len() - measured.len()) as u64;
            records.push((key, Some(record)));
        }
        // An import fails if it does not fit, since pruning would delete what this farm has measured.
        if added > *free_records {
            let count = |count: &mut usize, _: &[u8], _: Record| *count += 1;
            *free_records = self
                .config
                .max_records
                .saturating_sub(self.store.fold_records(Table::History, Vec::new(), 0, count).await?);
        }
        if added > *free_records {
            return Err(invalid!("the history has room for {free_records} more outputs, not {added}. Raise `max-records`, or export fewer with a pattern").into());
        }
        self.store.put_records(Table::History, records).await?;
        self.prune_if_full(&mut free_records, added).await?;
        Ok(imported)
    }

    /// Deletes the selected outputs, and returns how many there were. With no pattern, the records of the targets and
    /// tools are deleted too.
    pub async fn forget(&self, selection: Selection) -> Result<u64, StoreError> {
        let _writing = self.free_records.lock().await;
        let prefix = key_prefix(&selection.instance);
        let collect_deletions = move |(outputs, deletions): &mut (u64, Vec<(Key, Option<Record>)>),
                                      key: &[u8],
                                      record: Record| {
            if !selection.matches(&record) {
                return;
            }
            deletions.push((key.to_vec(), None));
            // The shared record and that of the source go too, or they would bring the same estimate straight back.
            if let Ok(pool) = record.pool.parse()
                && !record.output.is_empty()
            {
                let (instance, output) = (selection.instance.clone(), record.output);
                let (label, target, tool) = Default::default();
                let source = Signature::source_of(&record.label);
                let keys =
                    Tiers::of(&Signature { instance, pool, label, output, source, flags: 0, target, tool });
                deletions.extend([(keys.shared_output, None), (keys.source, None)]);
                *outputs += 1;
            }
        };
        let (outputs, deletions) =
            self.store.fold_records(Table::History, prefix, (0, Vec::new()), collect_deletions).await?;
        self.store.put_records(Table::History, deletions).await?;
        Ok(outputs)
    }
}

fn parse_entry(entry: &v1::HistoryEntry) -> Result<(PoolName, Variant), Invalid> {
    let pool = if entry.pool.is_empty() { PoolName::default() } else { entry.pool.parse()? };
    let flags = match entry.flags.as_str() {
        "" => 0,
        text => u64::from_str_radix(text, 16)
            .map_err(|_| invalid!("flags {} is not 16 hex digits", quoted(text)))?,
    };
    if entry.output.is_empty() {
        return Err(invalid!("it names no output"));
    }
    let peak = ByteSize(entry.peak_bytes.max(entry.at_least_bytes));
    if peak > ByteSize::gib(1 << 20) {
        return Err(invalid!("no action takes {peak}; sizes here are in bytes"));
    }
    let cpus = entry.cpus.max((entry.peak_bytes > 0).into());
    Ok((
        pool,
        Variant {
            flags,
            peak: entry.peak_bytes,
            duration_ms: entry.duration_ms,
            cpus,
            unfinished_peak: entry.at_least_bytes,
        },
    ))
}
