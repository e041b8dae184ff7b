//! `headroom history` lists, exports, imports or forgets the memory and time that actions have needed.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use headroom_proto::{ByteSize, PoolName, v1};
use headroom_support::blocking;

use crate::{
    client::Client,
    output::{format_seconds, print, print_json, table},
};

/// The number of entries in one import request, which keeps it well within the limit on a message.
const IMPORT_BATCH_SIZE: usize = 5000;

#[derive(clap::Args)]
#[command(subcommand_precedence_over_arg = true)]
pub struct History {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    filter: Filter,
    /// How many outputs to list, the heaviest first; 0 lists all
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: u64,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Args)]
struct Filter {
    /// Only actions whose source file or output matches this glob, such as `hlo_eval*.cc`
    pattern: Option<String>,
    /// Only this pool
    #[arg(long)]
    pool: Option<PoolName>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the history as JSON, for `import` at another site
    Export(Filter),
    /// Add an exported history. What this farm has measured itself is kept
    Import {
        /// The file, or - for standard input
        file: PathBuf,
        /// Put every entry in this pool, in place of the one that it names
        #[arg(long)]
        pool: Option<PoolName>,
    },
    /// Forget what some actions have needed, or all
    Forget {
        #[command(flatten)]
        filter: Filter,
        /// Forget the whole of the instance's history
        #[arg(long, conflicts_with_all = ["pattern", "pool"])]
        all: bool,
    },
}

impl History {
    pub async fn run(self) -> Result<()> {
        if self.action.is_some() && (self.filter.pattern.is_some() || self.filter.pool.is_some()) {
            bail!("put the pattern and --pool after the subcommand's name");
        }
        match &self.action {
            None if self.json => print_json(&self.fetch(&self.filter, self.limit).await?),
            None => print(render(&self.fetch(&self.filter, self.limit).await?)),
            Some(Action::Export(filter)) => print_json(&self.fetch(filter, 0).await?),
            Some(Action::Import { file, pool }) => self.import(file, pool.as_ref()).await,
            Some(Action::Forget { filter, all }) => {
                if !all && filter.pool.is_none() && filter.pattern.as_ref().is_none_or(String::is_empty) {
                    bail!("say what to forget: a pattern, --pool, or --all");
                }
                let request = v1::ForgetHistoryRequest { selection: Some(self.selection(filter)) };
                let reply = self.client.call(async |admin| admin.forget_history(request).await).await?;
                if self.json {
                    print_json(&reply)
                } else {
                    print(format!("outputs forgotten: {}", reply.forgotten))
                }
            }
        }
    }

    fn selection(&self, filter: &Filter) -> v1::HistorySelection {
        v1::HistorySelection {
            instance: self.client.instance(),
            pool: filter.pool.as_ref().map(PoolName::to_string).unwrap_or_default(),
            pattern: filter.pattern.clone().unwrap_or_default(),
        }
    }

    async fn fetch(&self, filter: &Filter, limit: u64) -> Result<Vec<v1::HistoryEntry>> {
        let request = v1::ListHistoryRequest { selection: Some(self.selection(filter)), limit };
        let mut stream = self.client.call(async |admin| admin.list_history(request).await).await?;
        let mut entries = Vec::new();
        while let Some(entry) = stream.message().await.map_err(|status| self.client.status_error(&status))? {
            entries.push(entry);
        }
        Ok(entries)
    }

    async fn import(&self, file: &Path, pool: Option<&PoolName>) -> Result<()> {
        let (name, source) = (file.display().to_string(), file.to_owned());
        let read = move || {
            let mut bytes = Vec::new();
            if source.as_os_str() == "-" {
                std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
            } else {
                std::fs::read(source)
            }
        };
        let bytes = blocking(read).await?.with_context(|| format!("cannot read {name}"))?;
        let text = headroom_support::config_file::decode(&bytes)
            .with_context(|| format!("{name} is not UTF-8 text"))?;
        let mut entries: Vec<v1::HistoryEntry> = serde_json::from_str(&text)
            .with_context(|| format!("{name} is not what `headroom history export` prints"))?;
        if let Some(pool) = pool {
            for entry in &mut entries {
                entry.pool = pool.to_string();
            }
        }
        let (mut imported, bar) = (0, crate::terminal::progress("importing", Some(entries.len() as u64)));
        for chunk in entries.chunks(IMPORT_BATCH_SIZE) {
            let request =
                v1::ImportHistoryRequest { instance: self.client.instance(), entries: chunk.to_vec() };
            imported += self.client.call(async |admin| admin.import_history(request).await).await?.imported;
            bar.inc(chunk.len() as u64);
        }
        drop(bar);
        if self.json {
            return print_json(&v1::ImportHistoryResponse { imported });
        }
        print(format!("entries imported: {imported}, already known: {}", entries.len() as u64 - imported))
    }
}

fn render(entries: &[v1::HistoryEntry]) -> String {
    if entries.is_empty() {
        return "No such action has run in this instance.".into();
    }
    let rows = entries.iter().map(|entry| {
        let if_finished = |text: String| if entry.cpus > 0 { text } else { "-".into() };
        [
            if entry.at_least_bytes > entry.peak_bytes {
                format!("> {}", ByteSize(entry.at_least_bytes))
            } else {
                ByteSize(entry.peak_bytes).to_string()
            },
            if_finished(if entry.duration_ms < 10_000 {
                format!("{:.1}s", entry.duration_ms as f64 / 1000.0)
            } else {
                format_seconds(entry.duration_ms / 1000)
            }),
            if_finished(entry.cpus.to_string()),
            entry.pool.clone(),
            entry.flags.chars().take(6).collect(),
            entry.name.clone(),
        ]
    });
    table(["PEAK", "TIME", "CORES", "POOL", "FLAGS", "ACTION"], rows)
}
