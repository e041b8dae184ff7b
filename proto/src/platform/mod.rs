//! What actions ask of a machine, and what machines have.

mod elf;
mod facts;
mod identity;
mod requirements;
mod spelling;
mod version;

pub use elf::Elf;
pub use facts::Facts;
pub use identity::Identity;
pub use requirements::{Constraints, Requirements};
pub use spelling::PROPERTIES;
pub use version::{Version, newest};
