//! Writes files into a user's workspace without losing any line that the user wrote. Reading and writing block.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use headroom_proto::DigestFunction;

/// The start of a generated file's first line, which ends with a hash of the rest of the file.
const CHECKSUM_PREFIX: &str =
    "# Written by `headroom init`, which stops if this file has been edited. Checksum: ";

const SHEBANG: &str = "#!/bin/sh\n";

fn checksum_line(body: &str) -> String {
    format!("{CHECKSUM_PREFIX}{}", DigestFunction::Sha256.digest(body.as_bytes()).short(16))
}

/// The pending changes to files. Nothing is written until every file has been checked.
#[derive(Default)]
pub struct Changes(Vec<(PathBuf, Change)>);

enum Change {
    /// The file is replaced by one with this text and this mode.
    Replace(String, u32),
    Append(String),
}

impl Changes {
    /// Adds a file that is wholly generated. Fails if the user has edited the file that is there.
    pub fn generate(&mut self, path: PathBuf, body: &str) -> Result<()> {
        self.replace(path, "", body)
    }

    pub fn generate_script(&mut self, path: PathBuf, body: &str) -> Result<()> {
        self.replace(path, SHEBANG, body)
    }

    /// Adds a file outside the workspace that only its owner may read.
    pub fn generate_secret(&mut self, path: PathBuf, text: String) -> Result<()> {
        if read(&path)?.as_ref() != Some(&text) {
            self.0.push((path, Change::Replace(text, 0o600)));
        }
        Ok(())
    }

    fn replace(&mut self, path: PathBuf, shebang: &str, body: &str) -> Result<()> {
        let wanted = format!("{shebang}{}\n{body}", checksum_line(body));
        // Git may have changed the file's line endings.
        let existing = read(&path)?.map(|text| text.replace("\r\n", "\n"));
        if existing.as_ref().is_some_and(|text| {
            text.strip_prefix(shebang)
                .unwrap_or(text)
                .split_once('\n')
                .is_none_or(|(first, rest)| first != checksum_line(rest))
        }) {
            bail!(
                "{} has lines that `headroom init` did not write, so nothing was changed. \
                 Move them to a file of your own, such as .bazelrc, and delete it",
                path.display()
            );
        }
        let mode = if shebang == SHEBANG { 0o777 } else { 0o666 };
        self.0.extend((existing.as_ref() != Some(&wanted)).then_some((path, Change::Replace(wanted, mode))));
        Ok(())
    }

    /// Appends `line` to a file that belongs to the user.
    pub fn add_line(&mut self, path: PathBuf, line: &str) -> Result<()> {
        let existing = read(&path)?.unwrap_or_default();
        let newline = if existing.contains("\r\n") { "\r\n" } else { "\n" };
        // A blank line goes first, since a trailing backslash would join the user's last line to the new one.
        let gap = if existing.is_empty() { "" } else { newline }.repeat(if existing.ends_with('\n') {
            1
        } else {
            2
        });
        self.0.push((path, Change::Append(format!("{gap}{line}{newline}"))));
        Ok(())
    }

    /// Writes the changes, and returns the paths that changed.
    pub fn apply(self) -> Result<Vec<PathBuf>> {
        for (path, change) in &self.0 {
            let write = || match change {
                Change::Append(text) => {
                    File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())
                }
                Change::Replace(text, mode) => {
                    let dir = path.with_file_name("");
                    fs::create_dir_all(&dir)?;
                    let mut temporary = tempfile::Builder::new()
                        .permissions(Permissions::from_mode(*mode))
                        .tempfile_in(dir)?;
                    temporary.write_all(text.as_bytes())?;
                    Ok(temporary.into_temp_path().persist(path)?)
                }
            };
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(self.0.into_iter().map(|(path, _)| path).collect())
    }
}

/// Reads a text file as UTF-8, without its byte order mark. Returns `None` if the file does not exist.
pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode_with_bom_removal(&bytes).0.into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}
