//! `headroom-worker` is the worker alone, for hosts that need no server and cannot build RocksDB.

use std::process::ExitCode;

use clap::Parser;
use headroom_worker::{DoctorCommand, WorkerCommand};

/// Run actions for a Headroom server
#[derive(Parser)]
#[command(
    name = "headroom-worker",
    version,
    args_override_self = true,
    args_conflicts_with_subcommands = true
)]
struct Program {
    #[command(subcommand)]
    subcommand: Option<Subcommand>,
    #[command(flatten)]
    worker: WorkerCommand,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    Doctor(DoctorCommand),
}

fn main() -> ExitCode {
    headroom_worker::run_helper_if_requested();
    let Program { subcommand, worker } = Program::parse();
    match subcommand
        .map_or_else(|| worker.run().map(|()| ExitCode::SUCCESS), |Subcommand::Doctor(doctor)| doctor.run())
    {
        Ok(code) => code,
        Err(error) => {
            eprintln!("headroom-worker: {error}");
            ExitCode::FAILURE
        }
    }
}
