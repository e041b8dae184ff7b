//! `headroom adopt` records whether a shared store's database is the original, a restored backup or a copy.

use anyhow::Result;
use headroom_server::Provenance;
use headroom_support::text;

use crate::{output::print, server::ServerCommand};

#[derive(clap::Args)]
pub struct Adopt {
    /// What the database is
    #[arg(ignore_case = true)]
    provenance: Provenance,
    #[command(flatten)]
    server: ServerCommand,
}

impl Adopt {
    pub fn run(self) -> Result<()> {
        let (config, file) = self.server.configure()?;
        file.finish_allowing(&["worker"])?;
        let adopted = headroom_server::adopt_database(config, self.provenance);
        let suspended = tokio::runtime::Runtime::new()?.block_on(adopted)?;
        print(match self.provenance {
            Provenance::Original => "This database owns the farm's objects.",
            Provenance::Restored => {
                "This database owns the farm's objects now. Start the servers, and run `headroom cache verify`."
            }
            Provenance::Copy => {
                "This database is a farm of its own now, with none of the original's objects."
            }
        })?;
        if suspended == 0 {
            return Ok(());
        }
        print(format_args!(
            "It has suspended {}. Revoke those that should not work, and then run `headroom token reinstate --all`.",
            text::counted(suspended, "token")
        ))
    }
}
