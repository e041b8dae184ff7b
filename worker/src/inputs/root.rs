//! Maintains one input root on disk, and turns it from one action's tree into the next. Everything here blocks.

use std::{
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{
    blob::Copies,
    change_time::{ChangeTime, StagingTime},
    link_counts::LinkCounts,
    subtree_cache::SubtreeCache,
    trees::{Item, Tree},
    verify::Verifier,
};
use crate::sys::{disk, user, user::ActionUser};

/// A directory that holds an action's inputs. Dropping this removes the directory.
pub struct InputRoot {
    path: PathBuf,
    /// The tree that the directory holds, or `None` until the directory exists.
    tree: Option<Arc<Tree>>,
    copies: Copies,
    copies_only: bool,
    user: Option<ActionUser>,
    link_counts: LinkCounts,
    subtree_cache: SubtreeCache,
    staged_at: Option<StagingTime>,
    is_fresh: bool,
}

impl InputRoot {
    pub fn new(path: PathBuf, copies_only: bool, user: Option<ActionUser>) -> Self {
        Self {
            subtree_cache: SubtreeCache::new(path.with_extension("spare")),
            path,
            tree: None,
            copies: Copies::new(),
            copies_only,
            user,
            link_counts: LinkCounts::default(),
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

    /// Returns true if the last update made the root from nothing, so that none of its files has lain idle.
    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// Returns how many entries must be added or removed to turn this root into `wanted`.
    pub fn distance(&self, wanted: &Tree) -> u64 {
        self.tree().map_or(wanted.entry_count, |current| distance(current, wanted))
    }

    /// Turns the root into `wanted`. After an error the root is in no known state.
    pub fn update_to(&mut self, wanted: &Arc<Tree>, private: bool) -> io::Result<()> {
        // Copies that have been removed stay on record until the root is made afresh.
        let has_stale_copies =
            self.copies.len() as u64 > 4 * (wanted.entry_count + self.subtree_cache.entry_count());
        let current = self.tree.replace(wanted.clone()).filter(|_| !private && !has_stale_copies);
        self.is_fresh = current.is_none();
        if self.is_fresh {
            disk::make_empty(&self.path)?;
            disk::make_accessible(&self.path)?;
            user::chown_to(&self.path, self.user)?;
            self.subtree_cache.clear()?;
            (self.copies, self.link_counts) = (Copies::new(), LinkCounts::default());
        }
        self.apply_diff(
            &self.path.clone(),
            &current.unwrap_or_default(),
            wanted,
            private || self.copies_only,
        )?;
        let (wall, monotonic) = (SystemTime::now(), Instant::now());
        let changed =
            if self.copies_only { ChangeTime::next(&self.path) } else { ChangeTime::now(&self.path) }?;
        self.staged_at = Some(StagingTime { changed, wall, monotonic });
        Ok(())
    }

    fn apply_diff(&mut self, dir: &Path, current: &Tree, wanted: &Tree, private: bool) -> io::Result<()> {
        for (name, old) in current.entries.iter().filter(|(name, _)| !wanted.entries.contains_key(*name)) {
            self.remove(&dir.join(name), old)?;
        }
        for (name, new) in &wanted.entries {
            let old = current.entries.get(name);
            if old.is_some_and(|old| old.is_same(new)) {
                continue;
            }
            let path = dir.join(name);
            match (old, new) {
                (Some(Item::Directory(old)), Item::Directory(new)) if !self.subtree_cache.has(new) => {
                    self.apply_diff(&path, old, new, private)?;
                    continue;
                }
                (Some(old), _) => self.remove(&path, old)?,
                (None, _) => {}
            }
            match new {
                Item::File(blob) => {
                    blob.materialize(&path, private || self.link_counts.add(blob), &mut self.copies)?;
                }
                Item::Directory(new) if self.subtree_cache.take(new, &path)? => {}
                Item::Directory(new) => {
                    user::create_dir_for(&path, self.user)?;
                    self.apply_diff(&path, &Tree::default(), new, private)?;
                }
                Item::Symlink(target) => symlink(target, &path)?,
            }
        }
        Ok(())
    }

    fn remove(&mut self, path: &Path, old: &Item) -> io::Result<()> {
        match old {
            Item::Directory(tree) => {
                for deleted in self.subtree_cache.put(path, tree)? {
                    deleted.blobs().into_iter().for_each(|blob| self.link_counts.remove(blob));
                }
                Ok(())
            }
            Item::File(blob) => {
                self.link_counts.remove(blob);
                disk::remove(path)
            }
            Item::Symlink(_) => disk::remove(path),
        }
    }

    /// Removes what an action added, and returns true if its inputs are all unchanged.
    pub fn clean_and_verify(&self) -> io::Result<bool> {
        let (Some(tree), Some(staged_at)) = (self.tree(), self.staged_at) else { return Ok(false) };
        Verifier { copies: &self.copies, copies_only: self.copies_only, staged_at: staged_at.cutoff() }
            .check_root(&self.path, tree)
    }
}

impl Drop for InputRoot {
    fn drop(&mut self) {
        if let Err(error) = disk::remove(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

fn distance(current: &Tree, wanted: &Tree) -> u64 {
    let removed = current.entries.iter().filter(|(name, _)| !wanted.entries.contains_key(*name));
    let changed = wanted.entries.iter().map(|(name, new)| match (current.entries.get(name), new) {
        (Some(old), _) if old.is_same(new) => 0,
        (Some(Item::Directory(old)), Item::Directory(new)) => distance(old, new),
        (old, _) => old.map_or(0, Item::entry_count) + new.entry_count(),
    });
    removed.map(|(_, old)| old.entry_count()).chain(changed).sum()
}
