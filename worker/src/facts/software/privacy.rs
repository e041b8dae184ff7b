//! Tells a person's own files from the software that lies among them. All of it blocks.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{is_prefix_part, names_in};

/// Beneath a home directory, these hold keys and tokens beside any software.
const MIXED: [&str; 5] = [".cache", ".config", ".local", ".local/share", ".ssh"];
/// A directory with one of these is an installation, wherever it is.
const MARKERS: [&str; 4] = ["pyvenv.cfg", "conda-meta", ".spack", "easybuild"];

pub struct Privacy {
    /// Real paths.
    homes: Vec<PathBuf>,
    user: String,
}

impl Privacy {
    pub fn new(homes: &[PathBuf], user: &str) -> Self {
        Self { homes: homes.iter().filter_map(|home| home.canonicalize().ok()).collect(), user: user.into() }
    }

    /// Says whether `real` is or holds one of the user's home directories, or its keys.
    pub fn is_home(&self, real: &Path) -> bool {
        self.homes
            .iter()
            .any(|home| home.starts_with(real) || MIXED.iter().any(|name| home.join(name) == real))
    }

    /// Says whether `real` holds more than software, so that only its `bin`, `lib` and the like may be shown.
    /// That is so of homes, of places such as /scratch/USER, and of the top directories that hold those.
    pub fn is_personal(&self, real: &Path) -> bool {
        let parent = real.parent().unwrap_or(real);
        let is_likely = parent.parent().is_none()
            || real.ends_with(&self.user)
            || ["home", "homes", "users"].iter().any(|name| parent.ends_with(name))
            || real.join(".ssh").is_dir();
        self.is_home(real) || (is_likely && !MARKERS.iter().any(|marker| real.join(marker).exists()))
    }

    /// Says whether `real` is personal, or is a folder directly in a home directory.
    pub fn is_near_home(&self, real: &Path) -> bool {
        self.is_personal(real)
            || real.parent().is_some_and(|parent| self.homes.iter().any(|home| home == parent))
    }
}

pub fn is_for_owner_alone(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o044 == 0)
}

/// Says whether an entry of a prefix is its owner's business, as `.git`, `.env` or `credentials.toml` are.
pub fn is_private_entry(entry: &Path) -> bool {
    let name = entry.file_name().unwrap_or_default().to_string_lossy();
    if entry.is_symlink() || is_prefix_part(entry) || MARKERS.contains(&&*name) {
        return false;
    }
    // Under a umask of 077 all files are for their owner alone, and then only the name can tell.
    let is_set_apart = is_for_owner_alone(entry) && !entry.parent().is_some_and(is_for_owner_alone);
    name.starts_with('.') || name.starts_with("credentials") || is_set_apart
}

/// Lists the entries of `prefix`/share that are named for a program in `prefix`/bin, such as `cmake-3.27`.
pub fn shared_data_of_programs(prefix: &Path) -> Vec<String> {
    let programs = names_in(&prefix.join("bin"));
    let is_named_for = |name: &str, program: &String| {
        name.strip_prefix(program.as_str()).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
    };
    let mut names = names_in(&prefix.join("share"));
    names.retain(|name| programs.iter().any(|program| is_named_for(name, program)));
    names
}
