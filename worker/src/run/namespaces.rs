//! Implements the built-in sandbox of Linux's namespaces.
//!
//! A slot's helper has its own user and network namespaces. Each action gets mount, PID and IPC namespaces within
//! those.

use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{fs::symlink, net::UnixDatagram},
    },
    path::{Path, PathBuf},
};

use headroom_proto::platform::Version;
use rustix::{
    fs::StatVfsMountFlags,
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive, mount_remount, unmount},
    path::Arg,
    process::{Resource, Rlimit, chdir, getrlimit, pivot_root, setrlimit},
    thread::{UnshareFlags, unshare_unsafe},
};

use super::{
    protocol::MountStep,
    seccomp::{Action, Condition, Rule},
};

/// The devices that every action may use.
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
    ("pts/ptmx", "/dev/ptmx"),
];
/// The paths through which root can change the host, even with no capability.
const ROOT_WRITABLE_PROC_PATHS: [&CStr; 4] = [c"proc/sys", c"proc/sysrq-trigger", c"proc/irq", c"proc/bus"];
const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The seccomp rules that forbid adding keys. A keyring belongs to the slot's user namespace, so a key would pass from
/// one action to the next.
pub const RULES: [Rule; 2] = [
    Rule(libc::SYS_add_key, Condition::Always, Action::Fail(libc::ENOSYS)),
    Rule(libc::SYS_request_key, Condition::Always, Action::Fail(libc::ENOSYS)),
];

fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and no caller asks for that.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

/// Moves the helper into user and mount namespaces of its own. The worker then maps its ids. The process must have
/// one thread.
pub fn isolate_helper() -> io::Result<()> {
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)
        .map_err(|error| io::Error::other(format!("cannot create a user namespace: {error}")))
}

/// Leaves the helper and its commands with a loopback interface, and no other.
pub fn unshare_network() -> io::Result<()> {
    unshare(UnshareFlags::NEWNET)
        .map_err(|error| io::Error::other(format!("cannot create a network namespace: {error}")))?;
    // SAFETY: ifreq holds only integers and pointers, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (byte, letter) in request.ifr_name.iter_mut().zip(*b"lo") {
        *byte = libc::c_char::from_ne_bytes([letter]);
    }
    request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
    let socket = UnixDatagram::unbound()?;
    // SAFETY: this request only reads the ifreq, which outlives the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // A closed connection would keep its port from the slot's next action. This setting is the new namespace's own.
    _ = fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0");
    Ok(())
}

/// Has the kernel refuse more than `limit` processes and threads in this user namespace. Before Linux 5.14 it would
/// count all of the user's, so this does nothing there.
pub fn limit_processes(limit: u64) -> io::Result<()> {
    let kernel = Version::leading(&rustix::system::uname().release().to_string_lossy());
    if kernel.is_none_or(|kernel| kernel.compare_to(&[5, 14]).is_lt()) {
        return Ok(());
    }
    let limit = Some(limit.min(getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?)
}

/// Moves the calling thread into an action's namespaces, and builds the action's file system on the empty directory
/// `root`, which becomes the thread's working directory. The thread's next child has PID 1.
pub fn build_root(root: &Path, steps: &[MountStep]) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC)?;
    let (own_root, steps) = MountStep::split_root(steps);
    if let Some(own_root) = own_root {
        mount_bind(own_root, root)?;
        chdir(root)?;
        mount("tmpfs", "dev", "tmpfs", NOSUID_NODEV, c"mode=755")?;
    } else {
        mount("tmpfs", root, "tmpfs", NOSUID_NODEV, c"mode=755")?;
        chdir(root)?;
        ["dev", "proc", "run"].into_iter().try_for_each(fs::create_dir)?;
    }
    ["dev/pts", "dev/shm"].into_iter().try_for_each(fs::create_dir)?;
    mount("tmpfs", "dev/shm", "tmpfs", NOSUID_NODEV, c"mode=1777")?;
    mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=666,mode=620")?;
    let devices =
        DEVICES.iter().map(Path::new).filter(|node| node.exists()).map(|node| MountStep::Device(node.into()));
    let links =
        DEVICE_LINKS.map(|(target, destination)| MountStep::Symlink(target.into(), destination.into()));
    for step in devices.chain(links).collect::<Vec<_>>().iter().chain(steps) {
        let (source, destination) = step.paths();
        apply_step(step).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot show {} at {}: {error}", source.display(), destination.display()),
            )
        })?;
    }
    // An input root stays writable, and only the /dev that was mounted on it becomes read-only.
    Ok(mount_remount(
        if own_root.is_some() { "dev" } else { "." },
        MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV,
        "",
    )?)
}

fn apply_step(step: &MountStep) -> io::Result<()> {
    let (source, destination) = step.paths();
    let point = destination.strip_prefix("/").unwrap_or(destination);
    if fs::symlink_metadata(point).is_err() {
        fs::create_dir_all(point.parent().unwrap_or(point))?;
        match step {
            MountStep::Symlink(..) => symlink(source, point)?,
            _ if fs::metadata(source)?.is_dir() => fs::create_dir(point)?,
            _ => drop(File::create_new(point)?),
        }
    }
    match step {
        MountStep::Symlink(..) => Ok(()),
        MountStep::Writable(..) | MountStep::Device(_) => Ok(mount_bind_recursive(source, point)?),
        MountStep::ReadOnly(..) => {
            mount_bind_recursive(source, point)?;
            make_read_only(point)
        }
    }
}

/// Makes the mount at `point` read-only, and all those beneath it.
fn make_read_only(point: &Path) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let name = point.as_cow_c_str()?;
    // SAFETY: the kernel only reads the name and the attributes, which outlive the call.
    let returned = unsafe {
        let size = size_of::<libc::mount_attr>();
        let (dir, flags) = (libc::AT_FDCWD, libc::AT_RECURSIVE);
        libc::syscall(libc::SYS_mount_setattr, dir, name.as_ptr(), flags, &raw const attributes, size)
    };
    // `mount_setattr` came with Linux 5.12.
    if returned == 0 { Ok(()) } else { remount_each_read_only(&point.canonicalize()?) }
}

/// Lists the mounts that the calling thread sees.
pub fn mount_points() -> io::Result<Vec<PathBuf>> {
    let table = fs::read(format!("/proc/self/task/{}/mountinfo", rustix::thread::gettid().as_raw_pid()))?;
    let table = String::from_utf8_lossy(&table);
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let unescape =
        |field: &str| escapes.iter().fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain));
    Ok(table.lines().filter_map(|line| Some(PathBuf::from(unescape(line.split(' ').nth(4)?)))).collect())
}

fn remount_each_read_only(top: &Path) -> io::Result<()> {
    for point in mount_points()?.into_iter().filter(|point| point.starts_with(top)) {
        // A mount that this user cannot reach is out of the action's reach too.
        let Ok(present) = rustix::fs::statvfs(&point) else { continue };
        // A user namespace may not clear these flags, so they are given again.
        let kept =
            [(StatVfsMountFlags::NODEV, MountFlags::NODEV), (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC)];
        let kept = kept.into_iter().filter(|(flag, _)| present.f_flag.contains(*flag)).map(|(_, flag)| flag);
        let wanted = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
        match mount_remount(&point, wanted | kept.collect(), "") {
            // Another mount hides this one.
            Err(rustix::io::Errno::INVAL) if point != top => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Makes the directory that [`build_root`] filled the root of the action's first process. This runs between fork and
/// exec, so it must not allocate.
pub fn switch_root(stays_root: bool) -> io::Result<()> {
    // Only a process within the PID namespace can mount its /proc, and only while the host's /proc is visible.
    mount(c"proc", c"proc", c"proc", NOSUID_NODEV | MountFlags::NOEXEC, None)?;
    for path in ROOT_WRITABLE_PROC_PATHS.into_iter().filter(|_| stays_root) {
        match mount_bind(path, path) {
            Err(rustix::io::Errno::NOENT) => continue,
            bound => bound?,
        }
        mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV | MountFlags::NOEXEC, c"")?;
    }
    pivot_root(c".", c".")?;
    unmount(c".", UnmountFlags::DETACH)?;
    Ok(chdir(c"/")?)
}
