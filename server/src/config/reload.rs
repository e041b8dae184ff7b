//! Applies changes to the config file and to the TLS files while the server runs.
//!
//! The files are polled, since a home directory on NFS gives no notice of changes.

use std::{convert::Infallible, fs, path::PathBuf, sync::Arc, time::Duration};

use headroom_proto::Invalid;
use headroom_support::{blocking, config_file::Table};

use super::{ServerArgs, ServerConfig};
use crate::frontend::Listener;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Changes to these keys and tables apply at once. All others need a restart.
const RELOADED_KEYS: &[&str] =
    &["users", "groups", "login", "downloads", "images", "instances", "certificates", "public-instances"];

/// The flags and the file from which a config was read.
#[derive(Debug, Clone)]
pub struct Source {
    pub args: ServerArgs,
    pub path: Option<PathBuf>,
    pub file: Table,
}

/// The task that reloads a server's settings.
pub struct Reloader {
    /// The config with which the server started. The server shares its reloadable parts.
    running: ServerConfig,
    listener: Arc<Listener>,
}

/// Some files, and their contents as they were last seen and last applied.
struct WatchedFiles {
    paths: Vec<PathBuf>,
    seen: Vec<Option<Vec<u8>>>,
    applied: Option<Vec<Option<Vec<u8>>>>,
}

impl WatchedFiles {
    fn new(paths: impl Iterator<Item = PathBuf>) -> Self {
        Self { paths: paths.collect(), seen: Vec::new(), applied: None }
    }

    /// Returns true if the files should be applied now. They must be the same at two polls in a row, so that a file is
    /// not applied while it is being saved. This call blocks.
    fn poll(&mut self) -> bool {
        // A pipe cannot be read a second time.
        let now: Vec<_> =
            self.paths.iter().map(|path| path.is_file().then(|| fs::read(path).ok())?).collect();
        let is_settled = std::mem::replace(&mut self.seen, now) == self.seen;
        is_settled
            && self.seen.iter().any(Option::is_some)
            && self.applied.replace(self.seen.clone()).is_none_or(|before| before != self.seen)
    }
}

impl Reloader {
    pub fn new(running: ServerConfig, listener: Arc<Listener>) -> Self {
        Self { running, listener }
    }

    /// Polls the files for as long as the server runs.
    pub async fn run(self) -> Infallible {
        let tls =
            self.running.tls.iter().flat_map(|tls| [&tls.cert, &tls.key].into_iter().chain(&tls.client_ca));
        let state = Arc::new(parking_lot::Mutex::new((
            WatchedFiles::new(self.running.source.path.iter().cloned()),
            WatchedFiles::new(tls.cloned()),
            self.running.source.file.clone(),
        )));
        let reloader = Arc::new(self);
        loop {
            let (reloader, state) = (reloader.clone(), state.clone());
            let poll = move || {
                let (config, tls, applied_file) = &mut *state.lock();
                if config.poll()
                    && let Err(error) = reloader.reload_config(applied_file)
                {
                    tracing::error!(
                        "the server keeps its earlier settings, since the new ones are wrong: {error}"
                    );
                    reloader.running.reload_error.set(error.to_string().into());
                }
                if tls.poll()
                    && let Err(error) = reloader.reload_tls()
                {
                    tracing::error!(
                        "the server keeps its earlier certificate, since the new one is wrong: {error}"
                    );
                }
            };
            _ = blocking(poll).await;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Reads the config file again, and applies it whole or not at all. `applied_file` is the file as it was last applied.
    fn reload_config(&self, applied_file: &mut Table) -> Result<(), Invalid> {
        let running = &self.running;
        let (new, rest) = ServerConfig::read(running.source.args.clone(), running.source.path.clone())?;
        rest.finish_allowing(&["worker"])?;
        running.reload_error.set(Arc::default());
        running.auth.rules.set(new.auth.rules.get());
        running.execution.user_limits.set(new.execution.user_limits.get());
        running.downloads.set(new.downloads.get());
        running.execution.images.set(new.execution.images.get());
        running.store.rules.set(new.store.rules.get());

        let changed = |since: &Table, is_reloaded: bool| {
            let keys = since.differing_keys(&new.source.file).into_iter();
            keys.filter(|key| RELOADED_KEYS.contains(&key.as_str()) == is_reloaded)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let (applied, waiting) = (changed(applied_file, true), changed(&running.source.file, false));
        if !waiting.is_empty() {
            tracing::warn!("restart the server to apply the changes to: {waiting}");
        }
        if !applied.is_empty() {
            tracing::info!("the server has applied the changes to: {applied}");
        }
        *applied_file = new.source.file;
        Ok(())
    }

    fn reload_tls(&self) -> Result<(), Invalid> {
        self.listener
            .tls
            .as_ref()
            .zip(self.running.tls.as_ref())
            .map_or(Ok(()), |(tls, files)| tls.reload(files))
    }
}
