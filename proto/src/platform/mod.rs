//! What actions ask of a machine, and what machines have.

mod elf;
mod facts;
mod identity;
mod requirements;
mod canonical;
mod version;

pub use elf::Elf;
pub use facts::Facts;
pub use identity::{Identity, TPU_VARIABLES};
pub use requirements::{Constraints, Requirements};
pub use canonical::PROPERTIES;
pub use version::{Version, newest};

/// The programs that a worker looks for beside each compiler. Bazel wants a path for each, used or not.
pub const TOOLS: [&str; 12] = [
    "ar",
    "c++filt",
    "cpp",
    "dwp",
    "gcov",
    "ld",
    "llvm-cov",
    "llvm-profdata",
    "nm",
    "objcopy",
    "objdump",
    "strip",
];
