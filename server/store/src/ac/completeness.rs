//! Checks that every blob to which an action result refers is stored. The check counts as a use of them all.

use headroom_proto::{
    Digest, DigestFunction, Instance, Invalid, directory, limits,
    reapi::{self, ActionResult},
};
use headroom_support::blocking;

use crate::{
    cas::{self, TreeCache},
    chunks::ChunkedStore,
    error::{Result, StoreError},
};

/// Fails, listing what is missing, unless every blob of `result` is stored.
pub async fn check_complete(
    store: &ChunkedStore,
    trees: &TreeCache,
    instance: &Instance,
    function: DigestFunction,
    result: &ActionResult,
) -> Result<()> {
    let files = files_of(store, trees, instance, function, result).await?;
    let missing = store.find_missing(instance, files).await?;
    if missing.is_empty() { Ok(()) } else { Err(StoreError::Missing(missing)) }
}

/// Returns the files that `result` refers to, and checks on the way that the directories that hold them are
/// stored.
pub async fn files_of(
    store: &ChunkedStore,
    trees: &TreeCache,
    instance: &Instance,
    function: DigestFunction,
    result: &ActionResult,
) -> Result<Vec<Digest>> {
    let References { mut files, tree_messages, directories } = References::parse(function, result)?;
    for digest in tree_messages {
        let encoded = cas::read_message(store, instance, digest, limits::MAX_TREE_BYTES, "the Tree").await?;
        files.extend(blocking(move || directory::files_in_tree(function, &encoded)).await??);
    }
    for digest in directories {
        trees.pin_tree(store, instance, digest).await?;
    }
    Ok(files)
}

/// Returns every blob that `result` refers to, other than the empty one.
pub async fn blobs_of(
    store: &ChunkedStore,
    trees: &TreeCache,
    instance: &Instance,
    function: DigestFunction,
    result: &ActionResult,
) -> Result<Vec<Digest>> {
    let files = files_of(store, trees, instance, function, result).await?;
    let References { tree_messages, directories, .. } = References::parse(function, result)?;
    let mut all = cas::blobs_beneath(store, instance, directories).await?;
    all.extend(files.into_iter().chain(tree_messages));
    Ok(all.into_iter().filter(|digest| !digest.is_empty()).collect())
}

/// The blobs that a result names directly.
#[derive(Default)]
pub struct References {
    files: Vec<Digest>,
    tree_messages: Vec<Digest>,
    directories: Vec<Digest>,
}

impl References {
    pub fn parse(function: DigestFunction, result: &ActionResult) -> Result<Self, Invalid> {
        let mut all = Self::default();
        let optional = |digest: &Option<reapi::Digest>, what| {
            digest.as_ref().map(|digest| function.parse(Some(digest), what)).transpose()
        };
        for file in &result.output_files {
            all.files.push(function.parse(file.digest.as_ref(), "an output file's digest")?);
        }
        all.files.extend(optional(&result.stdout_digest, "stdout_digest")?);
        all.files.extend(optional(&result.stderr_digest, "stderr_digest")?);
        for directory in &result.output_directories {
            all.tree_messages.extend(optional(&directory.tree_digest, "tree_digest")?);
            all.directories.extend(optional(&directory.root_directory_digest, "root_directory_digest")?);
        }
        Ok(all)
    }
}
