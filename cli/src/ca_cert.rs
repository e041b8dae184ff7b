//! `headroom ca-cert` prints the certificate of the certificate authority that a farm made for itself.

use anyhow::{Context, Result};
use headroom_client::connect::ConnectArgs;
use headroom_support::blocking;

use crate::{client::Client, exit::Exit, output::print};

#[derive(clap::Args)]
pub struct CaCert {
    #[command(flatten)]
    connect: ConnectArgs,
}

impl CaCert {
    pub async fn run(self) -> Result<()> {
        let Client { connect, .. } = blocking(|| Client::with_saved_login(self.connect)).await??;
        let url = connect.url().with_tls();
        let connect = ConnectArgs { server: Some(url.clone()), ca_cert: None, ..connect };
        let authority = connect.fetch_farm_ca().await.map_err(|error| Exit::Unreachable.error(error.0))?;
        let why =
            || format!("{url} has a certificate that this host trusts already, so clients need no other");
        print(authority.with_context(why)?.trim_end())
    }
}
