//! Stores each large blob as chunks, so that blobs which are mostly alike take little more space than one.
//!
//! A chunk is an ordinary blob of the same instance, so quotas, verification, backups and the separation of instances
//! need know nothing of chunks. A *manifest* lists a blob's chunks. The blob exists only while its manifest and all its
//! chunks do. Each use of the blob is a use of them all, and a pin on the blob pins them all.
//!
//! | Module | Job |
//! |---|---|
//! | [`manifest`], [`reader`] | The format of a manifest, and reading chunks as one blob |
//! | [`backlog`] | The blobs that are stored whole, and are to be cut |
//! | [`store`] | Finding, opening and pinning a blob, whichever way it is stored |
//! | [`split`], [`splice`], [`upload`] | The ways in which a blob gets its manifest |

mod backlog;
mod manifest;
mod reader;
mod splice;
mod split;
mod store;
mod upload;

pub use store::ChunkedStore;
