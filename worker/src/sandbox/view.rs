//! Decides what an action sees of the file system, beside its own directories. Everything here blocks.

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
    /// A read-only bind mount of this path on the host.
    Bind(PathBuf),
    Symlink(PathBuf),
}

/// The mounts of a sandbox, by their destinations, so that parents come first.
#[derive(Debug, Clone, Default)]
pub struct View(pub BTreeMap<PathBuf, Mount>);

/// Returns true if showing `path` would replace one of [`PRIVATE_DIRS`], or reach into /proc or /headroom.
pub fn covers_private_dir(path: &Path) -> bool {
    PRIVATE_DIRS.iter().any(|own| Path::new(own).starts_with(path))
        || path.starts_with("/proc")
        || path.starts_with("/headroom")
}

/// Lists the places at which the host's `path` appears in an image, each with the real path. The host's links may mean
/// something else in an image, so a path that leads through one appears under both names.
pub fn exposed_in_image(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let (Ok(named), Ok(real)) = (std::path::absolute(path), path.canonicalize()) else { return Vec::new() };
    let places = [named, real.clone()].into_iter().filter(|name| name.iter().all(|part| part != ".."));
    places.map(|name| (name, real.clone())).collect()
}

impl View {
    /// Shows the system's directories, which are those of `image` or else the host's, and the paths in `visible`.
    pub fn new(image: Option<&Path>, visible: &[PathBuf]) -> io::Result<Self> {
        let mut view = Self::default();
        let mut added = BTreeMap::new();
        for path in visible {
            if image.is_some() {
                added
                    .extend(exposed_in_image(path).into_iter().map(|(path, real)| (path, Mount::Bind(real))));
            } else if let (Ok(named), Ok(real)) = (std::path::absolute(path), path.canonicalize()) {
                // A compiler reports its headers by the path that it resolves, so links must stay links.
                added.extend(symlinks_in_path(&named));
                added.insert(real.clone(), Mount::Bind(real));
            }
        }
        added.retain(|path, _| !covers_private_dir(path));
        if let Some(image) = image {
            let excluded: Vec<_> =
                PRIVATE_DIRS.iter().map(Path::new).chain(added.keys().map(PathBuf::as_path)).collect();
            view.add_tree(image, Path::new("/"), &excluded)?;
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
            if !view.contains(&path) {
                view.0.insert(path, mount);
            }
        }
        Ok(view)
    }

    /// Reserves a path for an empty home directory of the action's own, and returns it. Returns `None` if the view
    /// shows something there already.
    pub fn reserve_home(&mut self, home: &Path, has_image: bool) -> Option<PathBuf> {
        let real = home.canonicalize().ok().filter(|_| !has_image);
        let links = if real.is_some() { symlinks_in_path(home) } else { Vec::new() };
        let destination = real.unwrap_or(home.into());
        if self.contains(&destination)
            || covers_private_dir(&destination)
            || ["/dev", "/sys"].iter().any(|own| destination.starts_with(own))
        {
            return None;
        }
        for (path, link) in links.into_iter().filter(|(path, _)| !covers_private_dir(path)) {
            if !self.contains(&path) {
                self.0.insert(path, link);
            }
        }
        Some(destination)
    }

    /// Returns true if `path` or a directory above it is in the view.
    fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.0.contains_key(ancestor))
    }

    /// Finds the host's file that appears at `destination`.
    pub fn source_of(&self, destination: &Path) -> Option<PathBuf> {
        destination.ancestors().find_map(|ancestor| match self.0.get(ancestor)? {
            Mount::Bind(source) => Some(
                source.components().chain(destination.strip_prefix(ancestor).ok()?.components()).collect(),
            ),
            Mount::Symlink(_) => None,
        })
    }

    fn add(&mut self, source: &Path, path: PathBuf) {
        self.0
            .insert(path, fs::read_link(source).map_or_else(|_| Mount::Bind(source.into()), Mount::Symlink));
    }

    /// Adds what `source` holds at `destination`. No mount point can be made in a read-only directory, so one
    /// that lies above any of `excluded` is added entry by entry.
    fn add_tree(&mut self, source: &Path, destination: &Path, excluded: &[&Path]) -> io::Result<()> {
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            let path = destination.join(entry.file_name());
            if excluded.contains(&path.as_path()) {
                continue;
            }
            if entry.file_type()?.is_dir()
                && excluded.iter().any(|excluded_path| excluded_path.starts_with(&path))
            {
                self.add_tree(&entry.path(), &path, excluded)?;
            } else {
                self.add(&entry.path(), path);
            }
        }
        Ok(())
    }

    /// Lists the host's writable mounts that lie within the view, other than the kernel's own, each with its
    /// destination.
    pub fn nested_mounts(&self) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let is_writable = |point: &PathBuf| {
            let is_read_only = |stat: StatVfs| stat.f_flag.contains(StatVfsMountFlags::RDONLY);
            !point.starts_with("/sys") && !statvfs(point).map_or(true, is_read_only)
        };
        let destinations = |point: PathBuf| {
            self.0.iter().filter_map(move |(destination, mount)| {
                let Mount::Bind(source) = mount else { return None };
                let rest = point.strip_prefix(source).ok().filter(|rest| !rest.as_os_str().is_empty())?;
                Some((point.clone(), destination.join(rest)))
            })
        };
        Ok(mount_points()?
            .into_iter()
            .flat_map(destinations)
            .filter(|(point, _)| is_writable(point))
            .collect())
    }

    /// Returns where the host's `secrets` would appear, and whether each is a directory. Files come and go, so this is
    /// worked out for each action.
    pub fn destinations_of(&self, secrets: &[PathBuf]) -> BTreeMap<PathBuf, bool> {
        let mut destinations = BTreeMap::new();
        for secret in secrets.iter().filter_map(|secret| secret.canonicalize().ok()) {
            for (path, mount) in &self.0 {
                if let Mount::Bind(source) = mount
                    && let Ok(rest) = secret.strip_prefix(source)
                {
                    destinations.insert(
                        path.components().chain(rest.components()).collect::<PathBuf>(),
                        secret.is_dir(),
                    );
                }
            }
        }
        let all = destinations.clone();
        // A path within a hidden directory has no mount point.
        destinations.retain(|path, _| !path.ancestors().skip(1).any(|ancestor| all.contains_key(ancestor)));
        destinations
    }
}

/// Lists the symbolic links that the kernel follows to reach the absolute `path`, each by its canonical location.
fn symlinks_in_path(path: &Path) -> Vec<(PathBuf, Mount)> {
    let (mut links, mut real) = (Vec::new(), PathBuf::new());
    let mut remaining: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(part) = remaining.pop().filter(|_| links.len() < MAX_SYMLINKS) {
        if part == Path::new("..") {
            real.pop();
        } else if let Ok(target) = fs::read_link(real.join(&part)) {
            remaining.extend(target.iter().rev().map(PathBuf::from));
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
    if covers_private_dir(&real) {
        return Err(invalid!(
            "--expose {} would replace a directory that each action has to itself. Name one within it",
            path.display()
        ));
    }
    Ok(())
}
