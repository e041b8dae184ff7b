//! Describes the files of its host that an action used, on which its result depends beside its inputs.
//!
//! A result carries those files' paths and a digest of their state. Before the server serves the result again, a worker
//! of the pool computes that digest afresh. So a changed header or compiler invalidates the results that used it, and
//! no others.

mod paths;
mod snapshot;
mod trees;

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use headroom_proto::{Digest, DigestFunction, Hasher, v1};
use headroom_support::blocking;
use tokio::sync::mpsc;

use paths::Paths;
use snapshot::{FileCache, Snapshot};
use trees::Tree;

use crate::{
    run::{Trace, TraceConfig},
    sandbox::Layout,
};

/// The files that describe one host and its users. They are ignored, since most programs read some of them.
const HOST_IDENTITY_FILES: [&str; 9] = [
    "/etc/group",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/machine-id",
    "/etc/mtab",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/resolv.conf",
];
/// The most checks from the server that may be queued. The server sends fewer at once.
const MAX_WAITING_CHECKS: usize = 1024;

pub struct HostFiles {
    layout: Layout,
    can_trace: bool,
    cache: FileCache,
    trees: Vec<Tree>,
}

impl HostFiles {
    pub fn new(layout: Layout, can_trace: bool) -> Arc<Self> {
        let trees = layout.software.iter().cloned().map(Tree::new).collect();
        Arc::new(Self { layout, can_trace, cache: FileCache::default(), trees })
    }

    /// Returns the settings for tracing a command, if tracing works on this host.
    pub fn trace_config(&self, has_links: bool) -> Option<TraceConfig> {
        self.can_trace.then(|| self.layout.trace_config(has_links))
    }

    /// Describes what an action that began at `started_at` depends on. Returns `None` if that may have changed since
    /// then. This blocks.
    pub fn describe(&self, trace: Option<Trace>, started_at: SystemTime) -> Option<v1::HostFiles> {
        let listed = trace.filter(|trace| !trace.is_partial).and_then(|Trace { mut files, .. }| {
            files.retain(|path, _| !HOST_IDENTITY_FILES.contains(&path.as_str()));
            Some((paths::encode(&files)?, files))
        });
        let (state, changed) = match &listed {
            Some((_, files)) => state_of(files, &mut Snapshot::new(&self.layout, &self.cache)),
            None => self.state_of_all()?,
        };
        let paths = listed.map(|(encoded, _)| encoded).unwrap_or_default();
        if changed > started_at {
            tracing::info!(
                "files of this host changed while an action used them, so its result is not cached"
            );
            return None;
        }
        Some(v1::HostFiles { paths, state: encode_state(state) })
    }

    /// Starts a task that answers the checks that are sent to it.
    pub fn start_checking(self: Arc<Self>) -> (mpsc::Sender<v1::Check>, mpsc::Receiver<v1::Checked>) {
        let (checks, mut waiting) = mpsc::channel::<v1::Check>(MAX_WAITING_CHECKS);
        let (answer, answers) = mpsc::channel(MAX_WAITING_CHECKS);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while waiting.recv_many(&mut batch, MAX_WAITING_CHECKS).await > 0 {
                let has_paths = |check: &v1::Check| {
                    check.host_files.as_ref().is_some_and(|files| !files.paths.is_empty())
                };
                let (quick, slow): (Vec<_>, Vec<_>) = batch.drain(..).partition(has_paths);
                let start = |checks| {
                    let (host, answer) = (self.clone(), answer.clone());
                    blocking(move || host.check(checks, &answer))
                };
                // A scan of all the software must not delay the other checks. Checks that arrive meanwhile share one
                // snapshot.
                if !slow.is_empty() {
                    drop(start(slow));
                }
                _ = start(quick).await;
            }
        });
        (checks, answers)
    }

    /// Answers `checks` from one snapshot of the host, which is taken after they all arrived. This blocks.
    fn check(&self, checks: Vec<v1::Check>, answer: &mpsc::Sender<v1::Checked>) {
        let mut snapshot = Snapshot::new(&self.layout, &self.cache);
        for v1::Check { id, host_files } in checks {
            let v1::HostFiles { paths, state } = host_files.unwrap_or_default();
            let present = if paths.is_empty() {
                self.state_of_all()
            } else {
                paths::decode(&paths).map(|files| state_of(&files, &mut snapshot))
            };
            let is_unchanged = present.is_some_and(|(present, _)| encode_state(present) == state);
            // If the answers are backed up, the server has gone or has stopped waiting for them.
            _ = answer.try_send(v1::Checked { id, is_unchanged });
        }
    }

    /// Returns a digest of all the software that an action could read, and the time of its last change.
    fn state_of_all(&self) -> Option<(Digest, SystemTime)> {
        let (hidden, mut hasher, mut latest) =
            (self.layout.secrets(), FieldHasher::default(), SystemTime::UNIX_EPOCH);
        for tree in &self.trees {
            let (state, changed) = tree.state(&hidden)?;
            hasher.add_digest(state);
            latest = latest.max(changed);
        }
        Some((hasher.finish(), latest))
    }
}

fn state_of(files: &Paths, snapshot: &mut Snapshot) -> (Digest, SystemTime) {
    let (mut hasher, mut latest) = (FieldHasher::default(), SystemTime::UNIX_EPOCH);
    for (path, access) in files {
        let (state, changed) = snapshot.state_of(Path::new(path), *access);
        hasher.add(path.as_bytes());
        hasher.add_digest(state);
        latest = latest.max(changed);
    }
    (hasher.finish(), latest)
}

fn encode_state(state: Digest) -> Vec<u8> {
    state.short(32).into_bytes()
}

/// Hashes a sequence of fields with their lengths, so that different sequences never give the same bytes. Results store
/// these digests, so a change to the fields invalidates them all.
struct FieldHasher(Hasher);

impl Default for FieldHasher {
    fn default() -> Self {
        Self(DigestFunction::Blake3.hasher())
    }
}

impl FieldHasher {
    fn add(&mut self, field: &[u8]) {
        self.0.update(&(field.len() as u64).to_le_bytes());
        self.0.update(field);
    }

    fn add_digest(&mut self, digest: Digest) {
        self.add(&digest.hash);
    }

    fn finish(self) -> Digest {
        self.0.finish()
    }
}

fn changed_at(metadata: &Metadata) -> SystemTime {
    let (seconds, nanoseconds) = (metadata.ctime().try_into(), metadata.ctime_nsec().try_into());
    SystemTime::UNIX_EPOCH + Duration::new(seconds.unwrap_or(0), nanoseconds.unwrap_or(0))
}

/// Lists a directory, sorted. Python adds its caches to whatever it imports from, so those are left out.
fn names_in(dir: &Path) -> Vec<OsString> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name()).filter(|name| name != "__pycache__").collect();
    names.sort_unstable();
    names
}
