//! Turns what a sandbox shows into Landlock's rules. Everything here blocks.
//!
//! Landlock can only allow. So a directory that holds a secret is allowed entry by entry.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use crate::run::Permission;

/// Allows `path` and all beneath it but the `hidden` paths, each of which says whether it is a directory.
pub fn allow(
    path: &Path,
    permission: Permission,
    hidden: &BTreeMap<PathBuf, bool>,
    grants: &mut Vec<(PathBuf, Permission)>,
) {
    if path.ancestors().any(|ancestor| hidden.contains_key(ancestor)) {
        return;
    }
    let beneath = || hidden.range(path.to_owned()..).take_while(|(secret, _)| secret.starts_with(path));
    if beneath().next().is_none() {
        return grants.push((path.into(), permission));
    }
    // Python lists the directories that it imports from. This right would cover a hidden directory too.
    if matches!(permission, Permission::Read) && beneath().all(|(_, is_dir)| !is_dir) {
        grants.push((path.into(), Permission::List));
    }
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        // A rule for a link would apply to its target.
        if entry.file_name().to_str().is_some() && entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
            allow(&entry.path(), permission, hidden, grants);
        }
    }
}
