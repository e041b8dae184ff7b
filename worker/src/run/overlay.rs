//! Mounts overlays on input roots, so that nothing an action writes reaches the cache that they link to.
//!
//! The helper mounts them in namespaces of its own. The worker reaches them through /proc.

use std::{env, fs, io, os::unix::fs::symlink, path::Path};

use rustix::mount::{self, MountFlags, UnmountFlags};

use super::protocol::OVERLAY_DIR;
use crate::sys::{user, user::ActionUser};

pub fn mount(lower: &Path, dir: &Path, user: Option<ActionUser>) -> io::Result<()> {
    // Relative names need no escaping.
    env::set_current_dir(dir)?;
    symlink(lower, "lower")?;
    // The overlay's top directory takes its owner from this one.
    user::create_dir_for(Path::new("upper"), user)?;
    ["work", OVERLAY_DIR].into_iter().try_for_each(fs::create_dir)?;
    // The overlay is volatile, since otherwise each unmount syncs the whole disk.
    let options = c"lowerdir=lower,upperdir=upper,workdir=work,userxattr,volatile";
    let mounted =
        mount::mount("overlay", OVERLAY_DIR, "overlay", MountFlags::NOSUID | MountFlags::NODEV, options);
    env::set_current_dir("/")?;
    Ok(mounted?)
}

pub fn unmount(dir: &Path) -> io::Result<()> {
    Ok(mount::unmount(dir.join(OVERLAY_DIR), UnmountFlags::DETACH)?)
}
