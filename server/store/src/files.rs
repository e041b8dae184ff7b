//! The files of large blobs, and what keeps them right across a crash.
//!
//! A file is marked in the database from before it exists until it has been synced, and again from
//! its eviction until it is unlinked. So start-up looks at the marked files only.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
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
    Result, StoreError,
    checksums::{CheckedFile, Trailer},
    database::{Column, Database, Entry, Key},
    packs::Packs,
    room::Arrival,
};

/// Starts the mark of a file that may be incomplete on disk. Its value is the blob's key.
const UNSYNCED: u8 = b'u';
/// Starts the mark of a file that no entry refers to any more.
const DEAD: u8 = b'd';
/// Writers wait once this many files await their sync.
const SYNC_BACKLOG: usize = 4096;
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub struct Files {
    disk: Arc<Disk>,
    /// One for each open file. RocksDB stops for good if it cannot open one, so some are left for it.
    handles: Arc<Semaphore>,
    /// Both are taken when this is dropped.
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
    /// Empty once the file is kept.
    id: Vec<u8>,
    file: File,
    trailer: Trailer,
    pub arrival: Arrival,
    _handle: OwnedSemaphorePermit,
}

pub struct OpenFile {
    pub checked: CheckedFile,
    _handle: OwnedSemaphorePermit,
}

impl Files {
    pub fn open(root: PathBuf, database: Arc<Database>, packs: Arc<Packs>) -> Result<Self> {
        fs::create_dir_all(&root)?;
        let disk = Arc::new(Disk { root, database, packs });
        let (sender, receiver) = mpsc::sync_channel(SYNC_BACKLOG);
        let syncing = disk.clone();
        let thread = thread::Builder::new()
            .name("store-sync".into())
            .spawn(move || syncing.keep_syncing(&receiver))?;
        let handles = Arc::new(Semaphore::new((process::file_limit() / 2).min(1 << 20)));
        Ok(Self { disk, handles, syncer: Some((sender, thread)) })
    }

    /// Settles the files that the last run left marked. Returns the keys of blobs that are damaged.
    pub fn recover(&self) -> Result<Vec<Key>> {
        let database = &self.disk.database;
        let mut damaged = Vec::new();
        for item in database.0.iterator_cf(database.column(Column::Marks), IteratorMode::Start) {
            let (mark, key) = item?;
            let (Some((&kind, id)), key) = (mark.split_first(), Key(key)) else { continue };
            match database.entry(&key)?.filter(|entry| entry.file == id) {
                None => self.disk.unlink(kind, id)?,
                Some(entry) => match self.read(&entry)? {
                    Some(file) if file.checked.read_all(|_| ())? => self.sync_soon(entry.file),
                    _ => damaged.push(key),
                },
            }
        }
        Ok(damaged)
    }

    /// A new file, for the blob under `key`.
    pub fn create(&self, key: &Key, arrival: Arrival) -> Result<NewFile> {
        let handle = self.handle()?;
        let id = uuid::Uuid::new_v4().as_bytes().to_vec();
        put_in_doubt(&self.disk.database, &id, key)?;
        let path = self.disk.path(&id);
        let file = File::create_new(&path).or_else(|_| {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            File::create_new(&path)
        });
        let file = file.inspect_err(|_| _ = self.disk.unlink(UNSYNCED, &id))?;
        Ok(NewFile {
            disk: self.disk.clone(),
            id,
            file,
            trailer: Trailer::default(),
            arrival,
            _handle: handle,
        })
    }

    /// Keeps `file`, now that an entry refers to it.
    pub fn keep(&self, mut file: NewFile) {
        self.sync_soon(std::mem::take(&mut file.id));
    }

    /// `None` if the file is gone, or has the wrong length.
    pub fn read(&self, entry: &Entry) -> Result<Option<OpenFile>> {
        let handle = self.handle()?;
        let checked = match File::open(self.disk.path(&entry.file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => CheckedFile { file: file?, id: entry.file.clone(), size: entry.size },
        };
        Ok(checked.has_right_length()?.then_some(OpenFile { checked, _handle: handle }))
    }

    /// Marks a file in the batch that deletes its entry. Call [`Self::bury`] once that is written.
    pub fn condemn(&self, id: &[u8], batch: &mut WriteBatch) {
        let marks = self.disk.database.column(Column::Marks);
        batch.delete_cf(marks, mark(UNSYNCED, id));
        batch.put_cf(marks, mark(DEAD, id), []);
    }

    pub fn bury(&self, ids: &[Vec<u8>]) -> Result<()> {
        if !ids.is_empty() {
            // Otherwise a power loss could bring back an entry whose file is gone.
            self.disk.database.0.flush_wal(true)?;
        }
        ids.iter().try_for_each(|id| self.disk.unlink(DEAD, id))
    }

    fn handle(&self) -> Result<OwnedSemaphorePermit> {
        self.handles.clone().try_acquire_owned().map_err(|_| StoreError::TooManyFiles)
    }

    fn sync_soon(&self, id: Vec<u8>) {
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
        absent_is_fine(fs::remove_file(self.path(id)))?;
        Ok(self.database.0.delete_cf(self.database.column(Column::Marks), mark(kind, id))?)
    }

    /// Syncs new files, packs and the database's log in groups, until the store closes.
    fn keep_syncing(&self, new_files: &mpsc::Receiver<Vec<u8>>) {
        let mut synced_to = 0;
        loop {
            let first = new_files.recv_timeout(SYNC_INTERVAL);
            let closed = first == Err(RecvTimeoutError::Disconnected);
            let group: Vec<_> = first.into_iter().chain(new_files.try_iter().take(SYNC_BACKLOG)).collect();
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
            // It may have been evicted already.
            absent_is_fine(File::open(&path).and_then(|file| file.sync_data()))?;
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
        self.file.write_all(data)?;
        self.trailer.update(&self.id, data);
        Ok(())
    }

    /// Ends the file. Nothing may be appended after this.
    pub fn seal(&mut self) -> io::Result<()> {
        self.file.write_all(&self.trailer.to_bytes())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        File::open(self.disk.path(&self.id).with_file_name(""))?.sync_all()
    }

    pub fn id(&self) -> &[u8] {
        &self.id
    }

    pub fn size(&self) -> u64 {
        self.trailer.size()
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

/// Has the next start check a file, and drop its entry unless it is sound.
pub fn put_in_doubt(database: &Database, id: &[u8], key: &Key) -> Result<()> {
    Ok(database.0.put_cf(database.column(Column::Marks), mark(UNSYNCED, id), &key.0)?)
}

pub fn path(root: &Path, id: &[u8]) -> PathBuf {
    let name = hex::encode(id);
    root.join(name.get(..2).unwrap_or_default()).join(&name)
}

fn mark(kind: u8, id: &[u8]) -> Vec<u8> {
    [&[kind], id].concat()
}

pub fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
