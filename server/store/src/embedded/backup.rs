//! Copies a store that is in use to a new data directory, and suspends the tokens of the copy.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use headroom_proto::{ByteSize, invalid};
use headroom_support::dirs;
use rocksdb::{IteratorMode, checkpoint::Checkpoint};

use super::{
    authority,
    database::{Column, Database, Entry},
    files,
    index::{EmbeddedConfig, Index},
    layout, packs,
};
use crate::{error::Result, key::Key, progress::Progress, record_store::SUSPENDED_TOKEN_PREFIX};

/// A backup deletes the journal up to this key. Nothing else deletes a range of the journal.
const JOURNAL_END: [u8; 32] = [0xFF; 32];

/// Makes `dir` a data directory with all that the store holds now. A failure leaves nothing in `dir`.
pub fn back_up(index: &Index, dir: &Path, progress: &mut Progress) -> Result<()> {
    let shown = dir.display();
    let own = index.database.0.path().parent().and_then(|own| own.canonicalize().ok());
    let parent = dir.ancestors().find_map(|above| above.canonicalize().ok());
    if !dir.is_absolute() || own.zip(parent).is_some_and(|(own, parent)| parent.starts_with(own)) {
        return Err(invalid!("{shown} must be an absolute path outside the data directory").into());
    }
    if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(invalid!("{shown} is not empty. Name a new directory").into());
    }
    let lock = dirs::claim(dir, "`headroom cache backup`")?;
    copy(index, dir, &lock, progress).map_err(|error| {
        // The directory was empty, so all that is there belongs to the backup.
        for part in layout::DATA_DIR_PARTS.iter().chain(&["headroom.lock"]).map(|name| dir.join(name)) {
            _ = fs::remove_dir_all(&part).or_else(|_| fs::remove_file(&part));
        }
        invalid!("cannot back up to {shown}, so nothing was left there: {error}").into()
    })
}

/// Copies the store into `dir`. The format file comes last, so a server refuses a backup that was cut short.
fn copy(index: &Index, dir: &Path, lock: &File, progress: &mut Progress) -> Result<()> {
    // Opening the backup would check and drop unsynced records before they could be looked for again.
    index.packs.sync(&index.database)?;
    Checkpoint::new(&index.database.0)?.create_checkpoint(dir.join(layout::DATABASE))?;
    let snapshot = Database::open(&dir.join(layout::DATABASE), ByteSize(index.limits.total))?;
    let blobs = dir.join(layout::BLOBS);
    fs::create_dir_all(dir.join(layout::PACKS))?;
    for pack in index.packs.ids() {
        let copied =
            fs::copy(packs::path(index.packs.root(), pack), packs::path(&dir.join(layout::PACKS), pack));
        layout::ignore_not_found(copied.map(drop))?;
        progress.report()?;
    }
    for item in snapshot.entries(&[]) {
        let (key, entry) = item?;
        if !entry.file.is_empty() {
            let is_lost = !copy_file(index, &entry, &files::path(&blobs, &entry.file))?;
            if is_lost {
                files::mark_unsynced(&snapshot, &entry.file, &key)?;
            }
            progress.count(entry.size, is_lost)?;
        }
    }
    // No worker will report to a restored server.
    snapshot.0.delete_range_cf(snapshot.column(Column::Journal), [].as_slice(), &JOURNAL_END)?;
    suspend_tokens(&snapshot)?;
    drop(snapshot);
    // Opening the backup checks the files that are marked as unsynced.
    let config = EmbeddedConfig { max_size: Some(ByteSize(index.limits.total)), ..EmbeddedConfig::default() };
    let backup = Index::open(dir, lock.try_clone()?, config)?;
    for item in backup.database.entries(&[]) {
        let (key, entry) = item?;
        let Some(location) = entry.location else { continue };
        let is_lost =
            backup.packs.read(&key, location, entry.size)?.is_none() && !copy_record(index, &backup, key)?;
        progress.count(entry.size, is_lost)?;
    }
    drop(backup);
    authority::read(index.dir())?.map_or(Ok(()), |stored| authority::write(dir, &stored))?;
    rustix::fs::syncfs(lock).map_err(io::Error::from)?;
    Ok(layout::write_format(dir)?)
}

/// Copies the file of `entry` to `path`. Returns false if the file is gone or damaged.
fn copy_file(index: &Index, entry: &Entry, path: &Path) -> Result<bool> {
    let Some(original) = index.files.read(entry)? else { return Ok(false) };
    fs::create_dir_all(path.with_file_name(""))?;
    io::copy(&mut &original.checked.file, &mut File::create(path)?)?;
    Ok(original.checked.read_all(|_| ())?)
}

/// Copies a record whose pack was removed before the pack could be copied. Returns true if the record had only been
/// moved, and otherwise removes its entry from the backup.
fn copy_record(index: &Index, backup: &Index, key: Key) -> Result<bool> {
    let current = index.database.entry(&key)?.and_then(|entry| Some((entry.location?, entry.size)));
    match current.map(|(location, size)| index.packs.read(&key, location, size)).transpose()?.flatten() {
        Some(data) => backup.insert_packed(&[(key, data)]).map(|()| true),
        None => backup.remove(&key, |_| true).map(|_| false),
    }
}

/// Suspends the tokens of a backup that has just been restored, since the release of format 1 left them working. The
/// deletion of the journal marks a backup until that deletion is compacted.
pub fn suspend_if_restored(database: &Database) -> Result<()> {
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

/// Moves each token of a backup beneath [`SUSPENDED_TOKEN_PREFIX`], since it may be revoked before the backup is restored.
pub fn suspend_tokens(backup: &Database) -> Result<()> {
    let (column, mut batch) = (backup.column(Column::Tokens), rocksdb::WriteBatch::default());
    for item in backup.0.iterator_cf(column, IteratorMode::Start) {
        let (key, value) = item?;
        if !key.starts_with(SUSPENDED_TOKEN_PREFIX) {
            batch.put_cf(column, [SUSPENDED_TOKEN_PREFIX, &key].concat(), value);
            batch.delete_cf(column, key);
        }
    }
    Ok(backup.0.write(batch)?)
}
