//! Matches instance names against patterns.

use crate::{Instance, Invalid, invalid, quoted};

/// A pattern for instances: either a whole name, or a prefix followed by `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstancePattern(String);

impl InstancePattern {
    /// Returns the pattern's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns true if the pattern matches the instance `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |start| name.starts_with(start))
    }

    /// Returns true if the pattern is `*`, which matches every instance.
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
