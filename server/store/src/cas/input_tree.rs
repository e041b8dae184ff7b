//! Checks and pins the Merkle tree of an action's inputs.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use headroom_proto::{
    Digest, Instance, batch,
    directory::{Entries, Node},
    limits::MIN_LARGE_INPUT_BYTES,
};
use parking_lot::Mutex;

use super::directories::{check_limits, read_directories};
use crate::{
    chunks::ChunkedStore,
    error::{Result, StoreError},
    pins::{Pin, Pins},
};

const MAX_LARGE_PARTS: usize = 16;

/// A directory that is valid, and wholly in the store for as long as this value lives.
///
/// Actions share these values, so checking a tree costs only what differs from the trees already queued.
pub struct InputTree {
    _pin: Pin,
    children: Vec<Arc<InputTree>>,
    /// The [short hashes](Self::short_hash) of the directory's own files.
    files: Vec<u64>,
    /// The largest parts of the tree, the largest first, each as a short hash and a size. A part is a large file, or a
    /// directory whose other files are large together.
    large_parts: Vec<(u64, u64)>,
    /// The size of the files that are in no such part.
    small_bytes: u64,
    /// The number of files, links and directories in the tree. This field and the next two count a directory again
    /// each time that it appears.
    entries: u64,
    depth: usize,
    longest_path: usize,
}

impl InputTree {
    /// Returns the start of a file's hash, which is enough to recognise the file. An empty file has none, since it is
    /// like every other.
    pub fn short_hash(file: &Digest) -> Option<u64> {
        (file.size > 0).then(|| file.short_hash())
    }

    /// Lists the short hashes of the files in the tree. This takes time in proportion to their number.
    pub fn short_hashes(&self) -> Vec<u64> {
        let (mut hashes, mut pending) = (Vec::new(), vec![self]);
        while let Some(directory) = pending.pop() {
            hashes.extend(&directory.files);
            pending.extend(directory.children.iter().map(Arc::as_ref));
        }
        hashes
    }

    /// Returns the short hash and the size of each of the tree's largest files and directories, which do not overlap.
    pub fn large_parts(&self) -> &[(u64, u64)] {
        &self.large_parts
    }

    /// Keeps the tree checked and pinned for a while, since the next action is likely to share most of it.
    pub(crate) fn retain(self: Arc<Self>, pins: &Pins) {
        let entries = self.entries;
        pins.retain(self, entries);
    }
}

/// The checked trees that something still holds, by their root digests.
#[derive(Default)]
pub struct TreeCache(Mutex<TreeMap>);

#[derive(Default)]
struct TreeMap {
    trees: HashMap<(Instance, Digest), Weak<InputTree>>,
    prune_at: usize,
}

impl TreeCache {
    /// Drops the corrupt blobs among `digests`, and returns the digests of the blobs that are now missing.
    pub async fn verify(
        &self,
        store: &ChunkedStore,
        instance: &Instance,
        digests: Vec<Digest>,
    ) -> Result<Vec<Digest>> {
        let missing = store.verify(instance, digests).await;
        // Trees that were checked earlier may count on a blob that has gone.
        self.clear();
        missing
    }

    /// Checks that the tree at `root` is valid, within the limits and all in `instance`, and pins it.
    pub async fn pin_tree(
        &self,
        store: &ChunkedStore,
        instance: &Instance,
        root: Digest,
    ) -> Result<Arc<InputTree>> {
        let mut builder = TreeBuilder::default();
        let (mut level, mut seen) = (vec![root], HashSet::from([root]));
        let (mut files, mut missing, mut entry_count) = (HashSet::new(), Vec::new(), 0);
        for depth in 0.. {
            level.retain(|&digest| {
                self.get(instance, digest).map(|tree| builder.built.insert(digest, tree)).is_none()
            });
            if level.is_empty() {
                break;
            }
            for batch in batch::batches(std::mem::take(&mut level), |digest| digest.size) {
                let _reading = store.pin(instance, &batch);
                for (digest, found) in batch.iter().zip(read_directories(store, instance, &batch).await?) {
                    let Some((_, entries)) = found else {
                        missing.push(*digest);
                        continue;
                    };
                    entry_count += entries.len() as u64;
                    check_limits(entry_count, depth, 0)?;
                    let mut to_pin = vec![*digest];
                    for node in entries.values() {
                        match node {
                            Node::File { digest, .. } => to_pin.push(*digest),
                            Node::Directory(child) => level.extend(seen.insert(*child).then_some(*child)),
                            Node::Symlink(_) => {}
                        }
                    }
                    files.extend(to_pin.iter().skip(1).copied());
                    builder.loaded.insert(*digest, (entries, store.pin(instance, &to_pin)));
                }
            }
        }
        missing.extend(store.find_missing(instance, files.into_iter().collect()).await?);
        if !missing.is_empty() {
            return Err(StoreError::Missing(missing));
        }
        let tree = builder.build(root, 0)?;
        for (digest, tree) in &builder.built {
            self.add(instance, *digest, tree);
        }
        Ok(tree)
    }

    /// Makes the next use of each tree check it again. Call this when a pinned blob may have gone.
    pub fn clear(&self) {
        self.0.lock().trees.clear();
    }

    fn get(&self, instance: &Instance, digest: Digest) -> Option<Arc<InputTree>> {
        self.0.lock().trees.get(&(instance.clone(), digest))?.upgrade()
    }

    fn add(&self, instance: &Instance, digest: Digest, tree: &Arc<InputTree>) {
        let mut map = self.0.lock();
        if map.trees.len() >= map.prune_at {
            map.trees.retain(|_, tree| tree.strong_count() > 0);
            map.prune_at = 2 * map.trees.len() + 1024;
        }
        map.trees.insert((instance.clone(), digest), Arc::downgrade(tree));
    }
}

/// The directories of a tree that is partway through its check.
#[derive(Default)]
struct TreeBuilder {
    loaded: HashMap<Digest, (Entries, Pin)>,
    built: HashMap<Digest, Arc<InputTree>>,
}

impl TreeBuilder {
    /// Assembles the directory `digest`, which lies `level` levels below the root.
    fn build(&mut self, digest: Digest, level: usize) -> Result<Arc<InputTree>> {
        check_limits(0, level, 0)?;
        if let Some(tree) = self.built.get(&digest) {
            return Ok(tree.clone());
        }
        let (nodes, pin) = self.loaded.remove(&digest).ok_or_else(|| StoreError::Missing(vec![digest]))?;
        let (mut entries, mut depth, mut longest_path, mut children) = (nodes.len() as u64, 0, 0, Vec::new());
        let (mut files, mut large_parts, mut small_bytes) = (Vec::new(), Vec::new(), 0_u64);
        for (name, node) in nodes {
            longest_path = longest_path.max(name.len());
            if let Node::File { digest, .. } = &node {
                files.extend(InputTree::short_hash(digest));
                if digest.size < MIN_LARGE_INPUT_BYTES {
                    small_bytes += digest.size;
                } else {
                    large_parts.push((digest.short_hash(), digest.size));
                }
            }
            if let Node::Directory(child) = node {
                let child = self.build(child, level + 1)?;
                entries += child.entries;
                depth = depth.max(child.depth + 1);
                longest_path = longest_path.max(name.len() + 1 + child.longest_path);
                small_bytes += child.small_bytes;
                large_parts.extend(&child.large_parts);
                children.push(child);
            }
        }
        check_limits(entries, depth, longest_path)?;
        if small_bytes >= MIN_LARGE_INPUT_BYTES {
            large_parts.push((digest.short_hash(), std::mem::take(&mut small_bytes)));
        }
        large_parts.sort_unstable_by_key(|&(hash, size)| (Reverse(size), hash));
        large_parts.dedup();
        large_parts.truncate(MAX_LARGE_PARTS);
        let tree = Arc::new(InputTree {
            _pin: pin,
            children,
            files,
            large_parts,
            small_bytes,
            entries,
            depth,
            longest_path,
        });
        self.built.insert(digest, tree.clone());
        Ok(tree)
    }
}
