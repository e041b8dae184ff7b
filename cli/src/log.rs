//! `headroom log` shows the admin log, which says who changed what on the farm.

use anyhow::Result;
use headroom_proto::v1;

use crate::{
    client::Client,
    output::{format_time, print, print_json, table},
};

#[derive(clap::Args)]
pub struct Log {
    /// Show only the entries that contain this, such as a user's name or a token's id
    search: Option<String>,
    /// How many of the latest entries to show
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Log {
    pub async fn run(self) -> Result<()> {
        let request = v1::ListEventsRequest { search: self.search.unwrap_or_default(), limit: self.limit };
        let reply = self.client.call(async |admin| admin.list_events(request).await).await?;
        if self.json {
            return print_json(&reply);
        }
        let rows =
            reply.events.into_iter().map(|event| [format_time(event.at_ms / 1000), event.user, event.what]);
        print(table(["TIME", "USER", "WHAT"], rows))
    }
}
