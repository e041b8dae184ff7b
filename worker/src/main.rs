//! `headroom-worker`: the worker alone, for hosts that need no server and cannot build RocksDB.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    headroom_worker::become_helper_if_asked();
    match headroom_worker::WorkerCommand::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("headroom-worker: {error}");
            ExitCode::FAILURE
        }
    }
}
