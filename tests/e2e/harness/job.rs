//! Describing an action.

use std::collections::BTreeMap;

use super::{Digest, DigestFunction, Message, reapi};

/// Shell functions by which actions and tests wait for each other.
const PRELUDE: &str =
    r#"mark() { n=$1; shift; echo "$@" >>"$T/$n"; }; gate() { until [ -e "$T/$1" ]; do sleep 0.02; done; }"#;

#[derive(Clone, Default)]
pub struct Job {
    pub command: reapi::Command,
    pub action: reapi::Action,
    pub request: reapi::ExecuteRequest,
    root: Directory,
}

#[derive(Clone, Default)]
struct Directory {
    files: BTreeMap<String, (Vec<u8>, bool)>,
    links: BTreeMap<String, String>,
    directories: BTreeMap<String, Directory>,
}

impl Job {
    pub fn new(arguments: &[&str]) -> Self {
        let command = reapi::Command {
            arguments: arguments.iter().map(|argument| (*argument).into()).collect(),
            ..Default::default()
        };
        Self { command, ..Self::default() }
    }

    pub fn sh(script: &str) -> Self {
        Self::new(&["sh", "-c", &format!("{PRELUDE}\n{script}")])
    }

    /// Looks like a compile of `source`, but runs `script`.
    pub fn compile(source: &str, script: &str) -> Self {
        Self::sh(script)
            .outputs(&[&format!("bazel-out/k8-opt/bin/{source}.o")])
            .arguments(&["cc", "-c", source])
    }

    pub fn arguments(self, more: &[&str]) -> Self {
        self.with(|job| job.command.arguments.extend(more.iter().map(|argument| (*argument).into())))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.put(path, |dir, name| _ = dir.files.insert(name, (data.as_ref().into(), false)))
    }

    pub fn program(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.put(path, |dir, name| _ = dir.files.insert(name, (data.as_ref().into(), true)))
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.put(path, |dir, name| _ = dir.links.insert(name, target.into()))
    }

    pub fn dir(self, path: &str) -> Self {
        self.put(path, |dir, name| _ = dir.directories.entry(name).or_default())
    }

    pub fn outputs(self, paths: &[&str]) -> Self {
        self.with(|job| job.command.output_paths = paths.iter().map(|path| (*path).into()).collect())
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        let variable = reapi::command::EnvironmentVariable { name: name.into(), value: value.into() };
        self.with(|job| job.command.environment_variables.push(variable))
    }

    pub fn property(self, name: &str, value: &str) -> Self {
        let property = reapi::platform::Property { name: name.into(), value: value.into() };
        self.with(|job| job.action.platform.get_or_insert_default().properties.push(property))
    }

    /// The Action's digest, and every blob that it needs.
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
