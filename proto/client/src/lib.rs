//! This crate is the client side of Headroom's protocols: the connection to a server, and a client of its
//! content-addressable store (CAS).

#![warn(missing_docs)]

pub mod cas;
pub mod connect;
mod connection;
pub mod pin;
mod url;
