//! `headroom reproduce` fetches an action's inputs, and writes a script that runs its command.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use headroom_client::cas::{Cas, CasError};
use headroom_proto::{
    Digest, DigestFunction,
    batch::batches,
    command::Command,
    directory::{self, Node},
    limits,
    platform::Requirements,
    reapi, v1,
};
use headroom_support::{blocking, dirs, text};
use headroom_worker::environment::{self, TempDir};
use prost::Message;
use tokio::io::AsyncWriteExt;

use crate::{client::Client, explain, output::print};

const TRANSFER_CONCURRENCY: usize = 8;
const INPUT_DIR: &str = "root";
const SCRIPT: &str = "run.sh";

#[derive(clap::Args)]
pub struct Reproduce {
    /// A source file, an output's path, a target, or the start of an action's id
    #[arg(value_name = "WHAT", value_parser = explain::parse_query)]
    query: String,
    /// A new or empty directory
    #[arg(value_name = "DIRECTORY")]
    directory: PathBuf,
    #[command(flatten)]
    client: Client,
}

/// An input file, with the place that it goes to.
struct InputFile {
    path: PathBuf,
    digest: Digest,
    is_executable: bool,
}

impl Reproduce {
    pub async fn run(self) -> Result<()> {
        let (client, directory) = (self.client, dirs::expand_home(self.directory));
        let is_free =
            fs::read_dir(&directory).map_or(!directory.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} is in use. Name a new or empty directory", directory.display());
        let record = explain::find_action(&client, self.query).await?;
        let function = DigestFunction::from_wire(record.digest_function)?;
        let digest = function.parse_text(&record.digest);
        let digest = digest.context("the action's variables are hidden from you. Only its own user and the instance's admins can reproduce it")?;
        let cas = Cas::new(client.connection().await?, record.instance.parse()?, function);
        let fetch = async {
            let action = reapi::Action::decode(cas.read(digest).await?.as_slice())?;
            let command =
                Command::parse(&cas.read(function.parse(action.command_digest.as_ref(), "command")?).await?)?;
            let root = function.parse(action.input_root_digest.as_ref(), "input root")?;
            let files = create_directories(&cas, root, directory.join(INPUT_DIR)).await?;
            let (count, groups) = (files.len(), batches(files, |file| file.digest.size));
            stream::iter(groups)
                .map(Ok)
                .try_for_each_concurrent(TRANSFER_CONCURRENCY, |group| fetch_files(&cas, group))
                .await?;
            let platform =
                action.platform.filter(|own| !own.properties.is_empty()).or(command.platform.clone());
            anyhow::Ok((command, Requirements::parse(&platform.unwrap_or_default().properties)?, count))
        };
        let (command, wanted, count) = fetch.await.map_err(|error| match error.downcast() {
            Ok(CasError::Missing(_)) => anyhow::anyhow!(
                "the store lacks some of the action's inputs. They have been evicted, or the client ran the action itself. Build it on the farm again"
            ),
            Ok(error) => client.cas_error(error),
            Err(error) => error,
        })?;

        let pool = client.pools(None, false).await?.into_iter().find(|pool| pool.name == record.pool);
        let worker_env = pool.and_then(|pool| pool.toolset).unwrap_or_default().environment;
        let script = script(&record, &command, &wanted, worker_env).await?;
        write_file(&directory.join(SCRIPT), 0o700, script.as_bytes()).await?;
        let place = wanted
            .image
            .map_or("here".into(), |image| format!("in a container of {}", text::one_line(&image)));
        print(format!(
            "fetched {}. To run {} {place}:\n\n    {}",
            text::counted(count as u64, "file"),
            text::one_line(&record.name),
            quote(&directory.join(SCRIPT).to_string_lossy())?
        ))
    }
}

/// Creates the directories and links of the tree `root` at `path`, a level at a time, and lists its files.
async fn create_directories(cas: &Cas, root: Digest, path: PathBuf) -> Result<Vec<InputFile>> {
    let (mut level, mut files, mut count) = (vec![(path, root)], Vec::new(), 0);
    while !level.is_empty() {
        for group in batches(std::mem::take(&mut level), |(_, digest)| digest.size) {
            let encoded =
                cas.read_batch(&group.iter().map(|(_, digest)| *digest).collect::<Vec<_>>()).await?;
            for ((parent, _), encoded) in group.into_iter().zip(encoded) {
                tokio::fs::create_dir_all(&parent)
                    .await
                    .with_context(|| format!("cannot create {}", parent.display()))?;
                let entries = directory::parse(root.function, &encoded)?;
                count += entries.len() as u64;
                ensure!(
                    count <= limits::MAX_TREE_ENTRIES,
                    "the action has over {} inputs",
                    limits::MAX_TREE_ENTRIES
                );
                for (name, node) in entries {
                    let path = parent.join(name);
                    match node {
                        Node::Directory(digest) => level.push((path, digest)),
                        Node::File { digest, executable } => {
                            files.push(InputFile { path, digest, is_executable: executable });
                        }
                        Node::Symlink(target) => blocking(move || symlink(target, path)).await??,
                    }
                }
            }
        }
    }
    Ok(files)
}

/// Fetches one of the groups that [`batches`] makes.
async fn fetch_files(cas: &Cas, group: Vec<InputFile>) -> Result<()> {
    let mode = |file: &InputFile| if file.is_executable { 0o777 } else { 0o666 };
    if let [file] = &group[..] {
        let mut created = create_file(&file.path, mode(file)).await?;
        cas.read_into(file.digest, &mut created).await?;
        return Ok(created.flush().await?);
    }
    let contents = cas.read_batch(&group.iter().map(|file| file.digest).collect::<Vec<_>>()).await?;
    for (file, data) in group.iter().zip(contents) {
        write_file(&file.path, mode(file), &data).await?;
    }
    Ok(())
}

async fn write_file(path: &Path, mode: u32, data: &[u8]) -> Result<()> {
    let mut file = create_file(path, mode).await?;
    file.write_all(data).await?;
    Ok(file.flush().await?)
}

async fn create_file(path: &Path, mode: u32) -> Result<tokio::fs::File> {
    let created = tokio::fs::File::options().write(true).create_new(true).mode(mode).open(path).await;
    created.with_context(|| format!("cannot create {}", path.display()))
}

fn quote(word: &str) -> Result<String> {
    Ok(shlex::try_quote(word)?.into())
}

/// Returns the lines that collect bubblewrap's arguments for showing each of `mounts` at its own path.
fn mounting_lines(mounts: &BTreeSet<String>) -> Result<Vec<String>> {
    let mut lines = vec![
        "# The command needs its inputs at paths of its own, so it runs in bubblewrap.".into(),
        "set --".into(),
    ];
    let tops = mounts.iter().filter_map(|mount| mount.split('/').next()).map(|top| quote(&format!("/{top}")));
    let tops = tops.collect::<Result<BTreeSet<_>>>()?.into_iter().collect::<Vec<_>>().join("|");
    lines.push(format!("for top in /*; do case $top in {tops}) ;; *) set -- \"$@\" --dev-bind-try \"$top\" \"$top\" ;; esac; done"));
    lines.push("set -- \"$@\" --dir /tmp".into());
    for mount in mounts {
        lines.push(format!(
            "set -- \"$@\" --bind {} {}",
            quote(&format!("./{mount}"))?,
            quote(&format!("/{mount}"))?
        ));
    }
    Ok(lines)
}

/// Returns a script that runs `command` with the variables that it had on a worker with `worker_env`.
async fn script(
    record: &v1::ActionRecord,
    command: &Command,
    wanted: &Requirements,
    mut worker_env: BTreeMap<String, String>,
) -> Result<String> {
    let hidden: Vec<_> =
        worker_env.extract_if(.., |_, value| value == text::HIDDEN).map(|(name, _)| name).collect();
    let worker = record.runs.last().map_or("no worker", |run| &run.worker);
    let mut comments = vec![format!(
        "This script runs {}, as it ran on {worker} in pool \"{}\", but with no sandbox.",
        record.name, record.pool
    )];
    comments.extend(
        (!hidden.is_empty()).then(|| {
            format!("The worker also set {}, whose values only an admin can see.", hidden.join(", "))
        }),
    );
    let mut lines = vec!["#!/bin/sh -e".to_owned()];
    lines.extend(comments.iter().map(|comment| format!("# {}", text::one_line(comment))));
    lines.push(format!("cd -- \"$(dirname -- \"$0\")/{INPUT_DIR}\""));
    let parents = command.outputs.iter().filter_map(|output| Some(output.path.rsplit_once('/')?.0));
    for parent in parents.filter(|parent| !parent.is_empty()).collect::<BTreeSet<_>>() {
        lines.push(format!("mkdir -p -- {}", quote(parent)?));
    }
    let mut wrapper = String::new();
    if !wanted.input_mounts.is_empty() {
        lines.extend(mounting_lines(&wanted.input_mounts)?);
        wrapper = format!("bwrap \"$@\" --chdir {} ", quote(&format!("/{}", command.working_directory))?);
    } else if !command.working_directory.is_empty() {
        lines.push(format!("cd {}", quote(&format!("./{}", command.working_directory))?));
    }
    let variables =
        environment::merge(&worker_env, &command.environment, TempDir::Default(Path::new("/tmp"))).await;
    let settings = variables.iter().map(|(name, value)| format!("{name}={value}"));
    let words: Result<Vec<_>> =
        settings.chain(command.arguments.iter().cloned()).map(|word| quote(&word)).collect();
    lines.push(format!("exec {wrapper}env -i -- \\\n  {}\n", words?.join(" \\\n  ")));
    Ok(lines.join("\n"))
}
