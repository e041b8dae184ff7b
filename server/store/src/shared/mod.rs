//! Implements the store that several servers share: entries and records in PostgreSQL, and large entries in a bucket.
//!
//! PostgreSQL alone says what exists, and every look-up asks it. An embedded store on each host caches the bucket's
//! objects. Only the leader evicts, since only it knows what is pinned.
//!
//! **Blobs are evicted in [`eviction`]**, and [`gc`] then deletes their objects. Each module below imports only from
//! those before it.
//!
//! | Modules | Job |
//! |---|---|
//! | [`outage`], [`tls`], [`postgres`], [`schema`], [`bucket`], [`connections`] | Reaching the two services |
//! | [`ownership`], [`objects`], [`batcher`], [`free_space`], [`catalog`], [`cache`], [`record_store`], [`store`] | The parts of the store |
//! | [`reads`], [`writes`], [`upload`], [`maintenance`], [`blob_store`] | What any server does with entries |
//! | [`eviction`], [`gc`], [`lease`] | What the leader does, and its election |

mod batcher;
mod blob_store;
mod bucket;
mod cache;
mod catalog;
mod connections;
mod eviction;
mod free_space;
mod gc;
mod lease;
mod maintenance;
mod objects;
mod outage;
mod ownership;
mod postgres;
mod reads;
mod record_store;
mod schema;
mod store;
mod tls;
mod upload;
mod writes;

pub use bucket::BucketConfig;
pub use connections::{Connections, SharedConfig};
pub use lease::{Candidate, Election, Lease};
pub use ownership::{Provenance, adopt};
pub use postgres::DatabaseConfig;
pub use store::SharedStore;
pub use writes::NewEntry;
