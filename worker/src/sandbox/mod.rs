//! Isolating actions from the host and from each other, with bubblewrap or Apptainer.

mod account;
mod kit;
mod programs;
mod setup;
mod view;

use std::{
    io,
    path::{Path, PathBuf},
    str::FromStr,
};

use headroom_proto::{Invalid, invalid, quoted};

use programs::Step;
pub use setup::{Setup, set_up};
pub use view::check_exposed;
use view::{Mount, View};

use crate::run::{Wrapper, refusal};

/// Where an action finds its input root. It is the same on every worker, so outputs that hold it are too.
pub const ROOT: &str = "/headroom/root";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Bwrap,
    Apptainer,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Choice {
    /// The best that works.
    #[default]
    Auto,
    None,
    Only(Kind),
}

impl FromStr for Choice {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            "bwrap" | "bubblewrap" => Ok(Self::Only(Kind::Bwrap)),
            "apptainer" => Ok(Self::Only(Kind::Apptainer)),
            _ => Err(invalid!("{} is not a sandbox; use auto, bwrap, apptainer or none", quoted(text))),
        }
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bwrap => "bwrap",
            Self::Apptainer => "apptainer",
        }
    }
}

pub struct Sandbox {
    pub kind: Kind,
    /// Input roots get an overlay. Otherwise they hold copies.
    pub has_overlay: bool,
    program: PathBuf,
    /// Holds the kit, and the empty file and directory that stand in for secrets.
    dir: PathBuf,
    kit: kit::Kit,
    view: View,
    /// Where each action gets an empty home directory, if anywhere.
    home: Option<PathBuf>,
    /// Copies of /etc/passwd and the like that name the user and the host, each with its place.
    account_files: Vec<(PathBuf, PathBuf)>,
    secrets: Vec<PathBuf>,
    /// Those that every action gets.
    devices: Vec<PathBuf>,
}

impl Sandbox {
    /// What runs a command on the input root `root`. The slot's directory must have a `tmp`, and be
    /// otherwise new. This blocks.
    pub fn wrap(&self, root: &Path, slot: &Path, devices: &[PathBuf]) -> io::Result<Wrapper> {
        let mut steps = vec![
            Step::Writable(root.into(), ROOT.into()),
            Step::Writable(slot.join("tmp"), "/tmp".into()),
            Step::Writable(slot.join("tmp"), "/var/tmp".into()),
            Step::ReadOnly(self.dir.join("kit"), kit::PLACE.into()),
        ];
        if let Some(home) = &self.home {
            std::fs::create_dir(slot.join("home"))?;
            steps.push(Step::Writable(slot.join("home"), home.clone()));
        }
        steps.extend(self.view.0.clone().into_iter().map(|(place, mount)| match mount {
            Mount::Bind(source) => Step::ReadOnly(source, place),
            Mount::Symlink(target) => Step::Symlink(target, place),
        }));
        steps.extend(self.account_files.iter().cloned().map(|(copy, place)| Step::ReadOnly(copy, place)));
        let blank = |is_dir| self.dir.join(if is_dir { "empty" } else { "empty-file" });
        let hidden = self.view.places_of(&self.secrets);
        steps.extend(hidden.into_iter().map(|(place, is_dir)| Step::ReadOnly(blank(is_dir), place)));
        // Apptainer leaves the mounts beneath a read-only one writable, and these hold the memory limit.
        let cgroups = Path::new("/sys/fs/cgroup");
        steps.extend(
            (self.kind == Kind::Apptainer && cgroups.exists())
                .then(|| Step::ReadOnly(blank(true), cgroups.into())),
        );
        steps.extend(
            self.devices.iter().chain(devices).filter(|node| node.exists()).cloned().map(Step::Device),
        );

        let (mut arguments, environment) = match self.kind {
            Kind::Bwrap => (programs::bwrap(&steps), Vec::new()),
            Kind::Apptainer => (
                programs::apptainer(&steps, &slot.join("skeleton"))?,
                programs::apptainer_environment(&self.program, slot),
            ),
        };
        arguments
            .extend(self.kit.launcher.iter().chain(&self.kit.whole).cloned().chain([refusal::FLAG.into()]));
        Ok(Wrapper { program: self.program.clone(), arguments, environment })
    }
}
