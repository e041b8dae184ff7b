//! What an action sees of the file system, beside its own directories. All of it blocks.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use headroom_proto::{Invalid, invalid};
use rustix::fs::{StatVfs, StatVfsMountFlags, statvfs};

use crate::{facts::is_system, run::mount_points, sys::disk::MAX_SYMLINKS};

/// The directories that the sandbox makes itself. They hold the action's own files or the state of the running system,
/// and no software.
pub const PRIVATE_DIRS: [&str; 7] = ["/dev", "/headroom", "/proc", "/run", "/sys", "/tmp", "/var/tmp"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mount {
    /// Of this path on the host, read-only.
    Bind(PathBuf),
    Symlink(PathBuf),
}

/// By where each appears, so parents come first.
#[derive(Debug, Default)]
pub struct View(pub BTreeMap<PathBuf, Mount>);

/// Whether showing `path` would replace a private directory.
pub fn is_too_wide(path: &Path) -> bool {
    PRIVATE_DIRS.iter().any(|own| Path::new(own).starts_with(path))
        || path.starts_with("/proc")
        || path.starts_with("/headroom")
}

impl View {
    /// Shows the system's directories, which are those of `image` or else the host's, and the paths in `shown`.
    pub fn new(image: Option<&Path>, shown: &[PathBuf]) -> io::Result<Self> {
        let mut view = Self::default();
        let mut added = BTreeMap::new();
        for named in shown.iter().filter_map(|path| std::path::absolute(path).ok()) {
            let Ok(real) = named.canonicalize() else { continue };
            if image.is_some() {
                // The host's links may mean something else in an image, so the path is bound under both names.
                added.extend(
                    named.iter().all(|part| part != "..").then(|| (named, Mount::Bind(real.clone()))),
                );
            } else {
                // A compiler reports its headers by the path that it resolves, so links must stay links.
                added.extend(links_on_the_way(&named));
            }
            added.insert(real.clone(), Mount::Bind(real));
        }
        added.retain(|path, _| !is_too_wide(path));
        if let Some(image) = image {
            let cut_outs: Vec<_> =
                PRIVATE_DIRS.iter().map(Path::new).chain(added.keys().map(PathBuf::as_path)).collect();
            view.graft(image, Path::new("/"), &cut_outs)?;
        } else {
            for entry in fs::read_dir("/")? {
                let path = entry?.path();
                if is_system(&path) {
                    view.add(&path, path.clone());
                }
            }
        }
        view.add(Path::new("/sys"), "/sys".into());
        for (path, mount) in added {
            if !view.holds(&path) {
                view.0.insert(path, mount);
            }
        }
        Ok(view)
    }

    /// Makes room for an empty home directory of the action's own, and returns its place. There is none where
    /// the view shows something already.
    pub fn make_room_for_home(&mut self, home: &Path, has_image: bool) -> Option<PathBuf> {
        let real = home.canonicalize().ok().filter(|_| !has_image);
        let links = if real.is_some() { links_on_the_way(home) } else { Vec::new() };
        let place = real.unwrap_or(home.into());
        if self.holds(&place)
            || is_too_wide(&place)
            || ["/dev", "/sys"].iter().any(|own| place.starts_with(own))
        {
            return None;
        }
        for (path, link) in links.into_iter().filter(|(path, _)| !is_too_wide(path)) {
            if !self.holds(&path) {
                self.0.insert(path, link);
            }
        }
        Some(place)
    }

    /// Says whether `path` or a directory above it is in the view.
    fn holds(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.0.contains_key(above))
    }

    /// Finds the host's file that appears at `place`.
    pub fn source_of(&self, place: &Path) -> Option<PathBuf> {
        place.ancestors().find_map(|above| match self.0.get(above)? {
            Mount::Bind(source) => {
                Some(source.components().chain(place.strip_prefix(above).ok()?.components()).collect())
            }
            Mount::Symlink(_) => None,
        })
    }

    fn add(&mut self, source: &Path, path: PathBuf) {
        self.0
            .insert(path, fs::read_link(source).map_or_else(|_| Mount::Bind(source.into()), Mount::Symlink));
    }

    /// Adds what `source` holds at `place`. No mount point can be made in a read-only directory, so one
    /// that lies above any of `cut_outs` is added entry by entry.
    fn graft(&mut self, source: &Path, place: &Path, cut_outs: &[&Path]) -> io::Result<()> {
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            let path = place.join(entry.file_name());
            if cut_outs.contains(&path.as_path()) {
                continue;
            }
            if entry.file_type()?.is_dir() && cut_outs.iter().any(|cut_out| cut_out.starts_with(&path)) {
                self.graft(&entry.path(), &path, cut_outs)?;
            } else {
                self.add(&entry.path(), path);
            }
        }
        Ok(())
    }

    /// Lists the host's writable mounts that lie within the view, other than the kernel's own, each with its place.
    pub fn nested_mounts(&self) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let is_writable = |point: &PathBuf| {
            let is_read_only = |found: StatVfs| found.f_flag.contains(StatVfsMountFlags::RDONLY);
            !point.starts_with("/sys") && !statvfs(point).map_or(true, is_read_only)
        };
        let places = |point: PathBuf| {
            self.0.iter().filter_map(move |(place, mount)| {
                let Mount::Bind(source) = mount else { return None };
                let rest = point.strip_prefix(source).ok().filter(|rest| !rest.as_os_str().is_empty())?;
                Some((point.clone(), place.join(rest)))
            })
        };
        Ok(mount_points()?.into_iter().flat_map(places).filter(|(point, _)| is_writable(point)).collect())
    }

    /// Where the host's `secrets` would appear, and whether each is a directory. Files come and go, so
    /// this is worked out for each action.
    pub fn places_of(&self, secrets: &[PathBuf]) -> BTreeMap<PathBuf, bool> {
        let mut places = BTreeMap::new();
        for secret in secrets.iter().filter_map(|secret| secret.canonicalize().ok()) {
            for (path, mount) in &self.0 {
                if let Mount::Bind(source) = mount
                    && let Ok(rest) = secret.strip_prefix(source)
                {
                    places.insert(
                        path.components().chain(rest.components()).collect::<PathBuf>(),
                        secret.is_dir(),
                    );
                }
            }
        }
        let all = places.clone();
        // What is hidden already has no mount point.
        places.retain(|path, _| !path.ancestors().skip(1).any(|above| all.contains_key(above)));
        places
    }
}

/// Lists the symbolic links that the kernel follows to reach the absolute `path`, each at its real place.
fn links_on_the_way(path: &Path) -> Vec<(PathBuf, Mount)> {
    let (mut links, mut real) = (Vec::new(), PathBuf::new());
    let mut ahead: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(part) = ahead.pop().filter(|_| links.len() < MAX_SYMLINKS) {
        if part == Path::new("..") {
            real.pop();
        } else if let Ok(target) = fs::read_link(real.join(&part)) {
            ahead.extend(target.iter().rev().map(PathBuf::from));
            links.push((real.join(part), Mount::Symlink(target)));
        } else if part != Path::new(".") {
            real.push(part);
        }
    }
    links
}

/// Checks a path that the operator wants shown.
pub fn check_exposed(path: &Path) -> Result<(), Invalid> {
    let real = path
        .canonicalize()
        .map_err(|_| invalid!("--expose {} does not exist on this host", path.display()))?;
    if is_too_wide(&real) {
        return Err(invalid!(
            "--expose {} would replace a directory that each action has to itself. Name one within it",
            path.display()
        ));
    }
    Ok(())
}
