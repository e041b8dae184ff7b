//! Reads the pages of the manual.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

use super::repository;

/// A Markdown file, split at its headings.
pub struct Page {
    pub path: PathBuf,
    /// The sections in order. The first holds any text before the first heading.
    pub sections: Vec<Section>,
    code_blocks: Vec<CodeBlock>,
}

/// A heading and the text up to the next heading of any level, without fenced code.
#[derive(Default)]
pub struct Section {
    pub heading: String,
    pub text: String,
}

/// A fenced block of code.
pub struct CodeBlock {
    /// The text after the opening fence, such as `sh client`.
    pub info: String,
    pub code: String,
}

impl Page {
    /// Reads the file at `path`, which is absolute or relative to the repository.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = repository().join(path);
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let (mut sections, mut code_blocks) = (vec![Section::default()], Vec::new());
        let is_fence = |line: &str| line.trim_start().starts_with("```");
        let mut lines = text.split_inclusive('\n');
        while let Some(line) = lines.next() {
            if is_fence(line) {
                let code = lines.by_ref().take_while(|line| !is_fence(line)).collect();
                code_blocks.push(CodeBlock { info: line.trim().trim_start_matches('`').into(), code });
            } else if line.starts_with('#') {
                let heading = line.trim_start_matches('#').trim().into();
                sections.push(Section { heading, text: String::new() });
            } else {
                sections.last_mut().unwrap().text.push_str(line);
            }
        }
        Self { path, sections, code_blocks }
    }

    /// Returns each block of code, with the output that a `text` block after it shows.
    pub fn steps(&self) -> impl Iterator<Item = (&CodeBlock, &str)> {
        let mut blocks = self.code_blocks.iter().peekable();
        std::iter::from_fn(move || {
            Some((blocks.next()?, blocks.next_if(|next| next.info == "text").map_or("", |next| &next.code)))
        })
    }

    pub fn section(&self, heading: &str) -> &Section {
        let found = self.sections.iter().find(|section| section.heading == heading);
        found.unwrap_or_else(|| panic!("{} needs a section with the heading {heading}", self.path.display()))
    }

    /// Follows a link on this page, as [`follow`] does.
    pub fn follow(&self, link: &str) -> Result<String, String> {
        if link.starts_with('#') {
            return follow(&self.path, link);
        }
        follow(self.path.parent().unwrap(), link)
    }
}

impl Section {
    /// Returns the anchor that GitHub gives to the heading.
    pub fn anchor(&self) -> String {
        let heading = self.heading.to_lowercase().replace(' ', "-");
        heading.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    }

    /// Returns the targets of the links and images that have no URL scheme.
    pub fn relative_links(&self) -> impl Iterator<Item = &str> {
        let targets = self.text.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
        targets.filter(|target| !target.contains(':'))
    }
}

/// Follows `link` from the path `base`. Returns the text of the section that the link's anchor names, or an empty
/// text if the link has no anchor. The error says why the link is broken.
pub fn follow(base: &Path, link: &str) -> Result<String, String> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let path = if file.is_empty() { base.into() } else { base.join(file) };
    if !path.exists() {
        return Err(format!("{link} names no file"));
    }
    if anchor.is_empty() {
        return Ok(String::new());
    }
    let section = Page::read(path).sections.into_iter().find(|section| section.anchor() == anchor);
    section.map(|section| section.text).ok_or_else(|| format!("{link} names no heading"))
}

/// Returns the first line of `expected` that `printed` lacks. The lines must come in order, and other lines may come
/// between them. In `expected`, `...` matches any text, and a run of spaces matches any other run of spaces.
pub fn first_missing_line<'a>(printed: &str, expected: &'a str) -> Option<&'a str> {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut printed = printed.lines().map(squeeze);
    expected.lines().find(|line| {
        let parts: Vec<_> = squeeze(line).split("...").map(regex::escape).collect();
        let pattern = Regex::new(&format!("^{}$", parts.join(".*"))).unwrap();
        !printed.any(|line| pattern.is_match(&line))
    })
}

/// Asserts that `commands` have printed the lines that the manual shows, as [`first_missing_line`] compares them.
#[track_caller]
pub fn assert_printed(commands: &str, printed: &str, expected: &str) {
    if let Some(line) = first_missing_line(printed, expected) {
        panic!("these commands:\n{commands}\ndid not print:\n{line}\n\nThey printed:\n{printed}");
    }
}
