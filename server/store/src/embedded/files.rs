//! Keeps large blobs in files of their own, and keeps those files consistent with the index across a crash.
//!
//! A file is marked in the database from before it exists until it has been synced, and again from its eviction until
//! it is unlinked. Start-up therefore looks only at the marked files.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use headroom_support::process;
use rocksdb::{IteratorMode, WriteBatch};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    checksums::{BlockWriter, CheckedFile},
    database::{Column, Database, Entry},
    layout::ignore_not_found,
    packs::Packs,
    reservations::Reservation,
};
use crate::{
    error::{Result, StoreError},
    key::Key,
};

/// The first byte of the mark of a file that may be incomplete on disk. The mark's value is the blob's key.
const UNSYNCED: u8 = b'u';
/// The first byte of the mark of a file that no entry refers to any more.
const DELETED: u8 = b'd';
/// Writers wait once this many files await their sync.
const MAX_SYNC_BACKLOG: usize = 4096;
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub struct Files {
    disk: Arc<Disk>,
    /// Holds a permit for each file that may be opened. RocksDB stops for good if it cannot open a file, so some
    /// descriptors are left for it.
    descriptors: Arc<Semaphore>,
    /// The queue and the thread that sync new files. `drop` takes both.
    syncer: Option<(mpsc::SyncSender<Vec<u8>>, thread::JoinHandle<()>)>,
}

struct Disk {
    root: PathBuf,
    database: Arc<Database>,
    packs: Arc<Packs>,
}

/// A file that no entry refers to yet. Dropping it removes it.
pub struct NewFile {
    disk: Arc<Disk>,
    /// The file's id, which becomes empty once the file is kept.
    id: Vec<u8>,
    file: File,
    blocks: BlockWriter,
    pub reservation: Reservation,
    _descriptor: OwnedSemaphorePermit,
}

pub struct OpenFile {
    pub checked: CheckedFile,
    _descriptor: OwnedSemaphorePermit,
}

impl Files {
    pub fn open(root: PathBuf, database: Arc<Database>, packs: Arc<Packs>) -> Result<Self> {
        fs::create_dir_all(&root)?;
        let disk = Arc::new(Disk { root, database, packs });
        let (sender, receiver) = mpsc::sync_channel(MAX_SYNC_BACKLOG);
        let syncing = disk.clone();
        let thread = thread::Builder::new()
            .name("store-sync".into())
            .spawn(move || syncing.run_sync_loop(&receiver))?;
        let descriptors = Arc::new(Semaphore::new((process::file_limit() / 2).min(1 << 20)));
        Ok(Self { disk, descriptors, syncer: Some((sender, thread)) })
    }

    /// Checks or unlinks the files that the last run left marked. Returns the keys of the blobs that are damaged.
    pub fn recover(&self) -> Result<Vec<Key>> {
        let database = &self.disk.database;
        let mut damaged = Vec::new();
        for item in database.0.iterator_cf(database.column(Column::Marks), IteratorMode::Start) {
            let (mark, key) = item?;
            let (Some((&kind, id)), key) = (mark.split_first(), Key(key)) else { continue };
            match database.entry(&key)?.filter(|entry| entry.file == id) {
                None => self.disk.unlink(kind, id)?,
                Some(entry) => match self.read(&entry)? {
                    Some(file) if file.checked.read_all(|_| ())? => self.queue_sync(entry.file),
                    _ => damaged.push(key),
                },
            }
        }
        Ok(damaged)
    }

    /// Creates a file for the blob under `key`.
    pub fn create(&self, key: &Key, reservation: Reservation, compresses: bool) -> Result<NewFile> {
        let descriptor = self.descriptor()?;
        let id = uuid::Uuid::new_v4().as_bytes().to_vec();
        mark_unsynced(&self.disk.database, &id, key)?;
        let path = self.disk.path(&id);
        let file = File::create_new(&path).or_else(|_| {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            File::create_new(&path)
        });
        let file = file.inspect_err(|_| _ = self.disk.unlink(UNSYNCED, &id))?;
        Ok(NewFile {
            disk: self.disk.clone(),
            blocks: BlockWriter::new(&id, compresses),
            id,
            file,
            reservation,
            _descriptor: descriptor,
        })
    }

    /// Keeps `file`, now that an entry refers to it.
    pub fn keep(&self, mut file: NewFile) {
        self.queue_sync(std::mem::take(&mut file.id));
    }

    /// Opens the file of `entry`. Returns `None` if the file is gone or has the wrong length.
    pub fn read(&self, entry: &Entry) -> Result<Option<OpenFile>> {
        let descriptor = self.descriptor()?;
        let checked = match File::open(self.disk.path(&entry.file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => CheckedFile {
                file: file?,
                id: entry.file.clone(),
                size: entry.size,
                block_ends: entry.block_ends.clone(),
            },
        };
        Ok(checked.has_right_length()?.then_some(OpenFile { checked, _descriptor: descriptor }))
    }

    /// Marks a file as deleted, in the batch that deletes its entry. Call [`Self::unlink_deleted`] once the batch is
    /// written.
    pub fn mark_deleted(&self, id: &[u8], batch: &mut WriteBatch) {
        let marks = self.disk.database.column(Column::Marks);
        batch.delete_cf(marks, mark(UNSYNCED, id));
        batch.put_cf(marks, mark(DELETED, id), []);
    }

    pub fn unlink_deleted(&self, ids: &[Vec<u8>]) -> Result<()> {
        if !ids.is_empty() {
            // Without this sync, a power loss could bring back an entry whose file is gone.
            self.disk.database.0.flush_wal(true)?;
        }
        ids.iter().try_for_each(|id| self.disk.unlink(DELETED, id))
    }

    fn descriptor(&self) -> Result<OwnedSemaphorePermit> {
        self.descriptors.clone().try_acquire_owned().map_err(|_| StoreError::TooManyFiles)
    }

    fn queue_sync(&self, id: Vec<u8>) {
        if let Some((sender, _)) = &self.syncer {
            _ = sender.send(id);
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.syncer.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}

impl Disk {
    fn path(&self, id: &[u8]) -> PathBuf {
        path(&self.root, id)
    }

    fn unlink(&self, kind: u8, id: &[u8]) -> Result<()> {
        ignore_not_found(fs::remove_file(self.path(id)))?;
        Ok(self.database.0.delete_cf(self.database.column(Column::Marks), mark(kind, id))?)
    }

    /// Syncs new files, packs and the database's log in groups, until the store closes.
    fn run_sync_loop(&self, new_files: &mpsc::Receiver<Vec<u8>>) {
        let mut synced_to = 0;
        loop {
            let first = new_files.recv_timeout(SYNC_INTERVAL);
            let closed = first == Err(RecvTimeoutError::Disconnected);
            let group: Vec<_> =
                first.into_iter().chain(new_files.try_iter().take(MAX_SYNC_BACKLOG)).collect();
            let written_to = self.database.0.latest_sequence_number();
            if !group.is_empty() || written_to != synced_to {
                synced_to = written_to;
                if let Err(error) = self.sync(&group) {
                    tracing::warn!("cannot sync the store: {error}");
                }
            }
            if closed {
                return;
            }
        }
    }

    fn sync(&self, ids: &[Vec<u8>]) -> Result<()> {
        let mut batch = WriteBatch::default();
        let mut directories = BTreeSet::new();
        for id in ids {
            let path = self.path(id);
            // The file may have been evicted already.
            ignore_not_found(File::open(&path).and_then(|file| file.sync_data()))?;
            directories.extend(path.ancestors().skip(1).take(2).map(PathBuf::from));
            batch.delete_cf(self.database.column(Column::Marks), mark(UNSYNCED, id));
        }
        for directory in directories {
            File::open(directory)?.sync_all()?;
        }
        self.packs.sync(&self.database)?;
        self.database.0.write(batch)?;
        Ok(self.database.0.flush_wal(true)?)
    }
}

impl NewFile {
    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.blocks.write(&self.file, data)
    }

    /// Ends the file, and returns its entry. Nothing may be appended after this.
    pub fn seal(&mut self) -> io::Result<Entry> {
        let block_ends = self.blocks.finish(&self.file)?;
        Ok(Entry { size: self.size(), file: self.id.clone(), block_ends, ..Entry::default() })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        File::open(self.disk.path(&self.id).with_file_name(""))?.sync_all()
    }

    pub fn size(&self) -> u64 {
        self.blocks.size()
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if self.id.is_empty() {
            return;
        }
        let (disk, id) = (self.disk.clone(), std::mem::take(&mut self.id));
        // If this fails the mark stays, and the next start removes the file.
        let unlink = move || _ = disk.unlink(UNSYNCED, &id);
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(unlink)),
            Err(_) => unlink(),
        }
    }
}

/// Marks a file as unsynced, so that the next start checks it and drops its entry if it is damaged.
pub fn mark_unsynced(database: &Database, id: &[u8], key: &Key) -> Result<()> {
    Ok(database.0.put_cf(database.column(Column::Marks), mark(UNSYNCED, id), &key.0)?)
}

pub fn path(root: &Path, id: &[u8]) -> PathBuf {
    let name = hex::encode(id);
    root.join(name.get(..2).unwrap_or_default()).join(&name)
}

fn mark(kind: u8, id: &[u8]) -> Vec<u8> {
    [&[kind], id].concat()
}
