//! Reads and creates memory cgroups of either version: the worker's own, and the ones that it makes beneath that.
//!
//! The worker makes `headroom-ID/actions`, which has the limit, and beneath that a group for each slot.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use headroom_proto::ByteSize;

use super::controller::Usage;
use crate::sys::{processes, processes::field};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

#[derive(Debug, Clone)]
pub struct Cgroup {
    pub version: Version,
    pub path: PathBuf,
}

impl Cgroup {
    /// Lists this process's memory cgroup, and then its ancestors.
    pub fn own_and_ancestors() -> Vec<Self> {
        let read = |file| fs::read_to_string(file).unwrap_or_default();
        let Some((version, mount, path)) = locate(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
        else {
            return Vec::new();
        };
        let within = path.ancestors().take_while(|path| path.starts_with(&mount));
        within.map(|path| Self { version, path: path.into() }).collect()
    }

    pub fn limit(&self) -> Option<ByteSize> {
        let files: &[_] = match self.version {
            Version::V1 => &["memory.limit_in_bytes"],
            Version::V2 => &["memory.max", "memory.high"],
        };
        // With no limit, version 1 gives a huge number and version 2 a word.
        files
            .iter()
            .filter_map(|file| self.read(file)?.trim().parse().ok())
            .filter(|limit| *limit < 1 << 60)
            .min()
            .map(ByteSize)
    }

    /// Returns the anonymous, shared and swapped memory in this group and beneath it.
    pub fn usage(&self) -> Option<Usage> {
        let stat = self.read("memory.stat")?;
        let prefix = if self.version == Version::V1 { "total_" } else { "" };
        let size = |name: &str| field(&stat, &format!("{prefix}{name}")).map(ByteSize);
        let (anonymous, swapped) = match self.version {
            Version::V1 => (size("rss")?, size("swap")),
            Version::V2 => {
                let swapped = self.read("memory.swap.current").and_then(|bytes| bytes.trim().parse().ok());
                // A page that has been read back from swap is in both counts.
                let cached = size("swapcached").unwrap_or_default();
                (size("anon")?, swapped.map(|bytes| ByteSize(bytes) - cached))
            }
        };
        let mapped = anonymous + size("shmem").unwrap_or_default();
        let listed: ByteSize = ["active_anon", "inactive_anon"].into_iter().filter_map(size).sum();
        // Pages that were given back with MADV_FREE are still mapped, but have moved to the page cache's lists.
        let resident = mapped.min(listed + size("unevictable").unwrap_or_default());
        let swapped = if let Some(swapped) = swapped {
            // A page on its way to swap is in neither count, but is still on the lists.
            swapped + (listed - mapped)
        } else {
            // Many kernels are booted without swap accounting.
            let statuses = self.members().into_iter().filter_map(|pid| processes::read(pid, "status"));
            statuses.filter_map(|status| field(&status, "VmSwap:")).map(ByteSize::kib).sum()
        };
        Some(Usage { resident, swapped })
    }

    /// Returns the file that holds this group's limit.
    pub fn limit_file(&self) -> PathBuf {
        self.path.join(if self.version == Version::V1 { "memory.limit_in_bytes" } else { "memory.max" })
    }

    /// Sets the limit to `limit`, raised by the size of the files that finished actions left on tmpfs. Those files are
    /// still charged to this group, but they count through the budget, as another program's memory does.
    fn set_limit(&self, limit: ByteSize) -> io::Result<()> {
        let shared = if self.version == Version::V1 { "total_shmem" } else { "shmem" };
        let left = self.read("memory.stat").and_then(|stat| field(&stat, shared)).unwrap_or(0);
        self.write(self.limit_file(), &(limit + ByteSize(left)).0.to_string())
    }

    /// Has the kernel reclaim `amount` from this group, or all that it can. Version 2 can do so from Linux 5.19.
    pub fn reclaim(&self, amount: ByteSize) -> io::Result<()> {
        match self.version {
            Version::V1 => self.write("memory.force_empty", "0"),
            Version::V2 => self.write("memory.reclaim", &amount.0.to_string()),
        }
    }

    /// Returns how many of this group's processes the OOM killer has killed. Kernels before 4.13 do not count that.
    pub fn oom_kills(&self) -> Option<u64> {
        field(
            &self.read(if self.version == Version::V1 { "memory.oom_control" } else { "memory.events" })?,
            "oom_kill",
        )
    }

    pub fn members(&self) -> Vec<u32> {
        processes::parse_pids(&self.read("cgroup.procs").unwrap_or_default())
    }

    pub fn add_process(&self, pid: u32) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        self.write("cgroup.procs", &pid.to_string())
    }

    fn child(&self, name: &str) -> Self {
        Self { version: self.version, path: self.path.join(name) }
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path.join(file)).ok()
    }

    fn write(&self, file: impl AsRef<Path>, text: &str) -> io::Result<()> {
        let path = self.path.join(file);
        fs::write(&path, text)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }
}

/// The groups that a worker has made. Dropping this removes them.
pub struct CgroupTree {
    own: Cgroup,
    top: Cgroup,
    /// This says whether the worker left its own group, so that the memory controller could be enabled beneath it.
    has_moved_worker: bool,
    limit: ByteSize,
}

impl CgroupTree {
    /// Creates the groups beneath `own`. The kernel enforces `limit` on all actions together, in case the governor is
    /// too slow.
    pub fn create(own: Cgroup, limit: ByteSize) -> io::Result<Self> {
        let top = own.child(&format!("headroom-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]));
        fs::create_dir(&top.path).map_err(|error| {
            io::Error::other(format!("cannot create a group in {}: {error}", own.path.display()))
        })?;
        let mut tree = Self { own, top, has_moved_worker: false, limit };
        let actions = tree.top.child("actions");
        if tree.own.version == Version::V1 {
            // Newer kernels always use the hierarchy, and refuse the write.
            _ = tree.top.write("memory.use_hierarchy", "1");
            fs::create_dir(&actions.path)?;
        } else {
            tree.enable_memory_controller()?;
            fs::create_dir(&actions.path)?;
            actions.write("cgroup.subtree_control", "+memory")?;
        }
        actions.set_limit(limit).map(|()| tree)
    }

    /// Sets the limit of all actions, and that of `slot`, which no action may be running in. The slot's limit adds
    /// nothing, but a runtime that sizes itself may look no further than its own group.
    pub fn update_limits(&self, slot: usize) -> io::Result<()> {
        let group = self.slot(slot);
        fs::create_dir_all(&group.path)?;
        self.top.child("actions").set_limit(self.limit).and_then(|()| group.set_limit(self.limit))
    }

    /// Enables the memory controller beneath the worker's group. In version 2 a group has processes, or controllers for
    /// its children, but not both, so the worker may have to move into a child.
    fn enable_memory_controller(&mut self) -> io::Result<()> {
        let lists_memory = |file| {
            self.own.read(file).is_some_and(|list| list.split_whitespace().any(|name| name == "memory"))
        };
        if !lists_memory("cgroup.controllers") {
            return Err(io::Error::other(format!("{} has no memory controller", self.own.path.display())));
        }
        if !lists_memory("cgroup.subtree_control") {
            if self.own.members() != [std::process::id()] {
                return Err(io::Error::other(format!(
                    "{} holds other processes too",
                    self.own.path.display()
                )));
            }
            self.top.child("worker").add_process(std::process::id())?;
            self.has_moved_worker = true;
            self.own.write("cgroup.subtree_control", "+memory")?;
        }
        self.top.write("cgroup.subtree_control", "+memory")
    }

    pub fn version(&self) -> Version {
        self.own.version
    }

    pub fn top(&self) -> &Path {
        &self.top.path
    }

    pub fn slot(&self, number: usize) -> Cgroup {
        self.top.child("actions").child(&format!("slot-{number}"))
    }
}

impl Drop for CgroupTree {
    fn drop(&mut self) {
        remove_groups(&self.top.path.join("actions"));
        if self.has_moved_worker {
            _ = self.top.write("cgroup.subtree_control", "-memory");
            _ = self.own.write("cgroup.subtree_control", "-memory");
            _ = self.own.add_process(std::process::id());
        }
        remove_groups(&self.top.path);
        if self.top.path.exists() {
            tracing::warn!("cannot remove the cgroup {}", self.top.path.display());
        }
    }
}

/// Moves the calling helper out of its slot's group, and removes that group. If the worker has died, the last helper to
/// leave removes the other groups.
pub fn leave(slot: &Path) {
    let [_, actions, top, own] = slot.ancestors().take(4).collect::<Vec<_>>()[..] else { return };
    let enter = |group: &Path, pid: u32| fs::write(group.join("cgroup.procs"), pid.to_string());
    // This group exists only if the worker had to leave its own, which then takes no processes.
    let worker_group = top.join("worker");
    _ = enter(&worker_group, std::process::id()).or_else(|_| enter(own, std::process::id()));
    remove_groups(slot);
    // A living worker keeps its end of standard output open, and may yet start another helper.
    let stdout = io::stdout();
    let mut pipe = [rustix::event::PollFd::new(&stdout, rustix::event::PollFlags::ERR)];
    let timeout = rustix::event::Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    if rustix::event::poll(&mut pipe, Some(&timeout)).is_ok_and(|ready| ready > 0)
        && fs::remove_dir(actions).is_ok()
    {
        if let Ok(members) = fs::read_to_string(worker_group.join("cgroup.procs")) {
            for group in [top, own] {
                _ = fs::write(group.join("cgroup.subtree_control"), "-memory");
            }
            for pid in processes::parse_pids(&members) {
                _ = enter(own, pid);
            }
        }
        remove_groups(top);
    }
}

/// Lists the processes of actions in the tree at `top`.
pub fn action_members(top: &Path) -> Vec<u32> {
    let slots = fs::read_dir(top.join("actions")).into_iter().flatten().flatten();
    slots
        .filter_map(|slot| fs::read_to_string(slot.path().join("cgroup.procs")).ok())
        .flat_map(|list| processes::parse_pids(&list))
        .collect()
}

/// Removes the group at `path` and those beneath it. The kernel refuses to remove a group that has processes.
pub fn remove_groups(path: &Path) {
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_groups(&entry.path());
        }
    }
    _ = fs::remove_dir(path);
}

/// Finds the version, mount point and directory of the memory cgroup in the text of /proc/self/{cgroup,mountinfo}.
fn locate(cgroups: &str, mounts: &str) -> Option<(Version, PathBuf, PathBuf)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let memberships = || cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (version, group) = (memberships()
        .find(|(controllers, _)| has_memory(controllers))
        .map(|(_, group)| (Version::V1, group)))
    .or_else(|| {
        memberships().find(|(controllers, _)| controllers.is_empty()).map(|(_, group)| (Version::V2, group))
    })?;
    mounts.lines().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let (mount, file_system): (Vec<_>, Vec<_>) =
            (mount.split(' ').collect(), file_system.split(' ').collect());
        let is_match = match (version, file_system.as_slice()) {
            (Version::V1, ["cgroup", _, options, ..]) => has_memory(options),
            (Version::V2, ["cgroup2", ..]) => true,
            _ => false,
        };
        // A container may have only its own part of the hierarchy mounted.
        let below = Path::new(group)
            .strip_prefix(mount.get(3)?)
            .ok()
            .filter(|below| is_match && !below.starts_with(".."))?;
        let point = PathBuf::from(mount.get(4)?.replace("\\040", " "));
        Some((version, point.clone(), point.join(below)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_memory_cgroup() {
        let check = |cgroups, mounts, expected: Option<(Version, &str)>| {
            let found = locate(cgroups, mounts).map(|(version, _, path)| (version, path));
            assert_eq!(found, expected.map(|(version, path)| (version, PathBuf::from(path))));
        };
        let unified = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        let hybrid = "31 23 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                      32 23 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      33 23 0:28 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
        let container = "33 23 0:28 /docker/ab /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        check(
            "0::/user.slice/a:b.scope",
            unified,
            Some((Version::V2, "/sys/fs/cgroup/user.slice/a:b.scope")),
        );
        check(
            "5:cpu:/\n4:memory:/slurm/job_7\n0::/",
            hybrid,
            Some((Version::V1, "/sys/fs/cgroup/memory/slurm/job_7")),
        );
        check("4:memory:/docker/ab", container, Some((Version::V1, "/sys/fs/cgroup/memory")));
        check("0::/../elsewhere", unified, None);
        check("4:memory:/", unified, None);
    }
}
