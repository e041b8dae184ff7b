//! Unpacks one layer of an image over the layers beneath it. Everything here blocks.
//!
//! A layer is not trusted. Each link is resolved as it would be inside the image, so nothing outside the image's
//! directory is ever read, written or removed.

use std::{
    cell::Cell,
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use headroom_proto::quoted;
use tar::{Archive, Entry, EntryType};

use crate::sys::disk;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";
/// Each entry counts as this much more than its contents, which also bounds the number of entries.
const ENTRY_BYTES: u64 = 4096;
/// The names and attributes of one entry may take this much, since they are read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The paths of one layer are kept in memory, where they may take this much.
const MAX_OWN_BYTES: usize = 256 << 20;

/// A reader that fails once it has given as many bytes as its cell allows.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a name is too long"))?);
        Ok(count)
    }
}

/// The state of one layer's unpacking.
struct Unpacker<'a> {
    root: &'a Path,
    /// The paths that this layer has made, with their parents. A whiteout hides only what lower layers made.
    own: HashSet<PathBuf>,
    own_bytes: usize,
    /// This is told of the size of each entry before the entry is written.
    reserve: &'a mut dyn FnMut(u64) -> io::Result<()>,
}

/// Applies `layer` to the image at `root`. `reserve` is told of each entry's size before the entry is written.
pub fn apply(
    layer: impl Read,
    root: &Path,
    mut reserve: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut layer = BufReader::with_capacity(256 << 10, layer);
    let tar: Box<dyn Read> = match layer.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(layer)?),
        _ => Box::new(layer),
    };
    let allowed = Cell::new(MAX_HEADER_BYTES);
    let mut unpacker = Unpacker { root, own: HashSet::new(), own_bytes: 0, reserve: &mut reserve };
    let not_tar =
        |error| io::Error::other(format!("the tar file is damaged: {}", quoted(&format!("{error}"))));
    for entry in Archive::new(LimitedReader(tar, &allowed)).entries()? {
        let mut entry = entry.map_err(not_tar)?;
        (unpacker.reserve)(entry.size().saturating_add(ENTRY_BYTES))?;
        allowed.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let path = entry.path()?.into_owned();
        unpacker.add(&path, &mut entry).map_err(|error| {
            io::Error::new(error.kind(), format!("{} is refused: {error}", quoted(&path.to_string_lossy())))
        })?;
        io::copy(&mut entry, &mut io::sink())?;
        allowed.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

impl Unpacker<'_> {
    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let is_file = matches!(kind, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse);
        let Some(path) = self.locate(name)?.filter(|_| !kind.is_pax_global_extensions()) else {
            return Ok(());
        };
        let (parent, file_name) = (path.with_file_name(""), path.file_name().unwrap_or_default());
        let implied = parent.ancestors().take_while(|dir| fs::symlink_metadata(dir).is_err()).count();
        (self.reserve)(implied as u64 * ENTRY_BYTES)?;
        fs::create_dir_all(&parent)?;
        self.mark_own(&parent)?;
        if file_name == OPAQUE_WHITEOUT {
            return self.remove_lower(parent);
        } else if let Some(hidden) = file_name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(io::Error::other("it is a whiteout that names no file"));
            }
            return self.remove_lower(parent.join(OsStr::from_bytes(hidden)));
        }
        self.mark_own(&path)?;
        if kind.is_dir() && fs::symlink_metadata(&path).is_ok_and(|present| present.is_dir()) {
            return Ok(());
        }
        disk::remove(&path)?;
        let target = || entry.link_name()?.ok_or_else(|| io::Error::other("it is a link with no target"));
        match kind {
            EntryType::Directory => fs::create_dir(&path),
            EntryType::Symlink => symlink(target()?, &path),
            EntryType::Link => fs::hard_link(self.locate(&target()?)?.unwrap_or_default(), &path),
            _ if is_file => write_file(&path, entry),
            // Only root could make a device, and the sandbox has a /dev of its own.
            _ => Ok(()),
        }
    }

    /// Returns where the entry `name` lies on the host, or `None` if it is the image's root. Links are followed in
    /// every part of the name but the last.
    fn locate(&self, name: &Path) -> io::Result<Option<PathBuf>> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(io::Error::other("a name with \"..\" could lead out of the image"));
        }
        let (Some(parent), Some(file_name)) = (name.parent(), name.file_name()) else { return Ok(None) };
        Ok(Some(disk::resolve_in_root(self.root, parent)?.join(file_name)))
    }

    fn mark_own(&mut self, path: &Path) -> io::Result<()> {
        for ancestor in path.ancestors() {
            if !self.own.insert(ancestor.into()) {
                break;
            }
            self.own_bytes += ancestor.as_os_str().len() + size_of::<PathBuf>();
        }
        (self.own_bytes <= MAX_OWN_BYTES)
            .then_some(())
            .ok_or_else(|| io::Error::other("the layer has too many files"))
    }

    /// Removes what lower layers have at `top` and beneath it.
    fn remove_lower(&self, top: PathBuf) -> io::Result<()> {
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            if !self.own.contains(&path) {
                disk::remove(&path)?;
            } else if fs::symlink_metadata(&path).is_ok_and(|present| present.is_dir()) {
                fs::read_dir(&path)?.try_for_each(|entry| entry.map(|entry| pending.push(entry.path())))?;
            }
        }
        Ok(())
    }
}

/// Writes a file that every user can read, as root could in a container. No file is setuid.
fn write_file(path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    if io::copy(entry, &mut file)? != entry.size() {
        return Err(io::Error::other("the layer ends in the middle of it"));
    }
    let is_executable = entry.header().mode()? & 0o111 != 0;
    file.set_permissions(Permissions::from_mode(if is_executable { 0o755 } else { 0o644 }))?;
    // Python compiles its modules again if their dates have changed.
    let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime().unwrap_or(0)));
    file.set_modified(modified.unwrap_or(UNIX_EPOCH))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Makes a layer from words: `a/` is a directory, `a->b` a symlink, `a=>b` a hard link, and `a` or `a:text` a file.
    fn layer(entries: &str) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for entry in entries.split_whitespace() {
            let (kind, (name, rest)) = match (entry.split_once("->"), entry.split_once("=>")) {
                (Some(link), _) => (EntryType::Symlink, link),
                (_, Some(link)) => (EntryType::Link, link),
                _ if entry.ends_with('/') => (EntryType::Directory, (entry, "")),
                _ => (EntryType::Regular, entry.split_once(':').unwrap_or((entry, ""))),
            };
            let (mut header, data) = (tar::Header::new_gnu(), if kind.is_file() { rest } else { "" });
            // The names are written directly, since the builder refuses those that escape.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(if kind.is_file() { "" } else { rest }).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o4700);
            header.set_size(data.len() as u64);
            header.set_cksum();
            builder.append(&header, data.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    /// Lists a tree in the words of [`layer`].
    fn list(root: &Path, dir: &Path) -> Vec<String> {
        let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let describe = |path: PathBuf| {
            let name = path.strip_prefix(root).unwrap().display();
            match fs::read_link(&path) {
                Ok(target) => vec![format!("{name}->{}", target.display())],
                Err(_) if path.is_dir() => [vec![format!("{name}/")], list(root, &path)].concat(),
                Err(_) => vec![format!("{name}:{}", fs::read_to_string(&path).unwrap())],
            }
        };
        paths.into_iter().flat_map(describe).collect()
    }

    /// Unpacks `layers`, in which `$` is a directory beside the image. Asserts that nothing there changes.
    fn unpack(layers: &[&str]) -> io::Result<String> {
        let dir = tempfile::tempdir().unwrap();
        let (root, outside) = (dir.path().join("root"), dir.path().join("outside"));
        for made in [&root, &outside] {
            fs::create_dir(made).unwrap();
        }
        fs::write(outside.join("a"), "secret").unwrap();
        let outside_name = outside.to_str().unwrap();
        let outcome = (layers.iter()).try_for_each(|entries| {
            apply(&layer(&entries.replace('$', outside_name))[..], &root, |_| Ok(()))
        });
        let listed = list(&root, &root).join(" ");
        fs::remove_dir_all(&root).unwrap();
        assert_eq!(list(dir.path(), dir.path()), ["outside/", "outside/a:secret"]);
        assert!(!listed.contains("secret"), "{listed}");
        outcome.map(|()| listed)
    }

    #[test]
    fn layers_replace_and_hide_what_is_beneath_them() {
        for (layers, expected) in [
            (&["./ ./a:1 /d/b:1", "a:2 d/"][..], "a:2 d/ d/b:1"),
            (&["a:1 d/b:1", "a/ d:2"], "a/ d:2"),
            (&["a:1 d/b:1 e:1", ".wh.a .wh.d .wh.absent"], "e:1"),
            (&["a:1", "a:2 .wh.a"], "a:2"),
            (&["d/a:1 d/e/b:1", "d/e/c:2 d/.wh..wh..opq d/f:2"], "d/ d/e/ d/e/c:2 d/f:2"),
            (&["a:1", ".wh..wh..opq b:2"], "b:2"),
            (&["a:1 b=>a", "a:2"], "a:2 b:1"),
            (&["usr/lib/ lib->/usr/lib", "lib/a:1"], "lib->/usr/lib usr/ usr/lib/ usr/lib/a:1"),
            (&["up->../..", "up/outside/a:1"], "outside/ outside/a:1 up->../.."),
            (&["a->$/a", "a:1"], "a:1"),
        ] {
            assert_eq!(unpack(layers).unwrap(), expected, "{layers:?}");
        }
    }

    #[test]
    fn entries_that_would_escape_are_refused() {
        for entries in
            ["../outside/a:1", "a=>../outside/a", "a=>$/a", "l->$ a=>l/a", "d/.wh...", "l->l l/a:1", "a=>/"]
        {
            let error = unpack(&[entries]).unwrap_err();
            assert!(error.to_string().contains("is refused"), "{entries}: {error}");
        }
    }

    #[test]
    fn a_compressed_layer_is_read_and_a_damaged_one_is_not() {
        let (dir, plain) = (tempfile::tempdir().unwrap(), layer("a:text"));
        apply(&zstd::encode_all(&plain[..], 1).unwrap()[..], dir.path(), |_| Ok(())).unwrap();
        assert_eq!(fs::metadata(dir.path().join("a")).unwrap().permissions().mode() & 0o7777, 0o755);
        for damaged in [&plain[..514], &plain[1..]] {
            assert!(apply(damaged, dir.path(), |_| Ok(())).is_err());
        }
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut tar::Header::new_gnu(), "a/".repeat(1 << 20), io::empty()).unwrap();
        let error = apply(&builder.into_inner().unwrap()[..], dir.path(), |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("a name is too long"), "{error}");
    }

    #[test]
    fn directories_that_a_layer_only_implies_count_towards_its_size() {
        let (dir, mut size) = (tempfile::tempdir().unwrap(), 0);
        let reserve = |bytes| {
            size += bytes;
            Ok(())
        };
        apply(&layer("a/b/c/d:1 a/b/e:1")[..], dir.path(), reserve).unwrap();
        assert_eq!(size, 5 * ENTRY_BYTES + 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_layer_reaches_outside(layers in prop::collection::vec(
            r"(([ab]/){0,2}([ab]|\.wh\.a|\.wh\.\.wh\.\.opq)(/|:1|(->|->|=>)(\$|\.\./outside|\.\.|/|a|b)(/a)?) ){1,4}", 1..4,
        )) {
            _ = unpack(&layers.iter().map(String::as_str).collect::<Vec<_>>());
        }
    }
}
