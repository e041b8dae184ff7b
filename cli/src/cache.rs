//! `headroom cache`.

use anyhow::{Result, bail};
use headroom_proto::v1;

use crate::client::{Client, print, print_json};

#[derive(clap::Subcommand)]
pub enum Cache {
    /// Delete one action's cached result, so that it runs again
    Delete {
        /// The action's digest, as HASH or HASH/SIZE. Bazel's `--execution_log_json_file` has it
        digest: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        client: Client,
    },
}

impl Cache {
    pub async fn run(self) -> Result<()> {
        let Self::Delete { digest, json, client } = self;
        let hash = digest.trim().split(['/', ':']).next().unwrap_or_default();
        let request = v1::DeleteResultRequest { instance: client.instance(), action_hash: hash.into() };
        if !client.call(async |admin| admin.delete_result(request).await).await?.deleted {
            bail!(
                "instance {:?} has no cached result for {hash}. Check the digest, and --instance",
                client.instance()
            );
        }
        if json {
            print_json(&v1::DeleteResultResponse { deleted: true })
        } else {
            print(format!("deleted the result of {hash}"))
        }
    }
}
