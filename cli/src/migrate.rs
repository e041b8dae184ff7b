//! `headroom migrate` moves a stopped server's data directory to PostgreSQL and a bucket.

use anyhow::Result;
use headroom_proto::v1;

use crate::{
    output::{entries_and_size, print},
    server::ServerCommand,
    terminal,
};

#[derive(clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    server: ServerCommand,
}

impl Migrate {
    pub fn run(self) -> Result<()> {
        let (config, file) = self.server.configure()?;
        file.finish_allowing(&["worker"])?;
        let (dir, mut bar) = (config.data_dir().display().to_string(), None);
        let show = |progress: v1::CacheProgress, entries| {
            let bar = bar.get_or_insert_with(|| terminal::progress("", Some(entries)));
            bar.set_position(progress.entries);
            bar.set_message(entries_and_size(progress));
        };
        let moved = tokio::runtime::Runtime::new()?.block_on(headroom_server::migrate(config, show))?;
        drop(bar);
        let damaged = if moved.dropped > 0 {
            format!(", less {} that were damaged", moved.dropped)
        } else {
            String::new()
        };
        print(format_args!(
            "Moved {}{damaged}, with the tokens, pools, history and records of builds.\n\
             Start `headroom server` with the same flags. It uses {dir} as its cache.",
            entries_and_size(moved)
        ))
    }
}
