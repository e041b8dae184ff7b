//! `headroom cache` counts, verifies or backs up the cache, or deletes from it.

use std::path::PathBuf;

use anyhow::Result;
use headroom_client::connect::Connection;
use headroom_proto::{
    ByteSize, Instance,
    v1::{self, admin_client::AdminClient},
};
use tonic::{Response, Status, Streaming};

use crate::{
    client::Client,
    exit::Exit,
    output::{entries_and_size, instance_label, print, print_json, store_summary, table},
    terminal,
};

#[derive(clap::Args)]
pub struct Cache {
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
    /// Show what the store and each instance hold. This is the default
    Stats,
    /// Read everything, and drop what is corrupt. It exits 6 if anything was
    Verify,
    /// Delete one action's cached result, one value, or all that an instance holds
    #[command(group = clap::ArgGroup::new("what").required(true))]
    Delete {
        /// The action's digest, as HASH or HASH/SIZE. Bazel's `--execution_log_json_file` has it
        #[arg(group = "what")]
        digest: Option<String>,
        /// What follows kv/ in the URL of a value of ccache's or sccache's
        #[arg(long, group = "what")]
        key: Option<String>,
        /// Every result, value and blob of the instance
        #[arg(long, group = "what")]
        all: bool,
        /// Every result that instances share under this name, as in the config's `share-results`
        #[arg(long, group = "what", value_name = "NAME", value_parser = Instance::sharing_group)]
        shared: Option<Instance>,
    },
    /// Copy the running server's data. To restore it, start a server with the copy as its --data-dir
    Backup {
        /// A new directory on the server's host
        directory: PathBuf,
    },
}

impl Cache {
    pub async fn run(self) -> Result<()> {
        let instance = self.client.instance();
        match self.action.as_ref().unwrap_or(&Action::Stats) {
            Action::Stats => {
                let stats = self
                    .client
                    .call(async |admin| admin.get_cache_stats(v1::GetCacheStatsRequest {}).await)
                    .await?;
                self.show(&stats, render_stats(&stats))
            }
            Action::Verify => {
                let totals = self
                    .run_with_progress(async |admin| admin.verify_cache(v1::VerifyCacheRequest {}).await)
                    .await?;
                self.show(&totals, format!("read {}", entries_and_size(totals)))?;
                if totals.dropped > 0 {
                    return Err(Exit::CheckFailed.error(format!(
                        "{} were corrupt, and have been dropped. Builds will make them again. Check the server's disk",
                        totals.dropped
                    )));
                }
                Ok(())
            }
            Action::Backup { directory } => {
                let directory = std::path::absolute(directory)?.display().to_string();
                let request = v1::BackUpCacheRequest { directory: directory.clone() };
                let totals = self.run_with_progress(async |admin| admin.back_up_cache(request).await).await?;
                let left_out = if totals.dropped > 0 {
                    format!(", but for {} that were evicted meanwhile or corrupt", totals.dropped)
                } else {
                    String::new()
                };
                self.show(
                    &totals,
                    format!(
                        "copied {} to {directory} on the server's host{left_out}",
                        entries_and_size(totals)
                    ),
                )
            }
            Action::Delete { digest: Some(digest), .. } => {
                let hash = digest.trim().split(['/', ':']).next().unwrap_or_default();
                let request = v1::DeleteResultRequest { instance, action_hash: hash.into() };
                let reply = self.client.call(async |admin| admin.delete_result(request).await).await?;
                self.show_deletion(reply, &format!("cached result for {hash}"))
            }
            Action::Delete { key: Some(key), .. } => {
                let request = v1::DeleteValueRequest { instance, key: key.trim().into() };
                let reply = self.client.call(async |admin| admin.delete_value(request).await).await?;
                self.show_deletion(reply, &format!("value under {key:?}"))
            }
            Action::Delete { shared, .. } => self.clear(shared.as_ref()).await,
        }
    }

    /// Deletes all that the sharing group `shared` holds, or else all that the instance holds.
    async fn clear(&self, shared: Option<&Instance>) -> Result<()> {
        let group = shared.and_then(|group| Instance::sharing_group_in(group.as_str()));
        let request = v1::ClearCacheRequest {
            instance: self.client.instance(),
            sharing_group: group.unwrap_or_default().into(),
        };
        let (place, flag) = match group {
            Some(name) => (format!("sharing group {name:?}"), "--shared"),
            None => (format!("instance {:?}", request.instance), "--instance"),
        };
        let totals = self.run_with_progress(async |admin| admin.clear_cache(request).await).await?;
        if totals.entries == 0 {
            return Err(Exit::NotFound.error(format!(
                "{place} holds nothing. {flag} takes one whole name, as `headroom cache stats` lists them"
            )));
        }
        self.show(
            &totals,
            format!("deleted {} of the {} in {place}", totals.dropped, entries_and_size(totals)),
        )
    }

    fn show(&self, data: &impl serde::Serialize, text: String) -> Result<()> {
        if self.json { print_json(data) } else { print(text) }
    }

    fn show_deletion(&self, reply: v1::DeleteResultResponse, what: &str) -> Result<()> {
        if !reply.deleted {
            return Err(Exit::NotFound.error(format!(
                "instance {:?} has no {what}. Check that, and --instance",
                self.client.instance()
            )));
        }
        self.show(&reply, format!("deleted the {what}"))
    }

    /// Starts a pass over the store with `start`, shows its progress however long it takes, and returns its totals.
    async fn run_with_progress(
        &self,
        start: impl AsyncFnOnce(
            &mut AdminClient<Connection>,
        ) -> Result<Response<Streaming<v1::CacheProgress>>, Status>,
    ) -> Result<v1::CacheProgress> {
        let stats = self
            .client
            .call(async |admin| admin.get_cache_stats(v1::GetCacheStatsRequest {}).await)
            .await
            .ok();
        let entries = match &self.action {
            Some(Action::Delete { shared, .. }) => stats.and_then(|stats| {
                let name =
                    shared.as_ref().map_or_else(|| self.client.instance(), |group| group.as_str().into());
                Some(stats.instances.iter().find(|instance| instance.name == name)?.entries)
            }),
            _ => stats.and_then(|stats| Some(stats.store?.entries)),
        };
        let (mut reports, mut latest) = (self.client.call(start).await?, v1::CacheProgress::default());
        let bar = terminal::progress(&entries_and_size(latest), entries);
        while let Some(report) =
            reports.message().await.map_err(|status| self.client.status_error(&status))?
        {
            latest = report;
            bar.set_position(latest.entries);
            bar.set_message(entries_and_size(latest));
        }
        Ok(latest)
    }
}

fn render_stats(stats: &v1::CacheStats) -> String {
    let rows = stats.instances.iter().map(|instance| {
        [
            instance_label(&instance.name),
            ByteSize(instance.used_bytes).to_string(),
            if instance.quota_bytes == 0 { "-".into() } else { ByteSize(instance.quota_bytes).to_string() },
            instance.entries.to_string(),
        ]
    });
    format!(
        "{}\n\n{}",
        store_summary(stats.store.unwrap_or_default()),
        table(["INSTANCE", "USED", "QUOTA", "ENTRIES"], rows)
    )
}
