//! Stores a farm's blobs (the CAS), action results (the AC) and records, either in one data directory or in PostgreSQL
//! and a bucket that several servers share. Start with [`Store`].
//!
//! # Code map
//!
//! Each line imports only from the lines below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `migration`, `revision_tracker` | Moving to a shared store, and keeping a copy of a table fresh |
//! | `handle` | [`Store`], the public handle over the two traits, and [`LeaderLease`] |
//! | `back_end` | The one function that chooses the back end |
//! | `ac`, `cas` | Action results and their completeness, and input trees, written once for both back ends |
//! | `chunks` | Blobs as clients see them, whether they are stored whole or as chunks |
//! | `links` | Blobs that are stored once for the instances that share results |
//! | `shared` | The back end on PostgreSQL and a bucket, with an embedded store as its cache |
//! | `embedded` | The back end on RocksDB, packs and files |
//! | `blob_store`, `record_store` | The traits `BlobStore` and `RecordStore`, with their contracts |
//! | `reader`, `upload`, `pins`, `progress`, `size_limits`, `instance_rules`, `key`, `error` | The types that both back ends use |
//!
//! Blobs are evicted in `embedded/eviction.rs`, before each write that needs the space, and in `shared/eviction.rs`, by
//! the leader in the background. Both spare what `pins` holds.

#![warn(missing_docs)]

mod ac;
mod back_end;
mod blob_store;
mod cas;
mod chunks;
mod embedded;
mod error;
mod handle;
mod instance_rules;
mod key;
mod links;
mod migration;
mod pins;
mod progress;
mod reader;
mod record_store;
mod revision_tracker;
mod shared;
mod size_limits;
mod upload;

pub use ac::{Inline, Origin};
pub use back_end::StoreConfig;
pub use cas::{InputTree, TreeWalk};
pub use embedded::DATA_DIR_PARTS;
pub use error::StoreError;
pub use handle::{LeaderLease, Store};
pub use instance_rules::InstanceRules;
pub use key::Item;
pub use migration::migrate;
pub use pins::Pin;
pub use progress::ProgressReports;
pub use reader::Reader;
pub use record_store::{SUSPENDED_TOKEN_PREFIX, Table};
pub use revision_tracker::{RevisionState, RevisionTracker};
pub use shared::{BucketConfig, Candidate, DatabaseConfig, Provenance, SharedConfig, adopt};
pub use upload::Upload;

#[cfg(test)]
mod contract_tests;
