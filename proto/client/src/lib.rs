//! This crate is the client side of Headroom's protocols: the connection to a server, and clients of its
//! content-addressable store (CAS) and of its Execution service.

#![warn(missing_docs)]

pub mod cas;
pub mod connect;
mod connection;
pub mod execution;
pub mod pin;
mod url;
