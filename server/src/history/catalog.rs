//! History as people see it: listed, carried to another site, and forgotten.

use std::{cmp::Reverse, collections::BTreeMap};

use globset::GlobMatcher;
use headroom_proto::{ByteSize, Instance, Invalid, PoolName, invalid, quoted, v1};
use headroom_scheduler::estimator::{
    Key, Record, Signature, Tiers, Variant, output_key, printable, put_first, scope,
};
use headroom_store::{StoreError, Table};

use super::{History, now};

/// Some of one instance's outputs.
#[derive(Debug, Clone)]
pub struct Selection {
    pub instance: Instance,
    pub pool: Option<PoolName>,
    /// Matches a name or a primary output.
    pub pattern: Option<GlobMatcher>,
}

impl Selection {
    fn holds(&self, record: &Record) -> bool {
        self.pool.as_ref().is_none_or(|pool| pool.as_str() == record.pool)
            && self
                .pattern
                .as_ref()
                .is_none_or(|glob| glob.is_match(&record.label) || glob.is_match(&record.output))
    }
}

impl History {
    /// The `limit` heaviest outputs, each with an entry for every set of flags that it was built with.
    pub async fn list(
        &self,
        selection: Selection,
        limit: usize,
    ) -> Result<Vec<v1::HistoryEntry>, StoreError> {
        let prefix = scope(&selection.instance);
        let keep = move |heaviest: &mut BTreeMap<_, _>, key: &[u8], record: Record| {
            let weight = record.variants.iter().map(|variant| variant.peak.max(variant.at_least)).max();
            if let Some(weight) = weight.filter(|_| selection.holds(&record)) {
                heaviest.insert((Reverse(weight), key.to_vec()), record);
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
                at_least_bytes: variant.at_least,
                duration_ms: variant.duration_ms,
                cpus: variant.cpus,
                updated_seconds: record.updated,
            })
        });
        Ok(entries.collect())
    }

    /// Adds what [`Self::list`] gave at some site, or nothing if an entry is bad. What this site has
    /// measured for itself is kept. Returns how many entries were new.
    pub async fn import(&self, instance: &Instance, entries: &[v1::HistoryEntry]) -> Result<u64, StoreError> {
        let mut incoming: BTreeMap<Key, Record> = BTreeMap::new();
        for entry in entries {
            let (pool, variant) =
                parse(entry).map_err(|error| error.within(format!("entry {}", quoted(&entry.name))))?;
            let output = printable(&entry.output);
            let record = incoming.entry(output_key(instance, &pool, &output)).or_insert_with(|| Record {
                pool: pool.to_string(),
                label: printable(if entry.name.is_empty() { &output } else { &entry.name }),
                output,
                ..Record::default()
            });
            record.variants.push(variant);
        }

        let mut room = self.room.lock().await;
        let stored = self.store.records::<Record>(Table::History, incoming.keys().cloned().collect()).await?;
        let (mut imported, mut added, mut records) = (0, 0, Vec::new());
        for ((key, mut record), stored) in incoming.into_iter().zip(stored) {
            added += usize::from(stored.is_none());
            let own = stored.map(|stored| stored.variants).unwrap_or_default();
            let oldest_first = own.iter().copied().chain(std::mem::take(&mut record.variants)).rev();
            for variant in oldest_first {
                put_first(&mut record, variant, now());
            }
            imported += (record.variants.len() - own.len()) as u64;
            records.push((key, Some(record)));
        }
        // Making room would drop what this site has measured.
        if added > *room {
            let count = |count: &mut usize, _: &[u8], _: Record| *count += 1;
            *room = self
                .config
                .max_records
                .saturating_sub(self.store.fold_records(Table::History, Vec::new(), 0, count).await?);
        }
        if added > *room {
            return Err(invalid!("the history has room for {room} more outputs, not {added}. Raise `max-records`, or export fewer with a pattern").into());
        }
        self.store.put_records(Table::History, records).await?;
        self.count_added(&mut room, added).await?;
        Ok(imported)
    }

    /// Returns how many outputs were forgotten. With no pattern, what was learned about
    /// the targets and tools goes too.
    pub async fn forget(&self, selection: Selection) -> Result<u64, StoreError> {
        let _writing = self.room.lock().await;
        let prefix = scope(&selection.instance);
        let pick =
            move |(outputs, doomed): &mut (u64, Vec<(Key, Option<Record>)>), key: &[u8], record: Record| {
                if !selection.holds(&record) {
                    return;
                }
                doomed.push((key.to_vec(), None));
                // Otherwise the shared copy would bring the same figure straight back.
                if let Ok(pool) = record.pool.parse()
                    && !record.output.is_empty()
                {
                    let (instance, output) = (selection.instance.clone(), record.output);
                    let (label, target, tool) = Default::default();
                    let action = Signature { instance, pool, label, output, flags: 0, target, tool };
                    doomed.push((Tiers::of(&action).shared_output, None));
                    *outputs += 1;
                }
            };
        let (outputs, doomed) =
            self.store.fold_records(Table::History, prefix, (0, Vec::new()), pick).await?;
        self.store.put_records(Table::History, doomed).await?;
        Ok(outputs)
    }
}

fn parse(entry: &v1::HistoryEntry) -> Result<(PoolName, Variant), Invalid> {
    let pool = if entry.pool.is_empty() { PoolName::default() } else { entry.pool.parse()? };
    let flags = match entry.flags.as_str() {
        "" => 0,
        text => u64::from_str_radix(text, 16)
            .map_err(|_| invalid!("flags {} is not 16 hex digits", quoted(text)))?,
    };
    if entry.output.is_empty() {
        return Err(invalid!("it names no output"));
    }
    let weight = ByteSize(entry.peak_bytes.max(entry.at_least_bytes));
    if weight > ByteSize::gib(1 << 20) {
        return Err(invalid!("no action takes {weight}; sizes here are in bytes"));
    }
    let cpus = entry.cpus.max((entry.peak_bytes > 0).into());
    Ok((
        pool,
        Variant {
            flags,
            peak: entry.peak_bytes,
            duration_ms: entry.duration_ms,
            cpus,
            at_least: entry.at_least_bytes,
        },
    ))
}
