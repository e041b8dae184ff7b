//! `headroom token` creates, lists, revokes or reinstates tokens.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use headroom_client::connect::ConnectArgs;
use headroom_proto::v1;
use headroom_support::{blocking, clock, dirs};
use tokio::{
    fs::{self, File},
    io::AsyncWriteExt,
};

use crate::{
    client::Client,
    output::{format_time, instance_label, print, print_json, table},
};

#[derive(clap::Args)]
pub struct Token {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a token, and print it. It cannot be shown again
    Create(Create),
    /// List the tokens. This is the default
    List,
    /// Revoke tokens. Their calls and workers are cut off
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Revoke {
        /// As `headroom token list` shows them
        #[arg(group = "which", value_name = "ID")]
        ids: Vec<String>,
        /// Revoke all of this user's
        #[arg(long, group = "which")]
        user: Option<String>,
    },
    /// Make tokens work again after the farm has been restored from a backup
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Reinstate {
        /// As `headroom token list` shows them
        #[arg(group = "which", value_name = "ID")]
        ids: Vec<String>,
        /// Reinstate all of this user's
        #[arg(long, group = "which")]
        user: Option<String>,
        /// Reinstate all. First revoke those that were revoked after the backup was taken
        #[arg(long, group = "which")]
        all: bool,
    },
}

#[derive(clap::Args)]
struct Create {
    /// Whose it is. All of one user's tokens share that user's part of the farm
    user: String,
    /// read, execute, write (results, for CI), worker or admin. It may be repeated
    #[arg(long = "role", required = true, value_name = "ROLE")]
    roles: Vec<String>,
    /// An instance that it may use, such as physics or 'physics/*'. It may be repeated
    /// [default: the unnamed one; for admin, all]
    #[arg(long = "instance", value_name = "NAME")]
    instances: Vec<String>,
    /// A pool that a worker may join, or in which a user's actions may run. It may be repeated
    /// [default: for a worker, default; for a user, all]
    #[arg(long = "pool", value_name = "POOL")]
    pools: Vec<String>,
    /// How long it lasts, such as 12h or 30d, or "never"
    #[arg(long, value_name = "TIME", default_value = "1year", value_parser = parse_lifetime)]
    expires: u64,
    /// Write it to this new file, which only you can read, in place of printing it
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Parses a token's lifetime into seconds. "never" gives zero, which means that the token never expires.
pub fn parse_lifetime(text: &str) -> Result<u64> {
    match text.trim().to_ascii_lowercase().as_str() {
        "never" => Ok(0),
        text => (humantime::parse_duration(text)
            .ok()
            .map(|lifetime| lifetime.as_secs())
            .filter(|seconds| *seconds > 0))
        .ok_or_else(|| anyhow!("write a time with its unit, such as 12h or 30d, or \"never\"")),
    }
}

impl Token {
    pub async fn run(self) -> Result<()> {
        let client = blocking(|| Client::with_saved_login(self.connect)).await??;
        match self.action.unwrap_or(Action::List) {
            Action::Create(create) => create.run(&client, self.json).await,
            Action::List => {
                let tokens =
                    client.list(async |admin| admin.list_tokens(v1::ListTokensRequest {}).await).await?;
                if self.json { print_json(&tokens) } else { print(render_list(&tokens)) }
            }
            Action::Reinstate { ids, user, .. } => {
                // The server takes an empty user to mean every suspended token.
                anyhow::ensure!(
                    user.as_ref().is_none_or(|user| !user.is_empty()),
                    "--user is empty. Name one, or pass --all"
                );
                let request = v1::ReinstateTokensRequest { ids, user: user.unwrap_or_default() };
                let reply = client.call(async |admin| admin.reinstate_tokens(request).await).await?;
                match &reply.reinstated[..] {
                    _ if self.json => print_json(&reply),
                    [] => print("no such token is suspended"),
                    tokens => tokens.iter().try_for_each(|token| {
                        print(format!("reinstated token {} of {}", token.id, token.user))
                    }),
                }
            }
            Action::Revoke { ids, user } => {
                let request = v1::RevokeTokensRequest { ids, user: user.unwrap_or_default() };
                let revoked = client.call(async |admin| admin.revoke_tokens(request).await).await?;
                if self.json {
                    return print_json(&revoked);
                }
                revoked
                    .revoked
                    .iter()
                    .try_for_each(|token| print(format!("revoked token {} of {}", token.id, token.user)))
            }
        }
    }
}

impl Create {
    async fn run(self, client: &Client, json: bool) -> Result<()> {
        let Self { user, roles, instances, pools, expires, output } = self;
        // The file is created before the token, since a bad path could otherwise lose the only admin token.
        let output = match output.map(dirs::expand_home) {
            Some(path) => {
                let file = File::options().write(true).create_new(true).mode(0o600).open(&path).await;
                Some((file.with_context(|| format!("cannot create {}", path.display()))?, path))
            }
            None => None,
        };
        let request = v1::CreateTokenRequest { user, roles, instances, pools, lifetime_seconds: expires };
        let created = client.call(async |admin| admin.create_token(request).await).await;
        if let (Err(_), Some((_, path))) = (&created, &output) {
            _ = fs::remove_file(path).await;
        }
        let mut created = created?;
        if let Some((file, path)) = output {
            match write_secret(file, &created.secret).await {
                Ok(()) => created.secret.clear(),
                Err(error) => {
                    eprintln!("warning: cannot write {}, so the token is printed: {error}", path.display());
                }
            }
        }
        if !created.enforced {
            eprintln!("warning: the server ignores tokens until it is started with --auth");
        }
        if json {
            return print_json(&created);
        }
        eprintln!("{}", render_list(created.token.as_slice()));
        if created.secret.is_empty() { Ok(()) } else { print(created.secret) }
    }
}

async fn write_secret(mut file: File, secret: &str) -> std::io::Result<()> {
    file.write_all(format!("{secret}\n").as_bytes()).await?;
    // Tokio writes in the background, and only `flush` reports the error of that write.
    file.flush().await?;
    file.sync_all().await
}

fn render_list(tokens: &[v1::Token]) -> String {
    let rows = tokens.iter().map(|token| {
        let instances = token.instances.iter().map(|name| instance_label(name));
        let expires: String = match token.expires_seconds {
            0 => "never".into(),
            _ => format!(
                "{}{}",
                format_time(token.expires_seconds),
                if token.expires_seconds <= clock::now_seconds() { " (expired)" } else { "" }
            ),
        };
        [
            token.id.clone(),
            token.user.clone(),
            match token.kind.as_str() {
                "" => token.roles.join(","),
                kind => format!("{} ({kind})", token.roles.join(",")).trim_start().into(),
            },
            instances.collect::<Vec<_>>().join(","),
            [&token.pools[..], &token.action_pools].concat().join(","),
            expires + if token.suspended { " (suspended)" } else { "" },
        ]
    });
    table(["ID", "USER", "ROLES", "INSTANCES", "POOLS", "EXPIRES"], rows)
}
