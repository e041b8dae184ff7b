//! The `headroom` program. Each subcommand has a file.

mod cache;
mod client;
mod history;
mod server;
mod status;
mod up;

use std::{io, process::ExitCode};

use clap::Parser;

/// A Bazel remote execution and cache farm for heavy C++ builds
#[derive(Parser)]
#[command(name = "headroom", version, args_override_self = true)]
enum Command {
    /// Run a server and a worker in one process
    Up(up::Up),
    /// Run the cache and the scheduler
    Server(server::Serve),
    /// Run actions for a server
    Worker(headroom_worker::WorkerCommand),
    /// Show pools, workers, running actions and the cache
    Status(status::Status),
    /// List, export, import or forget what actions have needed
    History(history::History),
    /// Change the action cache
    #[command(subcommand)]
    Cache(cache::Cache),
}

fn main() -> ExitCode {
    headroom_worker::become_helper_if_asked();
    let outcome = match Command::parse() {
        Command::Up(command) => command.run().map_err(Into::into),
        Command::Server(command) => command.run().map_err(Into::into),
        Command::Worker(command) => command.run().map_err(Into::into),
        Command::Status(command) => client::run(command.run()),
        Command::History(command) => client::run(command.run()),
        Command::Cache(command) => client::run(command.run()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("headroom: {error:#}");
            ExitCode::FAILURE
        }
    }
}
