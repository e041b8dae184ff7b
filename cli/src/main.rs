//! This crate is the `headroom` program. Each subcommand has a module of its own name, except `worker` and `doctor`,
//! which the worker's crate defines because `headroom-worker` has them too.

mod adopt;
mod audit;
mod ca_cert;
mod cache;
mod cancel;
mod client;
mod compile;
mod completions;
mod downloads;
mod drain;
mod examples;
mod exit;
mod explain;
mod history;
mod image;
mod init;
mod invite;
mod log;
mod login;
mod logout;
mod logs;
mod migrate;
mod output;
mod pool;
mod reproduce;
mod run;
mod saved_login;
mod server;
mod status;
mod terminal;
mod token;
mod up;
mod usage;
mod web;
mod whoami;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};
use headroom_support::text;

use exit::Exit;

// The program uses mimalloc because glibc's allocator takes a fifth of the server's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A Bazel remote execution and cache farm for heavy C++ builds
#[derive(Parser)]
#[command(name = "headroom", version, args_override_self = true, after_help = exit::HELP)]
enum Command {
    /// Run a server and a worker in one process
    // `up` hides the flags for several servers. It still parses them, so that it can say why it refuses them.
    #[command(mut_args(|flag| if flag.get_help_heading() == Some("Several servers") { flag.hide(true) } else { flag }))]
    Up(up::Up),
    /// Run the cache and the scheduler
    Server(server::ServerCommand),
    /// Run actions for a server
    Worker(headroom_worker::WorkerCommand),
    /// Get a token, with MUNGE or an invitation, and save it so that other commands need no flags
    Login(login::Login),
    /// Revoke the token of a login, and delete it
    Logout(logout::Logout),
    /// Say whom the server takes you for, and what you may do
    Whoami(whoami::Whoami),
    /// Print a link that opens the pages as you
    Web(web::Web),
    /// Show pools, workers, running actions and the cache
    Status(status::Status),
    /// Say why an action waits, how it ended, or why it missed the cache
    Explain(explain::Explain),
    /// Print what an action has printed, also while it runs
    Logs(logs::Logs),
    /// Fetch an action's inputs, and write a script that runs its command
    Reproduce(reproduce::Reproduce),
    /// Stop a build, an action, or all that a user has in progress
    Cancel(cancel::Cancel),
    /// Show the CPU, memory, GPU and storage that users have used, and the time that the cache has saved
    Usage(usage::Usage),
    /// List, export, import or forget what actions have needed
    History(history::History),
    /// Set a Bazel workspace up for a pool, with flags, a platform and a C++ toolchain, or a CMake project with --cmake
    Init(init::Init),
    /// Run one compile of a CMake, Ninja or Make build on a pool, or any other command here, a few at a time
    Compile(compile::Compile),
    /// Run one command on a pool
    Run(run::Run),
    /// Say whether a wheel, library or program will load on each pool
    Audit(audit::Audit),
    Doctor(headroom_worker::DoctorCommand),
    /// List the pools, or accept a change to one
    Pool(pool::Pool),
    /// Count, verify or back up the cache, or delete from it
    Cache(cache::Cache),
    /// List, import or delete the archives that the farm keeps for Bazel's downloads
    Downloads(downloads::Downloads),
    /// List, import or delete the container images that actions run in
    Image(image::Image),
    /// Move a stopped server's data directory to PostgreSQL and a bucket
    Migrate(migrate::Migrate),
    /// Say whether a shared store's database is the original, a restored one or a copy
    Adopt(adopt::Adopt),
    /// Have workers finish their actions and exit
    Drain(drain::Drain),
    /// Print a command with which one person can log in, once
    Invite(invite::Invite),
    /// Make, list or revoke tokens
    Token(token::Token),
    /// Show who made or revoked tokens, deleted from the cache or changed pools
    Log(log::Log),
    /// Print the certificate that other programs need in order to trust a farm that made its own
    CaCert(ca_cert::CaCert),
    /// Print a script that completes commands and flags. In ~/.bashrc, put `source <(headroom completions bash)`
    Completions(completions::Completions),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Up(command) => command.run()?,
            Self::Server(command) => command.run()?,
            Self::Migrate(command) => command.run()?,
            Self::Adopt(command) => command.run()?,
            Self::CaCert(command) => client::block_on(command.run())?,
            Self::Worker(command) => command.run()?,
            Self::Doctor(command) => return Ok(command.run()?),
            Self::Status(command) => client::block_on(command.run())?,
            Self::Explain(command) => client::block_on(command.run())?,
            Self::Logs(command) => client::block_on(command.run())?,
            Self::Reproduce(command) => client::block_on(command.run())?,
            Self::Completions(command) => command.run(Self::command())?,
            Self::History(command) => client::block_on(command.run())?,
            Self::Init(command) => client::block_on(command.run())?,
            Self::Pool(command) => client::block_on(command.run())?,
            Self::Cache(command) => client::block_on(command.run())?,
            Self::Drain(command) => client::block_on(command.run())?,
            Self::Token(command) => client::block_on(command.run())?,
            Self::Log(command) => client::block_on(command.run())?,
            Self::Login(command) => client::block_on(command.run())?,
            Self::Logout(command) => client::block_on(command.run())?,
            Self::Whoami(command) => client::block_on(command.run())?,
            Self::Web(command) => client::block_on(command.run())?,
            Self::Invite(command) => client::block_on(command.run())?,
            Self::Cancel(command) => client::block_on(command.run())?,
            Self::Usage(command) => client::block_on(command.run())?,
            Self::Downloads(command) => client::block_on(command.run())?,
            Self::Image(command) => client::block_on(command.run())?,
            Self::Compile(command) => command.run()?,
            Self::Run(command) => return client::block_on(command.run()),
            Self::Audit(command) => return client::block_on(command.run()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    headroom_worker::run_helper_if_requested();
    let command = Command::from_arg_matches(&examples::add(Command::command()).get_matches())
        .unwrap_or_else(|error| error.exit());
    let failure_code = matches!(command, Command::Run(_)).then_some(Exit::CouldNotRun.into());
    match command.run() {
        Ok(code) => code,
        // A broken pipe is no failure: the reader, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("headroom: {}", text::lines(&format!("{error:#}")));
            failure_code.unwrap_or_else(|| exit::code_of(&error))
        }
    }
}
