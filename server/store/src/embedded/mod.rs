//! Implements the store in one data directory: an index in RocksDB, small entries in packs, and large ones in files.
//!
//! **Blobs are evicted in [`eviction`].** Each module below imports only from those before it.
//!
//! | Modules | Job |
//! |---|---|
//! | [`layout`], [`authority`], [`database`], [`checksums`] | The formats on disk |
//! | [`packs`], [`reservations`], [`files`], [`entry_cache`] | The places where bytes and entries are kept |
//! | [`index`], [`transaction`] | The state and its locks, and atomic changes to entries |
//! | [`look_up`], [`compaction`], [`removal`], [`eviction`], [`insertion`] | The operations on entries, which block |
//! | [`reading`], [`recovery`], [`maintenance`], [`backup`] | The work that is built on those operations |
//! | [`writer`], [`upload`], [`store`], [`export`] | The async side |
//! | [`blob_store`], [`record_store`] | The two traits |

mod authority;
mod backup;
mod blob_store;
mod checksums;
mod compaction;
mod database;
mod entry_cache;
mod eviction;
mod export;
mod files;
mod index;
mod insertion;
mod layout;
mod look_up;
mod maintenance;
mod packs;
mod reading;
mod record_store;
mod recovery;
mod removal;
mod reservations;
mod store;
mod transaction;
mod upload;
mod writer;

pub use export::ExportedEntry;
pub use index::EmbeddedConfig;
pub use layout::DATA_DIR_PARTS;
pub use store::EmbeddedStore;
pub use upload::{EmbeddedUpload, Finished};

#[cfg(test)]
mod tests;
