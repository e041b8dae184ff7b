//! Computes the state of single files, as an action would find them now. Everything here blocks.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io,
    num::NonZeroUsize,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::{Duration, SystemTime},
};

use headroom_proto::{ByteSize, Digest, DigestFunction};
use lru::LruCache;
use parking_lot::Mutex;

use super::{FieldHasher, changed_at};
use crate::{
    run::FileAccess,
    sandbox::{Layout, Location},
    sys::disk::MAX_SYMLINKS,
};

/// The size of the largest file that is hashed if the action only called `stat` on it. A larger one is identified by
/// its size. Python only calls `stat` on a source that it has compiled.
const MAX_HASHED_SIZE_ON_STAT: ByteSize = ByteSize::mib(1);
/// The size of the largest file that is hashed. A larger one is identified by its size and times.
const MAX_HASHED_SIZE: ByteSize = ByteSize::gib(1);
/// The age that a file must have for its digest to be cached. A newer file may change again within one tick of its file
/// system's clock.
const MIN_AGE_TO_CACHE: Duration = Duration::from_secs(2);
const MAX_CACHE_ENTRIES: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const LOADER_CACHE: &str = "/etc/ld.so.cache";

/// A cache of what snapshots have learned of files. An entry holds for as long as its file is untouched.
pub struct FileCache {
    digests: Mutex<LruCache<FileVersion, Digest>>,
    absent_since: Mutex<LruCache<PathBuf, SystemTime>>,
    /// The paths in the loader's cache, and the version of that file which has them.
    libraries: Mutex<Option<(FileVersion, Libraries)>>,
}

/// A file's device, inode and change time.
type FileVersion = (u64, u64, SystemTime);
/// The paths of shared libraries, sorted.
type Libraries = Arc<[Vec<u8>]>;

impl Default for FileCache {
    fn default() -> Self {
        Self {
            digests: LruCache::sparse(MAX_CACHE_ENTRIES).into(),
            absent_since: LruCache::sparse(MAX_CACHE_ENTRIES).into(),
            libraries: Mutex::default(),
        }
    }
}

impl FileCache {
    /// Returns the libraries that the loader's cache at `path` lists.
    fn libraries_in(&self, path: &Path, metadata: &Metadata) -> Libraries {
        let (version, mut cached) = (settled_version(metadata), self.libraries.lock());
        if let Some((_, libraries)) = cached.as_ref().filter(|(known, _)| Some(*known) == version) {
            return libraries.clone();
        }
        let Ok(bytes) = fs::read(path) else { return Libraries::default() };
        let mut paths: Vec<_> =
            bytes.split(|byte| *byte == 0).filter(|text| text.starts_with(b"/")).map(Vec::from).collect();
        paths.sort_unstable();
        let libraries = Libraries::from(paths);
        *cached = version.map(|version| (version, libraries.clone()));
        libraries
    }
}

/// Returns a file's version, unless the file is too new for what it holds to be cached.
fn settled_version(metadata: &Metadata) -> Option<FileVersion> {
    let changed = changed_at(metadata);
    changed
        .elapsed()
        .is_ok_and(|age| age > MIN_AGE_TO_CACHE)
        .then(|| (metadata.dev(), metadata.ino(), changed))
}

/// The result of resolving a path.
#[derive(Clone)]
struct Resolved {
    /// The path in the sandbox, with no link in it.
    sandbox_path: PathBuf,
    kind: Kind,
    /// The target of the path's last part, if that is a link.
    link: Option<PathBuf>,
    /// The last time at which the path may have come to lead to another file.
    redirected_at: SystemTime,
}

#[derive(Clone)]
enum Kind {
    Absent,
    Opaque,
    Host(Rc<(PathBuf, Metadata)>),
}

/// A view of the host's files at one time. It reads no path twice, so it goes stale and must not be kept.
pub struct Snapshot<'a> {
    layout: &'a Layout,
    hidden: Vec<PathBuf>,
    cache: &'a FileCache,
    resolved: HashMap<PathBuf, Resolved>,
    known: HashMap<(PathBuf, bool), (Digest, SystemTime)>,
    /// The paths in the loader's cache, once it has been read.
    libraries: Option<Libraries>,
}

impl<'a> Snapshot<'a> {
    pub fn new(layout: &'a Layout, cache: &'a FileCache) -> Self {
        let (resolved, known) = Default::default();
        Self { layout, hidden: layout.hidden(), cache, resolved, known, libraries: None }
    }

    /// Returns a digest of all that `access` reveals of `path`, and the last time at which that may have changed.
    pub fn state_of(&mut self, path: &Path, access: FileAccess) -> (Digest, SystemTime) {
        let key = (path.to_owned(), access == FileAccess::Opened);
        if let Some(known) = self.known.get(&key) {
            return *known;
        }
        let Resolved { sandbox_path, kind, link, redirected_at: mut changed } = self.resolve(path, 0);
        let mut hasher = FieldHasher::default();
        hasher.add(link.unwrap_or_default().as_os_str().as_bytes());
        self.add_same_name_libraries(&mut hasher, path);
        match kind {
            Kind::Absent => {
                // Any new entry beside the path moves its directory's change time, so an earlier absence is better
                // evidence.
                let mut absences = self.cache.absent_since.lock();
                changed = changed.min(*absences.get_or_insert_ref(path, SystemTime::now));
            }
            Kind::Opaque => hasher.add(sandbox_path.as_os_str().as_bytes()),
            Kind::Host(host) => {
                let (source, metadata) = &*host;
                self.cache.absent_since.lock().pop(path);
                hasher.add(sandbox_path.as_os_str().as_bytes());
                if self.layout.denies(metadata, 4) {
                    changed = changed.max(changed_at(metadata));
                } else if metadata.is_file() {
                    changed = changed.max(changed_at(metadata));
                    self.add_file(&mut hasher, source, metadata, access);
                } else if metadata.is_dir() && access == FileAccess::Opened {
                    changed = changed.max(changed_at(metadata));
                    for name in super::names_in(source) {
                        hasher.add(name.as_bytes());
                    }
                }
            }
        }
        *self.known.entry(key).or_insert((hasher.finish(), changed))
    }

    fn add_file(&self, hasher: &mut FieldHasher, source: &Path, metadata: &Metadata, access: FileAccess) {
        hasher.add(&[u8::from(metadata.mode() & 0o111 != 0)]);
        hasher.add(&metadata.len().to_le_bytes());
        if access == FileAccess::Stat && metadata.len() > MAX_HASHED_SIZE_ON_STAT.0 {
            return;
        }
        if metadata.len() > MAX_HASHED_SIZE.0 {
            return hasher.add(
                &[metadata.mtime(), metadata.ctime(), metadata.ctime_nsec()].map(i64::to_le_bytes).concat(),
            );
        }
        let version = settled_version(metadata);
        let known = version.and_then(|version| self.cache.digests.lock().get(&version).copied());
        let read = || DigestFunction::Blake3.hasher().read_all(File::open(source)?);
        let digest: io::Result<_> = known.map_or_else(read, Ok);
        if let Ok(digest) = digest {
            if let Some(version) = version {
                self.cache.digests.lock().put(version, digest);
            }
            hasher.add_digest(digest);
        }
    }

    /// Adds the other libraries of the same name that the loader knows, since a new one may take this one's place.
    /// The loader's cache as a whole changes with every library that is installed.
    fn add_same_name_libraries(&mut self, hasher: &mut FieldHasher, path: &Path) {
        let name = path.file_name().unwrap_or_default().as_bytes();
        if !name.starts_with(b"lib") || !name.windows(3).any(|part| part == b".so") {
            return;
        }
        let libraries =
            self.libraries.take().unwrap_or_else(|| match self.resolve(Path::new(LOADER_CACHE), 0).kind {
                Kind::Host(host) => self.cache.libraries_in(&host.0, &host.1),
                _ => Libraries::default(),
            });
        for library in self.libraries.insert(libraries).iter().filter(|known| known.ends_with(name)) {
            hasher.add(library);
        }
    }

    /// Resolves the absolute `path` as the kernel would in the sandbox. `links` counts the links that were followed to
    /// get this far.
    fn resolve(&mut self, path: &Path, links: usize) -> Resolved {
        if let Some(resolved) = self.resolved.get(path) {
            return resolved.clone();
        }
        let (Some(parent), Some(name)) = (path.parent(), path.iter().next_back()) else {
            return Resolved {
                sandbox_path: path.into(),
                kind: Kind::Opaque,
                link: None,
                redirected_at: SystemTime::UNIX_EPOCH,
            };
        };
        let parent = self.resolve(parent, links);
        let mut resolved = match parent.kind {
            Kind::Absent => parent.clone(),
            Kind::Host(ref host) if self.layout.denies(&host.1, 1) => {
                Resolved { kind: Kind::Absent, ..parent.clone() }
            }
            _ if name == ".." => {
                self.resolve(parent.sandbox_path.parent().unwrap_or(&parent.sandbox_path), links)
            }
            _ => self.resolve_child(&parent, name, links),
        };
        resolved.redirected_at = resolved.redirected_at.max(parent.redirected_at);
        self.resolved.insert(path.into(), resolved.clone());
        resolved
    }

    fn resolve_child(&mut self, parent: &Resolved, name: &OsStr, links: usize) -> Resolved {
        let sandbox_path = parent.sandbox_path.join(name);
        let at = |kind, redirected_at| Resolved {
            sandbox_path: sandbox_path.clone(),
            kind,
            link: None,
            redirected_at,
        };
        let location = if self.hidden.contains(&sandbox_path) {
            Location::Absent
        } else {
            self.layout.locate(&sandbox_path)
        };
        let (target, linked_at) = match location {
            Location::Absent => return at(Kind::Absent, SystemTime::UNIX_EPOCH),
            Location::Opaque => return at(Kind::Opaque, SystemTime::UNIX_EPOCH),
            Location::Link(target) => (target, SystemTime::UNIX_EPOCH),
            Location::Host(source) => match fs::symlink_metadata(&source) {
                Ok(metadata) if metadata.is_symlink() => {
                    (fs::read_link(source).unwrap_or_default(), changed_at(&metadata))
                }
                Ok(metadata) => {
                    // A new entry moves both of a directory's times, and a rename of the directory moves only its
                    // change time.
                    let was_moved =
                        metadata.modified().is_ok_and(|modified| modified != changed_at(&metadata));
                    let moved_at = if was_moved { changed_at(&metadata) } else { SystemTime::UNIX_EPOCH };
                    return at(Kind::Host(Rc::new((source, metadata))), moved_at);
                }
                Err(_) => {
                    let Kind::Host(parent_entry) = &parent.kind else {
                        return at(Kind::Absent, SystemTime::UNIX_EPOCH);
                    };
                    return at(Kind::Absent, changed_at(&parent_entry.1));
                }
            },
        };
        if links >= MAX_SYMLINKS {
            return at(Kind::Absent, linked_at);
        }
        let resolved =
            self.resolve(&parent.sandbox_path.join(&target).components().collect::<PathBuf>(), links + 1);
        Resolved { redirected_at: resolved.redirected_at.max(linked_at), link: Some(target), ..resolved }
    }
}
