//! Describes what actions require of a machine and what workers provide, and matches the two.

mod canonical;
mod elf;
mod facts;
mod identity;
mod requirements;
mod version;

pub use canonical::PROPERTIES;
pub use elf::Elf;
pub use facts::Facts;
pub use identity::{Identity, TPU_VARIABLES};
pub use requirements::{Constraints, ImageRequest, MOUNTS_FACT, Requirements, without_scheme};
pub use version::{Version, newest};

/// The programs that a worker looks for beside each compiler. Bazel wants a path for each, even if it is unused.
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
