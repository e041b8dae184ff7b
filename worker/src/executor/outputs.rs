//! Creates the directories for an action's outputs, collects the outputs and uploads them. No symlink is followed.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Metadata, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_client::cas::Cas;
use headroom_proto::{
    ByteSize, Digest, DigestFunction, batch,
    command::{Command, Output, OutputKind},
    invalid, limits, quoted,
    reapi::{self, ActionResult, command::OutputDirectoryFormat},
};
use headroom_support::try_blocking;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    failure::Failure,
    sys::{disk, user, user::ActionUser},
};

const UPLOAD_CONCURRENCY: usize = 4;
/// The total size up to which outputs are read only once, and are sent without asking whether the server has them.
const MAX_IN_MEMORY_SIZE: ByteSize = ByteSize::kib(64);

/// Creates the working directory, and the directories that hold the outputs. This blocks.
pub fn create_output_dirs(root: &Path, command: &Command, user: Option<ActionUser>) -> Result<(), Failure> {
    let parents = command.outputs.iter().filter_map(|output| Some(output.path.rsplit_once('/')?.0));
    for directory in parents.chain([command.working_directory.as_str()]).collect::<HashSet<_>>() {
        let mut path = root.to_owned();
        for name in directory.split('/').filter(|name| !name.is_empty()) {
            path.push(name);
            match fs::symlink_metadata(&path) {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(_) => {
                    let (directory, name) = (quoted(directory), quoted(name));
                    return Err(invalid!(
                        "it needs the directory {directory}, but its input {name} is a file or a symlink"
                    )
                    .into());
                }
                Err(_) => user::create_dir_for(&path, user)?,
            }
        }
    }
    // Bazel puts a declared output directory among the inputs, where an overlay would refuse to rename it. So an empty
    // one is made afresh.
    for output in command.outputs.iter().filter(|output| !output.path.is_empty()) {
        let path = root.join(&output.path);
        if fs::remove_dir(&path).is_ok() {
            user::create_dir_for(&path, user)?;
        }
    }
    Ok(())
}

/// A result, and the blobs that it refers to.
pub struct CollectedOutputs {
    pub result: ActionResult,
    function: DigestFunction,
    blobs: HashMap<Digest, Source>,
    entries: u64,
    /// The most bytes that the store can take.
    capacity: ByteSize,
    /// The size of the distinct blobs so far.
    stored: ByteSize,
    hashed: ByteSize,
    cancel: CancellationToken,
}

/// A file whose reads fail after a cancellation. Hashing a huge file must not hold up a cancellation, or the worker's
/// exit.
struct CancellableReader<'a>(File, &'a CancellationToken);

impl Read for CancellableReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() {
            Err(io::Error::other("the lease was cancelled"))
        } else {
            self.0.read(buffer)
        }
    }
}

#[derive(Clone)]
enum Source {
    File(PathBuf),
    Memory(Vec<u8>),
}

impl CollectedOutputs {
    /// Hashes what a command left in `root`, and its standard output and error. This blocks.
    pub fn collect(
        root: &Path,
        command: &Command,
        logs: [&Path; 2],
        function: DigestFunction,
        capacity: ByteSize,
        cancel: CancellationToken,
    ) -> Result<Self, Failure> {
        let mut all = Self {
            result: ActionResult::default(),
            function,
            blobs: HashMap::new(),
            entries: 0,
            capacity,
            stored: ByteSize::ZERO,
            hashed: ByteSize::ZERO,
            cancel,
        };
        let mut log = |path: &Path| {
            let metadata = fs::symlink_metadata(path).ok().filter(Metadata::is_file);
            metadata.map(|metadata| all.add_file(path, &metadata)).transpose()
        };
        (all.result.stdout_digest, all.result.stderr_digest) = (log(logs[0])?, log(logs[1])?);
        for output in &command.outputs {
            if let Some((path, metadata)) = find(root, &output.path)? {
                all.add_output(output, &path, &metadata, command.directory_format)?;
            }
        }
        if all.result.encoded_len() > limits::MAX_RESULT_BYTES {
            let size = ByteSize(all.result.encoded_len() as u64);
            return Err(invalid_output(format!(
                "the list of its outputs takes {size}, and may take {}. Declare a directory instead",
                ByteSize(limits::MAX_RESULT_BYTES as u64)
            )));
        }
        Ok(all)
    }

    /// Uploads the blobs that the server lacks.
    pub async fn upload(&self, cas: &Cas) -> Result<(), Failure> {
        let digests: Vec<_> = self.blobs.keys().filter(|digest| !digest.is_empty()).copied().collect();
        let is_small =
            digests.iter().map(|digest| ByteSize(digest.size)).sum::<ByteSize>() <= MAX_IN_MEMORY_SIZE;
        let wanted = if is_small { digests } else { cas.find_missing(&digests).await? };
        let batches = batch::batches(wanted, |digest| digest.size);
        let upload = |batch: Vec<Digest>| async move {
            let sources: Vec<_> =
                batch.iter().filter_map(|digest| Some((*digest, self.blobs.get(digest)?.clone()))).collect();
            if let [(digest, Source::File(path))] = sources.as_slice()
                && digest.size > batch::MAX_BATCHED_BLOB_BYTES
            {
                return Ok(cas.write_file(*digest, path).await?);
            }
            let is_in_memory = sources.iter().all(|(_, source)| matches!(source, Source::Memory(_)));
            let read = |(digest, source)| match source {
                Source::File(path) => fs::read(path).map(|data| (digest, data)),
                Source::Memory(data) => Ok((digest, data)),
            };
            let read_all = move || sources.into_iter().map(read).collect::<io::Result<_>>();
            Ok(cas.write(if is_in_memory { read_all() } else { try_blocking(read_all).await }?).await?)
        };
        stream::iter(batches).map(Ok).try_for_each_concurrent(UPLOAD_CONCURRENCY, upload).await
    }

    #[allow(deprecated, reason = "Bazel 6 reads only the old lists of symlinks")]
    fn add_output(
        &mut self,
        output: &Output,
        path: &Path,
        metadata: &Metadata,
        format: OutputDirectoryFormat,
    ) -> Result<(), Failure> {
        let declared = output.declared.clone();
        if metadata.is_symlink() {
            let link =
                reapi::OutputSymlink { path: declared, target: link_target(path)?, node_properties: None };
            if output.kind == OutputKind::Any {
                self.result.output_symlinks.push(link.clone());
            }
            let to_directory =
                output.kind == OutputKind::Directory || (output.kind == OutputKind::Any && path.is_dir());
            if to_directory {
                &mut self.result.output_directory_symlinks
            } else {
                &mut self.result.output_file_symlinks
            }
            .push(link);
        } else if metadata.is_file() && output.kind != OutputKind::Directory {
            let digest = Some(self.add_file(path, metadata)?);
            let file = reapi::OutputFile {
                path: declared,
                digest,
                is_executable: is_executable(metadata),
                ..Default::default()
            };
            self.result.output_files.push(file);
        } else if metadata.is_dir() && output.kind != OutputKind::File {
            let directory = self.add_tree(path, format)?;
            self.result.output_directories.push(reapi::OutputDirectory { path: declared, ..directory });
        } else {
            let wanted = match output.kind {
                OutputKind::Any => "a file, a directory or a symlink",
                OutputKind::File => "a file, as declared",
                OutputKind::Directory => "a directory, as declared",
            };
            return Err(invalid_output(format!("its output {} is not {wanted}", quoted(&declared))));
        }
        Ok(())
    }

    fn add_tree(
        &mut self,
        path: &Path,
        format: OutputDirectoryFormat,
    ) -> Result<reapi::OutputDirectory, Failure> {
        // Children come before their parents, so reversed they are in topological order.
        let mut directories = Vec::new();
        let root_digest = self.add_directory(path, 0, &mut directories, &mut HashSet::new())?;
        let mut output = reapi::OutputDirectory::default();
        if format != OutputDirectoryFormat::TreeOnly {
            output.root_directory_digest = Some(root_digest.to_wire());
            for directory in &directories {
                self.add_bytes(directory.encode_to_vec());
            }
        }
        if format != OutputDirectoryFormat::DirectoryOnly {
            let root = directories.pop();
            directories.reverse();
            let tree = reapi::Tree { root, children: directories }.encode_to_vec();
            if tree.len() > limits::MAX_TREE_BYTES {
                return Err(invalid_output(format!(
                    "the listing of an output directory takes {}. Archive it",
                    ByteSize(tree.len() as u64)
                )));
            }
            output.tree_digest = Some(self.add_bytes(tree).to_wire());
            output.is_topologically_sorted = true;
        }
        Ok(output)
    }

    fn add_directory(
        &mut self,
        dir: &Path,
        depth: usize,
        all: &mut Vec<reapi::Directory>,
        seen: &mut HashSet<Digest>,
    ) -> Result<Digest, Failure> {
        disk::make_accessible(dir)?;
        let entries = fs::read_dir(dir)?.map(|entry| entry.map(|entry| entry.file_name()));
        let mut names = entries
            .take(limits::MAX_TREE_ENTRIES.try_into().unwrap_or(usize::MAX))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        self.entries += names.len() as u64;
        if depth > limits::MAX_TREE_DEPTH
            || self.entries >= limits::MAX_TREE_ENTRIES
            || dir.as_os_str().len() + limits::MAX_NAME_BYTES >= 4095
        {
            let (depth, entries) = (limits::MAX_TREE_DEPTH, limits::MAX_TREE_ENTRIES);
            return Err(invalid_output(format!(
                "an output directory is past the limits of {depth} levels, {entries} entries or a path's length"
            )));
        }
        let mut directory = reapi::Directory::default();
        for name in names {
            let path = dir.join(&name);
            let name = name.into_string().map_err(|name| not_utf8(&name))?;
            let metadata = fs::symlink_metadata(&path)?;
            if metadata.is_symlink() {
                directory.symlinks.push(reapi::SymlinkNode {
                    name,
                    target: link_target(&path)?,
                    node_properties: None,
                });
            } else if metadata.is_dir() {
                let digest = Some(self.add_directory(&path, depth + 1, all, seen)?.to_wire());
                directory.directories.push(reapi::DirectoryNode { name, digest });
            } else if metadata.is_file() {
                let digest = Some(self.add_file(&path, &metadata)?);
                directory.files.push(reapi::FileNode {
                    name,
                    digest,
                    is_executable: is_executable(&metadata),
                    node_properties: None,
                });
            } else {
                return Err(invalid_output(format!(
                    "{} in an output directory is not a file, a directory or a symlink",
                    quoted(&name)
                )));
            }
        }
        let digest = self.function.digest(&directory.encode_to_vec());
        all.extend(seen.insert(digest).then_some(directory));
        Ok(digest)
    }

    fn add_file(&mut self, path: &Path, metadata: &Metadata) -> Result<reapi::Digest, Failure> {
        // The size is checked before the file is read, since a sparse file of any size takes no time to make.
        self.hashed = self.hashed + ByteSize(metadata.len());
        if self.hashed.0 > limits::MAX_BLOB_BYTES {
            return Err(invalid_output(format!(
                "its outputs take over {}, which is the limit. Split it",
                ByteSize(limits::MAX_BLOB_BYTES)
            )));
        }
        self.check_capacity(ByteSize(metadata.len()))?;
        // An input is readable already, so this changes no file of the cache.
        if metadata.mode() & 0o400 == 0 {
            fs::set_permissions(path, Permissions::from_mode(metadata.mode() | 0o400))?;
        }
        let (digest, source) = if self.hashed <= MAX_IN_MEMORY_SIZE {
            let mut data = Vec::with_capacity(metadata.len().try_into().unwrap_or(0));
            if metadata.len() > 0 {
                File::open(path)?.take(metadata.len()).read_to_end(&mut data)?;
            }
            (self.function.digest(&data), Source::Memory(data))
        } else {
            (
                self.function.hasher().read_all(CancellableReader(File::open(path)?, &self.cancel))?,
                Source::File(path.to_owned()),
            )
        };
        if self.blobs.insert(digest, source).is_none() {
            self.stored = self.stored + ByteSize(digest.size);
        }
        self.check_capacity(self.stored).map(|()| digest.to_wire())
    }

    fn check_capacity(&self, size: ByteSize) -> Result<(), Failure> {
        if size <= self.capacity {
            return Ok(());
        }
        Err(invalid_output(format!(
            "its outputs take at least {size}, and the store can take {}. Raise the server's --max-size, or the instance's quota",
            self.capacity
        )))
    }

    fn add_bytes(&mut self, data: Vec<u8>) -> Digest {
        let digest = self.function.digest(&data);
        self.blobs.insert(digest, Source::Memory(data));
        digest
    }
}

/// Returns the path and metadata of `relative`, if it exists and every step to it is a real directory.
fn find(root: &Path, relative: &str) -> io::Result<Option<(PathBuf, Metadata)>> {
    let mut path = root.to_owned();
    let mut metadata = fs::symlink_metadata(&path).ok().filter(Metadata::is_dir);
    for name in relative.split('/').filter(|name| !name.is_empty()) {
        let Some(parent) = metadata.filter(Metadata::is_dir) else { return Ok(None) };
        if parent.mode() & 0o100 == 0 {
            disk::make_accessible(&path)?;
        }
        path.push(name);
        metadata = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            metadata => Some(metadata?),
        };
    }
    Ok(metadata.map(|metadata| (path, metadata)))
}

fn link_target(path: &Path) -> Result<String, Failure> {
    fs::read_link(path)?.into_os_string().into_string().map_err(|target| not_utf8(&target))
}

fn is_executable(metadata: &Metadata) -> bool {
    metadata.mode() & 0o100 != 0
}

fn not_utf8(name: &std::ffi::OsStr) -> Failure {
    invalid_output(format!("the name {} among its outputs is not UTF-8", quoted(&name.to_string_lossy())))
}

fn invalid_output(reason: String) -> Failure {
    Failure::ActionError(Status::failed_precondition(reason))
}
