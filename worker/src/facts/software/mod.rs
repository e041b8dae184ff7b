//! Works out all that the worker's software needs in order to run, for a sandbox to show. All of it blocks.
//!
//! The search begins at the worker's `--env` and its compilers. It widens a `bin` or `lib` to the installation
//! prefix that holds it, and follows what the files there refer to: links, interpreters, rpaths and Python's
//! path files. Sites install software this way with modules, Spack, EasyBuild, conda and virtual environments.

mod privacy;
mod references;

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use headroom_proto::v1::Compiler;

use super::{
    cuda::Cuda,
    libraries::Libraries,
    probe::{Probe, Said},
};
use privacy::Privacy;
use references::Reference;

/// An installation prefix has directories of these names.
const PREFIX_PARTS: [&str; 8] = ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share"];
/// A variable whose name ends in one of these is a search path.
const SEARCH_PATHS: [&str; 6] = ["PATH", "PATHS", "DIRS", "LIB", "LIBS", "INCLUDE"];
/// These name directories, but no software.
const PLACES: [&str; 7] = ["HOME", "PWD", "OLDPWD", "TMPDIR", "TMP", "TEMP", "CDPATH"];
/// The search looks at this many files at most, those nearest to the roots first.
const MAX_FILES: usize = 50_000;
/// Python's extension modules lie this deep in a directory of packages.
const PACKAGE_DEPTH: u8 = 2;

/// Where the search begins.
#[derive(Clone)]
pub struct Roots {
    probe: Probe,
    compilers: Vec<PathBuf>,
    references: Vec<Reference>,
}

#[derive(Debug, Clone, Default)]
pub struct Software {
    /// The files and directories to show, by the paths that name them, which may lead through links.
    pub shown: Vec<PathBuf>,
    /// The private entries of the shown directories, by their real paths.
    pub hidden: Vec<PathBuf>,
}

struct Search {
    privacy: Privacy,
    shown: BTreeSet<PathBuf>,
    hidden: BTreeSet<PathBuf>,
    followed: BTreeSet<Reference>,
    /// The real directories that have been queued for listing.
    listed: BTreeSet<PathBuf>,
    /// Directories to list, each with how many levels beneath it to list too.
    queue: VecDeque<(PathBuf, u8)>,
}

impl Roots {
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
            shown: BTreeSet::new(),
            hidden: BTreeSet::new(),
            followed: BTreeSet::new(),
            listed: BTreeSet::new(),
            queue: VecDeque::new(),
        };
        let named = self.probe.env.iter().flat_map(|(name, value)| named_by(name, value));
        let searched = self.compilers.iter().flat_map(|compiler| searched_by(&self.probe, compiler));
        for reference in self.references.iter().cloned().chain(named).chain(searched) {
            search.follow(reference);
        }
        search.list_queued();
        let Search { shown, mut hidden, .. } = search;
        // A private directory stays visible if software lies within it, as in a project's `.venv`.
        let real: Vec<_> = shown.iter().filter_map(|path| path.canonicalize().ok()).collect();
        hidden.retain(|entry| !real.iter().any(|path| path.starts_with(entry)));
        Software { shown: shown.into_iter().collect(), hidden: hidden.into_iter().collect() }
    }
}

/// Lists the software that one of the worker's variables names.
fn named_by(name: &str, value: &str) -> Vec<Reference> {
    if PLACES.contains(&name) {
        return Vec::new();
    }
    let is_search_path = SEARCH_PATHS.iter().any(|end| name.ends_with(end));
    let flags =
        value.split_whitespace().filter_map(|word| word.strip_prefix("-I").or(word.strip_prefix("-L")));
    let reference = |path: PathBuf| {
        if path.is_file() {
            (!privacy::is_for_owner_alone(&path) || is_search_path).then_some(Reference::File(path))
        } else if is_search_path {
            Some(Reference::Directory(path))
        } else {
            PREFIX_PARTS.iter().any(|part| path.join(part).is_dir()).then_some(Reference::Prefix(path))
        }
    };
    let entries = value.split(':').map(PathBuf::from).filter_map(reference);
    entries.chain(flags.map(|dir| Reference::Directory(dir.into()))).collect()
}

/// Asks a compiler where it looks for its own programs and libraries.
fn searched_by(probe: &Probe, compiler: &Path) -> Vec<Reference> {
    let said = probe.run(compiler, &["-print-search-dirs"]).and_then(Said::if_succeeded).unwrap_or_default();
    let lists = said.lines().filter_map(|line| Some(line.split_once(": ")?.1.trim_start_matches('=')));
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
            // The sandbox has these already, but not the links that lead into them or out of them.
            self.shown.insert(named);
            if real.ends_with("bin") {
                self.enqueue(real, 0);
            }
            return;
        }
        if let Some(store) = store_of(&real).filter(|store| !self.privacy.is_home(store)) {
            self.shown.insert(store);
        }
        match kind {
            Reference::File(_) => self.add_file(named, &real),
            Reference::Prefix(_) => self.add_prefix(named, &real),
            Reference::Directory(_) if real.is_dir() => self.add_directory(named, real),
            Reference::Directory(_) => _ = self.shown.insert(named),
        }
    }

    fn add_file(&mut self, named: PathBuf, real: &Path) {
        // A program may keep its data beside itself, unless it only lies in a folder such as ~/Downloads.
        let is_own = |dir: &&Path| {
            is_prefix_part(dir) || (references::is_program(real) && !self.privacy.is_near_home(dir))
        };
        let directories = [named.parent().filter(|dir| is_prefix_part(dir)), real.parent().filter(is_own)];
        let directories: Vec<_> =
            directories.into_iter().flatten().map(|dir| Reference::Directory(dir.into())).collect();
        self.shown.insert(named);
        for reference in directories.into_iter().chain(references::of_file(real)) {
            self.follow(reference);
        }
    }

    fn add_directory(&mut self, named: PathBuf, real: PathBuf) {
        if self.privacy.is_personal(&real) {
            return self.add_prefix(named, &real);
        }
        for prefix in [prefix_of(&named), prefix_of(&real)].into_iter().flatten() {
            self.follow(Reference::Prefix(prefix.into()));
        }
        if is_prefix_part(&real) || is_package_directory(&real) {
            let depth = if is_package_directory(&real) { PACKAGE_DEPTH } else { 0 };
            self.shown.insert(named);
            self.enqueue(real, depth);
        } else {
            // An entry of CMAKE_PREFIX_PATH is itself a prefix, and one of PYTHONPATH holds packages.
            self.add_prefix(named, &real);
            self.enqueue(real, 1);
        }
    }

    fn add_prefix(&mut self, named: PathBuf, real: &Path) {
        let is_personal = self.privacy.is_personal(real);
        let entries = names_in(real);
        let parts =
            entries.iter().filter(|name| PREFIX_PARTS.contains(&name.as_str()) || name.contains("-linux-"));
        let mut references = references::of_prefix(real);
        for part in parts {
            if part != "share" {
                references.push(Reference::Directory(named.join(part)));
            } else if is_personal {
                let of_programs = privacy::shared_data_of_programs(real).into_iter();
                references.extend(of_programs.map(|name| Reference::Prefix(named.join(part).join(name))));
            }
        }
        if !is_personal {
            self.hidden.extend(
                entries.iter().map(|name| real.join(name)).filter(|entry| privacy::is_private_entry(entry)),
            );
            self.shown.insert(named);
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
                } else if kind.is_file() && !links_only && references::may_refer(&path) {
                    for reference in references::of_file(&path) {
                        self.follow(reference);
                    }
                }
            }
        }
    }

    fn follow_link(&mut self, dir: &Path, link: &Path) {
        // Most links are other names of a library in the same directory.
        let leaves = fs::read_link(link).is_ok_and(|target| target.components().count() > 1);
        let Some(real) = link.canonicalize().ok().filter(|_| leaves) else { return };
        if is_system(dir) && is_system(&real) {
            return;
        }
        if real.is_file() && (references::is_program(&real) || !privacy::is_for_owner_alone(&real)) {
            self.follow(Reference::File(link.into()));
        } else if real.is_dir() && !privacy::is_private_entry(&real) {
            self.follow(Reference::Directory(link.into()));
        }
    }
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().take(MAX_FILES);
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Says whether every sandbox shows `real`.
fn is_system(real: &Path) -> bool {
    let top = real.iter().nth(1).unwrap_or_default().to_string_lossy();
    ["bin", "etc", "sbin", "sys", "usr"].contains(&&*top) || top.starts_with("lib")
}

fn is_prefix_part(dir: &Path) -> bool {
    PREFIX_PARTS.iter().any(|part| dir.ends_with(part))
}

fn is_package_directory(dir: &Path) -> bool {
    dir.ends_with("site-packages") || dir.ends_with("dist-packages")
}

/// Finds the prefix of PREFIX/bin or of PREFIX/lib/python3.11/site-packages.
fn prefix_of(dir: &Path) -> Option<&Path> {
    let part = if is_package_directory(dir) { dir.ancestors().nth(2)? } else { dir };
    part.parent().filter(|_| is_prefix_part(part))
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
