//! Keeps whole directories that an input root no longer needs, since a later action is likely to want them back.
//! Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use lru::LruCache;

use super::trees::Tree;
use crate::sys::disk;

/// The fewest entries that a directory must have to be kept. A smaller one is made again almost as quickly as it is
/// moved twice.
const MIN_ENTRIES: u64 = 3;
const MAX_ENTRIES: u64 = 20_000;
/// The most bytes that the kept directories may hold. They pin their files in the blob cache, or hold copies of them.
const MAX_BYTES: u64 = 128 << 20;

/// The directories that one input root has set aside. Dropping this removes them.
pub struct SubtreeCache {
    dir: PathBuf,
    /// The kept trees, by their addresses in memory, which also name their directories.
    trees: LruCache<usize, Arc<Tree>>,
    entry_count: u64,
    bytes: u64,
}

fn address(tree: &Arc<Tree>) -> usize {
    Arc::as_ptr(tree).addr()
}

impl SubtreeCache {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, trees: LruCache::unbounded(), entry_count: 0, bytes: 0 }
    }

    pub fn entry_count(&self) -> u64 {
        self.entry_count
    }

    pub fn has(&self, tree: &Arc<Tree>) -> bool {
        self.trees.contains(&address(tree))
    }

    /// Moves the directory at `path`, which holds `tree`, into the cache, or deletes it if it is not worth keeping.
    /// Returns the trees that this deleted from the disk.
    pub fn put(&mut self, path: &Path, tree: &Arc<Tree>) -> io::Result<Vec<Arc<Tree>>> {
        if !(MIN_ENTRIES..=MAX_ENTRIES).contains(&tree.entry_count)
            || tree.bytes > MAX_BYTES
            || self.has(tree)
        {
            return disk::remove(path).map(|()| vec![tree.clone()]);
        }
        if self.trees.is_empty() {
            fs::create_dir_all(&self.dir)?;
        }
        fs::rename(path, self.dir.join(address(tree).to_string()))?;
        self.trees.put(address(tree), tree.clone());
        self.entry_count += tree.entry_count;
        self.bytes += tree.bytes;
        let mut deleted = Vec::new();
        while (self.entry_count > MAX_ENTRIES || self.bytes > MAX_BYTES)
            && let Some((name, oldest)) = self.trees.pop_lru()
        {
            self.entry_count -= oldest.entry_count;
            self.bytes -= oldest.bytes;
            disk::remove(&self.dir.join(name.to_string()))?;
            deleted.push(oldest);
        }
        Ok(deleted)
    }

    /// Moves `tree` out of the cache to `path`. Returns false if the cache does not hold it.
    pub fn take(&mut self, tree: &Arc<Tree>, path: &Path) -> io::Result<bool> {
        if self.trees.pop(&address(tree)).is_none() {
            return Ok(false);
        }
        self.entry_count -= tree.entry_count;
        self.bytes -= tree.bytes;
        fs::rename(self.dir.join(address(tree).to_string()), path).map(|()| true)
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.trees.clear();
        (self.entry_count, self.bytes) = (0, 0);
        disk::remove(&self.dir)
    }
}

impl Drop for SubtreeCache {
    fn drop(&mut self) {
        if let Err(error) = self.clear() {
            tracing::warn!("cannot remove {}: {error}", self.dir.display());
        }
    }
}
