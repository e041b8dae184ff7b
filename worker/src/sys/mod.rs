//! Wraps the file system, /proc and user ids for the rest of the crate. Nothing here knows of leases or the server.

pub mod disk;
pub mod processes;
pub mod scan_cache;
pub mod user;
