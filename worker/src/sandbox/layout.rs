//! Maps the paths that an action gives to the files of its host. Everything here blocks.

use std::{
    collections::BTreeSet,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Mount, Sandbox, View,
    view::{PRIVATE_DIRS, covers_private_dir},
};
use crate::{
    facts::{Software, is_system},
    run::{ExcusedInterruptions, PathOwnership, TraceConfig},
};

pub struct Layout {
    sandbox: Option<Arc<Sandbox>>,
    /// The worker's and the server's own files.
    own_files: Vec<PathBuf>,
    ownership: PathOwnership,
    /// The trees of the host that hold all the software that an action is given.
    pub software: Vec<PathBuf>,
}

/// The thing that an action finds at a path whose parent has no link in it.
pub enum Location {
    Absent,
    /// The path exists, but nothing of the host can be read from it, as with a directory that the sandbox makes.
    Opaque,
    /// The sandbox makes a link there, with this target.
    Link(PathBuf),
    /// The path shows whatever is at this path on the host.
    Host(PathBuf),
}

impl Layout {
    /// Builds the mapping for `sandbox`. `software.visible` must include the exposed paths. `own_files` lists the
    /// worker's and the server's files.
    pub fn new(
        sandbox: Option<Arc<Sandbox>>,
        software: &Software,
        image: Option<&Path>,
        own_files: &[PathBuf],
    ) -> Self {
        let own_files: Vec<_> = own_files.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let mut ownership = PathOwnership::default();
        let home = sandbox
            .as_ref()
            .filter(|sandbox| sandbox.kind.has_mounts())
            .and_then(|sandbox| sandbox.home.clone());
        PRIVATE_DIRS.into_iter().map(PathBuf::from).chain(home).for_each(|dir| ownership.add_action_dir(dir));
        let visible = View::new(image, &software.visible).unwrap_or_default().0;
        let destinations = visible.keys().filter(|destination| !destination.starts_with("/sys"));
        destinations.for_each(|destination| ownership.add_host_path(destination));
        if sandbox.as_ref().is_none_or(|sandbox| !sandbox.kind.has_mounts()) {
            // Without mounts of its own, an action can read what an earlier one left in /dev/shm.
            ownership.add_host_path("/dev/shm");
        }
        for path in &own_files {
            ownership.add_action_dir(path);
        }

        let system = visible.keys().filter(|destination| {
            image.is_none() && is_system(destination) && !destination.starts_with("/sys")
        });
        // A store is shown whole, but its other packages go unused.
        let given = software.visible.iter().filter(|path| !software.stores.contains(*path));
        let given = given.filter_map(|path| path.canonicalize().ok());
        let given = given.filter(|real| (image.is_some() || !is_system(real)) && !covers_private_dir(real));
        let all: BTreeSet<_> = system.cloned().chain(given).chain(image.map(PathBuf::from)).collect();
        let software =
            all.iter().filter(|path| !path.ancestors().skip(1).any(|ancestor| all.contains(ancestor)));
        Self { sandbox, own_files, ownership, software: software.cloned().collect() }
    }

    pub fn trace_config(&self, has_links: bool) -> TraceConfig {
        let launcher = self.sandbox.as_ref().and_then(|sandbox| sandbox.launcher());
        TraceConfig {
            ownership: self.ownership.clone(),
            has_links,
            launcher,
            excused: ExcusedInterruptions::default(),
        }
    }

    /// Lists the host's paths that no result depends on.
    pub fn secrets(&self) -> Vec<PathBuf> {
        [self.own_files.clone(), self.sandbox.as_ref().map(|sandbox| sandbox.secrets()).unwrap_or_default()]
            .concat()
    }

    /// Lists the paths at which those secrets would appear to an action.
    pub fn hidden(&self) -> Vec<PathBuf> {
        match &self.sandbox {
            Some(sandbox) => sandbox.view.destinations_of(&sandbox.secrets()).into_keys().collect(),
            None => self.own_files.clone(),
        }
    }

    /// Returns true if actions lack the permission `bit`, which is 4 to read or 1 to enter, where the worker has it.
    pub fn denies(&self, metadata: &Metadata, bit: u32) -> bool {
        self.sandbox.as_ref().and_then(|sandbox| sandbox.user).is_some_and(|user| {
            let class = if metadata.uid() == user.uid {
                6
            } else if metadata.gid() == user.gid {
                3
            } else {
                0
            };
            (metadata.mode() >> class) & bit == 0
        })
    }

    pub fn locate(&self, destination: &Path) -> Location {
        let Some(sandbox) = &self.sandbox else { return Location::Host(destination.into()) };
        let view = &sandbox.view;
        if let Some(Mount::Symlink(target)) = view.0.get(destination).filter(|_| sandbox.kind.has_mounts()) {
            Location::Link(target.clone())
        } else if let Some(source) = view.source_of(destination) {
            Location::Host(source)
        } else if !sandbox.kind.has_mounts() {
            // Landlock lets an action pass through any directory and link, and see that a file is there.
            let is_unreadable = !destination.starts_with("/dev/shm")
                && destination.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
            if is_unreadable { Location::Opaque } else { Location::Host(destination.into()) }
        } else if view
            .0
            .range(destination.to_owned()..)
            .next()
            .is_some_and(|(visible, _)| visible.starts_with(destination))
        {
            Location::Opaque
        } else {
            Location::Absent
        }
    }
}
