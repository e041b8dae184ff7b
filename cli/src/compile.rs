//! `headroom compile` is the compiler launcher that `headroom init --cmake` sets up.

use std::{ffi::OsString, num::NonZeroUsize, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use headroom_compile::{Outcome, Project, Slots, Target};
use headroom_proto::PoolName;
use headroom_support::text;

use crate::client::{Client, block_on};

#[derive(clap::Args)]
pub struct Compile {
    /// The pool to compile on [default: default, or else the only one]
    #[arg(long)]
    pool: Option<PoolName>,
    /// The top of the checkout. Checkouts in different places share results [default: the current directory]
    #[arg(long, value_name = "DIR")]
    source_dir: Option<PathBuf>,
    /// The top of the build directory, if there is one
    #[arg(long, value_name = "DIR")]
    build_dir: Option<PathBuf>,
    /// How many of your commands may run on this host at once [default: half of its cores, up to 4]
    #[arg(long, env = "HEADROOM_LOCAL_JOBS", value_name = "N")]
    local_jobs: Option<NonZeroUsize>,
    /// Run no command, but wait until the calling shell may run one on this host
    #[arg(long, conflicts_with = "command")]
    wait: bool,
    #[command(flatten)]
    client: Client,
    /// The compiler and its arguments
    #[arg(
        required_unless_present = "wait",
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "COMMAND"
    )]
    command: Vec<OsString>,
}

impl Compile {
    /// Compiles on the farm, or else becomes the command. This call blocks.
    pub fn run(self) -> Result<()> {
        let Self { pool, source_dir, build_dir, local_jobs, client, command, .. } = self;
        let slots = Slots::for_commands(local_jobs);
        let Some((program, arguments)) = command.split_first() else {
            return Ok(slots.take_for_parent()?);
        };
        let project = Project::new(source_dir, build_dir).context("cannot find the current directory")?;
        if let Some(compile) = headroom_compile::prepare(&command, project)? {
            let target =
                Target { connect: client.connect.clone(), instance: client.instance().parse()?, pool };
            let name = compile.name().to_owned();
            match block_on(async {
                compile.run(&target).await.map_err(|status| client.status_error(&status))
            })? {
                Outcome::Done => return Ok(()),
                Outcome::RunLocally(None) => {}
                Outcome::RunLocally(Some(why)) => {
                    eprintln!(
                        "headroom: {}",
                        text::one_line(&format!("{name} is compiled on this host, since {why}."))
                    );
                }
            }
        }
        let _slot = slots.take()?;
        let error = Command::new(program).args(arguments).exec();
        Err(error).with_context(|| format!("cannot run {}", program.display()))
    }
}
