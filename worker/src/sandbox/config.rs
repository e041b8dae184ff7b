//! Defines the kinds of sandbox, and the settings that choose and shape one.

use std::{path::PathBuf, str::FromStr};

use headroom_proto::{Invalid, invalid, quoted};

/// The worker's settings that concern its sandbox.
#[derive(Debug, Clone)]
pub struct SandboxConfig {
    pub choice: Choice,
    pub action_user: Option<String>,
    /// This says whether input roots get an overlay where that works.
    pub overlay: bool,
    pub image: Option<PathBuf>,
    /// The paths that the operator wants actions to see.
    pub expose: Vec<PathBuf>,
    /// The paths that no action may see, wherever they are.
    pub secrets: Vec<PathBuf>,
    /// This says whether the operator named the work directory, in which case it must not move.
    pub is_work_dir_chosen: bool,
}

/// A kind of sandbox. `auto` tries the kinds in this order, the strongest and quickest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Namespaces,
    Bwrap,
    Apptainer,
    Landlock,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Choice {
    /// The worker uses the best kind that works.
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
            "namespaces" => Ok(Self::Only(Kind::Namespaces)),
            "landlock" => Ok(Self::Only(Kind::Landlock)),
            "bwrap" | "bubblewrap" => Ok(Self::Only(Kind::Bwrap)),
            "apptainer" => Ok(Self::Only(Kind::Apptainer)),
            _ => Err(invalid!(
                "{} is not a sandbox; use auto, namespaces, bwrap, apptainer, landlock or none",
                quoted(text)
            )),
        }
    }
}

impl Kind {
    /// Returns true if an action has mounts of its own, and so its own /tmp and a fixed place for its input root.
    pub fn has_mounts(self) -> bool {
        self != Self::Landlock
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}
