//! Tells apart the secrets that the table of tokens holds.

use headroom_proto::v1;
use strum::{EnumString, IntoStaticStr};

/// What a secret is good for. The names are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TokenKind {
    /// An admin or the server made the token.
    #[strum(serialize = "")]
    Plain,
    /// The user got the token by logging in, and the server renews it while it is used.
    Login,
    /// The secret can be exchanged once for a login.
    Invitation,
    /// The secret can be exchanged once for a session.
    Link,
    /// The secret is a browser's cookie, and opens only the pages.
    Session,
}

impl TokenKind {
    /// Returns the kind of `token`, or `None` if a later release made it.
    pub fn of(token: &v1::Token) -> Option<Self> {
        token.kind.parse().ok()
    }

    pub fn name(self) -> String {
        <&str>::from(self).into()
    }
}
