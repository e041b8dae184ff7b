//! `headroom login` gets a token with MUNGE or with an invitation, and saves it.

use anyhow::{Context, Result, ensure};
use headroom_client::{
    connect::{ConnectArgs, ServerUrl},
    pin::{self, Expected},
};
use headroom_proto::v1::{self, logins_client::LoginsClient};
use headroom_support::{blocking, munge, text};
use prost::Message;

use crate::{
    client::Client,
    output::{print, print_json},
    saved_login::SavedLogin,
    whoami,
};

#[derive(clap::Args)]
pub struct Login {
    /// The server's address, such as login.example.edu [default: as for --server]
    #[arg(value_name = "SERVER")]
    address: Option<ServerUrl>,
    /// The secret of an invitation, to use in place of MUNGE. `headroom invite` prints the whole command
    #[arg(long, value_name = "SECRET")]
    invitation: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

impl Login {
    pub async fn run(self) -> Result<()> {
        let is_overridden = self.connect.token_file.is_some();
        let mut connect =
            ConnectArgs { server: self.address.or(self.connect.server), token_file: None, ..self.connect };
        let earlier = blocking(move || {
            SavedLogin::check_writable()?;
            // The settings of an earlier login are only defaults, so it does not matter if they are damaged.
            _ = SavedLogin::apply(&mut connect);
            anyhow::Ok(connect)
        })
        .await??;
        let mut connect = ConnectArgs { token_file: None, ..earlier.clone() };
        // A new token would replace one that still works, and that a running build may hold.
        if let Some((identity, secret)) = working_login(earlier).await {
            let (url, user) = (connect.url(), &identity.user);
            ensure!(
                self.invitation.is_none(),
                "you are logged in to {url} as {user} already. To give that up for the invitation, run `headroom logout` first"
            );
            let first_line = format!("You are logged in to {url} already.");
            return save_and_print(connect, identity, secret, &first_line, self.json).await;
        }
        let (request, owner) = if let Some(invitation) = self.invitation {
            let invitation = invitation.trim().to_owned();
            ensure!(!invitation.is_empty(), "--invitation is empty. Paste the whole line that you were sent");
            connect.logging_in =
                Some(pin::split(&invitation).1.map_or(Expected::None, |pin| Expected::Pinned(pin.into())));
            (v1::LogInRequest { invitation, ..Default::default() }, String::new())
        } else {
            let (credential, owner) = make_credential(&mut connect).await?;
            (v1::LogInRequest { credential, ..Default::default() }, format!(", which Unix user {owner} runs"))
        };
        let client = Client::from(connect);
        let reply =
            client.call_service(LoginsClient::new, async |logins| logins.log_in(request).await).await?;
        if is_overridden {
            eprintln!("warning: commands ignore this login while HEADROOM_TOKEN_FILE or --token-file is set");
        }
        let first_line = format!("You are logged in to {}{owner}.", client.connect.url());
        save_and_print(
            client.connect,
            reply.identity.unwrap_or_default(),
            reply.secret,
            &first_line,
            self.json,
        )
        .await
    }
}

/// Returns the identity and the token of the saved login in `connect`, if the server still accepts it.
async fn working_login(connect: ConnectArgs) -> Option<(v1::Identity, String)> {
    let secret = connect.token().await.ok()??;
    let ask = async |logins: &mut LoginsClient<_>| logins.who_am_i(v1::WhoAmIRequest {}).await;
    let identity = Client::from(connect).call_service(LoginsClient::new, ask).await.ok()?;
    identity.token.is_some().then_some((identity, secret))
}

async fn save_and_print(
    connect: ConnectArgs,
    identity: v1::Identity,
    secret: String,
    first_line: &str,
    json: bool,
) -> Result<()> {
    let instance = identity.default_instance.clone();
    blocking(move || SavedLogin::save(&connect, instance, &secret)).await??;
    if json {
        return print_json(&identity);
    }
    print(text::one_line(first_line))?;
    print(whoami::render(&identity, &identity.default_instance))?;
    print("\nTo build on the farm, run `headroom init` in your workspace.")
}

/// Has the server greet this client, and makes a MUNGE credential that is good only for that server. Returns the
/// credential and the server's Unix user. From then on, `connect` trusts only the certificate that this user has named.
async fn make_credential(connect: &mut ConnectArgs) -> Result<(String, String)> {
    // The first call carries no secret, and MUNGE vouches for its answer.
    connect.logging_in = Some(Expected::Any);
    let nonce = uuid::Uuid::new_v4().into_bytes().to_vec();
    let (client, request) = (Client::from(connect.clone()), v1::GreetRequest { nonce: nonce.clone() });
    let reply = client.call_service(LoginsClient::new, async |logins| logins.greet(request).await).await?;
    let without_munge = |error| {
        anyhow::anyhow!(
            "{error}. Log in on a host of the server's own cluster, or ask the farm's operator for an invitation"
        )
    };
    let server = munge::decode(&reply.credential).await.map_err(without_munge)?;
    let greeting = v1::Greeting::decode(&*server.payload).ok().filter(|greeting| greeting.nonce == nonce);
    let v1::Greeting { challenge, pin, .. } =
        greeting.context("the server's greeting was meant for another client")?;
    if pin.is_empty() {
        connect.logging_in = Some(Expected::None);
    } else {
        (connect.server, connect.logging_in) =
            (Some(connect.url().with_tls()), Some(Expected::OnlyPinned(pin.clone())));
    }
    let proof = v1::LoginProof { challenge, url: connect.url().to_string(), pin };
    Ok((
        munge::encode(&proof.encode_to_vec(), Some(server.user_id)).await.map_err(without_munge)?,
        server.user,
    ))
}
