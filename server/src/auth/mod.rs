//! Authentication and authorization.
//!
//! [`Authenticator::authenticate`] finds out who sent a request, and returns the caller's [`Grant`]. Each handler
//! then asks that grant for the [`Permission`] that it needs.

mod authenticator;
mod browser;
mod challenges;
mod error;
mod forwarded;
mod grant;
mod groups;
mod login;
mod peer;
mod role;
mod scope;
mod sessions;
mod socket_owner;
mod token_kind;
mod tokens;
mod unix_users;

pub use authenticator::{AccessRules, AuthConfig, Authenticator, LoginConfig, Mode};
pub use browser::authority;
pub use error::AuthError;
pub use grant::{Grant, LimitOverrides, PUBLIC_DIGEST_DIGITS, user_name};
pub use groups::GroupRule;
pub use peer::Peer;
pub use role::Permission;
pub use token_kind::TokenKind;
pub use tokens::Tokens;
