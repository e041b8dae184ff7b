//! The names of tenants and pools.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{Invalid, invalid, quoted};

/// A REAPI instance name. Instances are tenants: nothing stored is shared between them.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instance(Arc<str>);

/// Segments that would make a resource name ambiguous.
const RESERVED_SEGMENTS: [&str; 7] =
    ["blobs", "uploads", "actions", "actionResults", "operations", "capabilities", "compressed-blobs"];

impl Instance {
    /// One that no client can name.
    pub fn private() -> Self {
        Self(RESERVED_SEGMENTS[0].into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name and a slash, to start a resource name; nothing for the empty instance.
    pub fn prefix(&self) -> String {
        match self.as_str() {
            "" => String::new(),
            name => format!("{name}/"),
        }
    }
}

impl FromStr for Instance {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // Clients paste the name into resource names, where a slash at either end is lost.
        let name = text.trim_matches('/');
        let problem = if name.len() > 255 {
            "is longer than 255 bytes".into()
        } else if name.chars().any(char::is_control) {
            "holds a control character".into()
        } else if let Some(word) = name.split('/').find(|part| RESERVED_SEGMENTS.contains(part)) {
            format!("holds the reserved word {word:?}")
        } else {
            return Ok(Self(name.into()));
        };
        Err(invalid!("instance name {} {problem}; choose another", quoted(text)))
    }
}

/// A pool's name, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolName(Arc<str>);

impl PoolName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for PoolName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for PoolName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim().to_ascii_lowercase();
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.is_empty() || name.len() > 64 || !name.chars().all(allowed) {
            return Err(invalid!(
                "{} is not a pool name; use up to 64 letters, digits, '-', '_' and '.'",
                quoted(text)
            ));
        }
        Ok(Self(name.into()))
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
