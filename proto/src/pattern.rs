//! Patterns that match the names of instances.

use crate::{Instance, Invalid, invalid, quoted};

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
