//! `headroom web` prints a link that opens the pages as the user, with no token to paste.

use anyhow::Result;
use headroom_proto::v1::{self, logins_client::LoginsClient};
use headroom_support::text;

use crate::{client::Client, output::print};

#[derive(clap::Args)]
pub struct Web {
    #[command(flatten)]
    client: Client,
}

impl Web {
    /// Prints the link, and starts no browser, since other users of the host could read the link in its arguments.
    pub async fn run(self) -> Result<()> {
        let create = async |logins: &mut LoginsClient<_>| logins.create_link(v1::CreateLinkRequest {}).await;
        let path = self.client.call_service(LoginsClient::new, create).await?.path;
        if path != "/" {
            eprintln!("Open this link within five minutes. It works once.");
        }
        print(format!("{}{}", self.client.connect.url().for_http(), text::one_line(&path)))
    }
}
