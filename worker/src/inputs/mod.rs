//! Puts an action's inputs on disk, at the cost of what differs from an earlier action's inputs.
//!
//! An action may write to its inputs. Under an overlay they are hard links into a cache, and the overlay takes the
//! writes. Everywhere else they are copies. A check after each run finds what has changed.

mod blob;
mod blob_cache;
mod cache_dir;
mod change_time;
mod download;
mod link_counts;
mod root;
mod subtree_cache;
mod trees;
mod verify;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headroom_client::cas::Cas;
use headroom_proto::{ByteSize, Digest};
use headroom_support::{blocking, try_blocking};
use parking_lot::Mutex;

use blob::FilePolicy;
pub use blob::INPUT_MTIME;
use blob_cache::BlobCache;
pub use cache_dir::CacheDir;
use root::InputRoot;
pub use trees::Tree;
use trees::TreeCache;

use crate::{failure::Failure, sys::user::ActionUser};

/// The most idle roots that are compared with an action's tree.
const MAX_ROOTS_COMPARED: usize = 8;

pub struct Inputs {
    dir: PathBuf,
    blobs: BlobCache,
    trees: TreeCache,
    /// The most roots that are kept. It exceeds the number of slots, so that a link action between two compiles does
    /// not cost them their root.
    max_roots: usize,
    /// This says whether inputs are always copies, and never hard links.
    copies_only: bool,
    user: Option<ActionUser>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The roots that no action is using, with the most recently used last.
    idle: Vec<InputRoot>,
    in_use: usize,
    last_root: u64,
}

/// A root that holds an action's inputs. Return it through [`Inputs::unstage`].
pub struct StagedRoot {
    root: InputRoot,
    private: bool,
}

impl StagedRoot {
    pub fn path(&self) -> &Path {
        self.root.path()
    }

    pub fn has_links(&self) -> bool {
        self.root.tree().is_some_and(|tree| tree.has_links)
    }

    /// Returns whether the inputs are a root file system, as BuildStream's are. They then have the directories dev and
    /// tmp, and an empty proc. Nothing else in such an action says so.
    pub fn is_root_file_system(&self) -> bool {
        let directory = |name| match self.root.tree()?.entries.get(name)? {
            trees::Item::Directory(tree) => Some(tree),
            _ => None,
        };
        directory("proc").is_some_and(|proc| proc.entries.is_empty())
            && directory("dev").and(directory("tmp")).is_some()
    }

    pub fn is_private(&self) -> bool {
        self.private
    }
}

impl Inputs {
    /// Opens the cache in `cache_dir`, or else an empty one in the work directory `dir`. This blocks.
    pub fn new(
        dir: &Path,
        cache_dir: Option<CacheDir>,
        cache_size: Option<ByteSize>,
        slots: usize,
        copies_only: bool,
        user: Option<ActionUser>,
    ) -> io::Result<Arc<Self>> {
        let blobs = BlobCache::open(
            cache_dir.unwrap_or_else(|| CacheDir::private(dir.join("blobs"))),
            cache_size,
            FilePolicy { user, is_never_linked: copies_only },
        )?;
        Ok(Arc::new(Self {
            dir: dir.join("roots"),
            blobs,
            trees: TreeCache::default(),
            max_roots: slots + 2,
            copies_only,
            user,
            state: Mutex::default(),
        }))
    }

    /// Downloads the tree at `digest` into the cache. Its files stay there while the returned tree lives.
    pub async fn fetch(&self, cas: &Cas, digest: Digest) -> Result<Arc<Tree>, Failure> {
        self.trees.load(cas, &self.blobs, digest).await
    }

    /// Puts `tree` in the idle root that is most like it, or in a new one. With `private`, the files are copies in a
    /// root that is used only this once, so it needs no overlay.
    pub async fn stage(self: &Arc<Self>, tree: Arc<Tree>, private: bool) -> Result<StagedRoot, Failure> {
        let inputs = self.clone();
        try_blocking(move || {
            let mut root = inputs.check_out(&tree);
            match root.update_to(&tree, private) {
                Ok(()) => Ok(StagedRoot { root, private }),
                Err(error) => {
                    // Something may have deleted files from the cache's directory, which releasing the root checks.
                    inputs.release(root, false);
                    Err(error.into())
                }
            }
        })
        .await
    }

    /// Clears what the action left, and returns whether its result can be trusted. It cannot if an input has changed
    /// and the action may not have done that itself, as when a cleaner of old files has run.
    pub async fn unstage(self: &Arc<Self>, StagedRoot { root, private }: StagedRoot) -> bool {
        let inputs = self.clone();
        let unstage = move || {
            let intact = !private && root.clean_and_verify().unwrap_or(false);
            let is_trusted = intact || private || (inputs.copies_only && root.is_fresh());
            inputs.release(root, intact);
            is_trusted
        };
        blocking(unstage).await.unwrap_or(false)
    }

    /// Frees the disk space of all that no action is using. This blocks.
    pub fn evict_unused(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        drop(idle);
        self.blobs.evict_while(|_| true);
        self.blobs.dir.empty_idle_peers(Duration::ZERO);
    }

    /// Returns the short hashes of the largest files in the cache.
    pub fn large_files(&self) -> Vec<u64> {
        self.blobs.large_files()
    }

    fn check_out(&self, tree: &Tree) -> InputRoot {
        let mut state = self.state.lock();
        let candidates = state.idle.iter().enumerate().rev().take(MAX_ROOTS_COMPARED);
        let closest = candidates
            .map(|(index, root)| (root.distance(tree), index))
            .min_by_key(|(distance, _)| *distance);
        let may_add = state.idle.len() + state.in_use < self.max_roots;
        state.in_use += 1;
        if let Some((_, index)) = closest.filter(|(distance, _)| !may_add || *distance <= tree.entry_count) {
            return state.idle.remove(index);
        }
        state.last_root += 1;
        InputRoot::new(self.dir.join(state.last_root.to_string()), self.copies_only, self.user)
    }

    fn release(&self, root: InputRoot, intact: bool) {
        let invalidated = !intact && root.tree().is_some_and(|tree| self.blobs.discard_changed(tree.blobs()));
        let mut state = self.state.lock();
        state.in_use -= 1;
        let mut to_delete = Vec::new();
        if invalidated {
            self.trees.invalidate();
            to_delete.append(&mut state.idle);
        }
        if intact { &mut state.idle } else { &mut to_delete }.push(root);
        drop(state);
        drop(to_delete);

        // Idle roots keep their blobs in the cache, so they are removed if nothing else can be evicted.
        while !self.blobs.trim() {
            let mut state = self.state.lock();
            let oldest = (!state.idle.is_empty()).then(|| state.idle.remove(0));
            drop(state);
            if oldest.is_none() {
                break;
            }
        }
    }
}
