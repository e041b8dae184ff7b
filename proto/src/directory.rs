//! One level of an input tree, checked so that it is safe to put on a disk.

use std::collections::BTreeMap;

use prost::Message;

use crate::{Digest, DigestFunction, Invalid, invalid, limits, quoted, reapi};

/// What a name in a directory stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Node {
    File { digest: Digest, executable: bool },
    Directory(Digest),
    Symlink(String),
}

/// A directory's entries by name.
pub type Entries = BTreeMap<String, Node>;

/// Decodes a Directory. Its entries may come in any order.
pub fn parse(function: DigestFunction, encoded: &[u8]) -> Result<Entries, Invalid> {
    let directory =
        reapi::Directory::decode(encoded).map_err(|error| invalid!("not a Directory: {error}"))?;
    let mut entries = Entries::new();
    let mut add = |name: String, node: Result<Node, Invalid>| {
        check_name(&name)?;
        let node = node.map_err(|error| error.within(quoted(&name)))?;
        if entries.contains_key(&name) {
            return Err(invalid!("the name {} appears twice in one directory", quoted(&name)));
        }
        entries.insert(name, node);
        Ok(())
    };
    for file in directory.files {
        let digest = function.parse(file.digest.as_ref(), "digest");
        add(file.name, digest.map(|digest| Node::File { digest, executable: file.is_executable }))?;
    }
    for child in directory.directories {
        add(child.name, function.parse(child.digest.as_ref(), "digest").map(Node::Directory))?;
    }
    for link in directory.symlinks {
        let node = if link.target.is_empty() || link.target.len() >= 4096 || link.target.contains('\0') {
            Err(invalid!("a symlink's target must be 1 to 4,095 bytes, with no NUL"))
        } else {
            Ok(Node::Symlink(link.target))
        };
        add(link.name, node)?;
    }
    Ok(entries)
}

/// Checks that `name` is one plain path segment.
pub(crate) fn check_name(name: &str) -> Result<(), Invalid> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) || name.len() > limits::NAME_BYTES {
        return Err(invalid!(
            "{} cannot name a file: a name is 1 to {} bytes, is not \".\" or \"..\", and has no '/' or NUL",
            quoted(name),
            limits::NAME_BYTES
        ));
    }
    Ok(())
}
