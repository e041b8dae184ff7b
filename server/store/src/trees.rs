//! Walking Merkle trees: to check and pin an action's inputs, and to list directories.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
};

use headroom_proto::{
    Digest, Instance, Invalid, batch,
    directory::{self, Entries, Node},
    invalid, limits,
};
use parking_lot::Mutex;

use super::{Pin, Result, Store, StoreError, check_message_size};

/// A directory that is valid, and wholly in the store for as long as this lives.
///
/// Actions share these, so to check one costs only what differs from those already queued.
pub struct InputTree {
    _pin: Pin,
    _children: Vec<Arc<InputTree>>,
    /// These three count a directory again each time that it appears.
    entries: u64,
    depth: usize,
    longest_path: usize,
}

impl InputTree {
    pub(super) fn entries(&self) -> u64 {
        self.entries
    }
}

/// The trees that some action holds.
#[derive(Default)]
pub struct Checked(Mutex<CheckedMap>);

#[derive(Default)]
struct CheckedMap {
    trees: HashMap<(Instance, Digest), Weak<InputTree>>,
    prune_at: usize,
}

impl Checked {
    pub fn forget(&self) {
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

/// A tree partway through its check.
#[derive(Default)]
struct Loading {
    loaded: HashMap<Digest, (Entries, Pin)>,
    built: HashMap<Digest, Arc<InputTree>>,
}

impl Store {
    /// Checks that the tree at `root` is valid, within the limits and all in `instance`, and pins it.
    pub async fn pin_tree(&self, instance: &Instance, root: Digest) -> Result<Arc<InputTree>> {
        let mut loading = Loading::default();
        let (mut level, mut seen) = (vec![root], HashSet::from([root]));
        let (mut files, mut missing, mut entry_count) = (HashSet::new(), Vec::new(), 0);
        for depth in 0.. {
            level.retain(|&digest| {
                self.trees.get(instance, digest).map(|tree| loading.built.insert(digest, tree)).is_none()
            });
            if level.is_empty() {
                break;
            }
            for batch in batch::batches(std::mem::take(&mut level), |digest| digest.size) {
                let _reading = self.pin(instance, batch.iter().copied());
                for (digest, found) in batch.iter().zip(self.read_directories(instance, &batch).await?) {
                    let Some((_, entries)) = found else {
                        missing.push(*digest);
                        continue;
                    };
                    entry_count += entries.len() as u64;
                    check_limits(entry_count, depth, 0)?;
                    let mut own = vec![*digest];
                    for node in entries.values() {
                        match node {
                            Node::File { digest, .. } => own.push(*digest),
                            Node::Directory(child) => level.extend(seen.insert(*child).then_some(*child)),
                            Node::Symlink(_) => {}
                        }
                    }
                    files.extend(own.iter().skip(1).copied());
                    loading.loaded.insert(*digest, (entries, self.pin(instance, own)));
                }
            }
        }
        missing.extend(self.find_missing(instance, files.into_iter().collect()).await?);
        if !missing.is_empty() {
            return Err(StoreError::Missing(missing));
        }
        let tree = loading.build(root, 0)?;
        for (digest, tree) in &loading.built {
            self.trees.add(instance, *digest, tree);
        }
        Ok(tree)
    }

    /// Keeps a tree checked for a while after its action, since the next one is likely to share most of it.
    pub fn keep_pinned(&self, tree: Arc<InputTree>) {
        self.pins().keep_pinned(tree);
    }

    /// Starts listing the directories under `root`.
    pub async fn walk_tree(&self, instance: &Instance, root: Digest) -> Result<TreeWalk> {
        if !self.contains(instance, root).await? {
            return Err(StoreError::Missing(vec![root]));
        }
        Ok(TreeWalk {
            store: self.clone(),
            instance: instance.clone(),
            unread: VecDeque::from([root]),
            ready: VecDeque::new(),
            seen: HashSet::from([root]),
        })
    }

    /// Each directory as it is stored, and parsed.
    async fn read_directories(
        &self,
        instance: &Instance,
        digests: &[Digest],
    ) -> Result<Vec<Option<(Vec<u8>, Entries)>>> {
        for digest in digests {
            check_message_size(*digest, limits::MESSAGE_BYTES, "directory")?;
        }
        let parse = |digest: &Digest, encoded: Vec<u8>| match directory::parse(digest.function, &encoded) {
            Ok(entries) => Ok((encoded, entries)),
            Err(error) => Err(error.within(format!("directory {digest}")).into()),
        };
        let blobs = self.read(instance, digests.to_vec()).await?;
        digests
            .iter()
            .zip(blobs)
            .map(|(digest, blob)| blob.map(|encoded| parse(digest, encoded)).transpose())
            .collect()
    }
}

impl Loading {
    /// Assembles the directory `digest`, which lies `above` levels below the root.
    fn build(&mut self, digest: Digest, above: usize) -> Result<Arc<InputTree>> {
        check_limits(0, above, 0)?;
        if let Some(tree) = self.built.get(&digest) {
            return Ok(tree.clone());
        }
        let (listing, pin) = self.loaded.remove(&digest).ok_or_else(|| StoreError::Missing(vec![digest]))?;
        let (mut entries, mut depth, mut longest_path, mut children) =
            (listing.len() as u64, 0, 0, Vec::new());
        for (name, node) in listing {
            longest_path = longest_path.max(name.len());
            if let Node::Directory(child) = node {
                let child = self.build(child, above + 1)?;
                entries += child.entries;
                depth = depth.max(child.depth + 1);
                longest_path = longest_path.max(name.len() + 1 + child.longest_path);
                children.push(child);
            }
        }
        check_limits(entries, depth, longest_path)?;
        let tree = Arc::new(InputTree { _pin: pin, _children: children, entries, depth, longest_path });
        self.built.insert(digest, tree.clone());
        Ok(tree)
    }
}

fn check_limits(entries: u64, depth: usize, longest_path: usize) -> Result<(), Invalid> {
    if entries > limits::TREE_ENTRIES {
        Err(invalid!(
            "the tree expands to more than {} files and directories. Declare fewer inputs",
            limits::TREE_ENTRIES
        ))
    } else if depth > limits::TREE_DEPTH {
        Err(invalid!("the tree is too deep: directories may nest {} levels", limits::TREE_DEPTH))
    } else if longest_path > limits::PATH_BYTES {
        Err(invalid!("the tree has a path of {longest_path} bytes; the limit is {}", limits::PATH_BYTES))
    } else {
        Ok(())
    }
}

/// The distinct directories of a tree, breadth first. Missing ones are left out, with all beneath them.
pub struct TreeWalk {
    store: Store,
    instance: Instance,
    unread: VecDeque<Digest>,
    ready: VecDeque<Vec<u8>>,
    seen: HashSet<Digest>,
}

impl TreeWalk {
    /// The next Directory, encoded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        while self.ready.is_empty() && !self.unread.is_empty() {
            let small = self.unread.iter().take(256).take_while(|digest| digest.size <= 8192).count();
            let batch: Vec<_> = self.unread.drain(..small.max(1)).collect();
            for (encoded, entries) in
                self.store.read_directories(&self.instance, &batch).await?.into_iter().flatten()
            {
                self.ready.push_back(encoded);
                for node in entries.into_values() {
                    if let Node::Directory(child) = node {
                        self.unread.extend(self.seen.insert(child).then_some(child));
                    }
                }
                check_limits(self.seen.len() as u64, 0, 0)?;
            }
        }
        Ok(self.ready.pop_front())
    }
}
