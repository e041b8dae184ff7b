//! Bundles this program and its launcher with their loader and libraries, so that they run on any root file system.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use headroom_proto::platform::Elf;

/// The bundle's path in a sandbox that has mounts of its own.
pub const MOUNT_POINT: &str = "/headroom/kit";

/// The command lines that run each program within a sandbox.
#[derive(Clone)]
pub struct RuntimeBundle {
    pub worker_program: Vec<OsString>,
    pub launcher: Vec<OsString>,
}

/// Fills `dir` from what this process has loaded. The sandbox will have it at `destination`. This blocks.
pub fn create(dir: &Path, destination: &Path) -> io::Result<RuntimeBundle> {
    fs::create_dir_all(dir)?;
    fs::write(dir.join("launcher"), crate::run::launcher::PROGRAM)?;
    fs::set_permissions(dir.join("launcher"), Permissions::from_mode(0o555))?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let own_code = create as *const () as usize;
    let (mut loader, mut seen) = (None, BTreeSet::new());
    for line in maps.lines() {
        let [range, modes, _, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else { continue };
        let path = Path::new(path.trim_start());
        if !modes.contains('x') || !path.is_absolute() || !seen.insert(path) {
            continue;
        }
        let mut ends = range.split('-').filter_map(|end| usize::from_str_radix(end, 16).ok());
        let is_own =
            ends.next().zip(ends.next()).is_some_and(|(start, end)| (start..end).contains(&own_code));
        let name = if is_own {
            Some("headroom".into())
        } else {
            File::open(path).ok().and_then(Elf::read).and_then(|elf| elf.soname)
        };
        let Some(name) = name.filter(|name| !name.contains('/')) else { continue };
        // Actions may run as another user, who cannot read a file that only its owner may read.
        let is_public = fs::metadata(path)?.permissions().mode() & 0o005 >= 0o004;
        // A link would move a system library's change time, and running actions would take that for an update.
        let may_link = is_public && (is_own || !crate::facts::is_system(path));
        if !may_link || fs::hard_link(path, dir.join(&name)).is_err() {
            fs::copy(path, dir.join(&name))?;
            fs::set_permissions(dir.join(&name), Permissions::from_mode(0o555))?;
        }
        if name.starts_with("ld-") || name.starts_with("ld64") {
            loader = Some(name);
        }
    }
    let args = |program| {
        let loader_args = loader
            .iter()
            .flat_map(|loader| [destination.join(loader), "--library-path".into(), destination.into()]);
        loader_args.chain([destination.join(program)]).map(OsString::from).collect()
    };
    Ok(RuntimeBundle { worker_program: args("headroom"), launcher: args("launcher") })
}
