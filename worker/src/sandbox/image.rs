//! Derives the sandbox of a container image from the worker's own. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use tonic::Status;

use super::{
    Mount, PRELOAD_FILE, Sandbox, View,
    view::{PRIVATE_DIRS, covers_private_dir, exposed_in_image},
};
use crate::{failure::Failure, sys::disk};

/// Each entry at the top of an image takes a mount for every action.
const MAX_MOUNTS: usize = 1000;
const MAX_ACCOUNT_FILE_BYTES: u64 = 1 << 20;

impl Sandbox {
    /// Returns a sandbox like this one, which shows the image `name` at `root` in place of the host's software. Its own files
    /// go in `dir`.
    pub fn with_image(&self, name: &str, root: &Path, dir: &Path) -> Result<Self, Failure> {
        let refused =
            |why: &str| Failure::ActionError(Status::failed_precondition(format!("its image {name} {why}")));
        if root.join("etc").is_symlink() {
            return Err(refused("has a link at /etc, which could load code into the sandbox itself"));
        }
        if fs::symlink_metadata(root.join("var")).is_ok_and(|found| !found.is_dir()) {
            return Err(refused(
                "has a file or a link at /var, where the sandbox needs a directory for /var/tmp",
            ));
        }
        if root.join("etc").is_dir() {
            disk::remove(&root.join(PRELOAD_FILE.trim_start_matches('/')))?;
        }
        let mut view = View::new(Some(root), &[])?;
        if view.0.len() > MAX_MOUNTS {
            return Err(refused("has too many entries in its top directory"));
        }
        let is_text = |(path, mount): (&PathBuf, &Mount)| {
            path.to_str().is_some() && !matches!(mount, Mount::Symlink(target) if target.to_str().is_none())
        };
        if !view.0.iter().all(is_text) {
            return Err(refused("has a name in its top directory that is not UTF-8"));
        }
        expose(&mut view, root, &self.exposed).map_err(|error| {
            if disk::is_out_of_space(&error) {
                return error.into();
            }
            refused(&format!("has no place for a path that the worker exposes: {error}"))
        })?;
        let home = view.reserve_home(&self.account.home, true);
        // A link in the image would lead to a file of the host.
        let is_plain = |source: &Path| {
            fs::symlink_metadata(source)
                .is_ok_and(|found| found.is_file() && found.len() <= MAX_ACCOUNT_FILE_BYTES)
        };
        let account_files = self.account.write_etc_files(&view, dir, is_plain)?;
        Ok(Self { view, home, account_files, ..self.clone() })
    }

    /// Returns whether an action in an image sees any of the host's files.
    pub fn exposes_files(&self) -> bool {
        !self.exposed.is_empty()
    }
}

/// Adds the host's `paths` to the `view` of the image at `root`. The worker owns the image's files, so it makes the
/// mount points among them, and a large directory needs no mount for each of its other entries.
fn expose(view: &mut View, root: &Path, paths: &[PathBuf]) -> io::Result<()> {
    let mut resolved = BTreeMap::new();
    for (path, source) in paths.iter().flat_map(|path| exposed_in_image(path)) {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
        // The sandbox's own directories hide the image's, so the image's links do not apply in them.
        let destination = if PRIVATE_DIRS.iter().any(|own| path.starts_with(own)) {
            parent.join(name)
        } else {
            let dir = disk::resolve_in_root(root, parent)?;
            Path::new("/").join(dir.strip_prefix(root).unwrap_or(&dir)).join(name)
        };
        resolved.insert(destination, source);
    }
    for (destination, source) in resolved.into_iter().filter(|(path, _)| !covers_private_dir(path)) {
        match destination.parent().and_then(|parent| view.source_of(parent)) {
            // Another exposed directory shows the path already.
            Some(dir) if !dir.starts_with(root) => continue,
            Some(dir) => {
                let point = dir.join(destination.file_name().unwrap_or_default());
                fs::create_dir_all(&dir)?;
                disk::remove(&point)?;
                if source.is_dir() { fs::create_dir(point)? } else { fs::write(point, "")? }
            }
            None => {}
        }
        view.0.insert(destination, Mount::Bind(source));
    }
    Ok(())
}
