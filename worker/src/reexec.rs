//! Dispatches the hidden modes in which a worker starts its own program again.

use std::path::Path;

use crate::{
    facts, memory,
    run::{HELPER_FLAG, helper, spawn_error},
};

/// Runs a hidden mode and exits, if this process was started as a worker's helper or inside its sandbox. Otherwise it
/// returns at once. A program that starts a worker must call this first.
pub fn run_helper_if_requested() {
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().as_ref().and_then(|flag| flag.to_str()) {
        Some(HELPER_FLAG) => {}
        Some(spawn_error::FLAG) => exit_immediately(spawn_error::serve(arguments)),
        Some(facts::image::FLAG) => exit_immediately(facts::image::report().is_err().into()),
        _ => return,
    }
    let served = helper::serve();
    if let Some(group) = arguments.next() {
        memory::leave_cgroup(Path::new(&group));
    }
    if let Err(error) = &served {
        eprintln!("headroom: a helper failed: {error}");
    }
    std::process::exit(served.is_err().into());
}

/// Exits without running destructors. In a sandbox this program is started through its loader. glibc 2.17 then runs its
/// constructors twice, and an ordinary exit would free RocksDB's globals twice.
fn exit_immediately(code: i32) -> ! {
    // SAFETY: the call only ends the process, and nothing is waiting to be written.
    unsafe { libc::_exit(code) }
}
