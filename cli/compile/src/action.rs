//! Builds the action of a compile: its command, its tree of inputs, and the directories that the worker must mount.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Component, Path, PathBuf},
};

use headroom_proto::{Digest, DigestFunction, PoolName, reapi};
use prost::Message;

use crate::{
    arguments::Arguments,
    layout::Layout,
    paths::normalized,
    scan::{IDENTIFY_SCRIPT, Scan},
};

/// The action exits with this code if the worker's compiler is not this host's, and prints the name of the worker's.
pub const OTHER_COMPILER_CODE: i32 = 201;
/// The action exits with this code if the source preprocesses to another text on the worker, and prints any errors.
pub const OTHER_SOURCE_CODE: i32 = 202;
/// The action exits with this code if the compiler's driver would run other commands on the worker.
pub const OTHER_FLAGS_CODE: i32 = 203;
pub const NO_COMPILER_CODE: i32 = 204;
/// An action may have 128 exec properties.
const MAX_MOUNTS: usize = 120;

/// Where the bytes of a blob are.
#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    Memory(Vec<u8>),
}

/// One way of running a compile on the farm.
pub struct Action {
    pub layout: Layout,
    /// This maps each output's path in the command to its path on this host.
    pub outputs: BTreeMap<String, PathBuf>,
    pub blobs: HashMap<Digest, Source>,
    command: Digest,
    input_root: Digest,
    mounts: BTreeSet<PathBuf>,
}

/// A directory of the input root.
#[derive(Default)]
struct Directory {
    files: BTreeMap<String, Digest>,
    directories: BTreeMap<String, Directory>,
}

/// Collects the input root, in which every file has its absolute path on the worker.
struct Inputs<'a> {
    layout: &'a Layout,
    cwd: PathBuf,
    root: Directory,
    /// The worker must have each of these directories at its own path.
    needed: BTreeSet<PathBuf>,
}

impl Action {
    /// Returns `None` if some path of the compile would lead to another file under `layout`, or if it takes too many
    /// mounts.
    pub fn new(arguments: &Arguments, scan: &Scan, layout: Layout) -> Option<Self> {
        let mut inputs = Inputs {
            layout: &layout,
            cwd: layout.cwd(),
            root: Directory::default(),
            needed: BTreeSet::new(),
        };
        for dir in layout.roots().into_iter().chain([inputs.cwd.clone()]) {
            inputs.add_directory(&dir);
        }
        for dir in &scan.include_dirs {
            let dir = inputs.reach(dir)?;
            inputs.add_directory(&dir);
        }
        let mut blobs = HashMap::new();
        for (path, digest) in scan.files.iter().filter_map(|(path, digest)| Some((path, (*digest)?))) {
            let on_worker = inputs.reach(path)?;
            inputs
                .add_directory(on_worker.parent()?)
                .files
                .insert(on_worker.file_name()?.to_str()?.into(), digest);
            blobs.insert(digest, Source::File(path.into()));
        }
        let mut outputs = BTreeMap::new();
        for path in arguments.outputs() {
            let on_worker = inputs.reach(&path)?;
            inputs.add_directory(on_worker.parent()?);
            outputs.insert(relative_to(&inputs.cwd, &on_worker).to_str()?.to_owned(), path.into());
        }
        let Inputs { cwd, root, needed, .. } = inputs;
        let is_outermost =
            |dir: &&PathBuf| !dir.ancestors().skip(1).any(|ancestor| needed.contains(ancestor));
        let mounts: BTreeSet<_> = needed.iter().filter(is_outermost).cloned().collect();
        let command = add_message(&mut blobs, &command(arguments, scan, &layout, cwd.to_str()?, &outputs));
        let input_root = root.encode(&mut blobs);
        (mounts.len() <= MAX_MOUNTS).then_some(Self { layout, outputs, blobs, command, input_root, mounts })
    }

    /// Returns the encoded Action message for `pool`.
    pub fn encode(&self, pool: Option<&PoolName>) -> Vec<u8> {
        let mounts = self.mounts.iter().map(|dir| ("input-mount", dir.to_string_lossy().into_owned()));
        let properties = pool.map(|pool| ("Pool", pool.to_string())).into_iter().chain(mounts);
        let properties =
            properties.map(|(name, value)| reapi::platform::Property { name: name.into(), value });
        let action = reapi::Action {
            command_digest: Some(self.command.to_wire()),
            input_root_digest: Some(self.input_root.to_wire()),
            platform: Some(reapi::Platform { properties: properties.collect() }),
            ..Default::default()
        };
        action.encode_to_vec()
    }
}

/// Builds the command. What its script must find is in variables, so that the arguments stay the same across edits, and
/// the history knows the compile.
fn command(
    arguments: &Arguments,
    scan: &Scan,
    layout: &Layout,
    cwd: &str,
    outputs: &BTreeMap<String, PathBuf>,
) -> reapi::Command {
    let script = format!(
        r#"object=$2; shift 2
[ -x "$1" ] || exit {NO_COMPILER_CODE}
found=$({IDENTIFY_SCRIPT})
[ "$found" = "$HEADROOM_COMPILER" ] || {{ echo "$found"; exit {OTHER_COMPILER_CODE}; }}
[ "$(LC_ALL=C "$@" -E -P -w 2>/tmp/errors | sha256sum)" = "$HEADROOM_TEXT  -" ] || {{ cat /tmp/errors; exit {OTHER_SOURCE_CODE}; }}
found=$(LC_ALL=C "$@" '-###' -pipe -o "$object" -c 2>&1 | tr -d '"\\' | grep '^ ' | sha256sum)
[ "$found" = "$HEADROOM_SUBCOMMANDS  -" ] || exit {OTHER_FLAGS_CODE}
exec "$@" -o "$object" -c"#
    );
    let object = layout.relocate(&arguments.object);
    let start = ["/bin/sh", "-c", &script, "compile", "-o", &object, &scan.program].map(String::from);
    let mut environment: BTreeMap<_, _> =
        scan.environment.iter().map(|(name, value)| (&**name, layout.relocate(value))).collect();
    environment.extend([
        ("HEADROOM_COMPILER", scan.compiler.clone()),
        (
            "HEADROOM_SUBCOMMANDS",
            DigestFunction::Sha256.digest(layout.relocate(&scan.subcommands).as_bytes()).short(64),
        ),
        ("HEADROOM_TEXT", scan.text.short(64)),
        ("PWD", cwd.into()),
    ]);
    let variable =
        |(name, value): (&str, String)| reapi::command::EnvironmentVariable { name: name.into(), value };
    reapi::Command {
        arguments: start
            .into_iter()
            .chain(arguments.common.iter().map(|argument| layout.relocate(argument)))
            .collect(),
        environment_variables: environment.into_iter().map(variable).collect(),
        working_directory: cwd.trim_start_matches('/').into(),
        output_paths: outputs.keys().cloned().collect(),
        ..Default::default()
    }
}

impl Inputs<'_> {
    /// Returns where the worker arrives by the path that this host spells as `path`, and adds the directories that it
    /// leaves by `..` on the way. Returns `None` if that is not where the layout has the file.
    fn reach(&mut self, path: &str) -> Option<PathBuf> {
        let mut reached = PathBuf::new();
        for part in self.cwd.join(self.layout.relocate(path)).components() {
            if part == Component::ParentDir {
                self.add_directory(&reached);
                reached.pop();
            } else {
                reached.push(part);
            }
        }
        let on_host = normalized(&self.layout.project.cwd.join(path));
        (reached == Path::new(&self.layout.relocate(on_host.to_str()?))).then_some(reached)
    }

    fn add_directory(&mut self, path: &Path) -> &mut Directory {
        self.needed.insert(path.into());
        let names = path.iter().skip(1).map(|name| name.to_string_lossy().into_owned());
        names.fold(&mut self.root, |directory, name| directory.directories.entry(name).or_default())
    }
}

impl Directory {
    /// Adds the Directory messages of this tree to `blobs`, and returns the digest of its own.
    fn encode(self, blobs: &mut HashMap<Digest, Source>) -> Digest {
        let file = |(name, digest): (String, Digest)| reapi::FileNode {
            name,
            digest: Some(digest.to_wire()),
            ..Default::default()
        };
        let child = |(name, child): (String, Self)| reapi::DirectoryNode {
            name,
            digest: Some(child.encode(blobs).to_wire()),
        };
        let message = reapi::Directory {
            files: self.files.into_iter().map(file).collect(),
            directories: self.directories.into_iter().map(child).collect(),
            ..Default::default()
        };
        add_message(blobs, &message)
    }
}

fn add_message(blobs: &mut HashMap<Digest, Source>, message: &impl Message) -> Digest {
    let encoded = message.encode_to_vec();
    let digest = DigestFunction::Sha256.digest(&encoded);
    blobs.insert(digest, Source::Memory(encoded));
    digest
}

/// Returns the path that leads from the directory `base` to `path`. Both are absolute and normalized.
fn relative_to(base: &Path, path: &Path) -> PathBuf {
    let common = base.iter().zip(path).take_while(|(own, other)| own == other).count();
    base.iter().skip(common).map(|_| "..".as_ref()).chain(path.iter().skip(common)).collect()
}
