//! Measures the disk, and how much of the disk and of the host's processes one action takes. Everything here blocks.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use headroom_proto::ByteSize;
use rustix::process::{Resource, getrlimit};

use crate::{
    inputs::INPUT_MTIME,
    sys::{disk::is_out_of_space, processes},
};

/// The most files that one measurement visits.
const MAX_FILES: usize = 1_000_000;
/// The default limit on an action's processes and threads, where the host allows that many. A JAX test on a host with
/// 200 cores has some thousands of threads.
const DEFAULT_MAX_PROCESSES: u64 = 16_384;

/// An amount of disk space, in bytes and inodes.
#[derive(Clone, Copy, Default)]
pub struct DiskSpace {
    pub bytes: ByteSize,
    pub inodes: u64,
}

impl DiskSpace {
    pub fn total(dir: &Path) -> io::Result<Self> {
        let stats = rustix::fs::statvfs(dir)?;
        Ok(Self { bytes: ByteSize(stats.f_blocks.saturating_mul(stats.f_frsize)), inodes: stats.f_files })
    }

    /// Returns the free space of the disk that holds `dir`. A disk that cannot be queried is assumed to have space, and
    /// then fails its actions in other ways.
    pub fn free(dir: &Path) -> Self {
        let (bytes, inodes) =
            headroom_support::dirs::free_space(dir).unwrap_or((ByteSize(u64::MAX), u64::MAX));
        Self { bytes, inodes }
    }

    /// Returns true if this amount has fewer bytes than `other`, or fewer inodes.
    pub fn is_below(self, other: Self) -> bool {
        self.bytes < other.bytes || self.inodes < other.inodes
    }

    /// Measures what an action has written: the files in `dirs` other than inputs, and the deleted files on that disk
    /// that processes beneath `helper` hold open.
    pub fn written(dirs: &[PathBuf], helper: u32) -> Self {
        let (mut pending, mut written) = (dirs.to_vec(), Self::default());
        let mut add = |metadata: &fs::Metadata| {
            written =
                Self { bytes: written.bytes + ByteSize(metadata.blocks() * 512), inodes: written.inodes + 1 };
        };
        for _ in 0..MAX_FILES {
            let Some(path) = pending.pop() else { break };
            let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
            if metadata.is_dir() {
                pending.extend(entries(&path).take(MAX_FILES - pending.len().min(MAX_FILES)));
            }
            if metadata.modified().is_ok_and(|mtime| mtime != SystemTime::UNIX_EPOCH + INPUT_MTIME) {
                add(&metadata);
            }
        }
        let device = dirs.first().and_then(|dir| dir.metadata().ok()).map(|dir| dir.dev());
        let open = processes::descendants(helper)
            .into_iter()
            .flat_map(|pid| entries(Path::new(&format!("/proc/{pid}/fd"))));
        let mut deleted: Vec<_> = open.filter_map(|link| link.metadata().ok()).collect();
        deleted.retain(|metadata| metadata.nlink() == 0 && Some(metadata.dev()) == device);
        deleted.sort_by_key(MetadataExt::ino);
        deleted.dedup_by_key(|metadata| metadata.ino());
        deleted.iter().for_each(add);
        written
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns true if a write to `path` is refused for lack of space. Only a write shows that a quota is used up.
pub fn write_probe_fails(path: &Path, is_on_network: bool) -> bool {
    let write = || {
        let mut file = File::create(path)?;
        file.write_all(&[1; 4096])?;
        // A file server sees the write only when the file is synced.
        if is_on_network { file.sync_data() } else { Ok(()) }
    };
    let outcome = write();
    _ = fs::remove_file(path);
    outcome.is_err_and(|error| is_out_of_space(&error))
}

/// Counts the processes and threads of the whole host.
pub fn host_threads() -> u64 {
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    load.split([' ', '/']).nth(4).and_then(|count| count.parse().ok()).unwrap_or(u64::MAX)
}

pub fn threads_beneath(helper: u32) -> u64 {
    processes::descendants(helper).into_iter().filter_map(processes::stat).map(|stat| stat.threads).sum()
}

/// Returns the default limit on one action's processes and threads: a third of the worker's own limit, up to
/// [`DEFAULT_MAX_PROCESSES`].
pub fn default_max_processes() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_cgroups = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        (controller @ ("" | "pids"), group) => {
            Some(Path::new("/sys/fs/cgroup").join(format!("{controller}{group}").trim_start_matches('/')))
        }
        _ => None,
    });
    let files =
        own_cgroups.flat_map(|group| group.ancestors().map(|dir| dir.join("pids.max")).collect::<Vec<_>>());
    let files = files.chain(["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"].map(PathBuf::from));
    let limits = files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok());
    limits
        .chain(getrlimit(Resource::Nproc).maximum)
        .map(|limit| limit / 3)
        .fold(DEFAULT_MAX_PROCESSES, u64::min)
}
