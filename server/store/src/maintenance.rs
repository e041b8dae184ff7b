//! What an operator does to a store that is in use: count, clear, verify and back it up.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, Instance, invalid, v1};
use headroom_support::dirs;
use prost::Message;
use rocksdb::{IteratorMode, checkpoint::Checkpoint};
use tokio::sync::mpsc;

use super::{
    Result, Store, StoreConfig, StoreError,
    change::{Change, Dead},
    checksums::Trailer,
    database::{Column, Database, Entry, Key, Share, instance_name, scope},
    files,
    index::Index,
    layout, packs,
    reader::{self, Reader},
    records::SUSPENDED,
};

pub const MAX_INSTANCES_LISTED: usize = 1000;
/// A backup deletes the journal up to this key. Nothing else deletes a range there.
const JOURNAL_END: [u8; 32] = [0xFF; 32];
const REPORT_EVERY: Duration = Duration::from_secs(1);

/// The progress of a chore. The last message has its totals or its error. Dropping this stops it.
pub type ProgressReports = mpsc::Receiver<Result<v1::CacheProgress>>;

pub struct Tally {
    progress: v1::CacheProgress,
    reports: mpsc::Sender<Result<v1::CacheProgress>>,
    reported: Instant,
}

impl Tally {
    pub fn new() -> (Self, ProgressReports) {
        let (reports, receiver) = mpsc::channel(4);
        (Self { progress: v1::CacheProgress::default(), reports, reported: Instant::now() }, receiver)
    }

    pub async fn finish(self, outcome: Result<()>) {
        _ = self.reports.send(outcome.map(|()| self.progress)).await;
    }

    pub fn count(&mut self, size: u64, dropped: bool) -> Result<()> {
        self.progress.entries += 1;
        self.progress.bytes += size;
        self.progress.dropped += u64::from(dropped);
        self.report()
    }

    fn report(&mut self) -> Result<()> {
        if self.reported.elapsed() >= REPORT_EVERY {
            self.reported = Instant::now();
            _ = self.reports.try_send(Ok(self.progress));
        }
        if self.reports.is_closed() { Err(invalid!("it was cancelled").into()) } else { Ok(()) }
    }
}

impl Store {
    pub async fn stats(&self, shown: impl Fn(&str) -> bool + Send + 'static) -> Result<v1::CacheStats> {
        if let Some(shared) = &self.shared {
            return shared.stats(shown).await;
        }
        self.run(move |index| {
            let mut instances: Vec<v1::InstanceStats> = Vec::new();
            let trim = |instances: &mut Vec<v1::InstanceStats>| {
                instances.sort_by_key(|instance| std::cmp::Reverse(instance.used_bytes));
                instances.truncate(MAX_INSTANCES_LISTED);
            };
            for item in
                index.database.0.iterator_cf(index.database.column(Column::Totals), IteratorMode::Start)
            {
                let (scope, share) = item?;
                if scope.is_empty() || !shown(instance_name(&scope)) {
                    continue;
                }
                let Share { bytes, entries, .. } = Share::decode(&*share)?;
                let (name, quota_bytes) =
                    (instance_name(&scope).into(), index.bounds.quota(&scope).unwrap_or(0));
                instances.push(v1::InstanceStats { name, used_bytes: bytes, entries, quota_bytes });
                if instances.len() > 2 * MAX_INSTANCES_LISTED {
                    trim(&mut instances);
                }
            }
            trim(&mut instances);
            Ok(v1::CacheStats { store: Some(index.status()), instances })
        })
        .await
    }

    /// Deletes all that `instance` holds, but for the inputs of its actions in progress.
    pub fn clear(&self, instance: &Instance) -> Result<ProgressReports> {
        let scope = scope(instance);
        if let Some(shared) = self.shared.clone() {
            return self.start_shared_chore(move |mut tally| async move {
                (shared.clear(&scope, &mut tally).await, tally)
            });
        }
        self.start_chore(move |index, tally| {
            let mut entries = index.database.entries(&scope).peekable();
            let mut has_records = false;
            while entries.peek().is_some() {
                let mut ledger = index.ledger.lock();
                let (mut change, evicting) = (Change::new(index, &ledger), index.pins.begin_eviction());
                for item in entries.by_ref().take(1024) {
                    let (key, listed) = item?;
                    let current = index.database.entry(&key)?.filter(|_| !index.pins.holds(&key));
                    tally.count(listed.size, current.is_some())?;
                    current.map(|entry| change.delete(&key, entry)).transpose()?;
                }
                let dead = change.write(&mut ledger)?;
                drop((evicting, ledger));
                has_records |= dead.has_records;
                index.files.bury(&dead.files)?;
            }
            // Any sooner, it would copy records that are about to go.
            index.bury(&Dead { has_records, ..Dead::default() })
        })
    }

    /// Reads everything, and drops what is corrupt. It does not count as a use.
    pub fn verify_all(&self) -> Result<ProgressReports> {
        if let Some(shared) = self.shared.clone() {
            return self.start_shared_chore(move |mut tally| async move {
                (shared.verify_all(&mut tally).await, tally)
            });
        }
        self.start_chore(|index, tally| {
            index.database.entries(&[]).try_for_each(|item| {
                let (key, entry) = item?;
                let is_sound =
                    Reader::of_entry(index, &key, &entry)?.map_or(Ok(false), |it| it.is_sound(&key))?;
                tally.count(entry.size, !is_sound && reader::discard(index, &key, &entry)?)
            })
        })
    }

    /// Makes `dir` a data directory with all that the store holds now.
    pub fn back_up(&self, dir: PathBuf) -> Result<ProgressReports> {
        if self.shared.is_some() {
            return Err(invalid!(
                "this farm is in PostgreSQL and a bucket. Back it up with their own tools, such as pg_dump"
            )
            .into());
        }
        self.start_chore(move |index, tally| {
            let shown = dir.display();
            let own = index.database.0.path().parent().and_then(|own| own.canonicalize().ok());
            let parent = dir.ancestors().find_map(|above| above.canonicalize().ok());
            if !dir.is_absolute() || own.zip(parent).is_some_and(|(own, parent)| parent.starts_with(own)) {
                return Err(invalid!("{shown} must be an absolute path outside the data directory").into());
            }
            if fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_some()) {
                return Err(invalid!("{shown} is not empty. Name a new directory").into());
            }
            let lock = dirs::claim(&dir, "`headroom cache backup`")?;
            copy(index, &dir, &lock, tally).map_err(|error| {
                // It was empty, so all that is there is the backup's own.
                for part in super::PARTS.iter().chain(&["headroom.lock"]).map(|name| dir.join(name)) {
                    _ = fs::remove_dir_all(&part).or_else(|_| fs::remove_file(&part));
                }
                invalid!("cannot back up to {shown}, so nothing was left there: {error}").into()
            })
        })
    }

    fn take_turn(&self) -> Result<tokio::sync::OwnedMutexGuard<()>> {
        self.chore.clone().try_lock_owned().map_err(|_| {
            StoreError::Full("the store is being cleared, verified or backed up. Wait until that ends".into())
        })
    }

    fn start_shared_chore<F: Future<Output = (Result<()>, Tally)> + Send + 'static>(
        &self,
        work: impl FnOnce(Tally) -> F,
    ) -> Result<ProgressReports> {
        let (trees, turn, (tally, receiver)) = (self.trees.clone(), self.take_turn()?, Tally::new());
        let work = work(tally);
        tokio::spawn(async move {
            let (outcome, tally) = work.await;
            trees.forget();
            drop(turn);
            tally.finish(outcome).await;
        });
        Ok(receiver)
    }

    fn start_chore(
        &self,
        work: impl FnOnce(&Arc<Index>, &mut Tally) -> Result<()> + Send + 'static,
    ) -> Result<ProgressReports> {
        let (store, turn, (mut tally, receiver)) = (self.clone(), self.take_turn()?, Tally::new());
        // It may take hours, which is too long to borrow a thread for.
        std::thread::Builder::new().name("store-chore".into()).spawn(move || {
            let outcome = work(&store.index, &mut tally);
            store.trees.forget();
            drop((store, turn));
            _ = tally.reports.blocking_send(outcome.map(|()| tally.progress));
        })?;
        Ok(receiver)
    }
}

/// The format file comes last, so a server refuses a backup that was cut short.
fn copy(index: &Index, dir: &Path, lock: &File, tally: &mut Tally) -> Result<()> {
    // Whatever is not synced would be checked, and dropped, before it could be looked for again.
    index.packs.sync(&index.database)?;
    Checkpoint::new(&index.database.0)?.create_checkpoint(dir.join(layout::DATABASE))?;
    let snapshot = Database::open(&dir.join(layout::DATABASE), ByteSize(index.bounds.limit))?;
    let blobs = dir.join(layout::BLOBS);
    fs::create_dir_all(dir.join(layout::PACKS))?;
    for pack in index.packs.names() {
        let copied =
            fs::copy(packs::path(index.packs.root(), pack), packs::path(&dir.join(layout::PACKS), pack));
        files::absent_is_fine(copied.map(drop))?;
        tally.report()?;
    }
    for item in snapshot.entries(&[]) {
        let (key, entry) = item?;
        if !entry.file.is_empty() {
            let is_lost = !copy_file(index, &entry, &files::path(&blobs, &entry.file))?;
            if is_lost {
                files::put_in_doubt(&snapshot, &entry.file, &key)?;
            }
            tally.count(entry.size, is_lost)?;
        }
    }
    // No worker will report to a restored server.
    snapshot.0.delete_range_cf(snapshot.column(Column::Journal), [].as_slice(), &JOURNAL_END)?;
    suspend_tokens(&snapshot)?;
    drop(snapshot);
    // Opening it settles the files that are in doubt.
    let config = StoreConfig { max_size: Some(ByteSize(index.bounds.limit)), ..StoreConfig::default() };
    let backup = Index::open(dir, lock.try_clone()?, config)?;
    for item in backup.database.entries(&[]) {
        let (key, entry) = item?;
        let Some(spot) = entry.spot else { continue };
        let is_lost =
            backup.packs.read(&key, spot, entry.size)?.is_none() && !copy_record(index, &backup, key)?;
        tally.count(entry.size, is_lost)?;
    }
    drop(backup);
    index.authority()?.map_or(Ok(()), |authority| super::authority::write(dir, &authority))?;
    rustix::fs::syncfs(lock).map_err(io::Error::from)?;
    Ok(layout::write_format(dir)?)
}

/// Says whether it was still there, and sound.
fn copy_file(index: &Index, entry: &Entry, path: &Path) -> Result<bool> {
    let Some(original) = index.files.read(entry)? else { return Ok(false) };
    fs::create_dir_all(path.with_file_name(""))?;
    let (mut file, mut trailer, mut written) = (File::create(path)?, Trailer::default(), Ok(()));
    let is_sound = original.checked.read_all(|block| {
        trailer.update(&entry.file, block);
        if written.is_ok() {
            written = file.write_all(block);
        }
    })?;
    written.and_then(|()| file.write_all(&trailer.to_bytes()))?;
    Ok(is_sound)
}

/// For one whose pack was removed before it could be copied. Says whether it had only been moved.
fn copy_record(index: &Index, backup: &Index, key: Key) -> Result<bool> {
    let current = index.database.entry(&key)?.and_then(|entry| Some((entry.spot?, entry.size)));
    match current.map(|(spot, size)| index.packs.read(&key, spot, size)).transpose()?.flatten() {
        Some(data) => backup.insert_packed(&[(key, data)]).map(|()| true),
        None => backup.remove(&key, |_| true).map(|_| false),
    }
}

/// Suspends the tokens of a backup that has just been restored, since the release of format 1 left them working.
/// The deletion of the journal marks a backup until that is compacted.
pub(super) fn suspend_if_restored(database: &Database) -> Result<()> {
    let files = database.0.live_files()?;
    if files
        .iter()
        .any(|file| file.column_family_name == "journal" && file.end_key == Some(JOURNAL_END.into()))
    {
        suspend_tokens(database)?;
        database.0.flush_wal(true)?;
        let mut options = rocksdb::CompactOptions::default();
        options.set_bottommost_level_compaction(rocksdb::BottommostLevelCompaction::Force);
        database.0.compact_range_cf_opt(
            database.column(Column::Journal),
            None::<&[u8]>,
            None::<&[u8]>,
            &options,
        );
    }
    Ok(())
}

/// Moves each token of a backup beneath [`SUSPENDED`], since it may be revoked before the backup is restored.
pub(super) fn suspend_tokens(backup: &Database) -> Result<()> {
    let (column, mut change) = (backup.column(Column::Tokens), rocksdb::WriteBatch::default());
    for item in backup.0.iterator_cf(column, IteratorMode::Start) {
        let (key, value) = item?;
        if !key.starts_with(SUSPENDED) {
            change.put_cf(column, [SUSPENDED, &key].concat(), value);
            change.delete_cf(column, key);
        }
    }
    Ok(backup.0.write(change)?)
}
