//! Describes actions for a [`Client`](super::Client) to run.

use std::collections::BTreeMap;

use super::{Digest, DigestFunction, Message, reapi};

/// The shell functions `mark` and `gate`, by which actions and tests wait for each other.
const PRELUDE: &str =
    r#"mark() { n=$1; shift; echo "$@" >>"$T/$n"; }; gate() { until [ -e "$T/$1" ]; do sleep 0.02; done; }"#;

/// A builder for an action: its command, inputs, outputs and platform properties.
#[derive(Clone, Default)]
pub struct Job {
    /// The REAPI `Command`.
    pub command: reapi::Command,
    /// The REAPI `Action`. [`Self::blobs`] fills in the digest of the command, and that of the input root if it is
    /// unset.
    pub action: reapi::Action,
    /// The options of the `ExecuteRequest`, such as `skip_cache_lookup`.
    pub request: reapi::ExecuteRequest,
    /// The input root.
    root: Directory,
}

/// A directory of inputs, with its entries by name.
#[derive(Clone, Default)]
struct Directory {
    /// Each file's contents, and whether it is executable.
    files: BTreeMap<String, (Vec<u8>, bool)>,
    /// Each symlink's target.
    links: BTreeMap<String, String>,
    /// The subdirectories.
    directories: BTreeMap<String, Directory>,
}

impl Job {
    /// Describes an action that runs `arguments` directly, with no shell.
    pub fn new(arguments: &[&str]) -> Self {
        let command = reapi::Command {
            arguments: arguments.iter().map(|argument| (*argument).into()).collect(),
            ..Default::default()
        };
        Self { command, ..Self::default() }
    }

    /// Describes an action that runs a shell script. The script can call two functions:
    ///
    /// - `mark NAME TEXT` appends a line to `$T/NAME`, which [`Farm::marks`](super::Farm::marks) reads.
    /// - `gate NAME` waits until the test calls [`Farm::open_gate`](super::Farm::open_gate) with that name.
    pub fn sh(script: &str) -> Self {
        Self::new(&["sh", "-c", &format!("{PRELUDE}\n{script}")])
    }

    /// Describes an action that looks to the server like a compile of `source`, but runs `script`.
    pub fn compile(source: &str, script: &str) -> Self {
        Self::sh(script)
            .outputs(&[&format!("bazel-out/k8-opt/bin/{source}.o")])
            .arguments(&["cc", "-c", source])
    }

    /// Appends arguments to the command. In a script from [`Self::sh`], the first of them is `$0`.
    pub fn arguments(self, more: &[&str]) -> Self {
        self.with(|job| job.command.arguments.extend(more.iter().map(|argument| (*argument).into())))
    }

    /// Applies `change`, for a field that has no builder method.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Adds an input file.
    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.put(path, |dir, name| _ = dir.files.insert(name, (data.as_ref().into(), false)))
    }

    /// Adds an executable input file.
    pub fn program(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.put(path, |dir, name| _ = dir.files.insert(name, (data.as_ref().into(), true)))
    }

    /// Adds an input symlink.
    pub fn link(self, path: &str, target: &str) -> Self {
        self.put(path, |dir, name| _ = dir.links.insert(name, target.into()))
    }

    /// Adds an input directory, which may stay empty.
    pub fn dir(self, path: &str) -> Self {
        self.put(path, |dir, name| _ = dir.directories.entry(name).or_default())
    }

    /// Sets the command's `output_paths`, in place of any earlier ones.
    pub fn outputs(self, paths: &[&str]) -> Self {
        self.with(|job| job.command.output_paths = paths.iter().map(|path| (*path).into()).collect())
    }

    /// Adds an environment variable.
    pub fn env(self, name: &str, value: &str) -> Self {
        let variable = reapi::command::EnvironmentVariable { name: name.into(), value: value.into() };
        self.with(|job| job.command.environment_variables.push(variable))
    }

    /// Adds a platform property, as Bazel's `exec_properties` would.
    pub fn property(self, name: &str, value: &str) -> Self {
        let property = reapi::platform::Property { name: name.into(), value: value.into() };
        self.with(|job| job.action.platform.get_or_insert_default().properties.push(property))
    }

    /// Returns the action's digest, and every blob that the action needs with that blob's digest.
    pub fn blobs(&self, function: DigestFunction) -> (Digest, Vec<(Digest, Vec<u8>)>) {
        let mut blobs = Vec::new();
        let mut add = |data: Vec<u8>| {
            blobs.push((function.digest(&data), data));
            blobs.last().unwrap().0
        };
        let mut action = self.action.clone();
        action.command_digest = Some(add(self.command.encode_to_vec()).to_wire());
        action.input_root_digest.get_or_insert_with(|| self.root.encode(&mut add).to_wire());
        (add(action.encode_to_vec()), blobs)
    }

    /// Creates the parents of `path` in the input root, and calls `add` with the innermost and the path's last name.
    fn put(mut self, path: &str, add: impl FnOnce(&mut Directory, String)) -> Self {
        let (parents, name) = path.rsplit_once('/').unwrap_or(("", path));
        let parents = parents.split('/').filter(|name| !name.is_empty());
        add(
            parents.fold(&mut self.root, |dir, name| dir.directories.entry(name.into()).or_default()),
            name.into(),
        );
        self
    }
}

impl Directory {
    /// Passes each file and `Directory` message of this tree to `add`, and returns the digest of its root.
    fn encode(&self, add: &mut impl FnMut(Vec<u8>) -> Digest) -> Digest {
        let mut directory = reapi::Directory::default();
        for (name, (data, is_executable)) in self.files.clone() {
            directory.files.push(reapi::FileNode {
                name,
                digest: Some(add(data).to_wire()),
                is_executable,
                node_properties: None,
            });
        }
        for (name, child) in &self.directories {
            directory
                .directories
                .push(reapi::DirectoryNode { name: name.clone(), digest: Some(child.encode(add).to_wire()) });
        }
        for (name, target) in self.links.clone() {
            directory.symlinks.push(reapi::SymlinkNode { name, target, node_properties: None });
        }
        add(directory.encode_to_vec())
    }
}
