//! The variables that a command gets.

use std::{collections::BTreeMap, path::Path};

use crate::{facts::DEFAULT_PATH, sandbox};

type Variables = BTreeMap<String, String>;

/// A sandboxed command can write in these, which start empty, and beneath its input root.
const WRITABLE: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// Where a command may keep temporary files.
#[derive(Clone, Copy)]
pub enum Temporary<'a> {
    /// The sandbox has the slot's directory at /tmp.
    Mounted,
    /// The sandbox allows this directory, and no other.
    Only(&'a Path),
    /// There is no sandbox, and this directory serves unless another is named.
    Default(&'a Path),
}

/// Lays the command's `own` variables over the `site`'s.
pub async fn merge(site: &Variables, own: &Variables, temporary: Temporary<'_>) -> Variables {
    let usual_tmpdir = match temporary {
        Temporary::Mounted => "/tmp".into(),
        Temporary::Only(dir) | Temporary::Default(dir) => dir.to_string_lossy().into_owned(),
    };
    let mut all =
        Variables::from([("PATH".into(), DEFAULT_PATH.into()), ("TMPDIR".into(), usual_tmpdir.clone())]);
    // In a sandbox, a temporary directory that the site names is absent or read-only.
    let applies =
        |name: &str| matches!(temporary, Temporary::Default(_)) || !["TMPDIR", "TMP", "TEMP"].contains(&name);
    all.extend(site.clone().into_iter().filter(|(name, _)| applies(name)));
    all.extend(own.clone());

    // Bazel always sets a PATH, which would otherwise hide the site's tools.
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        if let (Some(own), Some(site)) = (own.get(name), site.get(name)) {
            let added = site.split(':').filter(|dir| !own.split(':').any(|listed| listed == *dir));
            let joined: Vec<_> =
                [own.as_str()].into_iter().chain(added).filter(|dir| !dir.is_empty()).collect();
            all.insert(name.into(), joined.join(":"));
        }
    }

    // `--action_env=TMPDIR` passes on a directory of the client's. A local build always gets one that works.
    if let Some(dir) = own.get("TMPDIR").map(Path::new).filter(|dir| dir.is_absolute()) {
        let is_usable = match temporary {
            Temporary::Only(_) => false,
            Temporary::Default(_) => tokio::fs::metadata(dir).await.is_ok_and(|found| found.is_dir()),
            Temporary::Mounted => {
                WRITABLE.iter().any(|writable| dir == Path::new(writable)) || dir.starts_with(sandbox::ROOT)
            }
        };
        if !is_usable {
            all.insert("TMPDIR".into(), usual_tmpdir);
        }
    }
    all
}
