//! `headroom cancel` stops a build, some actions, or all that a user has in progress.

use anyhow::{Result, ensure};
use headroom_proto::v1;
use headroom_support::text;

use crate::{
    client::Client,
    output::{print, print_json},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Cancel {
    /// A build's invocation id, or an action's id, source file, output or target
    #[arg(group = "which")]
    what: Option<String>,
    /// Cancel all of this user's builds. For another user, that takes the role admin
    #[arg(long, group = "which")]
    user: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Cancel {
    pub async fn run(self) -> Result<()> {
        ensure!(self.user.as_ref().is_none_or(|user| !user.is_empty()), "--user is empty. Name a user");
        let (query, user) = (self.what.unwrap_or_default(), self.user.unwrap_or_default());
        let request = v1::CancelRequest { instance: self.client.instance(), query, user };
        let counts = self.client.call(async |admin| admin.cancel(request).await).await?;
        if self.json {
            return print_json(&counts);
        }
        let spared = match counts.spared {
            0 => String::new(),
            count => format!(", and left {count} that another build waits for too"),
        };
        print(format!("cancelled {}{spared}", text::counted(counts.cancelled, "action")))
    }
}
