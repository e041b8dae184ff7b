//! `headroom logout` revokes the token of a login, and deletes what was saved.

use anyhow::Result;
use headroom_client::connect::ConnectArgs;
use headroom_proto::v1::{self, logins_client::LoginsClient};
use headroom_support::{blocking, text};

use crate::{client::Client, exit::Exit, output::print, saved_login::SavedLogin};

#[derive(clap::Args)]
pub struct Logout {
    #[command(flatten)]
    connect: ConnectArgs,
}

impl Logout {
    pub async fn run(self) -> Result<()> {
        let client =
            blocking(move || Client::with_saved_login(ConnectArgs { token_file: None, ..self.connect }))
                .await??;
        let url = client.connect.url();
        if !client.is_logged_in {
            return Err(Exit::NotFound.error(format!("you are not logged in to {url}")));
        }
        let revoked = client
            .call_service(LoginsClient::new, async |logins| logins.log_out(v1::LogOutRequest {}).await)
            .await;
        // The login is deleted even if its server has gone for good.
        blocking(move || SavedLogin::delete(&client.connect.url())).await??;
        if let Err(error) = revoked {
            eprintln!(
                "warning: the token is deleted here, but the server did not revoke it: {}",
                text::one_line(&error.to_string())
            );
        }
        print(format!("You are logged out of {url}."))
    }
}
