//! The state of single files, as an action would find them now. All of it blocks.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io,
    num::NonZeroUsize,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, SystemTime},
};

use headroom_proto::{ByteSize, Digest, DigestFunction};
use lru::LruCache;
use parking_lot::Mutex;

use super::{Fields, changed_at};
use crate::{
    run::Use,
    sandbox::{Layout, Location},
    sys::disk::MAX_SYMLINKS,
};

/// A larger file that was only looked at is known by its size. Python only looks at a source that it has compiled.
const MAX_LOOKED_AT: ByteSize = ByteSize::mib(1);
/// A larger file is known by its size and times, and is not read.
const MAX_HASHED: ByteSize = ByteSize::gib(1);
/// A file that changed this lately may change again within one tick of its file system's clock.
const SETTLING: Duration = Duration::from_secs(2);
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const LOADER_CACHE: &str = "/etc/ld.so.cache";

/// What has been learned of files, which holds for as long as they are untouched.
pub struct Memory {
    /// By device, inode and change time.
    digests: Mutex<LruCache<(u64, u64, SystemTime), Digest>>,
    absent_since: Mutex<LruCache<PathBuf, SystemTime>>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            digests: LruCache::sparse(MAX_REMEMBERED).into(),
            absent_since: LruCache::sparse(MAX_REMEMBERED).into(),
        }
    }
}

/// Where a path leads.
#[derive(Clone)]
struct Found {
    /// The path in the sandbox, with no link in it.
    place: PathBuf,
    kind: Kind,
    /// The target of the path's last part, if that is a link.
    link: Option<PathBuf>,
    /// When what it leads to may last have become another file.
    redirected_at: SystemTime,
}

#[derive(Clone)]
enum Kind {
    Absent,
    Opaque,
    Host(Rc<(PathBuf, Metadata)>),
}

/// One look at the host. It asks about no path twice, so it must not be kept.
pub struct States<'a> {
    layout: &'a Layout,
    hidden: Vec<PathBuf>,
    memory: &'a Memory,
    found: HashMap<PathBuf, Found>,
    known: HashMap<(PathBuf, bool), (Digest, SystemTime)>,
    /// The paths in the loader's cache, once it has been read.
    libraries: Option<Vec<Vec<u8>>>,
}

impl<'a> States<'a> {
    pub fn new(layout: &'a Layout, memory: &'a Memory) -> Self {
        let (found, known) = Default::default();
        Self { layout, hidden: layout.hidden(), memory, found, known, libraries: None }
    }

    /// Returns a digest of all that `used` reveals of `path`, and the last time at which that may have changed.
    pub fn of(&mut self, path: &Path, used: Use) -> (Digest, SystemTime) {
        let key = (path.to_owned(), used == Use::Opened);
        if let Some(known) = self.known.get(&key) {
            return *known;
        }
        let Found { place, kind, link, redirected_at: mut changed } = self.find(path, 0);
        let mut fields = Fields::default();
        fields.add(link.unwrap_or_default().as_os_str().as_bytes());
        self.add_namesakes(&mut fields, path);
        match kind {
            Kind::Absent => {
                // Any new entry beside it moves its directory's change time, so an earlier absence is better evidence.
                let mut absences = self.memory.absent_since.lock();
                changed = changed.min(*absences.get_or_insert_ref(path, SystemTime::now));
            }
            Kind::Opaque => fields.add(place.as_os_str().as_bytes()),
            Kind::Host(host) => {
                let (source, found) = &*host;
                self.memory.absent_since.lock().pop(path);
                fields.add(place.as_os_str().as_bytes());
                if self.layout.is_closed(found, 4) {
                    changed = changed.max(changed_at(found));
                } else if found.is_file() {
                    changed = changed.max(changed_at(found));
                    self.add_file(&mut fields, source, found, used);
                } else if found.is_dir() && used == Use::Opened {
                    changed = changed.max(changed_at(found));
                    for name in super::names_in(source) {
                        fields.add(name.as_bytes());
                    }
                }
            }
        }
        *self.known.entry(key).or_insert((fields.finish(), changed))
    }

    fn add_file(&self, fields: &mut Fields, source: &Path, found: &Metadata, used: Use) {
        fields.add(&[u8::from(found.mode() & 0o111 != 0)]);
        fields.add(&found.len().to_le_bytes());
        if used == Use::Looked && found.len() > MAX_LOOKED_AT.0 {
            return;
        }
        if found.len() > MAX_HASHED.0 {
            return fields
                .add(&[found.mtime(), found.ctime(), found.ctime_nsec()].map(i64::to_le_bytes).concat());
        }
        let key = (found.dev(), found.ino(), changed_at(found));
        let known = self.memory.digests.lock().get(&key).copied();
        let read = || DigestFunction::Blake3.hasher().read_all(File::open(source)?);
        let digest: io::Result<_> = known.map_or_else(read, Ok);
        if let Ok(digest) = digest {
            if key.2.elapsed().is_ok_and(|age| age > SETTLING) {
                self.memory.digests.lock().put(key, digest);
            }
            fields.add_digest(digest);
        }
    }

    /// Adds the other libraries of the same name that the loader knows, since a new one may take this one's place.
    /// The loader's cache as a whole changes with every library that is installed.
    fn add_namesakes(&mut self, fields: &mut Fields, path: &Path) {
        let name = path.file_name().unwrap_or_default().as_bytes();
        if !name.starts_with(b"lib") || !name.windows(3).any(|part| part == b".so") {
            return;
        }
        if self.libraries.is_none() {
            let cache = match self.find(Path::new(LOADER_CACHE), 0).kind {
                Kind::Host(host) => fs::read(&host.0).unwrap_or_default(),
                _ => Vec::new(),
            };
            self.libraries = Some(
                cache.split(|byte| *byte == 0).filter(|text| text.starts_with(b"/")).map(Vec::from).collect(),
            );
        }
        let mut namesakes: Vec<_> =
            self.libraries.iter().flatten().filter(|known| known.ends_with(name)).collect();
        namesakes.sort_unstable();
        for namesake in namesakes {
            fields.add(namesake);
        }
    }

    /// Follows the absolute `path` as the kernel would in the sandbox. `links` have been followed to get this far.
    fn find(&mut self, path: &Path, links: usize) -> Found {
        if let Some(found) = self.found.get(path) {
            return found.clone();
        }
        let (Some(parent), Some(name)) = (path.parent(), path.iter().next_back()) else {
            return Found {
                place: path.into(),
                kind: Kind::Opaque,
                link: None,
                redirected_at: SystemTime::UNIX_EPOCH,
            };
        };
        let parent = self.find(parent, links);
        let mut found = match parent.kind {
            Kind::Absent => parent.clone(),
            Kind::Host(ref host) if self.layout.is_closed(&host.1, 1) => {
                Found { kind: Kind::Absent, ..parent.clone() }
            }
            _ if name == ".." => self.find(parent.place.parent().unwrap_or(&parent.place), links),
            _ => self.enter(&parent, name, links),
        };
        found.redirected_at = found.redirected_at.max(parent.redirected_at);
        self.found.insert(path.into(), found.clone());
        found
    }

    fn enter(&mut self, parent: &Found, name: &OsStr, links: usize) -> Found {
        let place = parent.place.join(name);
        let at = |kind, redirected_at| Found { place: place.clone(), kind, link: None, redirected_at };
        let location =
            if self.hidden.contains(&place) { Location::Absent } else { self.layout.locate(&place) };
        let (target, linked_at) = match location {
            Location::Absent => return at(Kind::Absent, SystemTime::UNIX_EPOCH),
            Location::Opaque => return at(Kind::Opaque, SystemTime::UNIX_EPOCH),
            Location::Link(target) => (target, SystemTime::UNIX_EPOCH),
            Location::Host(source) => match fs::symlink_metadata(&source) {
                Ok(found) if found.is_symlink() => {
                    (fs::read_link(source).unwrap_or_default(), changed_at(&found))
                }
                Ok(found) => {
                    // A new entry moves both of a directory's times, and a new name for it moves only one.
                    let was_moved = found.modified().is_ok_and(|modified| modified != changed_at(&found));
                    let moved_at = if was_moved { changed_at(&found) } else { SystemTime::UNIX_EPOCH };
                    return at(Kind::Host(Rc::new((source, found))), moved_at);
                }
                Err(_) => {
                    let Kind::Host(above) = &parent.kind else {
                        return at(Kind::Absent, SystemTime::UNIX_EPOCH);
                    };
                    return at(Kind::Absent, changed_at(&above.1));
                }
            },
        };
        if links >= MAX_SYMLINKS {
            return at(Kind::Absent, linked_at);
        }
        let found = self.find(&parent.place.join(&target).components().collect::<PathBuf>(), links + 1);
        Found { redirected_at: found.redirected_at.max(linked_at), link: Some(target), ..found }
    }
}
