//! Patterns as people type them: globs for file names, and names of instances.

use globset::{GlobBuilder, GlobMatcher};
use headroom_proto::{Instance, Invalid, invalid, quoted};

/// An instance's name, or the start of one and then `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstancePattern(String);

impl InstancePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |start| name.starts_with(start))
    }

    pub fn is_all(&self) -> bool {
        self.0 == "*"
    }
}

impl std::str::FromStr for InstancePattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name: Instance = text.trim().parse()?;
        if name.as_str().strip_suffix('*').unwrap_or(name.as_str()).contains('*') {
            return Err(invalid!(
                "instance {} has a * before its end; write one like physics/*",
                quoted(text)
            ));
        }
        Ok(Self(name.as_str().into()))
    }
}

/// Matches a whole path, or any tail of it that starts after a slash. `*` crosses slashes.
pub fn path_glob(text: &str) -> Result<GlobMatcher, Invalid> {
    let text = text.trim();
    glob(text)?;
    glob(&format!("{{,*/}}{text}"))
}

pub fn glob(text: &str) -> Result<GlobMatcher, Invalid> {
    let error = |why: &dyn std::fmt::Display| {
        invalid!("{} is not a glob such as \"*_evaluator*.cc\": {why}", quoted(text))
    };
    // The library panics on a pattern that compiles to too much.
    if text.is_empty() || text.len() > 512 {
        return Err(error(&"it must be 1 to 500 bytes long"));
    }
    let glob = GlobBuilder::new(text).empty_alternates(true).build().map_err(|cause| error(cause.kind()))?;
    globset::GlobSet::new([&glob]).map_err(|cause| error(cause.kind()))?;
    Ok(glob.compile_matcher())
}
