//! Defines the subcommands `worker` and `doctor`, which both `headroom` and `headroom-worker` offer.

pub mod doctor;
pub mod worker;
