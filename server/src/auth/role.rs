//! The roles that a token can have, and the permissions that each role gives.

use std::str::FromStr;

use headroom_proto::{Invalid, invalid, quoted, suggestion};
use strum::{IntoStaticStr, VariantArray};

/// A role of a token or a certificate. Its name is stored, and is what an operator types.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Read,
    Execute,
    Write,
    Worker,
    Admin,
}

/// Something that a caller may do within one instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Permission {
    ReadBlobs,
    /// The caller may read results, values, the history and the status.
    Read,
    /// The caller may upload blobs. Each is checked against its digest, so no upload can mislead anyone.
    Upload,
    Execute,
    /// The caller may write results and values, which everyone in the instance then believes.
    Write,
    Manage,
}

impl Role {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the names of all roles, with commas between them.
    pub fn all_names() -> String {
        Self::VARIANTS.iter().map(|role| role.name()).collect::<Vec<_>>().join(", ")
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let typed = text.trim().to_ascii_lowercase();
        let roles = || Self::VARIANTS.iter().copied();
        roles().find(|role| role.name() == typed).ok_or_else(|| {
            let suggestion = suggestion(&typed, roles().map(Self::name));
            invalid!("{} is not a role.{suggestion} The roles are {}", quoted(text), Self::all_names())
        })
    }
}

impl Permission {
    /// Returns the roles that have this permission, the weakest first.
    pub(super) fn roles(self) -> &'static [Role] {
        match self {
            Self::ReadBlobs | Self::Read => &[Role::Read, Role::Execute, Role::Write, Role::Admin],
            Self::Upload => &[Role::Execute, Role::Write, Role::Admin],
            Self::Execute => &[Role::Execute, Role::Admin],
            Self::Write => &[Role::Write, Role::Admin],
            Self::Manage => &[Role::Admin],
        }
    }

    /// Returns the words that follow "may not" in a refusal.
    pub(super) fn verb(self) -> &'static str {
        match self {
            Self::ReadBlobs | Self::Read => "read",
            Self::Upload => "upload",
            Self::Execute => "execute actions",
            Self::Write => "write results",
            Self::Manage => "manage things",
        }
    }
}
