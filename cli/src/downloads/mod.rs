//! `headroom downloads` lists, imports or deletes the archives that the farm keeps for Bazel's downloads.

mod import;

use std::path::PathBuf;

use anyhow::Result;
use headroom_proto::{
    ByteSize,
    v1::{self, archives_client::ArchivesClient},
};
use headroom_support::text;
use tonic::Code;

use crate::{
    client::Client,
    output::{format_time, print, print_json, table},
};

#[derive(clap::Args)]
pub struct Downloads {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the archives. This is the default
    List,
    /// Add files that were downloaded elsewhere. Every user of the farm can then fetch them by their checksums
    Import {
        /// A Bazel repository cache, a directory of archives, or one archive
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Delete archives
    Delete {
        /// The start of an archive's SHA-256, as the list shows it
        #[arg(required = true, value_name = "SHA256")]
        hashes: Vec<String>,
    },
}

/// Returns what the farm's archives take, and whether it serves downloads. A server of an earlier release serves none.
pub async fn stats(client: &Client) -> Result<v1::ArchiveStats> {
    let get = async |archives: &mut ArchivesClient<_>| match archives
        .get_archive_stats(v1::GetArchiveStatsRequest {})
        .await
    {
        Err(status) if status.code() == Code::Unimplemented => Ok(v1::ArchiveStats::default().into()),
        reply => reply,
    };
    client.call_service(ArchivesClient::new, get).await
}

impl Downloads {
    pub async fn run(self) -> Result<()> {
        let Self { action, json, client } = self;
        match action.unwrap_or(Action::List) {
            Action::List => {
                let list = async |archives: &mut ArchivesClient<_>| {
                    archives.list_archives(v1::ListArchivesRequest {}).await
                };
                let (archives, stats) =
                    (client.list_service(ArchivesClient::new, list).await?, stats(&client).await?);
                if json {
                    print_json(&serde_json::json!({ "stats": stats, "archives": archives }))
                } else {
                    print(render(stats, archives))
                }
            }
            Action::Import { paths } => import::run(&client, paths, json).await,
            Action::Delete { hashes } => {
                let mut deleted = Vec::new();
                for sha256 in hashes {
                    let delete = async |archives: &mut ArchivesClient<_>| {
                        archives.delete_archive(v1::DeleteArchiveRequest { sha256 }).await
                    };
                    let archive = client.call_service(ArchivesClient::new, delete).await?;
                    if !json {
                        print(format!("deleted {}", text::one_line(&archive.name)))?;
                    }
                    deleted.push(archive);
                }
                if json { print_json(&deleted) } else { Ok(()) }
            }
        }
    }
}

fn render(stats: v1::ArchiveStats, archives: Vec<v1::Archive>) -> String {
    let rows = archives.into_iter().map(|archive| {
        let added = format!("{:.10}", format_time(archive.added_seconds));
        [
            format!("{:.12}", archive.sha256),
            ByteSize(archive.size_bytes).to_string(),
            added,
            archive.user,
            archive.name,
        ]
    });
    format!(
        "{} of {} in {}\n\n{}",
        ByteSize(stats.used_bytes),
        ByteSize(stats.max_bytes),
        text::counted(stats.archives, "archive"),
        table(["SHA256", "SIZE", "ADDED", "BY", "FROM"], rows)
    )
}
