//! Holds input trees in memory. Actions share whichever directories they have in common.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use headroom_client::cas::Cas;
use headroom_proto::{
    Digest, batch,
    directory::{self, Entries, Node},
    invalid, limits,
};
use parking_lot::Mutex;

use super::{blob::Blob, blob_cache::BlobCache};
use crate::failure::Failure;

/// A directory, whose files all stay in the cache while it lives.
#[derive(Default)]
pub struct Tree {
    pub entries: BTreeMap<String, Item>,
    /// The number of entries in the directory and beneath it.
    pub entry_count: u64,
    /// The disk space of the files in the directory and beneath it.
    pub bytes: u64,
    /// This says whether there is a symbolic link in the directory or beneath it.
    pub has_links: bool,
}

pub enum Item {
    File(Arc<Blob>),
    Directory(Arc<Tree>),
    Symlink(String),
}

impl Item {
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(a), Self::File(b)) => Arc::ptr_eq(a, b),
            (Self::Directory(a), Self::Directory(b)) => Arc::ptr_eq(a, b),
            (Self::Symlink(a), Self::Symlink(b)) => a == b,
            _ => false,
        }
    }

    pub fn entry_count(&self) -> u64 {
        if let Self::Directory(tree) = self { 1 + tree.entry_count } else { 1 }
    }
}

impl Tree {
    pub fn blobs(&self) -> Vec<&Arc<Blob>> {
        let (mut blobs, mut pending) = (Vec::new(), vec![self]);
        while let Some(tree) = pending.pop() {
            for item in tree.entries.values() {
                match item {
                    Item::File(blob) => blobs.push(blob),
                    Item::Directory(child) => pending.push(child),
                    Item::Symlink(_) => {}
                }
            }
        }
        blobs
    }
}

/// The trees that some action or root holds.
#[derive(Default)]
pub struct TreeCache(Mutex<TreeCacheState>);

#[derive(Default)]
struct TreeCacheState {
    trees: HashMap<Digest, Weak<Tree>>,
    prune_at: usize,
    /// The number of times that the cache has been invalidated.
    generation: u64,
}

struct TreeBuilder<'a> {
    blobs: &'a BlobCache,
    listings: HashMap<Digest, Entries>,
    built: HashMap<Digest, Arc<Tree>>,
    files: Vec<Arc<Blob>>,
}

impl TreeCache {
    /// Returns the tree at `root`, once all of its files are in the blob cache.
    pub async fn load(&self, cas: &Cas, blobs: &BlobCache, root: Digest) -> Result<Arc<Tree>, Failure> {
        loop {
            let generation = self.0.lock().generation;
            let mut builder =
                TreeBuilder { blobs, listings: HashMap::new(), built: HashMap::new(), files: Vec::new() };
            self.list(cas, root, &mut builder).await?;
            let tree = builder.build(root, 0)?;
            blobs.download(cas, builder.files).await?;

            let mut known = self.0.lock();
            if known.generation == generation {
                if known.trees.len() >= known.prune_at {
                    known.trees.retain(|_, tree| tree.strong_count() > 0);
                    known.prune_at = 2 * known.trees.len() + 1024;
                }
                known
                    .trees
                    .extend(builder.built.iter().map(|(digest, tree)| (*digest, Arc::downgrade(tree))));
                return Ok(tree);
            }
            drop(known);
            if !tree.blobs().iter().any(|blob| blob.is_invalidated()) {
                return Ok(tree);
            }
        }
    }

    /// Forgets all trees. Call this when the blob cache has discarded a file that some of them hold.
    pub fn invalidate(&self) {
        let mut known = self.0.lock();
        known.trees.clear();
        known.generation += 1;
    }

    /// Reads the directories that are not known already, a level at a time.
    async fn list(&self, cas: &Cas, root: Digest, builder: &mut TreeBuilder<'_>) -> Result<(), Failure> {
        let (mut level, mut seen) = (vec![root], HashSet::from([root]));
        while !level.is_empty() {
            level.retain(|digest| {
                let known = if digest.is_empty() {
                    Some(Arc::default())
                } else {
                    self.0.lock().trees.get(digest).and_then(Weak::upgrade)
                };
                known.map(|tree| builder.built.insert(*digest, tree)).is_none()
            });
            for batch in batch::batches(std::mem::take(&mut level), |digest| digest.size) {
                for (digest, encoded) in batch.iter().zip(cas.read_batch(&batch).await?) {
                    let entries = directory::parse(digest.function, &encoded)?;
                    for node in entries.values() {
                        if let Node::Directory(child) = node {
                            level.extend(seen.insert(*child).then_some(*child));
                        }
                    }
                    builder.listings.insert(*digest, entries);
                }
            }
        }
        Ok(())
    }
}

impl TreeBuilder<'_> {
    /// Builds the tree at `digest` from its listings. The server has checked the tree's limits, but the depth is
    /// checked again to protect the stack.
    fn build(&mut self, digest: Digest, depth: usize) -> Result<Arc<Tree>, Failure> {
        if let Some(tree) = self.built.get(&digest) {
            return Ok(tree.clone());
        }
        let listing = self.listings.remove(&digest).filter(|_| depth <= limits::MAX_TREE_DEPTH);
        let mut tree = Tree::default();
        for (name, node) in listing.ok_or_else(|| invalid!("the input tree is too deep"))? {
            let item = match node {
                Node::File { digest, executable } => {
                    let blob = self.blobs.entry(digest, executable);
                    self.files.push(blob.clone());
                    Item::File(blob)
                }
                Node::Directory(child) => Item::Directory(self.build(child, depth + 1)?),
                Node::Symlink(target) => Item::Symlink(target),
            };
            tree.entry_count = tree.entry_count.saturating_add(item.entry_count());
            let bytes = match &item {
                Item::File(blob) => blob.disk_size().0,
                Item::Directory(child) => child.bytes,
                Item::Symlink(_) => 0,
            };
            tree.bytes = tree.bytes.saturating_add(bytes);
            tree.has_links |= matches!(&item, Item::Symlink(_))
                || matches!(&item, Item::Directory(child) if child.has_links);
            tree.entries.insert(name, item);
        }
        let tree = Arc::new(tree);
        self.built.insert(digest, tree.clone());
        Ok(tree)
    }
}
