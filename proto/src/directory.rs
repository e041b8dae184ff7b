//! Parses a Directory message, which is one level of an input tree, and checks that it is safe to create on disk.

use std::collections::BTreeMap;

use prost::{
    Message,
    encoding::{self, DecodeContext, WireType},
};

use crate::{Digest, DigestFunction, Invalid, invalid, limits, quoted, reapi};

/// The protobuf tag of a Directory's `files` field. The next two are the tags of its other lists.
const FILES_TAG: u32 = 1;
const DIRECTORIES_TAG: u32 = 2;
const SYMLINKS_TAG: u32 = 3;

/// An entry of a directory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Node {
    /// A regular file.
    File {
        /// The digest of the file's contents.
        digest: Digest,
        /// True if the file has its executable bit set.
        executable: bool,
    },
    /// A subdirectory, with the digest of its Directory message.
    Directory(Digest),
    /// A symbolic link, with its target.
    Symlink(String),
}

/// A directory's entries by name.
pub type Entries = BTreeMap<String, Node>;

/// Decodes and validates a Directory message. Its entries may come in any order.
pub fn parse(function: DigestFunction, encoded: &[u8]) -> Result<Entries, Invalid> {
    let mut entries = Entries::new();
    for_each_field(encoded, |tag, bytes| {
        let (name, node) = match tag {
            FILES_TAG => {
                let file: reapi::FileNode = decode(bytes)?;
                let digest = function.parse(file.digest.as_ref(), "digest");
                (file.name, digest.map(|digest| Node::File { digest, executable: file.is_executable }))
            }
            DIRECTORIES_TAG => {
                let child: reapi::DirectoryNode = decode(bytes)?;
                (child.name, function.parse(child.digest.as_ref(), "digest").map(Node::Directory))
            }
            SYMLINKS_TAG => {
                let reapi::SymlinkNode { name, target, .. } = decode(bytes)?;
                let is_valid = (1..4096).contains(&target.len()) && !target.contains('\0');
                let error = || invalid!("a symlink's target must be 1 to 4,095 bytes, with no NUL");
                (name, is_valid.then_some(Node::Symlink(target)).ok_or_else(error))
            }
            _ => return Ok(()),
        };
        check_name(&name)?;
        let node = node.map_err(|error| error.within(quoted(&name)))?;
        if entries.contains_key(&name) {
            return Err(invalid!("the name {} appears twice in one directory", quoted(&name)));
        }
        entries.insert(name, node);
        Ok(())
    })?;
    Ok(entries)
}

/// Returns the digests of all the files in an encoded Tree message. Every field of a Tree is a Directory.
pub fn files_in_tree(function: DigestFunction, encoded: &[u8]) -> Result<Vec<Digest>, Invalid> {
    let mut files = Vec::new();
    for_each_field(encoded, |_, directory| {
        for_each_field(directory, |tag, bytes| {
            if tag == FILES_TAG {
                files.push(function.parse(decode::<reapi::FileNode>(bytes)?.digest.as_ref(), "digest")?);
            }
            Ok(())
        })
    })?;
    Ok(files)
}

/// Calls `visit` with the tag and bytes of each length-delimited field. The message is not decoded all at once,
/// because an empty entry takes two bytes on the wire and a hundred in memory.
fn for_each_field(
    mut encoded: &[u8],
    mut visit: impl FnMut(u32, &[u8]) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    while !encoded.is_empty() {
        let (tag, kind) = encoding::decode_key(&mut encoded).map_err(malformed)?;
        if kind != WireType::LengthDelimited && tag > SYMLINKS_TAG {
            encoding::skip_field(kind, tag, &mut encoded, DecodeContext::default()).map_err(malformed)?;
            continue;
        }
        encoding::check_wire_type(WireType::LengthDelimited, kind).map_err(malformed)?;
        let length = prost::decode_length_delimiter(&mut encoded).map_err(malformed)?;
        visit(tag, encoded.split_off(..length).ok_or_else(|| malformed("it is cut short"))?)?;
    }
    Ok(())
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, Invalid> {
    // An entry is a name and a digest, so only a long list of node properties could make it this large.
    if crate::entries::may_exceed(bytes.len()) {
        return Err(malformed("one of its entries is too large"));
    }
    T::decode(bytes).map_err(malformed)
}

fn malformed(why: impl std::fmt::Display) -> Invalid {
    invalid!("not a Directory: {why}")
}

/// Checks that `name` is one plain path segment.
pub(crate) fn check_name(name: &str) -> Result<(), Invalid> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) || name.len() > limits::MAX_NAME_BYTES {
        return Err(invalid!(
            "{} cannot name a file: a name is 1 to {} bytes, is not \".\" or \"..\", and has no '/' or NUL",
            quoted(name),
            limits::MAX_NAME_BYTES
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    const FUNCTION: DigestFunction = DigestFunction::Sha256;

    fn node() -> impl Strategy<Value = Node> {
        let digest = || any::<u8>().prop_map(|byte| FUNCTION.digest(&[byte]));
        prop_oneof![
            (digest(), any::<bool>()).prop_map(|(digest, executable)| Node::File { digest, executable }),
            digest().prop_map(Node::Directory),
            "[a/.]{1,5}".prop_map(Node::Symlink),
        ]
    }

    fn message(entries: impl IntoIterator<Item = (String, Node)>) -> reapi::Directory {
        let mut directory = reapi::Directory::default();
        for (name, node) in entries {
            match node {
                Node::File { digest, executable: is_executable } => directory.files.push(reapi::FileNode {
                    name,
                    digest: Some(digest.to_wire()),
                    is_executable,
                    ..Default::default()
                }),
                Node::Directory(digest) => {
                    directory.directories.push(reapi::DirectoryNode { name, digest: Some(digest.to_wire()) });
                }
                Node::Symlink(target) => {
                    directory.symlinks.push(reapi::SymlinkNode { name, target, ..Default::default() });
                }
            }
        }
        directory
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn just_the_directories_with_plain_distinct_names_are_read(listed in collection::vec(("[abé.]{0,3}[/\0]{0,1}|[a-z]{1,2}|[A-Z]", node()), 0..4)) {
            let entries: Entries = listed.iter().cloned().collect();
            let is_plain = |name: &String| !["", ".", ".."].contains(&&**name) && !name.contains(['/', '\0']);
            let is_sound = entries.len() == listed.len() && entries.keys().all(is_plain);
            prop_assert_eq!(parse(FUNCTION, &message(listed).encode_to_vec()).ok(), is_sound.then_some(entries));
        }

        #[test]
        fn a_directory_that_is_cut_short_gains_no_entry(entries in collection::btree_map("[a-z]{1,3}", node(), 1..5), cut: prop::sample::Index) {
            let encoded = message(entries.clone()).encode_to_vec();
            let found = parse(FUNCTION, &encoded[..cut.index(encoded.len())]).unwrap_or_default();
            prop_assert!(found.len() < entries.len() && found.iter().all(|(name, node)| entries[name] == *node));
        }

        #[test]
        fn a_tree_gives_the_files_of_all_its_directories(all in collection::vec(collection::btree_map("[a-z]", node(), 0..4), 1..4)) {
            let mut directories = all.iter().cloned().map(message);
            let tree = reapi::Tree { root: directories.next(), children: directories.collect() };
            let files = all.iter().flat_map(Entries::values).filter_map(|node| match node {
                Node::File { digest, .. } => Some(*digest),
                _ => None,
            });
            prop_assert_eq!(files_in_tree(FUNCTION, &tree.encode_to_vec()), Ok(files.collect()));
        }
    }
}
