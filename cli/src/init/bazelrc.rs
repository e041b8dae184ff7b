//! Reads the options in a workspace's `.bazelrc` and the files that it imports, and writes bazelrc lines.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};

use super::{GENERATED_BAZELRC, files};

/// The workspace's own options. The file that `headroom init` writes is left out.
#[derive(Default)]
pub struct Bazelrc {
    lines: Vec<Line>,
    /// Every file that an `import` or `try-import` names, whether it exists or not.
    imports: BTreeSet<PathBuf>,
}

struct Line {
    /// True if the line applies to `bazel build`, and not only to a command such as `coverage`.
    is_for_build: bool,
    /// The name after the colon in `build:NAME`.
    config: Option<String>,
    words: Vec<String>,
}

impl Bazelrc {
    /// Reads the bazelrc files of the workspace at `root`. This call blocks.
    pub fn read(root: &Path) -> Result<Self> {
        let mut bazelrc = Self::default();
        bazelrc.add_file(root, &root.join(".bazelrc"))?;
        Ok(bazelrc)
    }

    fn add_file(&mut self, root: &Path, file: &Path) -> Result<()> {
        let text = files::read(file)?.unwrap_or_default().replace("\r\n", "\n").replace("\\\n", "");
        for words in text.lines().filter_map(split) {
            match &words[..] {
                [command, path] if command == "import" || command == "try-import" => {
                    let path = root.join(path.strip_prefix("%workspace%/").unwrap_or(path));
                    if self.imports.insert(path.clone()) && path != root.join(GENERATED_BAZELRC) {
                        // Bazel passes over a file that `try-import` cannot read, and reports any other itself.
                        _ = self.add_file(root, &path);
                    }
                }
                [command, words @ ..] => {
                    let (command, config) = command
                        .split_once(':')
                        .map_or((&**command, None), |(command, config)| (command, Some(config.into())));
                    let is_for_build = ["always", "build", "common"].contains(&command);
                    self.lines.push(Line { is_for_build, config, words: words.into() });
                }
                [] => {}
            }
        }
        Ok(())
    }

    pub fn imports(&self, path: &Path) -> bool {
        self.imports.contains(path)
    }

    /// Lists the values of `--flag` under any config, in order.
    pub fn all_values(&self, flag: &str) -> Vec<&str> {
        self.lines.iter().flat_map(|line| values(&line.words, flag)).collect()
    }

    /// Lists the values of `--flag` that `bazel build` has on Linux with no `--config` on its command line.
    pub fn default_values(&self, flag: &str) -> Vec<&str> {
        let mut found = Vec::new();
        let mut expanded = BTreeSet::new();
        for config in [None, Some("linux")] {
            self.expand(config, flag, &mut expanded, &mut found);
        }
        found
    }

    fn expand<'a>(
        &'a self,
        config: Option<&'a str>,
        flag: &str,
        expanded: &mut BTreeSet<Option<&'a str>>,
        found: &mut Vec<&'a str>,
    ) {
        if !expanded.insert(config) {
            return;
        }
        for line in self.lines.iter().filter(|line| line.is_for_build && line.config.as_deref() == config) {
            for nested in values(&line.words, "config") {
                self.expand(Some(nested), flag, expanded, found);
            }
            found.extend(values(&line.words, flag));
        }
    }

    /// Returns the value that the workspace gives a variable of Bazel's repository rules, such as CC.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let settings =
            ["client_env", "action_env", "repo_env"].into_iter().flat_map(|flag| self.default_values(flag));
        settings.filter_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).next_back()
    }
}

/// Splits a line into words. For Bazel, a quote that is never closed ends with its line.
fn split(line: &str) -> Option<Vec<String>> {
    ["", "'", "\""].into_iter().find_map(|end| shlex::split(&format!("{line}{end}")))
}

/// Finds each `--flag=VALUE` and `--flag VALUE`.
fn values<'a>(words: &'a [String], flag: &str) -> Vec<&'a str> {
    let value = |(index, word): (usize, &'a String)| match word.strip_prefix("--")?.strip_prefix(flag)? {
        "" => words.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    };
    words.iter().enumerate().filter_map(value).collect()
}

/// Quotes one word for a bazelrc, which splits at spaces and knows a shell's quotes.
pub fn quote(text: &str) -> Result<String> {
    if text.contains(char::is_control) {
        bail!(
            "{text:?} has a control character, which a bazelrc cannot hold. Correct it on the pool's workers"
        );
    }
    if !text.contains([' ', '#', '"', '\'', '\\']) {
        return Ok(text.into());
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}
