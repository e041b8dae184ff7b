//! Prepares the data directory: its parts, its lock and its format version.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use headroom_proto::{invalid, quoted};
use headroom_support::dirs;

use crate::error::Result;

/// The version of the data format. Raise it, and add a migration, when an older Headroom would misread what is stored.
/// Format 2 adds manifests and compressed blocks to format 1, whose entries it reads as they are.
const FORMAT: u32 = 2;
const FORMAT_FILE: &str = "FORMAT";
/// A file whose presence says that the directory is only a cache in front of a shared store.
const CACHE_FILE: &str = "SHARED";
pub const DATABASE: &str = "db";
pub const BLOBS: &str = "blobs";
pub const PACKS: &str = "packs";
pub const AUTHORITY: &str = "AUTHORITY";
/// The names of the files and directories, in a data directory, that hold what is stored.
pub const DATA_DIR_PARTS: [&str; 4] = [DATABASE, BLOBS, PACKS, AUTHORITY];

/// Locks `dir`, and makes it a data directory of the present format if it is not one yet.
pub fn prepare(dir: &Path) -> Result<File> {
    // The format is checked before locking too, since taking the lock writes to the directory.
    has_format(dir)?;
    let lock = dirs::claim(dir, "--data-dir")?;
    if !has_format(dir)? {
        write_format(dir)?;
    }
    Ok(lock)
}

/// Fails if a cache is opened as an embedded store, or the reverse, and marks a new cache as one. What a cache holds
/// beside blobs is out of date, and what an embedded store holds would be lost in a cache.
pub fn check_mode(dir: &Path, as_cache: bool) -> Result<()> {
    let (shown, is_cache) = (dir.display(), dir.join(CACHE_FILE).exists());
    if is_cache && !as_cache {
        Err(invalid!(
            "{shown} has been moved to a shared store, or is the cache of one. Start `headroom server` with --database and --bucket, or choose \
             another --data-dir. To use what it held before the move, with its tokens suspended, delete {shown}/{CACHE_FILE}"
        )
        .into())
    } else if as_cache && !is_cache && dir.join(DATABASE).exists() {
        Err(invalid!(
            "{shown} holds a farm of its own. Move that to the shared store with `headroom migrate` and the same flags, or choose another --data-dir"
        )
        .into())
    } else if as_cache {
        Ok(mark_as_cache(dir)?)
    } else {
        Ok(())
    }
}

pub fn mark_as_cache(dir: &Path) -> io::Result<()> {
    File::create(dir.join(CACHE_FILE))?;
    File::open(dir)?.sync_all()
}

pub fn write_format(dir: &Path) -> io::Result<()> {
    let temporary = dir.join("FORMAT.new");
    let mut file = File::create(&temporary)?;
    writeln!(file, "{FORMAT}")?;
    file.sync_all()?;
    fs::rename(temporary, dir.join(FORMAT_FILE))?;
    File::open(dir)?.sync_all()
}

/// Returns whether `dir` is a data directory of the present format. Fails if it is another program's, or a later Headroom's.
fn has_format(dir: &Path) -> Result<bool> {
    let shown = dir.display();
    let text = match fs::read(dir.join(FORMAT_FILE)) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return match DATA_DIR_PARTS.into_iter().find(|part| dir.join(part).exists()) {
                None => Ok(false),
                Some(part) => Err(invalid!(
                    "{shown} holds {part:?} but no {FORMAT_FILE} file, so it is not Headroom's, or is a backup that was cut short. Choose another --data-dir"
                )
                .into()),
            };
        }
        Err(error) => return Err(invalid!("cannot use {shown}: {error}. Choose another --data-dir").into()),
    };
    match text.trim().parse() {
        Ok(version @ 1..=FORMAT) => Ok(version == FORMAT),
        Ok(newer) if newer > FORMAT => Err(invalid!(
            "{shown} has data format {newer}, and this Headroom reads up to {FORMAT}. Upgrade it, or choose another --data-dir"
        )
        .into()),
        _ => Err(invalid!(
            "{shown}/{FORMAT_FILE} holds {}, which is no format version. Choose another --data-dir",
            quoted(&text)
        )
        .into()),
    }
}

pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
