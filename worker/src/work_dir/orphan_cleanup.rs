//! Kills the processes that an earlier worker left running in this work directory. Helpers do that themselves if they
//! outlive their worker, so this is for when they were killed with it. Everything here blocks.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use crate::{memory, sys::processes};

const CGROUP_FILE: &str = "cgroup";

/// Records where this worker's cgroups are, for the next worker in `work_dir`.
pub fn record_cgroup(work_dir: &Path, top: &Path) -> io::Result<()> {
    fs::write(work_dir.join(CGROUP_FILE), top.as_os_str().as_bytes())
}

/// Kills the processes of an earlier worker's actions, and removes its cgroups. The caller must hold the lock of
/// `work_dir`.
pub fn kill_orphans(work_dir: &Path) {
    if !work_dir.exists() {
        return;
    }
    let top = fs::read(work_dir.join(CGROUP_FILE)).ok().map(|path| PathBuf::from(OsString::from_vec(path)));
    let top = top.filter(|top| top.file_name().is_some_and(|name| name.as_bytes().starts_with(b"headroom-")));
    for round in 0..200 {
        let mut orphans: Vec<_> = top.iter().flat_map(|top| memory::action_members(top)).collect();
        let started_here =
            processes::all().filter(|(pid, stat)| !stat.is_zombie && was_started_in(work_dir, *pid));
        orphans.extend(started_here.flat_map(|(pid, _)| [vec![pid], processes::descendants(pid)].concat()));
        orphans.retain(|pid| *pid != std::process::id());
        if !processes::kill(&orphans) {
            break;
        }
        if round == 0 {
            tracing::warn!("ending processes that the last worker in {} left running", work_dir.display());
        }
        thread::sleep(Duration::from_millis(10));
    }
    top.inspect(|top| memory::remove_groups(top));
}

/// Returns true if an action in `work_dir` started `pid`. Only an action's processes write to a slot's log, or have a
/// slot's TMPDIR.
fn was_started_in(work_dir: &Path, pid: u32) -> bool {
    let slots = work_dir.join("slot-");
    let is_in_slot = |path: &[u8]| path.starts_with(slots.as_os_str().as_bytes());
    let writes_log = |fd| {
        fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|log| is_in_slot(log.as_os_str().as_bytes()))
    };
    writes_log(1)
        || writes_log(2)
        || fs::read(format!("/proc/{pid}/environ")).is_ok_and(|all| {
            all.split(|byte| *byte == 0).filter_map(|entry| entry.strip_prefix(b"TMPDIR=")).any(is_in_slot)
        })
}
