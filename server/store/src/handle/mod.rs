//! Defines [`Store`], the handle through which the server uses either back end. Each file adds one group of its
//! methods.

mod blobs;
mod leader;
mod maintenance;
mod records;
mod results;
mod sharing;
mod store;

pub use leader::LeaderLease;
pub use store::Store;
