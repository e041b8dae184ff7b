//! The variables that a command gets.

use std::{collections::BTreeMap, path::Path};

use crate::{facts::DEFAULT_PATH, sandbox};

type Variables = BTreeMap<String, String>;

/// A sandboxed command can write in these, which start empty, and beneath its input root.
const WRITABLE: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// Lays the command's `own` variables over the `site`'s. `temporary_dir` is the slot's, and is `None` in a
/// sandbox, which has it at /tmp.
pub async fn merge(site: &Variables, own: &Variables, temporary_dir: Option<&Path>) -> Variables {
    let usual_tmpdir = temporary_dir.unwrap_or(Path::new("/tmp")).to_string_lossy().into_owned();
    let mut all =
        Variables::from([("PATH".into(), DEFAULT_PATH.into()), ("TMPDIR".into(), usual_tmpdir.clone())]);
    // In a sandbox, a temporary directory that the site names is absent or read-only.
    let applies = |name: &str| temporary_dir.is_some() || !["TMPDIR", "TMP", "TEMP"].contains(&name);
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
        let is_usable = match temporary_dir {
            Some(_) => tokio::fs::metadata(dir).await.is_ok_and(|found| found.is_dir()),
            None => {
                WRITABLE.iter().any(|writable| dir == Path::new(writable)) || dir.starts_with(sandbox::ROOT)
            }
        };
        if !is_usable {
            all.insert("TMPDIR".into(), usual_tmpdir);
        }
    }
    all
}
