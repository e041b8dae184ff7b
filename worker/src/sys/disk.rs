//! Provides file operations that are safe on whatever an action left behind. All of them block.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

/// The most symbolic links that Linux follows in one path.
pub const MAX_SYMLINKS: usize = 40;
/// The longest path at which a directory is emptied in place. A deeper directory is moved up first, to keep within
/// `PATH_MAX`.
const MAX_PATH_BYTES: usize = 2048;

/// Returns where `path` leads on the host if `root` is taken for `/`, in links too. The result need not exist.
pub fn resolve_in_root(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let (mut reached, mut links) = (root.to_owned(), 0);
    let mut remaining: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(part) = remaining.pop() {
        match part.components().next() {
            Some(Component::RootDir) => root.clone_into(&mut reached),
            Some(Component::ParentDir) if reached != root => _ = reached.pop(),
            Some(Component::Normal(_)) => match fs::read_link(reached.join(&part)) {
                Ok(_) if links == MAX_SYMLINKS => return Err(io::Error::other("its links go in a circle")),
                Ok(target) => {
                    remaining.extend(target.iter().rev().map(PathBuf::from));
                    links += 1;
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidFilename => return Err(error),
                Err(_) => reached.push(part),
            },
            _ => {}
        }
    }
    Ok(reached)
}

/// Leaves an empty directory at `path`, whatever was there.
pub fn make_empty(path: &Path) -> io::Result<()> {
    remove(path)?;
    fs::create_dir_all(path)
}

/// Removes whatever is at `path`, however deep or read-only. No symlink is followed.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(metadata) if !metadata.is_dir() => return fs::remove_file(path),
        Ok(_) => {}
    }
    let mut pending = vec![path.to_owned()];
    while let Some(dir) = pending.pop() {
        match fs::remove_dir(&dir) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists
                ) => {}
            removed => {
                removed?;
                continue;
            }
        }
        make_accessible(&dir)?;
        pending.push(dir.clone());
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            let mut child = entry.path();
            if !entry.file_type()?.is_dir() {
                fs::remove_file(child)?;
                continue;
            }
            if child.as_os_str().len() > MAX_PATH_BYTES && dir != path {
                let shallow = path.join(uuid::Uuid::new_v4().simple().to_string());
                make_accessible(&child)?;
                fs::rename(std::mem::replace(&mut child, shallow.clone()), shallow)?;
            }
            pending.push(child);
        }
    }
    Ok(())
}

/// Lets this process list and change the directory `dir`.
pub fn make_accessible(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, Permissions::from_mode(0o755))
}

/// Returns true if `error` means that the disk is full or a quota is used up.
pub fn is_out_of_space(error: &io::Error) -> bool {
    [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded].contains(&error.kind())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_deep_and_read_only_trees_without_following_links() {
        let dir = tempfile::tempdir().unwrap();
        let (root, outside) = (dir.path().join("root"), dir.path().join("outside"));
        fs::create_dir_all(outside.join("kept")).unwrap();
        fs::create_dir_all(root.join("locked")).unwrap();
        std::os::unix::fs::symlink(&outside, root.join("locked/link")).unwrap();
        fs::set_permissions(root.join("locked"), Permissions::from_mode(0o0)).unwrap();
        // The tree is built from the inside out, since no call takes a path of this length.
        fs::create_dir(root.join("deep")).unwrap();
        for _ in 0..100 {
            fs::create_dir(root.join("outer")).unwrap();
            fs::rename(root.join("deep"), root.join("outer").join("n".repeat(200))).unwrap();
            fs::rename(root.join("outer"), root.join("deep")).unwrap();
        }
        remove(&root).unwrap();
        assert!(!root.exists() && outside.join("kept").exists());
    }
}
