//! Derives the sandbox of a container image from the worker's own. Everything here blocks.

use std::{fs, path::Path};

use tonic::Status;

use super::{PRELOAD_FILE, Sandbox, View};
use crate::{failure::Failure, sys::disk};

/// Each entry at the top of an image takes a mount for every action.
const MAX_MOUNTS: usize = 1000;
const MAX_ACCOUNT_FILE_BYTES: u64 = 1 << 20;

impl Sandbox {
    /// Returns a sandbox like this one, which shows the image at `root` in place of the host's software. Its own files
    /// go in `dir`.
    pub fn with_image(&self, root: &Path, dir: &Path) -> Result<Self, Failure> {
        let refused = |why| Failure::ActionError(Status::failed_precondition(format!("its image {why}")));
        if root.join("etc").is_symlink() {
            return Err(refused("has a link at /etc, which could load code into the sandbox itself"));
        }
        if root.join("etc").is_dir() {
            disk::remove(&root.join(PRELOAD_FILE.trim_start_matches('/')))?;
        }
        let mut view = View::new(Some(root), &self.exposed)?;
        if view.0.len() > MAX_MOUNTS {
            return Err(refused("has too many entries in its top directory"));
        }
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
