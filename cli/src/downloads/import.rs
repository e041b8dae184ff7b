//! Finds the archives in a directory or in a Bazel repository cache, and sends them to the farm.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use futures::stream;
use headroom_client::connect::Connection;
use headroom_proto::{
    ByteSize, DigestFunction,
    limits::PIECE_BYTES,
    v1::{self, archives_client::ArchivesClient},
};
use headroom_support::{blocking, dirs, text};
use tokio::io::AsyncReadExt;
use walkdir::{DirEntry, WalkDir};

use crate::{
    client::Client,
    output::{print, print_json},
    terminal,
};

/// A directory with more files than this is more likely a source tree than a directory of archives.
const MAX_FILES: usize = 20_000;
/// Bazel keeps each download in `ALGORITHM/HASH/file` beneath a directory of this name.
const REPOSITORY_CACHE: &str = "content_addressable";

/// The result of an import. Its field names are those of the JSON output.
#[derive(Default, serde::Serialize)]
struct Totals {
    imported: u64,
    imported_bytes: u64,
    /// The farm had this many of the files already.
    present: u64,
    failed: u64,
}

pub async fn run(client: &Client, paths: Vec<PathBuf>, json: bool) -> Result<()> {
    let find_all = move || {
        paths.into_iter().map(|path| find_files(&dirs::expand_home(path))).collect::<Result<Vec<_>>>()
    };
    let (files, mut totals) = (blocking(find_all).await??.concat(), Totals::default());
    let (mut archives, bar) = (
        ArchivesClient::new(client.connection().await?),
        terminal::progress("importing", Some(files.len() as u64)),
    );
    for path in files {
        match import(&mut archives, &path).await {
            Ok(Ok(Some(size))) => {
                (totals.imported, totals.imported_bytes) =
                    (totals.imported + 1, totals.imported_bytes + size);
            }
            Ok(Ok(None)) => totals.present += 1,
            Ok(Err(status)) => {
                let done = text::counted(totals.imported, "archive");
                return Err(client
                    .status_error(&status)
                    .context(format!("stopped at {}, after importing {done}", path.display())));
            }
            Err(error) => {
                bar.suspend(|| {
                    eprintln!(
                        "warning: {}",
                        text::one_line(&format!("{} is left out: {error:#}", path.display()))
                    );
                });
                totals.failed += 1;
            }
        }
        bar.inc(1);
    }
    drop(bar);
    if json {
        print_json(&totals)?;
    } else {
        let (imported, size) = (text::counted(totals.imported, "archive"), ByteSize(totals.imported_bytes));
        print(format!("imported {imported} ({size}); the farm had {} already", totals.present))?;
    }
    ensure!(totals.failed == 0, "{} could not be imported", text::counted(totals.failed, "file"));
    Ok(())
}

/// Lists the files to import from `path`, other than empty and hidden ones. This call blocks.
fn find_files(path: &Path) -> Result<Vec<PathBuf>> {
    // Beside its downloads, a repository cache may have the repositories that Bazel has unpacked, and an output root has more.
    let mut caches =
        ["v1", "repos/v1", "cache/repos/v1"].into_iter().map(|above| path.join(above).join(REPOSITORY_CACHE));
    let root = caches.find(|cache| cache.is_dir()).unwrap_or(path.into());
    let is_unpacked = |entry: &DirEntry| {
        entry.file_name() == "contents" && entry.path().with_file_name(REPOSITORY_CACHE).is_dir()
    };
    let is_wanted = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".") && !is_unpacked(entry)
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
    {
        let entry = match entry {
            Ok(entry) => entry,
            // The import then says why it leaves that path out, and goes on.
            Err(error) if error.depth() > 0 => {
                files.extend(error.path().map(PathBuf::from));
                continue;
            }
            Err(error) => bail!("cannot read {}: {}", path.display(), std::io::Error::from(error).kind()),
        };
        // A cache also holds downloads that were cut short, under other names.
        let is_in_cache = entry.path().iter().any(|part| part == REPOSITORY_CACHE);
        if entry.file_type().is_file()
            && entry.metadata()?.len() > 0
            && (!is_in_cache || entry.file_name() == "file")
        {
            files.push(entry.into_path());
        }
        ensure!(
            files.len() <= MAX_FILES,
            "{} holds over {MAX_FILES} files. Name a directory that holds only archives",
            path.display()
        );
    }
    ensure!(!files.is_empty(), "{} holds no files to import", path.display());
    Ok(files)
}

/// Imports one file. Returns its size, or `None` if the farm had it. The outer error concerns only this file.
async fn import(
    archives: &mut ArchivesClient<Connection>,
    path: &Path,
) -> Result<Result<Option<u64>, tonic::Status>> {
    let file = path.to_owned();
    let digest = blocking(move || DigestFunction::Sha256.hasher().read_all(File::open(file)?)).await??;
    let (sha256, mut parts) = (digest.short(64), path.iter().rev().map(|part| part.to_string_lossy()));
    let name = match [parts.next(), parts.next(), parts.next(), parts.next()].map(Option::unwrap_or_default) {
        [_, hash, algorithm, cache]
            if cache == REPOSITORY_CACHE && algorithm == "sha256" && hash != sha256 =>
        {
            bail!("it is damaged, since its SHA-256 is {sha256}. Delete it, and fetch it again")
        }
        [.., cache] if cache == REPOSITORY_CACHE => "(a repository cache)".into(),
        [name, ..] => name.into_owned(),
    };
    let first = v1::ImportArchiveRequest { name, sha256, size_bytes: digest.size, data: Vec::new() };
    // If the file cannot be read to its end, the server finds that its hash is wrong.
    let pieces =
        stream::unfold((Some(first), tokio::fs::File::open(path).await?), |(first, mut file)| async move {
            let mut data = Vec::with_capacity(PIECE_BYTES);
            file.read_buf(&mut data).await.ok().filter(|count| *count > 0)?;
            Some((v1::ImportArchiveRequest { data, ..first.unwrap_or_default() }, (None, file)))
        });
    Ok(archives.import_archive(pieces).await.map(|reply| reply.into_inner().is_new.then_some(digest.size)))
}
