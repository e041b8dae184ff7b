//! Lists the shared libraries that the loader would find for an action.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use headroom_proto::{
    limits,
    platform::{Elf, Version, newest},
};

use super::probe::{Probe, text_after};

pub struct Library {
    pub path: PathBuf,
    pub defines: BTreeSet<String>,
}

pub struct Libraries(pub BTreeMap<String, Library>);

impl Libraries {
    pub fn find(probe: &Probe, arch: &str) -> Self {
        let triple = format!("{}-linux-gnu", arch.replace("ppc64le", "powerpc64le"));
        let mut directories = probe.directories("LD_LIBRARY_PATH");
        read_ld_so_conf(probe, Path::new("/etc/ld.so.conf"), 0, &mut directories);
        let system = [
            &format!("/lib/{triple}"),
            &format!("/usr/lib/{triple}"),
            "/lib64",
            "/usr/lib64",
            "/lib",
            "/usr/lib",
        ];
        directories.extend(system.map(PathBuf::from));

        let (mut found, mut seen) = (BTreeMap::new(), BTreeSet::new());
        for dir in directories.iter().filter(|dir| seen.insert(probe.resolve(dir).unwrap_or((*dir).clone())))
        {
            for name in probe.list(dir).into_iter().filter(|name| name.contains(".so")) {
                if found.len() >= limits::MAX_LIBRARIES || found.contains_key(&name) {
                    continue;
                }
                let path = dir.join(&name);
                // The loader skips a library of another architecture, and programs ask for a library by its soname.
                if let Some(elf) = probe.open(&path).and_then(Elf::read)
                    && elf.arch == arch
                    && elf.soname.is_none_or(|soname| soname == name)
                {
                    found.insert(name, Library { path, defines: elf.defines });
                }
            }
        }
        Self(found)
    }

    /// Returns the newest symbol version of a family, such as GLIBCXX, that `library` defines.
    pub fn newest(&self, library: &str, family: &str) -> Option<Version> {
        newest(&self.0.get(library)?.defines, family)
    }

    /// Returns glibc's version. The library's own banner is preferred, since not every release adds a symbol version.
    pub fn glibc(&self, probe: &Probe) -> Option<Version> {
        let contents = probe.text(&self.0.get("libc.so.6")?.path).unwrap_or_default();
        text_after(&contents, " release version ")
            .and_then(Version::leading)
            .or(self.newest("libc.so.6", "GLIBC"))
    }
}

/// Adds the directories that the loader's config `file` and its includes list.
fn read_ld_so_conf(probe: &Probe, file: &Path, depth: u32, directories: &mut Vec<PathBuf>) {
    let text = probe.text(file).filter(|_| depth < 4).unwrap_or_default();
    for line in text.lines().filter_map(|line| line.split('#').next()).map(str::trim) {
        if let Some(pattern) = line.strip_prefix("include") {
            let pattern = file.with_file_name("").join(pattern.trim());
            let (dir, name) =
                (pattern.with_file_name(""), pattern.file_name().unwrap_or_default().to_string_lossy());
            let matches_pattern = |other: &String| match name.split_once('*') {
                Some((start, end)) => other.starts_with(start) && other.ends_with(end),
                None => *other == name,
            };
            for included in probe.list(&dir).into_iter().filter(matches_pattern) {
                read_ld_so_conf(probe, &dir.join(included), depth + 1, directories);
            }
        } else if line.starts_with('/') {
            directories.push(line.into());
        }
    }
}
