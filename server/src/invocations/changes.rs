//! Finds what differs between two actions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use headroom_proto::{ByteSize, Digest, Instance, directory::Node, v1};
use headroom_store::Store;
use headroom_support::text;

use super::definition::{ActionDefinition, read_directory};

const MAX_CHANGES: usize = 50;
/// A comparison reads at most this many pairs of directories. Those that are left are compared by digest.
const MAX_DIRECTORIES: usize = 500;
const MAX_VALUE_CHARS: usize = 400;
const MAX_PARAMS_BYTES: usize = 1 << 20;
/// The value of each of these flags is the next argument.
const FLAGS_WITH_VALUES: [&str; 12] = [
    "-D",
    "-I",
    "-MF",
    "-U",
    "-Xclang",
    "-Xlinker",
    "-idirafter",
    "-include",
    "-iquote",
    "-isystem",
    "-o",
    "-x",
];

/// Returns the first differences between two actions.
pub async fn compare(
    store: &Store,
    instance: &Instance,
    before: &ActionDefinition,
    after: &ActionDefinition,
) -> Changes {
    let mut changes = Changes::default();
    changes.compare_maps("property", &before.properties(), &after.properties());
    changes.compare_maps("variable", &before.command.environment, &after.command.environment);
    changes.compare_maps("setting", &before.settings(), &after.settings());
    let [old, new] = [before, after].map(|action| flags(&action.command.arguments));
    changes.compare_lists("flag", &old, &new);
    let [old, new] = [before, after]
        .map(|action| action.command.outputs.iter().map(|output| output.path.clone()).collect::<Vec<_>>());
    changes.compare_lists("output", &old, &new);
    changes.compare_trees(store, instance, before.input_root, after.input_root).await;
    changes
}

/// Returns `arguments` with each of [`FLAGS_WITH_VALUES`] joined to its value.
fn flags(arguments: &[String]) -> Vec<String> {
    let (mut flags, mut rest) = (Vec::new(), arguments.iter());
    while let Some(flag) = rest.next() {
        let value = FLAGS_WITH_VALUES.contains(&flag.as_str()).then(|| rest.next()).flatten();
        flags.push(value.map_or_else(|| flag.clone(), |value| format!("{flag} {value}")));
    }
    flags
}

/// Reads the flags in a params file, in which Bazel passes a long command line with one argument to a line.
async fn read_flags(store: &Store, instance: &Instance, file: Option<&Node>) -> Option<Vec<String>> {
    let Node::File { digest, .. } = file? else { return None };
    let text = store.read_message(instance, *digest, MAX_PARAMS_BYTES, "the params file").await.ok()?;
    Some(flags(&String::from_utf8_lossy(&text).lines().map(String::from).collect::<Vec<_>>()))
}

/// The differences between two actions.
#[derive(Default)]
pub struct Changes {
    /// The first differences that were found, up to [`MAX_CHANGES`].
    pub listed: Vec<v1::Change>,
    /// Some differences are not listed.
    pub has_more: bool,
}

impl Changes {
    fn add(&mut self, kind: &str, name: &str, before: Option<&str>, after: Option<&str>) {
        // Two long values, such as scripts, are shown from just before the point where they differ.
        let shared = before.zip(after).filter(|(a, b)| a.len().max(b.len()) > MAX_VALUE_CHARS);
        let skipped = shared.map_or(0, |(a, b)| {
            a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count().saturating_sub(40)
        });
        let shorten = |value: &str| {
            let rest: String =
                (skipped > 0).then_some('…').into_iter().chain(value.chars().skip(skipped)).collect();
            text::shortened(&rest, MAX_VALUE_CHARS).into_owned()
        };
        self.has_more |= self.listed.len() >= MAX_CHANGES;
        if self.listed.len() < MAX_CHANGES {
            let name = text::shortened(name, MAX_VALUE_CHARS).into();
            self.listed.push(v1::Change {
                kind: kind.into(),
                name,
                before: before.map(shorten),
                after: after.map(shorten),
            });
        }
    }

    fn compare_maps(
        &mut self,
        kind: &str,
        before: &BTreeMap<String, String>,
        after: &BTreeMap<String, String>,
    ) {
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [before, after].map(|map| map.get(name).map(String::as_str));
            if old != new {
                self.add(kind, name, old, new);
            }
        }
    }

    fn compare_lists(&mut self, kind: &str, before: &[String], after: &[String]) {
        match (&difference(before, after)[..], &difference(after, before)[..]) {
            ([], []) => {
                if let Some((old, new)) = before.iter().zip(after).find(|(old, new)| old != new) {
                    self.add(kind, "order", Some(old), Some(new));
                }
            }
            ([old], [new]) => self.add(kind, "", Some(old), Some(new)),
            (removed, added) => {
                self.has_more |= removed.len().max(added.len()) > MAX_CHANGES / 4;
                // Removals and additions each get a share, so that neither crowds out the other, or the inputs.
                removed.iter().take(MAX_CHANGES / 4).for_each(|old| self.add(kind, "", Some(old), None));
                added.iter().take(MAX_CHANGES / 4).for_each(|new| self.add(kind, "", None, Some(new)));
            }
        }
    }

    async fn compare_trees(&mut self, store: &Store, instance: &Instance, before: Digest, after: Digest) {
        let mut pending = Vec::from_iter((before != after).then_some((String::new(), before, after)));
        let mut remaining_reads = MAX_DIRECTORIES;
        while let Some((path, before, after)) =
            pending.pop().filter(|_| !self.has_more || self.listed.len() < MAX_CHANGES)
        {
            remaining_reads = remaining_reads.saturating_sub(1);
            let read = async |digest| {
                if remaining_reads > 0 { read_directory(store, instance, digest).await } else { None }
            };
            let (Some(old), Some(new)) = (read(before).await, read(after).await) else {
                let [old, new] = [before, after].map(|digest| describe(&Node::Directory(digest)));
                self.add("input", if path.is_empty() { "./" } else { &path }, Some(&old), Some(&new));
                continue;
            };
            for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                match (old.get(name), new.get(name)) {
                    (old, new) if old == new => {}
                    (Some(Node::Directory(old)), Some(Node::Directory(new))) => {
                        pending.push((format!("{path}{name}/"), *old, *new));
                    }
                    (old, new) => {
                        if name.ends_with(".params")
                            && remaining_reads > 0
                            && let Some(old) = read_flags(store, instance, old).await
                            && let Some(new) = read_flags(store, instance, new).await
                        {
                            remaining_reads -= 1;
                            self.compare_lists("flag", &old, &new);
                        }
                        self.add(
                            "input",
                            &format!("{path}{name}"),
                            old.map(describe).as_deref(),
                            new.map(describe).as_deref(),
                        );
                    }
                }
            }
        }
    }
}

/// Returns the elements that `items` has more often than `other` has.
fn difference<'a>(items: &'a [String], other: &[String]) -> Vec<&'a String> {
    let mut counts = HashMap::<_, isize>::new();
    for item in other {
        *counts.entry(item).or_default() += 1;
    }
    let is_extra = |item: &&String| {
        counts.get_mut(*item).is_none_or(|count| {
            *count -= 1;
            *count < 0
        })
    };
    items.iter().filter(is_extra).collect()
}

fn describe(node: &Node) -> String {
    match node {
        Node::File { digest, executable } => {
            format!(
                "{} ({}{})",
                digest.short(8),
                ByteSize(digest.size),
                if *executable { ", executable" } else { "" }
            )
        }
        Node::Directory(digest) => format!("directory {}", digest.short(8)),
        Node::Symlink(target) => format!("a link to {target}"),
    }
}
