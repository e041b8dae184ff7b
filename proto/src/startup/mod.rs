//! What the server and the worker both do as they start, so that they do it alike.

pub mod config_file;
pub mod dirs;
pub mod logging;
pub mod process;
