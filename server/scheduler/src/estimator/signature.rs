//! This module identifies an action across source edits, checkouts and Bazel versions, and names it for people.

use std::sync::Arc;

use headroom_proto::{Instance, PoolName, command::Command, reapi::RequestMetadata};

const SOURCE_SUFFIXES: [&str; 10] = ["c", "cc", "cpp", "cxx", "c++", "C", "cu", "m", "mm", "S"];
const OTHER_COMPILE_MNEMONICS: [&str; 6] =
    ["CppLink", "CppLTOIndexing", "GoCompilePkg", "GoLink", "Javac", "Rustc"];
const MAX_NAME_CHARS: usize = 240;

/// The identity of an action in the history. Unlike an action digest, a signature survives edits to the sources.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Signature {
    /// The instance in which the action runs.
    pub instance: Instance,
    /// The pool in which the action runs.
    pub pool: PoolName,
    /// The name of the action in messages: the source file of a compile, or else the best name available.
    pub label: Arc<str>,
    /// The path of the primary output, without its configuration or repository.
    pub output: String,
    /// The last two parts of the path of a compile's source, which are the same in every build directory and for every
    /// client. The string is empty if the action is no compile.
    pub source: String,
    /// A hash of the arguments.
    pub flags: u64,
    /// The action's target, or else the directory of its output. The string is empty if neither is known.
    pub target: String,
    /// The action's mnemonic, or else the name of the program that it runs.
    pub tool: String,
}

impl Signature {
    /// Derives the signature of `command`. Paths count from the one of `input_mounts` that holds them, which is where
    /// the user has a checkout. `metadata` only improves the names, since some clients send none.
    pub fn new(
        instance: Instance,
        pool: PoolName,
        command: &Command,
        input_mounts: &[String],
        metadata: &RequestMetadata,
    ) -> Self {
        let flags = hash(command.arguments.iter().map(String::as_str));
        let program = command.arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let output = match primary_output(command) {
            Some(path) => portable_path(within_mount(path, input_mounts)).replace(".pic.", "."),
            None => format!("{program}#{flags:016x}"),
        };
        let target = match metadata.target_id.split_once("//") {
            Some((_repository, target)) => format!("//{target}"),
            // Bazel keeps each target's objects in a directory of their own.
            None => output.rsplit_once('/').map(|(directory, _)| directory.to_owned()).unwrap_or_default(),
        };
        let tool = if metadata.action_mnemonic.is_empty() { program } else { &metadata.action_mnemonic };
        let source = source_file(command, input_mounts)
            .map(|source| portable_path(within_mount(source, input_mounts)));
        let label = match source {
            Some(source) => source.to_owned(),
            None if !metadata.target_id.is_empty() => format!("{tool} {}", metadata.target_id),
            None if command.outputs.is_empty() => program.to_owned(),
            None => output.clone(),
        };
        Self {
            instance,
            pool,
            label: printable(&label).into(),
            output: printable(&output),
            source: source.map(Self::source_of).unwrap_or_default(),
            flags,
            target: printable(&target),
            tool: printable(tool),
        }
    }

    /// Returns the [`Self::source`] of a compile of the file at `path`.
    pub fn source_of(path: &str) -> String {
        let mut parts: Vec<_> = path.rsplit('/').take_while(|part| *part != "..").collect();
        parts.retain(|part| !["", "."].contains(part));
        parts.truncate(2);
        parts.reverse();
        printable(&parts.join("/"))
    }

    /// Returns a hash that is equal for the actions of one target, or `None` if the target is unknown.
    pub fn group(&self) -> Option<u64> {
        let parts = [self.instance.as_str(), self.pool.as_str(), &self.target, &self.tool];
        (!self.target.is_empty()).then(|| hash(parts))
    }
}

/// Returns the output that follows `-o`, or else the first output that is not a compile's dependency file.
pub fn primary_output(command: &Command) -> Option<&str> {
    let named = command.arguments.windows(2).find(|pair| pair[0] == "-o").map(|pair| &pair[1]);
    let outputs = || command.outputs.iter();
    (outputs().find(|output| Some(&output.declared) == named))
        .or_else(|| outputs().find(|output| suffix(&output.path) != "d"))
        .or_else(|| outputs().next())
        .map(|output| output.path.as_str())
}

/// Returns whether an action is a compile or a link, by Bazel's name for it or else by its command.
pub fn is_compile(command: &Command, metadata: &RequestMetadata) -> bool {
    match metadata.action_mnemonic.as_str() {
        "" => source_file(command, &[]).is_some(),
        mnemonic => mnemonic.ends_with("Compile") || OTHER_COMPILE_MNEMONICS.contains(&mnemonic),
    }
}

/// Finds the source of a compile. An argument that has a space is taken for a script, unless it lies in one of `mounts`.
fn source_file<'a>(command: &'a Command, mounts: &[String]) -> Option<&'a str> {
    let arguments = || command.arguments.iter().map(String::as_str);
    let is_source = |argument: &&str| {
        SOURCE_SUFFIXES.contains(&suffix(argument))
            && !argument.starts_with('-')
            && (!argument.contains(' ') || within_mount(argument, mounts) != *argument)
    };
    let flag = arguments().position(|argument| argument == "-c")?;
    arguments().skip(flag).find(is_source).or_else(|| arguments().find(is_source))
}

/// Returns the rest of `path` after the one of `mounts` that holds it, or else all of `path`.
fn within_mount<'a>(path: &'a str, mounts: &[String]) -> &'a str {
    let rest = |mount: &String| path.trim_start_matches('/').strip_prefix(mount.as_str())?.strip_prefix('/');
    mounts.iter().find_map(rest).unwrap_or(path)
}

fn suffix(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(_, suffix)| suffix)
}

/// Returns `path` without the parts that depend on the configuration and on how a repository is named.
pub fn portable_path(path: &str) -> &str {
    fn skip(path: &str, segments: usize) -> &str {
        path.splitn(segments + 1, '/').nth(segments).unwrap_or(path)
    }
    let path = match path.split('/').next() {
        Some("bazel-out") => skip(path, 3),
        Some("buck-out") => skip(path, 5),
        _ => path,
    };
    if path.starts_with("external/") { skip(path, 2) } else { path }
}

/// Makes `text` fit for one line of a message or a table. A long text keeps its end, which says most about a path.
pub fn printable(text: &str) -> String {
    let excess = text.chars().count().saturating_sub(MAX_NAME_CHARS);
    text.chars().skip(excess).map(|c| if c.is_control() { '?' } else { c }).collect()
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> u64 {
    u64::from_le_bytes(*fingerprint(parts).first_chunk().unwrap_or(&[0; 8]))
}

/// Hashes a list of strings. Stored keys are made from this hash, so it must never change.
pub(super) fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a str>) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().into()
}
