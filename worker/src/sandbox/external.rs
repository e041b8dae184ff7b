//! Builds the command lines of bubblewrap and Apptainer. Everything here blocks.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::run::MountStep;

/// Finds one of the programs `names` in PATH, or else beside this program, where a user without root can put it.
pub fn find(names: &[&str]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or(crate::facts::DEFAULT_PATH.into());
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name(""));
    let directories: Vec<_> =
        std::env::split_paths(&path).chain(beside).filter(|dir| dir.is_absolute()).collect();
    names
        .iter()
        .flat_map(|name| directories.iter().map(move |dir| dir.join(name)))
        .find(|path| path.is_file())
}

fn args(text: &str) -> Vec<OsString> {
    text.split(' ').map(OsString::from).collect()
}

/// Returns bubblewrap's arguments. With `changes_user`, the launcher keeps the capabilities to become another of the
/// host's users.
pub fn bwrap(steps: &[MountStep], changes_user: bool) -> Vec<OsString> {
    // In a cgroup namespace, a runtime such as the JVM would not find its memory limit.
    let mut all = args("--unshare-ipc --unshare-pid --unshare-net --unshare-uts");
    all.extend((!changes_user).then(|| "--unshare-user-try".into()));
    let (own_root, steps) = MountStep::split_root(steps);
    all.extend(own_root.into_iter().flat_map(|root| ["--bind".into(), root.into(), "/".into()]));
    all.extend(args("--die-with-parent --as-pid-1 --proc /proc --dev /dev --chdir /"));
    all.extend(own_root.is_none().then(|| args("--dir /run")).into_iter().flatten());
    // Only root has capabilities to drop, and only root may pass this flag to a bwrap that is setuid.
    all.extend(rustix::process::geteuid().is_root().then(|| args("--cap-drop ALL")).into_iter().flatten());
    if changes_user {
        all.extend(args("--cap-add CAP_SETUID --cap-add CAP_SETGID"));
    }
    for step in steps {
        let flag = match step {
            MountStep::ReadOnly(..) => "--ro-bind",
            MountStep::Writable(..) => "--bind",
            MountStep::Symlink(..) => "--symlink",
            MountStep::Device(_) => "--dev-bind",
        };
        let (source, destination) = step.paths();
        // Only their owner may enter the directories that bwrap makes by itself.
        let parents: Vec<_> = destination.ancestors().skip(1).filter(|_| changes_user).collect();
        all.extend(parents.into_iter().rev().skip(1).flat_map(|parent| ["--dir".into(), parent.into()]));
        all.extend([flag.into(), source.into(), destination.into()]);
    }
    all.extend(args(if own_root.is_some() { "--" } else { "--remount-ro / --" }));
    all
}

/// Returns Apptainer's arguments. Apptainer needs a root that has the mount points already, which this makes in
/// `skeleton`.
pub fn apptainer(steps: &[MountStep], skeleton: &Path) -> io::Result<Vec<OsString>> {
    let mut all = args(
        "--silent exec --containall --no-init --no-eval --no-privs --net --network none --pwd / \
         --no-mount bind-paths,cwd,home,hostfs,sys,tmp",
    );
    let within =
        |root: &Path, destination: &Path| root.join(destination.strip_prefix("/").unwrap_or(destination));
    ["dev", "proc", "run"].iter().try_for_each(|dir| fs::create_dir_all(skeleton.join(dir)))?;
    for (index, step) in steps.iter().enumerate() {
        // A destination within an earlier mount lies in that mount's source.
        let point = |destination: &Path| {
            let mounted = steps[..index].iter().rev().find_map(|earlier| match earlier {
                MountStep::ReadOnly(source, ancestor) | MountStep::Writable(source, ancestor) => Some(
                    source
                        .components()
                        .chain(destination.strip_prefix(ancestor).ok()?.components())
                        .collect(),
                ),
                _ => None,
            });
            mounted.unwrap_or_else(|| within(skeleton, destination))
        };
        let (source, destination, mode) = match step {
            MountStep::ReadOnly(source, destination) => (source, destination, ",ro"),
            MountStep::Writable(source, destination) => (source, destination, ""),
            MountStep::Device(node) => (node, node, ""),
            MountStep::Symlink(target, destination) => {
                fs::create_dir_all(point(destination).with_file_name(""))?;
                symlink(target, point(destination))?;
                continue;
            }
        };
        let point = point(destination);
        if !point.exists() {
            fs::create_dir_all(point.with_file_name(""))?;
            // An overlay may have yet to be mounted.
            let is_dir = matches!(step, MountStep::Writable(..)) || source.is_dir();
            if is_dir { fs::create_dir(point) } else { File::create(point).map(drop) }?;
        }
        // A mount is one line of CSV.
        let field = |name, path: &Path| format!("\"{name}={}\"", path.to_string_lossy().replace('"', "\"\""));
        all.extend([
            "--mount".into(),
            format!("type=bind,{},{}{mode}", field("source", source), field("destination", destination))
                .into(),
        ]);
    }
    all.push(skeleton.into());
    Ok(all)
}

/// Returns all the variables that Apptainer gets. Apptainer keeps its own files in `home`.
pub fn apptainer_environment(program: &Path, home: &Path) -> Vec<(OsString, OsString)> {
    let mut path = program.with_file_name("").into_os_string();
    path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
    let own = ["HOME", "APPTAINER_CONFIGDIR", "APPTAINER_CACHEDIR", "APPTAINER_TMPDIR"]
        .map(|name| (name.into(), home.into()));
    own.into_iter().chain([("PATH".into(), path)]).collect()
}

/// Turns an image file into the directory `root`, once, so that no action needs FUSE or waits for it.
pub fn unpack(apptainer: &Path, image: &Path, root: &Path, home: &Path) -> Result<(), String> {
    let mut command = Command::new(apptainer);
    command.args(["--silent", "build", "--fix-perms", "--sandbox"].map(OsStr::new)).arg(root).arg(image);
    let output =
        command.env_clear().envs(apptainer_environment(apptainer, home)).stdin(Stdio::null()).output();
    let output = output.map_err(|error| error.to_string())?;
    if output.status.success() {
        Ok(())
    } else {
        Err(format!("{:.600}", String::from_utf8_lossy(&output.stderr).trim()))
    }
}
