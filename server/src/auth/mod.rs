//! Authentication and authorization.
//!
//! [`Authenticator::authenticate`] finds out who sent a request, and returns the caller's [`Grant`]. Each handler
//! then asks that grant for the [`Permission`] that it needs.

mod authenticator;
mod browser;
mod error;
mod forwarded;
mod grant;
mod peer;
mod role;
mod socket_owner;
mod tokens;

pub use authenticator::{AccessRules, AuthConfig, Authenticator, Mode};
pub use error::AuthError;
pub use grant::{Grant, PUBLIC_DIGEST_DIGITS, user_name};
pub use peer::Peer;
pub use role::Permission;
pub use tokens::Tokens;
