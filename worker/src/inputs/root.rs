//! One input root on disk, which is turned from one action's tree into the next. All of it blocks.

use std::{
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{
    blobs::Copies,
    change_time::{ChangeTime, Staging},
    link_counts::Twins,
    subtree_cache::Spares,
    trees::{Item, Tree},
    verify::Sweep,
};
use crate::sys::{disk, user, user::ActionUser};

/// Dropping it removes it from the disk.
pub struct Root {
    path: PathBuf,
    /// What it holds. `None` until it exists.
    tree: Option<Arc<Tree>>,
    copies: Copies,
    copies_only: bool,
    user: Option<ActionUser>,
    twins: Twins,
    spares: Spares,
    staged_at: Option<Staging>,
    is_fresh: bool,
}

impl Root {
    pub fn new(path: PathBuf, copies_only: bool, user: Option<ActionUser>) -> Self {
        Self {
            spares: Spares::new(path.with_extension("spare")),
            path,
            tree: None,
            copies: Copies::new(),
            copies_only,
            user,
            twins: Twins::default(),
            staged_at: None,
            is_fresh: true,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn tree(&self) -> Option<&Tree> {
        self.tree.as_deref()
    }

    /// Says whether the last change made the root from nothing, so that no file of it has lain idle.
    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// How many entries must be added or removed to make this `wanted`.
    pub fn distance(&self, wanted: &Tree) -> u64 {
        self.tree().map_or(wanted.weight, |held| distance(held, wanted))
    }

    /// After an error the root is in no known state.
    pub fn change_to(&mut self, wanted: &Arc<Tree>, private: bool) -> io::Result<()> {
        // Copies that have been removed stay on record until the root is made afresh.
        let is_cluttered = self.copies.len() as u64 > 4 * (wanted.weight + self.spares.weight());
        let held = self.tree.replace(wanted.clone()).filter(|_| !private && !is_cluttered);
        self.is_fresh = held.is_none();
        if self.is_fresh {
            disk::make_empty(&self.path)?;
            disk::open_up(&self.path)?;
            user::give(&self.path, self.user)?;
            self.spares.clear()?;
            (self.copies, self.twins) = (Copies::new(), Twins::default());
        }
        self.change(&self.path.clone(), &held.unwrap_or_default(), wanted, private || self.copies_only)?;
        let (wall, steady) = (SystemTime::now(), Instant::now());
        let changed =
            if self.copies_only { ChangeTime::next(&self.path) } else { ChangeTime::now(&self.path) }?;
        self.staged_at = Some(Staging { changed, wall, steady });
        Ok(())
    }

    fn change(&mut self, dir: &Path, held: &Tree, wanted: &Tree, private: bool) -> io::Result<()> {
        for (name, old) in held.entries.iter().filter(|(name, _)| !wanted.entries.contains_key(*name)) {
            self.remove(&dir.join(name), old)?;
        }
        for (name, new) in &wanted.entries {
            let old = held.entries.get(name);
            if old.is_some_and(|old| old.is_same(new)) {
                continue;
            }
            let path = dir.join(name);
            match (old, new) {
                (Some(Item::Directory(old)), Item::Directory(new)) if !self.spares.has(new) => {
                    self.change(&path, old, new, private)?;
                    continue;
                }
                (Some(old), _) => self.remove(&path, old)?,
                (None, _) => {}
            }
            match new {
                Item::File(blob) => blob.place(&path, private || self.twins.add(blob), &mut self.copies)?,
                Item::Directory(new) if self.spares.take(new, &path)? => {}
                Item::Directory(new) => {
                    user::create_dir_for(&path, self.user)?;
                    self.change(&path, &Tree::default(), new, private)?;
                }
                Item::Symlink(target) => symlink(target, &path)?,
            }
        }
        Ok(())
    }

    fn remove(&mut self, path: &Path, old: &Item) -> io::Result<()> {
        match old {
            Item::Directory(tree) => {
                for deleted in self.spares.put(path, tree)? {
                    deleted.blobs().into_iter().for_each(|blob| self.twins.remove(blob));
                }
                Ok(())
            }
            Item::File(blob) => {
                self.twins.remove(blob);
                disk::remove(path)
            }
            Item::Symlink(_) => disk::remove(path),
        }
    }

    /// Removes what an action added, and says whether its inputs are all as they were.
    pub fn sweep(&self) -> io::Result<bool> {
        let (Some(tree), Some(staged_at)) = (self.tree(), self.staged_at) else { return Ok(false) };
        Sweep { copies: &self.copies, copies_only: self.copies_only, staged_at: staged_at.cutoff() }
            .root(&self.path, tree)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if let Err(error) = disk::remove(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

fn distance(held: &Tree, wanted: &Tree) -> u64 {
    let removed = held.entries.iter().filter(|(name, _)| !wanted.entries.contains_key(*name));
    let changed = wanted.entries.iter().map(|(name, new)| match (held.entries.get(name), new) {
        (Some(old), _) if old.is_same(new) => 0,
        (Some(Item::Directory(old)), Item::Directory(new)) => distance(old, new),
        (old, _) => old.map_or(0, Item::weight) + new.weight(),
    });
    removed.map(|(_, old)| old.weight()).chain(changed).sum()
}
