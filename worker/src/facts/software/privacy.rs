//! Tells a person's own files from the software that lies among them. Everything here blocks.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{MAX_PRIVATE_DEPTH, is_program, names_in};
use crate::sys::scan_cache::ScanCache;

/// The directories of a home that hold keys and tokens beside any software.
const USER_STATE_DIRS: [&str; 5] = [".cache", ".config", ".local", ".local/share", ".ssh"];
/// The entries that mark a directory as an installation, wherever it is: of a virtual environment, conda, Spack,
/// EasyBuild, pyenv, CUDA or a JDK.
const INSTALLATION_MARKERS: [&str; 7] =
    ["pyvenv.cfg", "conda-meta", ".spack", "easybuild", "pyenv.d", "nvvm", "lib/modules"];
/// The most seconds between the installation of a program and of its data. What is written later belongs to the user.
const MAX_INSTALL_SECONDS: i64 = 600;
/// The most entries that are visited when one directory is searched for private files.
const MAX_ENTRIES: usize = 20_000;

pub struct Privacy {
    /// The canonical paths of the user's home directories.
    homes: Vec<PathBuf>,
    user: String,
}

impl Privacy {
    pub fn new(homes: &[PathBuf], user: &str) -> Self {
        let real = homes.iter().filter_map(|home| home.canonicalize().ok());
        // Some system users have the root directory for a home.
        Self { homes: real.filter(|home| home.parent().is_some()).collect(), user: user.into() }
    }

    /// Returns true if `real` holds far more than software: it is a home or a place such as /scratch/USER, lies
    /// above one, or is one of the directories in which programs keep their user's state.
    pub fn is_personal(&self, real: &Path) -> bool {
        let is_top = real.parent().is_none_or(|parent| parent.parent().is_none());
        let holds_user_files = |home: &PathBuf| {
            home.starts_with(real) || USER_STATE_DIRS.iter().any(|name| home.join(name) == real)
        };
        self.homes.iter().any(holds_user_files)
            || ((is_top || self.looks_like_home(real)) && !is_installation(real))
    }

    /// Returns true if `real` lies beneath someone's home, or a place such as /scratch/USER.
    pub fn is_in_home(&self, real: &Path) -> bool {
        real.ancestors().any(|dir| self.homes.iter().any(|home| home == dir) || self.looks_like_home(dir))
    }

    fn looks_like_home(&self, real: &Path) -> bool {
        let parent = real.parent().unwrap_or(real);
        real.ends_with(&self.user)
            || ["home", "homes", "users"].iter().any(|name| parent.ends_with(name))
            || (parent != real && real.join(".ssh").is_dir())
    }
}

/// The private entries of the directories that a sandbox shows. They are listed again as the worker runs, since people
/// go on making them.
#[derive(Clone, Default)]
pub struct PrivateEntries {
    /// The directories to search, each with the depth of the search and whether the directory is in a home.
    scan_dirs: BTreeSet<(PathBuf, u8, bool)>,
    /// The canonical paths of the software. A private directory stays visible if one of them lies within it, as in a
    /// project's `.venv`.
    software: BTreeSet<PathBuf>,
    /// The paths that the operator exposes on purpose, with all that is in them.
    exposed: Vec<PathBuf>,
    listed: Arc<ScanCache<Vec<PathBuf>>>,
}

impl PrivateEntries {
    pub(super) fn add_scan_dir(&mut self, real: &Path, depth: u8, is_in_home: bool) {
        self.scan_dirs.insert((real.into(), depth, is_in_home));
    }

    /// Hides the files that only their owner may read in the /etc of the root file system `root`.
    pub fn add_system_files(&mut self, root: &Path) {
        self.add_scan_dir(&root.join("etc"), MAX_PRIVATE_DEPTH, false);
    }

    pub(super) fn with_software(self, software: BTreeSet<PathBuf>) -> Self {
        Self { software, ..self }
    }

    #[must_use]
    pub fn with_exposed(self, exposed: &[PathBuf]) -> Self {
        let exposed = exposed.iter().filter_map(|path| path.canonicalize().ok()).collect();
        Self { exposed, listed: Arc::default(), ..self }
    }

    /// Lists the entries by their real paths.
    pub fn list(&self) -> Vec<PathBuf> {
        let is_wanted = |entry: &PathBuf| {
            self.software.range(entry.clone()..).next().is_some_and(|path| path.starts_with(entry))
                || self.exposed.iter().any(|path| path.starts_with(entry) || entry.starts_with(path))
        };
        self.listed.get(|| {
            let all = self
                .scan_dirs
                .iter()
                .flat_map(|(dir, depth, in_home)| private_entries(dir, *depth, *in_home));
            all.filter(|entry| !is_wanted(entry)).collect()
        })
    }
}

pub fn is_installation(dir: &Path) -> bool {
    INSTALLATION_MARKERS.iter().any(|marker| dir.join(marker).exists())
}

pub fn is_owner_only(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.permissions().mode() & 0o044 == 0)
}

/// Lists the entries of `dir`, down to `depth` levels beneath it, that only their owner may read. If `is_in_home`,
/// hidden ones such as `.git` and `.env` are listed too.
fn private_entries(dir: &Path, depth: u8, is_in_home: bool) -> Vec<PathBuf> {
    // Under a umask of 077 only the owner may read any file, and then only a file's name can show that it is private.
    let are_modes_meaningful = !is_owner_only(dir);
    // /etc/shadow is private, though its group may read it.
    let readers = if dir.ends_with("etc") { 0o004 } else { 0o044 };
    let is_unreadable =
        |entry: &Path| fs::metadata(entry).is_ok_and(|metadata| metadata.mode() & readers == 0);
    let is_private = |entry: &Path| {
        let name = entry.file_name().unwrap_or_default().to_string_lossy();
        let is_hidden = name.starts_with('.') && ![".libs", ".spack"].contains(&&*name);
        (is_in_home && is_hidden) || (are_modes_meaningful && is_unreadable(entry) && !is_program(entry))
    };
    let (mut private, mut pending, mut seen) = (Vec::new(), vec![(dir.to_owned(), depth)], 0);
    while let Some((dir, depth)) = pending.pop().filter(|_| seen < MAX_ENTRIES) {
        for entry in names_in(&dir).into_iter().map(|name| dir.join(name)).filter(|entry| !entry.is_symlink())
        {
            seen += 1;
            if is_private(&entry) {
                private.push(entry);
            } else if depth > 0 && entry.is_dir() && !is_installation(&entry) {
                pending.insert(0, (entry, depth - 1));
            }
        }
    }
    private
}

/// Lists the entries of `prefix`/share that were installed with a program in `prefix`/bin, such as `cmake-3.27`.
/// In ~/.local, the others hold the user's histories and keys.
pub fn program_data_dirs(prefix: &Path) -> Vec<String> {
    let is_data = |name: &String| {
        let program = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.').trim_end_matches('-');
        let installed = fs::metadata(prefix.join("bin").join(program)).ok().filter(fs::Metadata::is_file);
        installed
            .is_some_and(|program| is_unmodified_since(&prefix.join("share").join(name), program.ctime()))
    };
    names_in(&prefix.join("share")).into_iter().filter(is_data).collect()
}

/// Returns true if all that is in `dir` is public, and no newer than an installation at the time `installed`.
fn is_unmodified_since(dir: &Path, installed: i64) -> bool {
    let (mut pending, mut seen) = (vec![dir.to_owned()], 0);
    while let Some(path) = pending.pop() {
        seen += 1;
        let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
        if seen > MAX_ENTRIES
            || metadata.mtime() > installed + MAX_INSTALL_SECONDS
            || metadata.mode() & 0o044 == 0
        {
            return false;
        }
        if metadata.is_dir() {
            pending.extend(names_in(&path).into_iter().map(|name| path.join(name)));
        }
    }
    true
}
