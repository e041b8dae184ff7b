//! Isolating actions from the host and from each other: with namespaces or Landlock, which are built in, or with
//! bubblewrap or Apptainer.

mod account;
mod apparmor;
mod config;
mod external;
mod landlock_rules;
mod layout;
mod runtime_bundle;
mod self_test;
mod setup;
mod view;

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use config::Kind;
pub use config::{Choice, SandboxConfig};
pub use layout::{Layout, Location};
pub use setup::{Setup, set_up};
pub use view::check_exposed;
use view::{Mount, View};

use crate::{
    facts::PrivateEntries,
    run::{Confinement, DEVICES, Isolation, Permission, Step, Wrapper, spawn_error},
    sys::{user, user::ActionUser},
};

/// Where an action finds its input root, except under Landlock. It is the same on every worker, so outputs that hold it are too.
pub const ROOT: &str = "/headroom/root";

pub struct Sandbox {
    pub kind: Kind,
    /// Input roots get an overlay. Otherwise they hold copies.
    pub has_overlay: bool,
    /// Actions run as this user, and not as the worker's.
    pub user: Option<ActionUser>,
    /// The path of bubblewrap or Apptainer. It is empty for the built-in kinds.
    program: PathBuf,
    /// Holds the kit, and the empty file and directory that stand in for secrets.
    dir: PathBuf,
    kit: runtime_bundle::Kit,
    view: View,
    /// Where each action gets an empty home directory, if anywhere.
    home: Option<PathBuf>,
    /// Copies of /etc/passwd and the like that name the user and the host, each with its place.
    account_files: Vec<(PathBuf, PathBuf)>,
    secrets: Vec<PathBuf>,
    private: PrivateEntries,
    /// Those that every action gets.
    devices: Vec<PathBuf>,
}

impl Sandbox {
    /// Says which namespaces a helper must enter to run actions in this sandbox.
    pub fn isolation(&self) -> Isolation {
        let is_built_in = self.kind == Kind::Namespaces;
        Isolation {
            mounts: is_built_in || self.has_overlay,
            network: is_built_in,
            all_users: self.user.is_some(),
        }
    }

    /// What runs a command on the input root `root`. The slot's directory must have a `tmp`, and be
    /// otherwise new. This blocks.
    pub fn wrap(&self, root: &Path, slot: &Path, leased: &[PathBuf]) -> io::Result<Wrapper> {
        let devices: Vec<_> =
            self.devices.iter().chain(leased).filter(|node| node.exists()).cloned().collect();
        let steps = || self.steps(root, slot, &devices);
        let (confinement, mut words, environment) = match self.kind {
            Kind::Namespaces => (
                Confinement::Namespaces { root: self.dir.join("root"), steps: steps()? },
                Vec::new(),
                Vec::new(),
            ),
            Kind::Landlock => {
                (Confinement::Landlock(self.grants(root, slot, &devices)), Vec::new(), Vec::new())
            }
            Kind::Bwrap => {
                (Confinement::ByProgram, external::bwrap(&steps()?, self.user.is_some()), Vec::new())
            }
            Kind::Apptainer => (
                Confinement::ByProgram,
                external::apptainer(&steps()?, &slot.join("skeleton"))?,
                external::apptainer_environment(&self.program, slot),
            ),
        };
        words.extend(
            self.kit.launcher.iter().chain(&self.kit.whole).cloned().chain([spawn_error::FLAG.into()]),
        );
        let is_built_in = !matches!(confinement, Confinement::ByProgram);
        let program = if is_built_in { words.remove(0).into() } else { self.program.clone() };
        // A device such as /dev/kfd is open only to its group.
        let groups =
            devices.iter().filter_map(|node| Some(node.metadata().ok()?.gid())).filter(|gid| *gid != 0);
        let user = self.user.map(|user| (user, groups.collect()));
        Ok(Wrapper { confinement, program, arguments: words, environment, user })
    }

    /// Lists the host's files that no action may see. This blocks.
    fn secrets(&self) -> Vec<PathBuf> {
        [&self.secrets[..], &self.private.list()].concat()
    }

    fn steps(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> io::Result<Vec<Step>> {
        let mut steps = vec![
            Step::Writable(root.into(), ROOT.into()),
            Step::Writable(slot.join("tmp"), "/tmp".into()),
            Step::Writable(slot.join("tmp"), "/var/tmp".into()),
            Step::ReadOnly(self.dir.join("kit"), runtime_bundle::PLACE.into()),
        ];
        // Only root may write in the /dev/shm that bubblewrap makes for root.
        let shared_memory =
            (self.kind == Kind::Bwrap && self.user.is_some()).then(|| PathBuf::from("/dev/shm"));
        for (name, place) in [("home", self.home.clone()), ("shm", shared_memory)] {
            if let Some(place) = place {
                user::create_dir_for(&slot.join(name), self.user)?;
                steps.push(Step::Writable(slot.join(name), place));
            }
        }
        steps.extend(self.view.0.clone().into_iter().map(|(place, mount)| match mount {
            Mount::Bind(source) => Step::ReadOnly(source, place),
            Mount::Symlink(target) => Step::Symlink(target, place),
        }));
        // Apptainer leaves the mounts beneath a read-only one writable, so each is bound again.
        if self.kind == Kind::Apptainer {
            steps.extend(
                self.view.nested_mounts()?.into_iter().map(|(source, place)| Step::ReadOnly(source, place)),
            );
        }
        steps.extend(self.account_files.iter().cloned().map(|(copy, place)| Step::ReadOnly(copy, place)));
        let blank = |is_dir| self.dir.join(if is_dir { "empty" } else { "empty-file" });
        let hidden = self.view.places_of(&self.secrets());
        steps.extend(hidden.into_iter().map(|(place, is_dir)| Step::ReadOnly(blank(is_dir), place)));
        // These hold the memory limit, and Apptainer would leave them writable.
        let cgroups = Path::new("/sys/fs/cgroup");
        if self.kind == Kind::Apptainer && cgroups.exists() {
            steps.push(Step::ReadOnly(blank(true), cgroups.into()));
        }
        steps.extend(devices.iter().cloned().map(Step::Device));
        Ok(steps)
    }

    fn grants(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> Vec<(PathBuf, Permission)> {
        let own = [root.into(), slot.join("tmp"), slot.join("stdout"), slot.join("stderr")];
        let writable = own.into_iter().chain(DEVICES.map(PathBuf::from)).chain(devices.iter().cloned());
        let mut grants: Vec<_> = writable.map(|path| (path, Permission::Write)).collect();
        grants.extend([self.dir.join("kit"), "/proc".into()].map(|path| (path, Permission::Read)));
        let real = self.secrets().into_iter().filter_map(|secret| secret.canonicalize().ok());
        let hidden: BTreeMap<_, _> = real.map(|secret| (secret.clone(), secret.is_dir())).collect();
        for (place, _) in self.view.0.iter().filter(|(_, mount)| matches!(mount, Mount::Bind(_))) {
            landlock_rules::allow(place, Permission::Read, &hidden, &mut grants);
        }
        // Python's multiprocessing needs this directory. It gives its files names that no other action can guess.
        landlock_rules::allow(Path::new("/dev/shm"), Permission::WriteUnlisted, &hidden, &mut grants);
        grants
    }
}
