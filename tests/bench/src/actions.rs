//! The workloads of remote execution. Each action copies a new file, so that no cache can answer it.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use headroom_client::connect::Connection;
use headroom_proto::{
    Digest, batch,
    google::longrunning::operation,
    reapi::{self, execution_client::ExecutionClient},
};
use prost::Message;
use rand::RngExt;

use crate::endpoint::{Blob, Endpoint, STALL_TIMEOUT, Sample, blob, new_blob, random, stall_message};

const LIBRARIES: usize = 250;
const HEADERS_PER_LIBRARY: usize = 20;
const HEADER_BYTES: usize = 8192;

/// The choice of shared inputs, out of 5,000 headers, that each action has beside its own file.
#[derive(Clone, Copy, PartialEq)]
pub enum Headers {
    /// The action has no headers.
    None,
    /// The action has every header.
    All,
    /// The action has three fifths of the libraries, and a random half of the others. A tenth of those others lack a
    /// file.
    Overlapping,
    /// The action has a random nine tenths of each library, so that few directories occur twice.
    Scattered,
}

/// The digest of an action, and the digest that its output must have.
pub type Job = (Digest, Digest);

/// A builder of actions, which collects each of their blobs once.
#[derive(Default)]
struct ActionBuilder {
    /// The headers of each library.
    libraries: Vec<Vec<Blob>>,
    blobs: Vec<Blob>,
    seen: HashSet<Digest>,
}

impl ActionBuilder {
    fn add(&mut self, blob: Blob) -> reapi::Digest {
        let digest = blob.0;
        self.blobs.extend(self.seen.insert(digest).then_some(blob));
        digest.to_wire()
    }

    fn directory(
        &mut self,
        name: String,
        files: Vec<reapi::FileNode>,
        directories: Vec<reapi::DirectoryNode>,
    ) -> reapi::DirectoryNode {
        let directory = reapi::Directory { files, directories, ..Default::default() };
        reapi::DirectoryNode { name, digest: Some(self.add(blob(directory.encode_to_vec()))) }
    }

    /// Builds one action. With `reads_all`, its output holds every header too.
    fn action(&mut self, headers: Headers, reads_all: bool) -> Job {
        let file = |name: String, digest: Digest| reapi::FileNode {
            name,
            digest: Some(digest.to_wire()),
            ..Default::default()
        };
        let (source, mut random) = (new_blob(1024), random());
        let (mut expected, mut groups) = (source.1.clone(), BTreeMap::<_, Vec<_>>::new());
        for number in 0..self.libraries.len() {
            let varies = headers == Headers::Overlapping && number % 5 >= 3;
            if varies && random.random_bool(0.5) {
                continue;
            }
            let first = usize::from(varies && random.random_bool(0.1));
            let kept = self.libraries[number].iter().enumerate().skip(first);
            let kept: Vec<_> =
                kept.filter(|_| headers != Headers::Scattered || random.random_bool(0.9)).collect();
            expected.extend(kept.iter().filter(|_| reads_all).flat_map(|(_, (_, data))| data));
            let files = kept.iter().map(|(index, (digest, _))| file(format!("{index:02}.h"), *digest));
            let library = self.directory(format!("lib{number:03}"), files.collect(), Vec::new());
            groups.entry(number / 10).or_default().push(library);
        }
        let groups = groups
            .into_iter()
            .map(|(number, libraries)| self.directory(format!("repo{number:02}"), Vec::new(), libraries));
        let groups: Vec<_> = groups.collect();
        let mut top = Vec::from_iter(
            (!groups.is_empty()).then(|| self.directory("external".into(), Vec::new(), groups)),
        );
        top.push(self.directory("src".into(), vec![file("new.cc".into(), source.0)], Vec::new()));
        self.add(source);
        let arguments: &[&str] = if reads_all {
            &["/bin/sh", "-c", "cat src/new.cc external/*/*/* >out/new.o"]
        } else {
            &["/bin/cp", "src/new.cc", "out/new.o"]
        };
        let path = reapi::command::EnvironmentVariable { name: "PATH".into(), value: "/usr/bin:/bin".into() };
        let command = reapi::Command {
            arguments: arguments.iter().map(ToString::to_string).collect(),
            environment_variables: vec![path],
            output_paths: vec!["out/new.o".into()],
            ..Default::default()
        };
        let action = reapi::Action {
            command_digest: Some(self.add(blob(command.encode_to_vec()))),
            input_root_digest: self.directory(String::new(), Vec::new(), top).digest,
            ..Default::default()
        };
        let action = blob(action.encode_to_vec());
        let job = (action.0, blob(expected).0);
        self.add(action);
        job
    }
}

/// Uploads `count` actions. If they have headers, one more action comes last, which reads all of its headers.
pub async fn prepare(server: &Endpoint, headers: Headers, count: usize) -> Result<Vec<Job>> {
    let mut builder = ActionBuilder::default();
    if headers != Headers::None {
        builder.libraries = (0..LIBRARIES)
            .map(|_| (0..HEADERS_PER_LIBRARY).map(|_| new_blob(HEADER_BYTES)).collect())
            .collect();
        builder.blobs = builder.libraries.concat();
    }
    let mut jobs: Vec<_> = (0..count).map(|_| builder.action(headers, false)).collect();
    jobs.extend((headers != Headers::None).then(|| builder.action(headers, true)));
    server.cas().write(builder.blobs).await?;
    Ok(jobs)
}

/// Executes `action`, and returns the server's response.
pub async fn execute(connection: Connection, action: Digest) -> Result<reapi::ExecuteResponse> {
    let request = reapi::ExecuteRequest { action_digest: Some(action.to_wire()), ..Default::default() };
    let mut updates = ExecutionClient::new(connection)
        .execute(crate::endpoint::with_invocation_id(request))
        .await?
        .into_inner();
    while let Some(update) = updates.message().await? {
        match update.result {
            Some(operation::Result::Response(response)) => {
                // The stream's end is read in the background, since dropping it unread would reset it.
                tokio::spawn(tokio::time::timeout(
                    Duration::from_secs(1),
                    async move { updates.message().await },
                ));
                return Ok(reapi::ExecuteResponse::decode(&*response.value)?);
            }
            Some(operation::Result::Error(status)) => bail!("an action failed: {}", status.message),
            None => {}
        }
    }
    bail!("an action's stream ended with no answer")
}

async fn execute_and_check(connection: Connection, (action, expected): Job) -> Result<()> {
    let response = execute(connection, action).await?;
    let result = response
        .result
        .as_ref()
        .with_context(|| format!("an action has no result: {:?}", response.status))?;
    let output = result.output_files.first().and_then(|file| file.digest.as_ref());
    ensure!(
        result.exit_code == 0
            && response.status.as_ref().is_none_or(|status| status.code == 0)
            && !response.cached_result
            && output == Some(&expected.to_wire()),
        "an action went wrong: {response:?}"
    );
    Ok(())
}

/// Times `count` actions, after `warm_up` others with the same headers.
pub async fn run(
    server: &Endpoint,
    headers: Headers,
    warm_up: usize,
    count: usize,
    concurrency: usize,
) -> Result<Sample> {
    let mut jobs = prepare(server, headers, warm_up + count).await?.into_iter();
    let untimed = async |job| {
        tokio::time::timeout(STALL_TIMEOUT, execute_and_check(server.connection.clone(), job))
            .await
            .with_context(stall_message)?
    };
    futures::future::try_join_all(jobs.by_ref().take(warm_up).map(untimed)).await?;
    let timed: Vec<_> = jobs.by_ref().take(count).collect();
    let sample = server.time(timed.clone(), concurrency, execute_and_check).await?;
    let outputs: Vec<_> = timed[..sample.count].iter().map(|(_, output)| *output).collect();
    for batch in batch::batches(outputs, |output| output.size) {
        server.cas().read_batch(&batch).await?;
    }
    futures::future::try_join_all(jobs.map(untimed)).await?;
    Ok(sample)
}
