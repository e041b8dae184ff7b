//! Chooses the paths at which a worker finds a project's files.
//!
//! An object that holds no path of its checkout is compiled at fixed paths, so that every checkout has the same action.
//! Any other object is compiled at the checkout's own paths. In both cases it equals the object of a local compile.

use std::{
    env,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use memchr::memmem;

use crate::paths::{normalized, replace_directory};

/// The fixed paths have only letters, so that they stay the same inside a symbol's name.
const FIXED_SOURCE_DIR: &str = "/HeadroomSource";
const FIXED_BUILD_DIR: &str = "/HeadroomBuild";
/// An output is searched this much at a time.
const WINDOW_BYTES: u64 = 1 << 20;

/// The directories of a build on this host.
#[derive(Clone)]
pub struct Project {
    /// The compiler runs in this directory, and spells it so.
    pub(crate) cwd: PathBuf,
    source_dir: Option<String>,
    build_dir: Option<String>,
    /// This pairs either directory with its real path, if that differs. Ninja runs commands in the real one.
    real_paths: Vec<(String, String)>,
}

impl Project {
    /// Describes the build that this process is part of. The default of `source_dir` is the current directory. This
    /// blocks.
    pub fn new(source_dir: Option<PathBuf>, build_dir: Option<PathBuf>) -> io::Result<Self> {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        // Compilers take PWD for the name of their directory if it leads there.
        let is_here = |pwd: &PathBuf| pwd.is_absolute() && identity(pwd) == identity(Path::new("."));
        let cwd = env::var_os("PWD").map(PathBuf::from).filter(is_here).map_or_else(env::current_dir, Ok)?;
        let absolute =
            |dir: PathBuf| normalized(&cwd.join(dir)).to_str().filter(|dir| *dir != "/").map(String::from);
        let (source_dir, build_dir) =
            (absolute(source_dir.unwrap_or_default()), build_dir.and_then(absolute));
        let with_real =
            |dir: &String| Some((dir.clone(), Path::new(dir).canonicalize().ok()?.to_str()?.to_owned()));
        let real_paths = build_dir
            .iter()
            .chain(&source_dir)
            .filter_map(with_real)
            .filter(|(dir, real)| dir != real)
            .collect();
        Ok(Self { cwd, source_dir, build_dir, real_paths })
    }

    /// Lists the paths of both directories, as they were given and as they really are.
    pub(crate) fn spellings(&self) -> impl Iterator<Item = &str> {
        self.roots().chain(self.real_paths.iter().map(|(_, real)| real.as_str()))
    }

    fn roots(&self) -> impl Iterator<Item = &str> {
        self.build_dir.iter().chain(&self.source_dir).map(String::as_str)
    }

    /// Returns whether the normalized `path` lies in the checkout or in the build directory.
    pub(crate) fn holds(&self, path: &Path) -> bool {
        self.spellings().any(|root| path.starts_with(root))
    }
}

/// What the choice of a layout needs to know of a compile.
pub struct PathUse<'a> {
    /// The outputs hold the checkout's path, or may.
    pub is_certain: bool,
    /// Each list has the directories that the command maps to other names, for one way in which it writes paths.
    pub written_through: Vec<Vec<&'a str>>,
    /// The command maps these directories, whether or not it writes any path.
    pub mapped: Vec<&'a str>,
}

/// The paths that one action uses.
#[derive(Clone)]
pub struct Layout {
    /// Each of these directories of this host is at a fixed path on the worker. An inner directory comes first.
    moved: Vec<(String, &'static str)>,
    pub project: Project,
}

impl Layout {
    /// Lists the layouts that may give the local object, with the most widely shared first.
    pub fn candidates(project: Project, paths: &PathUse) -> Vec<Self> {
        let source = project.source_dir.clone().map(|dir| (dir, FIXED_SOURCE_DIR));
        let build = project.build_dir.clone().map(|dir| (dir, FIXED_BUILD_DIR));
        let is_within = |inner: &Option<(String, _)>, outer: &Option<(String, _)>| {
            inner
                .as_ref()
                .zip(outer.as_ref())
                .is_some_and(|(inner, outer)| Path::new(&inner.0).starts_with(&outer.0))
        };
        let choices = if is_within(&source, &build) {
            vec![vec![build]]
        } else if !is_within(&build, &source) {
            vec![vec![build, source]]
        } else if paths.mapped.is_empty() {
            // The second choice is for paths that lead from the build directory to the sources by `..`.
            vec![vec![build, source.clone()], vec![source]]
        } else {
            // Two maps may apply to one file, so the one directory must stay within the other.
            vec![vec![source]]
        };
        let with_real_path = |(dir, fixed): (String, &'static str)| {
            let real =
                project.real_paths.iter().find(|(own, _)| *own == dir).map(|(_, real)| (real.clone(), fixed));
            [(dir, fixed)].into_iter().chain(real)
        };
        let fixed = choices.into_iter().map(|moved| Self {
            moved: moved.into_iter().flatten().flat_map(with_real_path).collect(),
            project: project.clone(),
        });
        let mut layouts: Vec<_> = fixed.filter(|layout| layout.hides_checkout(paths)).collect();
        layouts.push(Self { moved: Vec::new(), project });
        layouts
    }

    /// Returns whether the outputs would be the same wherever the moved directories are.
    fn hides_checkout(&self, paths: &PathUse) -> bool {
        let is_hidden = |(dir, _): &(String, &str)| {
            let is_dir = |prefix: &&str| prefix.trim_end_matches('/') == dir;
            paths.written_through.iter().all(|mapped| mapped.iter().any(is_dir))
                && paths.mapped.iter().all(|prefix| is_dir(prefix) || !dir.starts_with(prefix))
        };
        let writes_other_cwd = !paths.written_through.is_empty() && !self.project.holds(&self.project.cwd);
        !paths.is_certain && !writes_other_cwd && !self.moved.is_empty() && self.moved.iter().all(is_hidden)
    }

    /// Returns an argument, a variable's value or a path as the worker must have it.
    pub fn relocate(&self, text: &str) -> String {
        self.moved.iter().fold(text.to_owned(), |text, (dir, fixed)| replace_directory(&text, dir, fixed))
    }

    /// Returns the worker's working directory.
    pub fn cwd(&self) -> PathBuf {
        normalized(Path::new(&self.relocate(&self.project.cwd.to_string_lossy())))
    }

    /// Lists the worker's directories that stand for the checkout and the build directory.
    pub fn roots(&self) -> Vec<PathBuf> {
        self.project.roots().map(|root| self.relocate(root).into()).collect()
    }

    /// Returns whether `output` holds a fixed path, and so is not what a local compile gives. This blocks.
    pub fn shows_in(&self, mut output: impl Read) -> io::Result<bool> {
        let mut window = Vec::new();
        while !self.moved.is_empty() && output.by_ref().take(WINDOW_BYTES).read_to_end(&mut window)? > 0 {
            if self.moved.iter().any(|(_, fixed)| memmem::find(&window, &fixed.as_bytes()[1..]).is_some()) {
                return Ok(true);
            }
            window.drain(..window.len().saturating_sub(FIXED_SOURCE_DIR.len()));
        }
        Ok(false)
    }

    /// Puts this host's paths back into what the compiler has printed.
    pub fn restore(&self, log: Vec<u8>) -> Vec<u8> {
        self.moved.iter().fold(log, |log, (dir, fixed)| {
            let (mut restored, mut done) = (Vec::new(), 0);
            for start in memmem::find_iter(&log, fixed) {
                restored.extend([&log[done..start], dir.as_bytes()].concat());
                done = start + fixed.len();
            }
            [&restored, &log[done..]].concat()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_paths_are_used_only_where_the_object_cannot_tell() {
        for (build_dir, has_debug_info, mapped, expected) in [
            ("/src/build", false, &[][..], &["/HeadroomBuild", "/HeadroomSource/build", "/src/build"][..]),
            ("/out", false, &[], &["/HeadroomBuild", "/out"]),
            ("/src", false, &[], &["/HeadroomBuild", "/src"]),
            ("/out", true, &[], &["/out"]),
            ("/out", true, &["/src"], &["/out"]),
            ("/out", true, &["/src/", "/out"], &["/HeadroomBuild", "/out"]),
            ("/src/build", true, &["/src/build", "/src"], &["/HeadroomSource/build", "/src/build"]),
            ("/src-out", true, &["/src", "/src-out"], &["/src-out"]),
            ("/out", false, &["/"], &["/out"]),
        ] {
            let project = Project {
                cwd: build_dir.into(),
                source_dir: Some("/src".into()),
                build_dir: Some(build_dir.into()),
                real_paths: Vec::new(),
            };
            let written_through = Vec::from_iter(has_debug_info.then(|| mapped.to_vec()));
            let layouts = Layout::candidates(
                project,
                &PathUse { is_certain: false, written_through, mapped: mapped.into() },
            );
            let found: Vec<_> = layouts.iter().map(|layout| layout.cwd().display().to_string()).collect();
            assert_eq!(found, expected, "{build_dir} {mapped:?}");
        }
    }
}
