//! What an action sees of the file system, beside its own directories. All of it blocks.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use headroom_proto::{Invalid, invalid};

/// The sandbox makes these itself.
const OWN: [&str; 7] = ["/dev", "/headroom", "/proc", "/run", "/sys", "/tmp", "/var/tmp"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mount {
    /// Of this path on the host, read-only.
    Bind(PathBuf),
    Symlink(PathBuf),
}

/// By where each appears, so parents come first.
#[derive(Debug, Default)]
pub struct View(pub BTreeMap<PathBuf, Mount>);

/// Whether showing `path` would replace a private directory.
pub fn is_too_wide(path: &Path) -> bool {
    OWN.iter().any(|own| Path::new(own).starts_with(path))
        || path.starts_with("/proc")
        || path.starts_with("/headroom")
}

impl View {
    /// The system's directories: those of `image`, or else the host's.
    pub fn new(image: Option<&Path>, shown: &[PathBuf]) -> io::Result<Self> {
        let mut view = Self::default();
        // Each at its own name, and at the one that links lead to.
        let shown: BTreeMap<_, _> = (shown.iter())
            .filter_map(|path| Some((std::path::absolute(path).ok()?, path.canonicalize().ok()?)))
            .flat_map(|(named, real)| [(named, real.clone()), (real.clone(), real)])
            .filter(|(path, _)| !is_too_wide(path) && path.iter().all(|part| part != ".."))
            .collect();
        if let Some(image) = image {
            let cut_outs: Vec<_> =
                OWN.iter().map(Path::new).chain(shown.keys().map(PathBuf::as_path)).collect();
            view.graft(image, Path::new("/"), &cut_outs)?;
        } else {
            for entry in fs::read_dir("/")? {
                let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
                if ["bin", "etc", "sbin", "usr"].iter().any(|known| name == *known)
                    || name.as_encoded_bytes().starts_with(b"lib")
                {
                    view.add(&path, path.clone());
                }
            }
        }
        view.add(Path::new("/sys"), "/sys".into());
        for (path, real) in shown {
            if !path.ancestors().any(|above| view.0.contains_key(above)) {
                view.0.insert(path, Mount::Bind(real));
            }
        }
        Ok(view)
    }

    fn add(&mut self, source: &Path, path: PathBuf) {
        self.0
            .insert(path, fs::read_link(source).map_or_else(|_| Mount::Bind(source.into()), Mount::Symlink));
    }

    /// Adds what `source` holds at `place`. No mount point can be made in a read-only directory, so one
    /// that lies above any of `cut_outs` is added entry by entry.
    fn graft(&mut self, source: &Path, place: &Path, cut_outs: &[&Path]) -> io::Result<()> {
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            let path = place.join(entry.file_name());
            if cut_outs.contains(&path.as_path()) {
                continue;
            }
            if entry.file_type()?.is_dir() && cut_outs.iter().any(|cut_out| cut_out.starts_with(&path)) {
                self.graft(&entry.path(), &path, cut_outs)?;
            } else {
                self.add(&entry.path(), path);
            }
        }
        Ok(())
    }

    /// Where the host's `secrets` would appear, and whether each is a directory. Files come and go, so
    /// this is worked out for each action.
    pub fn places_of(&self, secrets: &[PathBuf]) -> BTreeMap<PathBuf, bool> {
        let mut places = BTreeMap::new();
        for secret in secrets.iter().filter_map(|secret| secret.canonicalize().ok()) {
            for (path, mount) in &self.0 {
                if let Mount::Bind(source) = mount
                    && let Ok(rest) = secret.strip_prefix(source)
                {
                    places.insert(
                        path.components().chain(rest.components()).collect::<PathBuf>(),
                        secret.is_dir(),
                    );
                }
            }
        }
        let all = places.clone();
        // What is hidden already has no mount point.
        places.retain(|path, _| !path.ancestors().skip(1).any(|above| all.contains_key(above)));
        places
    }
}

/// Checks a path that the operator wants shown.
pub fn check_exposed(path: &Path) -> Result<(), Invalid> {
    let real = path
        .canonicalize()
        .map_err(|_| invalid!("--expose {} does not exist on this host", path.display()))?;
    if is_too_wide(&real) {
        return Err(invalid!(
            "--expose {} would replace a directory that each action has to itself. Name one within it",
            path.display()
        ));
    }
    Ok(())
}
