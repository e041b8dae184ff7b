//! `headroom whoami` says whom the server takes the user for, and what the user may do.

use anyhow::Result;
use headroom_proto::v1::{self, logins_client::LoginsClient};
use headroom_support::text;

use crate::{
    client::Client,
    output::{format_time, instance_label, print, print_json, table},
};

#[derive(clap::Args)]
pub struct Whoami {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Whoami {
    pub async fn run(self) -> Result<()> {
        let identity = self
            .client
            .call_service(LoginsClient::new, async |logins| logins.who_am_i(v1::WhoAmIRequest {}).await)
            .await?;
        if self.json {
            return print_json(&identity);
        }
        print(format!(
            "Server: {}\n{}",
            self.client.connect.url(),
            render(&identity, &self.client.instance())
        ))
    }
}

/// Describes `identity`, whose commands use `instance`.
pub fn render(identity: &v1::Identity, instance: &str) -> String {
    let mut lines =
        vec![format!("User: {}", identity.user), format!("Instance: {}", instance_label(instance))];
    lines.extend((!identity.groups.is_empty()).then(|| format!("Groups: {}", identity.groups.join(", "))));
    lines.extend(identity.token.as_ref().map(|token| match (token.expires_seconds, token.kind.as_str()) {
        (0, _) => format!("Token: {}, which never expires", token.id),
        (end, "login") => {
            format!("Token: {}, which is renewed if you use it before {}", token.id, format_time(end))
        }
        (end, _) => format!("Token: {}, which expires at {}", token.id, format_time(end)),
    }));
    let rows = identity.scopes.iter().map(|scope| {
        let instances: Vec<_> = scope.instances.iter().map(|name| instance_label(name)).collect();
        let pools = [&scope.pools[..], &identity.worker_pools].concat();
        [
            scope.roles.join(","),
            instances.join(","),
            if pools.is_empty() { "(all)".into() } else { pools.join(",") },
        ]
    });
    let lines: Vec<_> = lines.iter().map(|line| text::one_line(line)).collect();
    format!("{}\n\n{}", lines.join("\n"), table(["ROLES", "INSTANCES", "POOLS"], rows))
}
