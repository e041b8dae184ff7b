//! How the paths that an action gives correspond to the files of its host. All of it blocks.

use std::{
    collections::BTreeSet,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Mount, Sandbox, View,
    view::{PRIVATE_DIRS, is_too_wide},
};
use crate::{
    facts::{Software, is_system},
    run::{Areas, Tracing},
};

pub struct Layout {
    sandbox: Option<Arc<Sandbox>>,
    /// The worker's and the server's own files.
    own: Vec<PathBuf>,
    areas: Areas,
    /// The trees of the host that hold all the software that an action is given.
    pub software: Vec<PathBuf>,
}

/// What is at a path whose parent has no link in it.
pub enum Location {
    Absent,
    /// Something is there, but nothing of the host can be read from it, as with a directory that the sandbox makes.
    Opaque,
    /// The sandbox makes a link there, with this target.
    Link(PathBuf),
    /// It is whatever is at this path on the host.
    Host(PathBuf),
}

impl Layout {
    /// `software.shown` must include the exposed paths. `own` lists the worker's and the server's files.
    pub fn new(
        sandbox: Option<Arc<Sandbox>>,
        software: &Software,
        image: Option<&Path>,
        own: &[PathBuf],
    ) -> Self {
        let own: Vec<_> = own.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let mut areas = Areas::default();
        let home = sandbox
            .as_ref()
            .filter(|sandbox| sandbox.kind.has_mounts())
            .and_then(|sandbox| sandbox.home.clone());
        PRIVATE_DIRS.into_iter().map(PathBuf::from).chain(home).for_each(|dir| areas.add_own(dir));
        let shown = View::new(image, &software.shown).unwrap_or_default().0;
        let places = shown.keys().filter(|place| !place.starts_with("/sys"));
        places.for_each(|place| areas.add_hosts(place.clone()));
        if sandbox.as_ref().is_none_or(|sandbox| !sandbox.kind.has_mounts()) {
            // What one action leaves there, the next can read.
            areas.add_hosts("/dev/shm".into());
        }
        for path in &own {
            areas.add_own(path.clone());
        }

        let system =
            shown.keys().filter(|place| image.is_none() && is_system(place) && !place.starts_with("/sys"));
        // A store is shown whole, but its other packages go unused.
        let given = software.shown.iter().filter(|path| !software.stores.contains(*path));
        let given = given.filter_map(|path| path.canonicalize().ok());
        let given = given.filter(|real| (image.is_some() || !is_system(real)) && !is_too_wide(real));
        let all: BTreeSet<_> = system.cloned().chain(given).chain(image.map(PathBuf::from)).collect();
        let software = all.iter().filter(|path| !path.ancestors().skip(1).any(|above| all.contains(above)));
        Self { sandbox, own, areas, software: software.cloned().collect() }
    }

    pub fn tracing(&self, has_links: bool) -> Tracing {
        let launcher =
            self.sandbox.as_ref().and_then(|sandbox| sandbox.kit.launcher.first()).map(PathBuf::from);
        Tracing { areas: self.areas.clone(), has_links, launcher }
    }

    /// Lists the host's paths that no result depends on.
    pub fn secrets(&self) -> Vec<PathBuf> {
        [self.own.clone(), self.sandbox.as_ref().map(|sandbox| sandbox.secrets()).unwrap_or_default()]
            .concat()
    }

    /// Lists the places at which those would appear to an action.
    pub fn hidden(&self) -> Vec<PathBuf> {
        match &self.sandbox {
            Some(sandbox) => sandbox.view.places_of(&sandbox.secrets()).into_keys().collect(),
            None => self.own.clone(),
        }
    }

    /// Says whether actions lack the permission `bit`, which is 4 to read or 1 to enter, where the worker has it.
    pub fn is_closed(&self, found: &Metadata, bit: u32) -> bool {
        self.sandbox.as_ref().and_then(|sandbox| sandbox.user).is_some_and(|user| {
            let class = if found.uid() == user.uid {
                6
            } else if found.gid() == user.gid {
                3
            } else {
                0
            };
            (found.mode() >> class) & bit == 0
        })
    }

    pub fn locate(&self, place: &Path) -> Location {
        let Some(sandbox) = &self.sandbox else { return Location::Host(place.into()) };
        let view = &sandbox.view;
        if let Some(Mount::Symlink(target)) = view.0.get(place).filter(|_| sandbox.kind.has_mounts()) {
            Location::Link(target.clone())
        } else if let Some(source) = view.source_of(place) {
            Location::Host(source)
        } else if !sandbox.kind.has_mounts() {
            // Landlock lets an action pass through any directory and link, and see that a file is there.
            let is_closed =
                !place.starts_with("/dev/shm") && place.symlink_metadata().is_ok_and(|found| found.is_file());
            if is_closed { Location::Opaque } else { Location::Host(place.into()) }
        } else if view.0.range(place.to_owned()..).next().is_some_and(|(shown, _)| shown.starts_with(place)) {
            Location::Opaque
        } else {
            Location::Absent
        }
    }
}
