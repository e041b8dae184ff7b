//! Isolates actions from the host and from each other: with namespaces or Landlock, which are built in, or with
//! bubblewrap or Apptainer.

mod account;
mod apparmor;
mod config;
mod external;
mod image;
mod landlock_rules;
mod layout;
mod placement;
mod runtime_bundle;
mod self_test;
mod setup;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use config::Kind;
pub use config::{Choice, SandboxConfig};
pub use layout::{Layout, Location};
pub use placement::Placement;
pub use setup::{Setup, set_up};
pub use view::check_exposed;
use view::{Mount, View};

use crate::{
    facts::PrivateEntries,
    run::{Confinement, DEVICES, Isolation, MountStep, Permission, Wrapper, mount_points, spawn_error},
    sys::{user, user::ActionUser},
};

/// The path of an action's input root, except under Landlock. It is the same on every worker, so outputs that hold it
/// are too.
pub const ROOT: &str = "/headroom/root";
/// The dynamic loader loads the libraries that this file lists into the launcher too, which may still be root. So
/// neither the file nor those libraries may come from an action.
const PRELOAD_FILE: &str = "/etc/ld.so.preload";

#[derive(Clone)]
pub struct Sandbox {
    pub kind: Kind,
    /// This says whether input roots get an overlay. Otherwise they hold copies.
    pub has_overlay: bool,
    /// The user that actions run as, if that is not the worker's.
    pub user: Option<ActionUser>,
    /// The path of bubblewrap or Apptainer. It is empty for the built-in kinds.
    program: PathBuf,
    /// The directory that holds the runtime bundle, and the empty file and directory that are mounted over secrets.
    dir: PathBuf,
    runtime_bundle: runtime_bundle::RuntimeBundle,
    view: View,
    /// The path at which each action gets an empty home directory, if any.
    home: Option<PathBuf>,
    /// The copies of /etc/passwd and the like that name the user and the host, each with its destination.
    account_files: Vec<(PathBuf, PathBuf)>,
    secrets: Vec<PathBuf>,
    private: PrivateEntries,
    /// The device nodes that every action gets.
    devices: Vec<PathBuf>,
    account: account::Account,
    /// The operator's `--expose` paths, other than devices.
    exposed: Vec<PathBuf>,
}

impl Sandbox {
    /// Returns the namespaces that a helper must enter to run actions in this sandbox.
    pub fn isolation(&self) -> Isolation {
        let is_built_in = self.kind == Kind::Namespaces;
        Isolation {
            mounts: is_built_in || self.has_overlay,
            network: is_built_in,
            all_users: self.user.is_some(),
        }
    }

    /// Returns the first argument of the launcher's command line.
    pub fn launcher(&self) -> Option<PathBuf> {
        self.runtime_bundle.launcher.first().map(PathBuf::from)
    }

    /// Returns the command that prints the facts of the sandbox's file system, as a `Survey`.
    pub fn survey_command(&self) -> Vec<String> {
        let program = self.runtime_bundle.worker_program.iter().map(|arg| arg.to_string_lossy().into_owned());
        program.chain([crate::facts::image::FLAG.into()]).collect()
    }

    /// Builds the wrapper that runs a command on the input root `root`. The slot's directory must have a `tmp`, and be
    /// otherwise new. A sandbox that has mounts applies `last_step` after its own steps. This blocks.
    pub fn wrap(
        &self,
        root: &Path,
        placement: &Placement,
        slot: &Path,
        leased: &[PathBuf],
        last_step: Option<&MountStep>,
    ) -> io::Result<Wrapper> {
        let devices: Vec<_> =
            self.devices.iter().chain(leased).filter(|node| node.exists()).cloned().collect();
        let steps = || match placement {
            Placement::AtRoot => Ok(self.steps_at_root(root, slot, &devices)),
            _ => self.steps(root, slot, &devices).map(|mut steps| {
                steps.extend(last_step.cloned());
                let mounts = placement.mount_steps(root);
                let preloads = self.view.source_of(Path::new(PRELOAD_FILE)).filter(|_| !mounts.is_empty());
                let hide = |_| MountStep::ReadOnly(self.dir.join("empty-file"), PRELOAD_FILE.into());
                steps.extend(preloads.filter(|file| file.exists()).map(hide));
                [steps, mounts].concat()
            }),
        };
        let (confinement, mut args, environment) = match self.kind {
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
        args.extend(
            self.runtime_bundle
                .launcher
                .iter()
                .chain(&self.runtime_bundle.worker_program)
                .cloned()
                .chain([spawn_error::FLAG.into()]),
        );
        let is_built_in = !matches!(confinement, Confinement::ByProgram);
        let program = if is_built_in { args.remove(0).into() } else { self.program.clone() };
        // A device such as /dev/kfd is open only to its group.
        let groups =
            devices.iter().filter_map(|node| Some(node.metadata().ok()?.gid())).filter(|gid| *gid != 0);
        let user = self.user.map(|user| (user, groups.collect()));
        Ok(Wrapper { confinement, program, arguments: args, environment, user })
    }

    /// Lists the host's files that no action may see. This blocks.
    fn secrets(&self) -> Vec<PathBuf> {
        [&self.secrets[..], &self.private.list()].concat()
    }

    /// Lists the steps of a sandbox whose whole file system is the input root.
    fn steps_at_root(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> Vec<MountStep> {
        let steps = [
            MountStep::Writable(root.into(), "/".into()),
            MountStep::Writable(slot.join("tmp"), "/tmp".into()),
            MountStep::ReadOnly(self.dir.join("kit"), runtime_bundle::MOUNT_POINT.into()),
        ];
        steps.into_iter().chain(devices.iter().cloned().map(MountStep::Device)).collect()
    }

    fn steps(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> io::Result<Vec<MountStep>> {
        let mut steps = vec![
            MountStep::Writable(root.into(), ROOT.into()),
            MountStep::Writable(slot.join("tmp"), "/tmp".into()),
            MountStep::Writable(slot.join("tmp"), "/var/tmp".into()),
            MountStep::ReadOnly(self.dir.join("kit"), runtime_bundle::MOUNT_POINT.into()),
        ];
        // Only root may write in the /dev/shm that bubblewrap makes for root.
        let shared_memory =
            (self.kind == Kind::Bwrap && self.user.is_some()).then(|| PathBuf::from("/dev/shm"));
        for (name, destination) in [("home", self.home.clone()), ("shm", shared_memory)] {
            if let Some(destination) = destination {
                user::create_dir_for(&slot.join(name), self.user)?;
                steps.push(MountStep::Writable(slot.join(name), destination));
            }
        }
        steps.extend(self.view.0.clone().into_iter().map(|(destination, mount)| match mount {
            Mount::Bind(source) => MountStep::ReadOnly(source, destination),
            Mount::Symlink(target) => MountStep::Symlink(target, destination),
        }));
        // Apptainer leaves the mounts beneath a read-only one writable, so each is bound again.
        if self.kind == Kind::Apptainer {
            steps.extend(
                self.view
                    .nested_mounts()?
                    .into_iter()
                    .map(|(source, destination)| MountStep::ReadOnly(source, destination)),
            );
        }
        steps.extend(
            self.account_files
                .iter()
                .cloned()
                .map(|(copy, destination)| MountStep::ReadOnly(copy, destination)),
        );
        let placeholder = |is_dir| self.dir.join(if is_dir { "empty" } else { "empty-file" });
        let hidden = self.view.destinations_of(&self.secrets());
        steps.extend(
            hidden
                .into_iter()
                .map(|(destination, is_dir)| MountStep::ReadOnly(placeholder(is_dir), destination)),
        );
        // Runtimes read their memory limit from the cgroups, which Apptainer would leave writable.
        if self.kind == Kind::Apptainer {
            let cgroups = mount_points()?.into_iter().filter(|point| point.starts_with("/sys/fs/cgroup"));
            steps.extend(
                cgroups
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .map(|point| MountStep::ReadOnly(point.clone(), point)),
            );
        }
        steps.extend(devices.iter().cloned().map(MountStep::Device));
        Ok(steps)
    }

    fn grants(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> Vec<(PathBuf, Permission)> {
        let own = [root.into(), slot.join("tmp"), slot.join("stdout"), slot.join("stderr")];
        let writable = own.into_iter().chain(DEVICES.map(PathBuf::from)).chain(devices.iter().cloned());
        let mut grants: Vec<_> = writable.map(|path| (path, Permission::Write)).collect();
        grants.extend([self.dir.join("kit"), "/proc".into()].map(|path| (path, Permission::Read)));
        let real = self.secrets().into_iter().filter_map(|secret| secret.canonicalize().ok());
        let hidden: BTreeMap<_, _> = real.map(|secret| (secret.clone(), secret.is_dir())).collect();
        for (destination, _) in self.view.0.iter().filter(|(_, mount)| matches!(mount, Mount::Bind(_))) {
            landlock_rules::allow(destination, Permission::Read, &hidden, &mut grants);
        }
        // Python's multiprocessing needs this directory. It gives its files names that no other action can guess.
        landlock_rules::allow(Path::new("/dev/shm"), Permission::WriteUnlisted, &hidden, &mut grants);
        grants
    }
}
