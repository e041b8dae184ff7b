//! Finds all that the worker's software needs in order to run, so that a sandbox can show it. Everything here blocks.
//!
//! The search begins at the worker's `--env` and its compilers. It widens a `bin` or `lib` to the installation prefix
//! that holds it, and follows what the files there refer to: links, interpreters, rpaths and Python's path files. Sites
//! install software this way with modules, Spack, EasyBuild, conda and virtual environments.

mod privacy;
mod references;

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use headroom_proto::v1::Compiler;

use privacy::Privacy;
pub use privacy::PrivateEntries;
use references::Reference;

use super::{
    cuda::Cuda,
    libraries::Libraries,
    probe::{Probe, ProgramOutput, is_program},
};

/// The usual subdirectories of an installation prefix.
const PREFIX_SUBDIRS: [&str; 8] = ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share"];
/// The endings of the names of variables that are search paths.
const SEARCH_PATH_SUFFIXES: [&str; 6] = ["PATH", "PATHS", "DIRS", "LIB", "LIBS", "INCLUDE"];
/// The variables that name directories but no software.
const NON_SOFTWARE_VARIABLES: [&str; 7] = ["HOME", "PWD", "OLDPWD", "TMPDIR", "TMP", "TEMP", "CDPATH"];
/// The most files that the search visits. It visits those nearest to the roots first.
const MAX_FILES: usize = 50_000;
/// The depth to which a directory of Python packages is searched for extension modules.
const MAX_PACKAGE_DEPTH: u8 = 2;
/// The depth to which a directory in a home is searched for private files.
const MAX_PRIVATE_DEPTH: u8 = 8;

/// The paths at which the search begins.
#[derive(Clone)]
pub struct SearchRoots {
    probe: Probe,
    compilers: Vec<PathBuf>,
    references: Vec<Reference>,
}

/// The result of the search.
#[derive(Clone, Default)]
pub struct Software {
    /// The files and directories to show, by the paths that name them, which may lead through links.
    pub visible: Vec<PathBuf>,
    /// The entries of `visible` in which Spack, EasyBuild or Nix keeps all of a site's packages.
    pub stores: BTreeSet<PathBuf>,
    pub private: PrivateEntries,
}

struct Search {
    privacy: Privacy,
    visible: BTreeSet<PathBuf>,
    stores: BTreeSet<PathBuf>,
    private: PrivateEntries,
    followed: BTreeSet<Reference>,
    /// The real directories that have been queued for listing.
    listed: BTreeSet<PathBuf>,
    /// The directories to list, each with how many levels beneath it to list too.
    queue: VecDeque<(PathBuf, u8)>,
}

impl SearchRoots {
    pub(super) fn new(probe: &Probe, compilers: &[Compiler], cuda: &Cuda, libraries: &Libraries) -> Self {
        let tools = compilers.iter().flat_map(|compiler| compiler.tools.values().chain([&compiler.path]));
        let programs = tools.map(PathBuf::from).chain(cuda.nvcc.clone());
        let headers = compilers.iter().flat_map(|compiler| &compiler.include_directories).map(PathBuf::from);
        let loaded: BTreeSet<_> = libraries.0.values().filter_map(|library| library.path.parent()).collect();
        let directories = (probe.directories("PATH").into_iter().chain(headers))
            .chain(loaded.into_iter().map(PathBuf::from));
        let references = (directories.map(Reference::Directory).chain(programs.map(Reference::File)))
            .chain(cuda.home.clone().map(Reference::Prefix));
        Self {
            probe: probe.clone(),
            compilers: compilers.iter().map(|compiler| compiler.path.clone().into()).collect(),
            references: references.collect(),
        }
    }

    /// Runs the search. `homes` are the user's home directories, which are never shown whole.
    pub fn find(self, homes: &[PathBuf], user: &str) -> Software {
        let mut search = Search {
            privacy: Privacy::new(homes, user),
            visible: BTreeSet::new(),
            stores: BTreeSet::new(),
            private: PrivateEntries::default(),
            followed: BTreeSet::new(),
            listed: BTreeSet::new(),
            queue: VecDeque::new(),
        };
        for dir in self.probe.directories("PYTHONPATH").iter().filter_map(|dir| dir.canonicalize().ok()) {
            if search.privacy.is_personal(&dir) {
                tracing::warn!(
                    "PYTHONPATH has {0}, which actions do not see. To show all of it, add --expose {0}",
                    dir.display()
                );
            }
        }
        let named = self.probe.env.iter().flat_map(|(name, value)| references_in_variable(name, value));
        let searched = self.compilers.iter().flat_map(|compiler| compiler_search_dirs(&self.probe, compiler));
        for reference in self.references.iter().cloned().chain(named).chain(searched) {
            search.follow(reference);
        }
        search.list_queued();
        let Search { visible, stores, private, privacy, .. } = search;
        let real: BTreeSet<_> = visible.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let is_outermost =
            |path: &&PathBuf| !path.ancestors().skip(1).any(|ancestor| real.contains(ancestor));
        let in_homes = real.iter().filter(is_outermost).filter(|path| privacy.is_in_home(path));
        let in_homes: Vec<_> = in_homes.map(|path| path.display().to_string()).collect();
        if !in_homes.is_empty() {
            tracing::info!("in home directories, actions see {:.2000}", in_homes.join(", "));
        }
        Software { visible: visible.into_iter().collect(), stores, private: private.with_software(real) }
    }
}

/// Lists the software that one of the worker's variables names.
fn references_in_variable(name: &str, value: &str) -> Vec<Reference> {
    if NON_SOFTWARE_VARIABLES.contains(&name) {
        return Vec::new();
    }
    let is_search_path = SEARCH_PATH_SUFFIXES.iter().any(|end| name.ends_with(end));
    // Compiler flags name directories in options such as `-I/dir`, `-isystem /dir` and `-Wl,-rpath,/dir`.
    let words = value.split([' ', ',']).filter(|_| name.ends_with("FLAGS"));
    let flags = words.filter_map(|word| word.get(word.find('/')?..));
    let reference = |path: PathBuf| {
        if path.is_file() {
            (!privacy::is_owner_only(&path) || is_search_path).then_some(Reference::File(path))
        } else if is_search_path {
            Some(Reference::Directory(path))
        } else {
            PREFIX_SUBDIRS.iter().any(|part| path.join(part).is_dir()).then_some(Reference::Prefix(path))
        }
    };
    let entries = value.split(':').map(PathBuf::from).filter_map(reference);
    entries.chain(flags.map(|dir| Reference::Directory(dir.into()))).collect()
}

/// Asks a compiler where it looks for its own programs and libraries.
fn compiler_search_dirs(probe: &Probe, compiler: &Path) -> Vec<Reference> {
    let output = probe
        .run(compiler, &["-print-search-dirs"])
        .and_then(ProgramOutput::if_succeeded)
        .unwrap_or_default();
    let lists = output.lines().filter_map(|line| Some(line.split_once(": ")?.1.trim_start_matches('=')));
    lists.flat_map(|list| list.split(':')).map(|dir| Reference::Directory(dir.into())).collect()
}

impl Search {
    fn follow(&mut self, reference: Reference) {
        let named = reference.path().to_owned();
        if !named.is_absolute() || self.followed.contains(&reference) {
            return;
        }
        let kind = reference.clone();
        self.followed.insert(reference);
        let Ok(real) = named.canonicalize() else { return };
        if is_system(&real) {
            // The sandbox has the system's directories already, but not the links that lead into them or out of them.
            self.visible.insert(named);
            if real.ends_with("bin") {
                self.enqueue(real, 0);
            }
            return;
        }
        if let Some(store) = store_of(&real)
            .filter(|store| !self.privacy.is_personal(store) || !self.privacy.is_in_home(store))
        {
            self.visible.insert(store.clone());
            self.stores.insert(store);
        }
        match kind {
            Reference::Mention(_) => self.add_mention(named, &real),
            Reference::File(_) => self.add_file(named, &real),
            Reference::Prefix(_) => self.add_prefix(named, &real),
            Reference::Directory(_) if real.is_dir() => self.add_directory(named, real),
            Reference::Directory(_) => _ = self.visible.insert(named),
        }
    }

    fn add_file(&mut self, named: PathBuf, real: &Path) {
        // A program may keep its data beside itself. In a home, what lies beside it may be anything.
        let is_program_dir = |dir: &&Path| {
            is_prefix_subdir(dir) || (references::is_code(real) && !self.privacy.is_in_home(dir))
        };
        let directories =
            [named.parent().filter(|dir| is_prefix_subdir(dir)), real.parent().filter(is_program_dir)];
        let directories: Vec<_> =
            directories.into_iter().flatten().map(|dir| Reference::Directory(dir.into())).collect();
        self.visible.insert(named);
        for reference in directories.into_iter().chain(references::of_file(real)) {
            self.follow(reference);
        }
    }

    /// Follows a path that a link or a script names, if it may be software.
    fn add_mention(&mut self, named: PathBuf, real: &Path) {
        // A script may as well name data, such as the files that it backs up.
        let is_prefix = |dir: &Path| {
            !self.privacy.is_personal(dir)
                && ["bin", "include", "lib", "lib64"].iter().any(|part| dir.join(part).is_dir())
        };
        let is_installed = !self.privacy.is_in_home(real) && real.ancestors().any(is_prefix);
        let is_public = !privacy::is_owner_only(real);
        if real.is_file() {
            if is_program(real) || (is_public && (is_installed || references::is_code(real))) {
                self.follow(Reference::File(named));
            }
        } else if is_prefix_subdir(real) || real.join("__init__.py").exists() {
            self.follow(Reference::Directory(named));
        } else if real.is_dir() && (privacy::is_installation(real) || (is_installed && is_public)) {
            self.follow(Reference::Prefix(named));
        }
    }

    fn add_directory(&mut self, named: PathBuf, real: PathBuf) {
        if self.privacy.is_personal(&real) {
            return self.add_prefix(named, &real);
        }
        for prefix in [prefix_of(&named), prefix_of(&real)].into_iter().flatten() {
            self.follow(Reference::Prefix(prefix.into()));
        }
        let is_in_home = self.privacy.is_in_home(&real);
        let is_installed =
            is_package_directory(&real) || real.ancestors().take(2).any(privacy::is_installation);
        if is_in_home && !is_installed {
            // Libraries and headers are many, and people keep nothing else among them.
            let is_plain = is_prefix_subdir(&real) && !real.ends_with("bin") && !real.ends_with("share");
            self.private.add_scan_dir(&real, if is_plain { 0 } else { MAX_PRIVATE_DEPTH }, true);
        }
        if is_prefix_subdir(&real) || is_package_directory(&real) {
            let depth = if is_package_directory(&real) { MAX_PACKAGE_DEPTH } else { 0 };
            self.enqueue(real, depth);
        } else {
            // An entry of CMAKE_PREFIX_PATH is itself a prefix, and one of PYTHONPATH holds packages.
            self.add_prefix(named.clone(), &real);
            self.enqueue(real, 1);
        }
        self.visible.insert(named);
    }

    /// Shows a prefix whole, or else only its `bin`, `lib` and the like if it may hold a person's own files.
    fn add_prefix(&mut self, named: PathBuf, real: &Path) {
        let (is_personal, is_in_home) = (self.privacy.is_personal(real), self.privacy.is_in_home(real));
        let mut references = references::of_prefix(real);
        for part in
            names_in(real).into_iter().filter(|name| is_prefix_subdir(Path::new(name)) || is_triple(name))
        {
            if part == "share" && is_personal {
                let data = privacy::program_data_dirs(real).into_iter();
                references.extend(data.map(|name| Reference::Directory(named.join(&part).join(name))));
            } else {
                references.push(Reference::Directory(named.join(part)));
            }
        }
        if !is_personal && (!is_in_home || privacy::is_installation(real)) {
            self.private.add_scan_dir(real, 0, is_in_home);
            self.visible.insert(named);
        }
        for reference in references {
            self.follow(reference);
        }
    }

    fn enqueue(&mut self, real: PathBuf, depth: u8) {
        // Headers and data refer to nothing.
        let is_leaf = real.ends_with("include") || real.ends_with("share");
        if !is_leaf && self.listed.insert(real.clone()) {
            self.queue.push_back((real, depth));
        }
    }

    /// Follows what the files in the queued directories refer to.
    fn list_queued(&mut self) {
        let mut files = 0;
        while let Some((dir, depth)) = self.queue.pop_front() {
            // A distribution's own programs need nothing outside it, and they are many.
            let links_only = is_system(&dir) && !dir.starts_with("/usr/local");
            for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
                files += 1;
                if files > MAX_FILES {
                    tracing::warn!(
                        "the worker's software has over {MAX_FILES} files, and the rest were not searched for what they \
                         need. If an action lacks a directory, add it with --expose"
                    );
                    return;
                }
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                if kind.is_symlink() {
                    self.follow_link(&dir, &path);
                } else if kind.is_dir() && depth > 0 {
                    self.enqueue(path, depth - 1);
                } else if kind.is_dir() && entry.file_name().as_encoded_bytes().starts_with(b"python") {
                    self.follow(Reference::Directory(path.join("site-packages")));
                } else if kind.is_file() && !links_only && references::may_have_references(&path) {
                    for reference in references::of_file(&path) {
                        self.follow(reference);
                    }
                }
            }
        }
    }

    fn follow_link(&mut self, dir: &Path, link: &Path) {
        // Most links are other names of a library in the same directory.
        let leaves_dir = fs::read_link(link).is_ok_and(|target| target.components().count() > 1);
        if leaves_dir && link.canonicalize().is_ok_and(|real| !(is_system(dir) && is_system(&real))) {
            self.follow(Reference::Mention(link.into()));
        }
    }
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().take(MAX_FILES);
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Returns true if `real` is in one of the system's directories, which every sandbox shows.
pub fn is_system(real: &Path) -> bool {
    let top = real.iter().nth(1).unwrap_or_default().to_string_lossy();
    ["bin", "etc", "sbin", "sys", "usr"].contains(&&*top) || top.starts_with("lib")
}

fn is_prefix_subdir(dir: &Path) -> bool {
    PREFIX_SUBDIRS.iter().any(|part| dir.ends_with(part))
}

/// Returns true if `name` is a GNU target triple, under which a compiler keeps its sysroot.
fn is_triple(name: &str) -> bool {
    name.ends_with("-linux-gnu") || name.ends_with("-linux-musl") || name.ends_with("-redhat-linux")
}

fn is_package_directory(dir: &Path) -> bool {
    dir.ends_with("site-packages") || dir.ends_with("dist-packages")
}

/// Finds the prefix of PREFIX/bin or of PREFIX/lib/python3.11/site-packages.
fn prefix_of(dir: &Path) -> Option<&Path> {
    let part = if is_package_directory(dir) { dir.ancestors().nth(2)? } else { dir };
    part.parent().filter(|_| is_prefix_subdir(part))
}

/// Finds the tree in which Spack, EasyBuild or Nix keeps `real` with all of its dependencies.
fn store_of(real: &Path) -> Option<PathBuf> {
    real.ancestors().find_map(|dir| {
        if dir == Path::new("/nix/store") || dir.join(".spack-db").is_dir() {
            return Some(dir.into());
        }
        // EasyBuild installs in software/NAME/VERSION, and leaves its log in a directory there.
        let tree = dir.ancestors().nth(2).filter(|tree| tree.ends_with("software"))?;
        dir.join("easybuild").is_dir().then(|| tree.into())
    })
}
