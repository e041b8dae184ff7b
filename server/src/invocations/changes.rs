//! What an action is made of, and what differs between two.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use headroom_proto::{
    ByteSize, Digest, DigestFunction, Instance,
    command::Command,
    directory::{self, Entries, Node},
    entries, limits, reapi, v1,
};
use headroom_store::{Store, StoreError};
use headroom_support::{blocking, text};
use prost::Message;

const MAX_CHANGES: usize = 50;
const MAX_DIRECTORIES: usize = 500;
const MAX_VALUE: usize = 400;
/// Options whose value is the next argument.
const PAIRED: [&str; 12] = [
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

pub struct Definition {
    pub action: reapi::Action,
    pub command: Command,
    pub input_root: Digest,
}

impl Definition {
    pub async fn read(store: &Store, instance: &Instance, digest: Digest) -> Result<Self, StoreError> {
        let read = |digest, what| store.read_message(instance, digest, limits::MESSAGE_BYTES, what);
        let encoded = read(digest, "the Action").await?;
        entries::check("Action", &encoded)?;
        let action = reapi::Action::decode(encoded.as_slice())?;
        let command = digest.function.parse(action.command_digest.as_ref(), "command_digest")?;
        let input_root = digest.function.parse(action.input_root_digest.as_ref(), "input_root_digest")?;
        Ok(Self { action, command: Command::parse(&read(command, "the Command").await?)?, input_root })
    }

    /// `None` if the store no longer has it.
    pub async fn of(store: &Store, record: &v1::ActionRecord) -> Option<Self> {
        let digest = DigestFunction::from_wire(record.digest_function).ok()?.parse_text(&record.digest)?;
        Self::read(store, &record.instance.parse().ok()?, digest).await.ok()
    }

    pub fn properties(&self) -> BTreeMap<String, String> {
        let own = self.action.platform.as_ref().filter(|platform| !platform.properties.is_empty());
        let mut all = BTreeMap::<_, String>::new();
        for property in
            own.or(self.command.platform.as_ref()).iter().flat_map(|platform| &platform.properties)
        {
            let value = all.entry(property.name.clone()).or_default();
            value.extend([if value.is_empty() { "" } else { ", " }, &property.value]);
        }
        all
    }

    fn settings(&self) -> BTreeMap<String, String> {
        let timeout = self.action.timeout.map(|timeout| format!("{}s", timeout.seconds));
        let all = [
            ("timeout", timeout.unwrap_or_default()),
            ("salt", self.action.salt.escape_ascii().to_string()),
            ("do_not_cache", self.action.do_not_cache.to_string()),
            ("working directory", self.command.working_directory.clone()),
            ("digest function", format!("{:?}", self.input_root.function)),
        ];
        all.into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }
}

/// `None` if the store lacks it.
pub async fn directory(store: &Store, instance: &Instance, digest: Digest) -> Option<Entries> {
    let encoded = store.read_message(instance, digest, limits::MESSAGE_BYTES, "the Directory").await.ok()?;
    blocking(move || directory::parse(digest.function, &encoded).ok()).await.ok()?
}

/// The first differences.
pub async fn compare(store: &Store, instance: &Instance, before: &Definition, after: &Definition) -> Changes {
    let mut changes = Changes::default();
    changes.of_maps("property", &before.properties(), &after.properties());
    changes.of_maps("variable", &before.command.environment, &after.command.environment);
    changes.of_maps("setting", &before.settings(), &after.settings());
    let [old, new] = [before, after].map(|action| flags(&action.command.arguments));
    changes.of_lists("flag", &old, &new);
    let [old, new] = [before, after]
        .map(|action| action.command.outputs.iter().map(|output| output.path.clone()).collect::<Vec<_>>());
    changes.of_lists("output", &old, &new);
    changes.of_trees(store, instance, before.input_root, after.input_root).await;
    changes
}

fn flags(arguments: &[String]) -> Vec<String> {
    let (mut flags, mut rest) = (Vec::new(), arguments.iter());
    while let Some(flag) = rest.next() {
        let value = PAIRED.contains(&flag.as_str()).then(|| rest.next()).flatten();
        flags.push(value.map_or_else(|| flag.clone(), |value| format!("{flag} {value}")));
    }
    flags
}

#[derive(Default)]
pub struct Changes {
    pub first: Vec<v1::Change>,
    pub has_more: bool,
}

impl Changes {
    fn add(&mut self, kind: &str, name: &str, before: Option<&str>, after: Option<&str>) {
        // Two long scripts are shown from just before where they part.
        let shared = before.zip(after).filter(|(a, b)| a.len().max(b.len()) > MAX_VALUE);
        let skipped = shared.map_or(0, |(a, b)| {
            a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count().saturating_sub(40)
        });
        let short = |value: &str| {
            let rest: String =
                (skipped > 0).then_some('…').into_iter().chain(value.chars().skip(skipped)).collect();
            text::shortened(&rest, MAX_VALUE).into_owned()
        };
        self.has_more |= self.first.len() >= MAX_CHANGES;
        if self.first.len() < MAX_CHANGES {
            let name = text::shortened(name, MAX_VALUE).into();
            self.first.push(v1::Change {
                kind: kind.into(),
                name,
                before: before.map(short),
                after: after.map(short),
            });
        }
    }

    fn of_maps(&mut self, kind: &str, before: &BTreeMap<String, String>, after: &BTreeMap<String, String>) {
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [before, after].map(|map| map.get(name).map(String::as_str));
            if old != new {
                self.add(kind, name, old, new);
            }
        }
    }

    fn of_lists(&mut self, kind: &str, before: &[String], after: &[String]) {
        match (&surplus(before, after)[..], &surplus(after, before)[..]) {
            ([], []) => {
                if let Some((old, new)) = before.iter().zip(after).find(|(old, new)| old != new) {
                    self.add(kind, "order", Some(old), Some(new));
                }
            }
            ([old], [new]) => self.add(kind, "", Some(old), Some(new)),
            (removed, added) => {
                self.has_more |= removed.len().max(added.len()) > MAX_CHANGES / 4;
                // Neither may crowd out the other, or the inputs.
                removed.iter().take(MAX_CHANGES / 4).for_each(|old| self.add(kind, "", Some(old), None));
                added.iter().take(MAX_CHANGES / 4).for_each(|new| self.add(kind, "", None, Some(new)));
            }
        }
    }

    async fn of_trees(&mut self, store: &Store, instance: &Instance, before: Digest, after: Digest) {
        let mut pending = Vec::from_iter((before != after).then_some((String::new(), before, after)));
        let mut allowance = MAX_DIRECTORIES;
        while let Some((path, before, after)) =
            pending.pop().filter(|_| !self.has_more || self.first.len() < MAX_CHANGES)
        {
            allowance = allowance.saturating_sub(1);
            let read =
                async |digest| if allowance > 0 { directory(store, instance, digest).await } else { None };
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

/// What `own` has more often than `other`.
fn surplus<'a>(own: &'a [String], other: &[String]) -> Vec<&'a String> {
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
    own.iter().filter(is_extra).collect()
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
