//! `headroom server`.

use std::{io::Write, path::PathBuf};

use headroom_proto::{
    Invalid,
    startup::{config_file::Table, process},
};
use headroom_server::{Server, ServerArgs, ServerConfig};

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    server: ServerArgs,
    /// A TOML file of settings
    #[arg(long, env = "HEADROOM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Serve {
    /// The server's settings, and the rest of the config file.
    pub fn configure(self) -> Result<(ServerConfig, Table), Invalid> {
        let mut file = Table::read(self.config.as_deref())?;
        Ok((ServerConfig::new(self.server, &mut file)?, file))
    }

    pub fn run(self) -> Result<(), Invalid> {
        let (config, file) = self.configure()?;
        file.finish_beside(&["worker"])?;
        process::run_service(async {
            let mut signals = process::Signals::catch()?;
            tokio::select! {
                outcome = async { serve(Server::open(config).await?).await } => outcome,
                _ = signals.next() => Ok(()),
            }
        })
    }
}

/// Opens the port and says where it is. That line is all that goes to standard output, for scripts to read.
pub async fn serve(server: Server) -> Result<(), Invalid> {
    let (url, serving) = server.listen()?;
    _ = writeln!(std::io::stdout(), "listening on {url}");
    match serving.await {}
}
