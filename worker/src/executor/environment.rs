//! Builds the environment variables that a command gets.

use std::{collections::BTreeMap, path::Path};

use crate::{facts::DEFAULT_PATH, sandbox};

/// Environment variables, by name.
pub type Variables = BTreeMap<String, String>;

/// The directories in which a sandboxed command can write, beside its input root. They start empty.
const WRITABLE_DIRS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The place where a command may keep temporary files.
#[derive(Clone, Copy)]
pub enum TempDir<'a> {
    /// The sandbox has the slot's directory at /tmp.
    Mounted,
    /// The sandbox allows this directory, and no other.
    Only(&'a Path),
    /// There is no sandbox, and the command uses this directory unless TMPDIR names another.
    Default(&'a Path),
}

/// Merges the action's variables with the worker's `--env`. The action's take precedence.
pub async fn merge(worker_env: &Variables, action_env: &Variables, temp_dir: TempDir<'_>) -> Variables {
    let default_tmpdir = match temp_dir {
        TempDir::Mounted => "/tmp".into(),
        TempDir::Only(dir) | TempDir::Default(dir) => dir.to_string_lossy().into_owned(),
    };
    let mut all =
        Variables::from([("PATH".into(), DEFAULT_PATH.into()), ("TMPDIR".into(), default_tmpdir.clone())]);
    // In a sandbox, a temporary directory that `--env` names is absent or read-only.
    let applies =
        |name: &str| matches!(temp_dir, TempDir::Default(_)) || !["TMPDIR", "TMP", "TEMP"].contains(&name);
    all.extend(worker_env.clone().into_iter().filter(|(name, _)| applies(name)));
    all.extend(action_env.clone());

    // Search paths are joined, since Bazel always sets a PATH, which would otherwise hide the worker's tools.
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        if let (Some(action_env), Some(worker_env)) = (action_env.get(name), worker_env.get(name)) {
            let added =
                worker_env.split(':').filter(|dir| !action_env.split(':').any(|listed| listed == *dir));
            let joined: Vec<_> =
                [action_env.as_str()].into_iter().chain(added).filter(|dir| !dir.is_empty()).collect();
            all.insert(name.into(), joined.join(":"));
        }
    }

    // `--action_env=TMPDIR` passes on a directory of the client's, which is replaced if it is unusable here. A local
    // build always gets one that works.
    if let Some(dir) = action_env.get("TMPDIR").map(Path::new).filter(|dir| dir.is_absolute()) {
        let is_usable = match temp_dir {
            TempDir::Only(_) => false,
            TempDir::Default(_) => tokio::fs::metadata(dir).await.is_ok_and(|metadata| metadata.is_dir()),
            TempDir::Mounted => {
                WRITABLE_DIRS.iter().any(|writable| dir == Path::new(writable))
                    || dir.starts_with(sandbox::ROOT)
            }
        };
        if !is_usable {
            all.insert("TMPDIR".into(), default_tmpdir);
        }
    }
    all
}
