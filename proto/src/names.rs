//! Defines the validated names of instances and pools.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{Invalid, invalid, quoted};

/// An instance name of the Remote Execution API. Instances are tenants, and by default share nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instance(Arc<str>);

/// The path segments that would make a resource name ambiguous if an instance name held them.
const RESERVED_SEGMENTS: [&str; 7] =
    ["blobs", "uploads", "actions", "actionResults", "operations", "capabilities", "compressed-blobs"];

/// The instance of a sharing group has this reserved segment before the group's name. It is part of data format 1.
const SHARING_GROUP_PREFIX: &str = "actionResults/";

impl Instance {
    /// Returns an instance for the server's own use. No client can name it, because its name is reserved.
    pub fn private() -> Self {
        Self(RESERVED_SEGMENTS[0].into())
    }

    /// The name of the instance that holds the farm's archives. No client can name it. It is part of data format 1.
    pub const ARCHIVES: &str = "blobs/archives";

    /// Returns the instance that holds the farm's archives.
    pub fn archives() -> Self {
        Self(Self::ARCHIVES.into())
    }

    /// Returns the instance that holds the results of the sharing group `name`. No client can name that instance.
    pub fn sharing_group(name: &str) -> Result<Self, Invalid> {
        let name = name.parse::<PoolName>().map_err(|_| {
            invalid!(
                "{} is not a name for shared results; use up to 64 letters, digits, '-', '_' and '.'",
                quoted(name)
            )
        })?;
        Ok(Self(format!("{SHARING_GROUP_PREFIX}{name}").into()))
    }

    /// Returns the name of the sharing group whose results the instance `name` holds, if it holds any.
    pub fn sharing_group_in(name: &str) -> Option<&str> {
        name.strip_prefix(SHARING_GROUP_PREFIX)
    }

    /// Returns the name, which is empty for the default instance.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the start of a resource name: the name and a slash, or nothing for the default instance.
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
    /// Returns the name.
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
