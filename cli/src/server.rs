//! `headroom server` runs the cache and the scheduler. `up`, `migrate` and `adopt` take its flags too.

use std::{io::Write, path::PathBuf};

use headroom_proto::Invalid;
use headroom_server::{Server, ServerArgs, ServerConfig};
use headroom_support::{
    config_file::Table,
    logging::{LogArgs, LogFormat},
    process,
};

#[derive(clap::Args)]
pub struct ServerCommand {
    /// A TOML file of settings
    #[arg(long, env = "HEADROOM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    logs: LogArgs,
    #[command(flatten)]
    server: ServerArgs,
}

impl ServerCommand {
    pub fn logs(&self) -> LogFormat {
        self.logs.log_format.unwrap_or_default()
    }

    /// Returns the server's configuration, and the keys of the config file that it did not take.
    pub fn configure(self) -> Result<(ServerConfig, Table), Invalid> {
        ServerConfig::read(self.server, self.config)
    }

    pub fn run(self) -> Result<(), Invalid> {
        let (logs, (config, file)) = (self.logs(), self.configure()?);
        file.finish_allowing(&["worker"])?;
        process::run_service(logs, async {
            let mut signals = process::Signals::catch()?;
            let server = tokio::select! {
                server = Server::open(config) => server?,
                _ = signals.next() => return Ok(()),
            };
            let on_stop = server.on_stop();
            tokio::select! {
                outcome = serve(server) => outcome?,
                _ = signals.next() => on_stop.await,
            }
            Ok(())
        })
    }
}

/// Opens the port, prints its URL, and serves until an error. That line is all that goes to standard output, so that
/// scripts can read it.
pub async fn serve(server: Server) -> Result<(), Invalid> {
    let (url, serving) = server.listen()?;
    tracing::info!("the pages are at {}/", url.for_http());
    _ = writeln!(std::io::stdout(), "listening on {url}");
    Err(serving.await)
}
