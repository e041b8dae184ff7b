//! Overlays on input roots, so that nothing an action writes reaches the cache that they link to.
//!
//! The helper mounts them, in namespaces of its own. The worker looks in through /proc.

use std::{env, fs, io, os::unix::fs::symlink, path::Path};

use rustix::{
    mount::{self, MountFlags, UnmountFlags},
    process::{getegid, geteuid},
    thread::{UnshareFlags, unshare_unsafe},
};

use super::OVERLAY;

/// The process must have one thread.
pub fn isolate() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: only unsharing the table of descriptors is unsafe, and that is not asked for.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

pub fn mount(lower: &Path, dir: &Path) -> io::Result<()> {
    // Relative names need no escaping.
    env::set_current_dir(dir)?;
    symlink(lower, "lower")?;
    ["upper", "work", OVERLAY].into_iter().try_for_each(fs::create_dir)?;
    // Unless it is volatile, each unmount syncs the whole disk.
    let options = c"lowerdir=lower,upperdir=upper,workdir=work,userxattr,volatile";
    let mounted =
        mount::mount("overlay", OVERLAY, "overlay", MountFlags::NOSUID | MountFlags::NODEV, options);
    env::set_current_dir("/")?;
    Ok(mounted?)
}

pub fn unmount(dir: &Path) -> io::Result<()> {
    Ok(mount::unmount(dir.join(OVERLAY), UnmountFlags::DETACH)?)
}
