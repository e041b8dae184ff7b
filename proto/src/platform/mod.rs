//! What actions ask of a machine, and what machines have.

mod facts;
mod requirements;

pub use facts::Facts;
pub use requirements::{Constraints, Requirements};
