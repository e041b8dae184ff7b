//! `headroom invite` prints a command with which one person can log in, once.

use anyhow::Result;
use headroom_client::connect::ConnectArgs;
use headroom_proto::v1::{self, logins_client::LoginsClient};
use headroom_support::{blocking, text};

use crate::{
    client::Client,
    output::{format_time, print, print_json},
    token::parse_lifetime,
};

#[derive(clap::Args)]
pub struct Invite {
    /// The person's name on the farm
    user: String,
    /// Give what the server's config gives this group, now and as that changes. It may be repeated
    #[arg(long = "group", value_name = "GROUP", value_delimiter = ',', conflicts_with_all = ["roles", "instances", "pools"])]
    groups: Vec<String>,
    /// read, execute, write or admin. It may be repeated
    #[arg(long = "role", value_name = "ROLE", default_value = "execute")]
    roles: Vec<String>,
    /// An instance that the person may use. It may be repeated [default: the unnamed one; for admin, all]
    #[arg(long = "instance", value_name = "NAME")]
    instances: Vec<String>,
    /// A pool in which the person's actions may run. It may be repeated [default: all]
    #[arg(long = "pool", value_name = "POOL")]
    pools: Vec<String>,
    /// How long the invitation can be used, up to 30d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_lifetime)]
    expires: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

impl Invite {
    pub async fn run(self) -> Result<()> {
        let Self { user, groups, roles, instances, pools, expires, json, connect } = self;
        let client = blocking(|| Client::with_saved_login(connect)).await??;
        let request = v1::InviteRequest { user, groups, roles, instances, pools, lifetime_seconds: expires };
        let reply =
            client.call_service(LoginsClient::new, async |logins| logins.invite(request).await).await?;
        // The admin's own address for the server is the better one, since the server does not know of proxies.
        let url =
            Some(client.connect.url()).filter(|url| !url.is_local()).map_or_else(|| reply.url.parse(), Ok)?;
        let plaintext = if url.uses_tls() || url.is_local() { "" } else { " --allow-plaintext" };
        let address = url.to_string();
        let words = shlex::try_join(["headroom", "login", &address, "--invitation", &reply.secret])?;
        let (command, token) = (format!("{words}{plaintext}"), reply.token.unwrap_or_default());
        if json {
            return print_json(&serde_json::json!({ "command": command, "token": token }));
        }
        eprintln!(
            "Send this line to {} privately. It works once, until {}.",
            text::one_line(&token.user),
            format_time(token.expires_seconds)
        );
        if client.connect.ca_cert.is_some() {
            eprintln!("They must add --ca-cert to it, with a copy of the certificate that you use.");
        }
        print(command)
    }
}
