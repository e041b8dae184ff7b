//! This crate is the contract between Headroom's server, workers and clients. It holds the wire types, and the
//! validated types that they are parsed into at the edge of each program.

#![warn(missing_docs)]

pub mod batch;
pub mod chunking;
pub mod command;
pub mod compression;
mod digest;
pub mod directory;
pub mod entries;
mod error;
pub mod image;
pub mod limits;
mod names;
mod pattern;
pub mod platform;
pub mod resource;
mod size;
pub mod wire;

pub use bazel_remote_apis::{
    build::bazel::{
        remote::{asset::v1 as asset, execution::v2 as reapi},
        semver,
    },
    google,
};

pub use digest::{Digest, DigestFunction, Hasher};
pub use error::{Invalid, quoted, suggestion};
pub use names::{Instance, PoolName};
pub use pattern::InstancePattern;
pub use size::ByteSize;

/// The code generated from Headroom's own worker and admin protocols, in `schema/headroom/v1`.
#[allow(missing_docs, clippy::pedantic, clippy::large_enum_variant, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("headroom.v1");
}

/// The code generated for the ByteStream API. It matches [`google::bytestream`], but holds data as `Bytes`, which
/// avoids a copy.
#[allow(missing_docs, clippy::pedantic, reason = "generated")]
pub mod bytestream {
    tonic::include_proto!("google.bytestream");
}

/// The code generated for the parts of the Build Event Service that a server uses.
#[allow(missing_docs, clippy::pedantic, reason = "generated")]
pub mod bes {
    tonic::include_proto!("google.devtools.build.v1");
}

/// The code generated for the parts of Bazel's build events that a server reads.
#[allow(missing_docs, clippy::pedantic, reason = "generated")]
pub mod bep {
    tonic::include_proto!("build_event_stream");
}

/// An encoded `FileDescriptorSet` of every service that a server offers.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[cfg(test)]
mod schema_tests;
