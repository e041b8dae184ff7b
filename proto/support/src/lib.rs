//! This crate holds what each of Headroom's programs needs: its config file, log, signals, directories, clock and TLS,
//! and the formatting of text for people.

#![warn(missing_docs)]

mod blocking;
pub mod clock;
pub mod config_file;
pub mod dirs;
pub mod glob;
pub mod logging;
pub mod munge;
pub mod process;
mod reloadable;
pub mod text;
pub mod tls;

pub use blocking::{blocking, try_blocking};
pub use reloadable::Reloadable;
