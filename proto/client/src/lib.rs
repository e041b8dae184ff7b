//! The client side of Headroom's protocols: the connection to a server, and a client of its content-addressed store.

pub mod cas;
pub mod connect;
mod connection;
pub mod pin;
mod url;
