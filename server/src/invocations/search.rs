//! Finds actions by an output, a source file, a target, a digest or an id.

use std::collections::HashMap;

use headroom_proto::{Invalid, invalid, v1};
use headroom_scheduler::estimator::portable_path;
use headroom_store::StoreError;
use regex::{Regex, RegexBuilder};
use uuid::Uuid;

use super::{Invocations, context::BuildKey, row::Row};
use crate::auth::PUBLIC_DIGEST_DIGITS;

const MAX_QUERY_BYTES: usize = 1000;
/// A query with fewer hex digits than this is more likely a word than a digest.
const MIN_HEX_DIGITS: usize = 6;

/// A search text, parsed in each of the ways in which it could name an action.
pub struct Query {
    /// The text as a Bazel label, without its repository and with the target's name spelt out.
    target: Option<String>,
    /// The text is a pattern such as `//pkg/...` or `//pkg:all`, whose targets' labels have one of these starts.
    pattern_starts: Vec<String>,
    /// The label's repository, or an empty text if none was typed.
    repository: String,
    /// The text as a path, without a leading `./`, `bazel-bin/` or `bazel-testlogs/`.
    path: String,
    /// The text in lower case, if it could be the start of a digest or an id.
    hex_prefix: Option<String>,
    /// The builds whose invocation ids the text names.
    builds: Vec<BuildKey>,
    /// This regex matches `path` anywhere in a text, and ignores case.
    substring: Regex,
}

/// How well an action matches a query. A better match compares as greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    None,
    Partial,
    Exact,
}

impl Query {
    /// Returns whether the text could be the start of a digest or an id.
    pub fn is_id(&self) -> bool {
        self.hex_prefix.is_some()
    }

    /// Returns whether the text names `build`.
    pub fn names_build(&self, build: &v1::BuildRecord) -> bool {
        self.builds.contains(&BuildKey::new(&build.instance, &build.invocation))
    }

    pub fn matches(&self, row: &Row) -> Match {
        let has_hex_prefix = |bytes: &[u8], compared: usize| {
            let digits = bytes
                .iter()
                .flat_map(|byte| [byte >> 4, byte & 15])
                .map(|digit| char::from_digit(digit.into(), 16));
            self.hex_prefix.as_ref().is_some_and(|hex_prefix| {
                hex_prefix.len() <= 2 * bytes.len()
                    && hex_prefix.chars().zip(digits).take(compared).all(|(a, b)| Some(a) == b)
            })
        };
        // Bazel sends canonical names, such as `@@abseil-cpp+`.
        let mut repositories = row.target.split("//").next().unwrap_or_default().split(['@', '+', '~']);
        let label = row.target.find("//").map_or("", |start| &row.target[start..]);
        let is_in_pattern = || self.pattern_starts.iter().any(|start| label.starts_with(start));
        let is_target = self.target.as_ref().map(|target| row.target.ends_with(target) || is_in_pattern());
        let texts = || [&row.name, &row.output].into_iter().chain(&row.other_outputs);
        let is_path = |text: &str| {
            !text.is_empty()
                && (ends_with_segments(text, &self.path)
                    || ends_with_segments(&self.path, portable_path(text)))
        };
        if has_hex_prefix(&row.hash, PUBLIC_DIGEST_DIGITS)
            || has_hex_prefix(row.id.as_bytes(), usize::MAX)
            || row.builds.iter().any(|build| self.builds.contains(build))
            || is_target.unwrap_or_else(|| texts().any(|text| is_path(text)))
                && (self.repository.is_empty() || repositories.any(|name| name == self.repository))
        {
            Match::Exact
        } else if is_target == Some(true)
            || texts().chain([&row.target]).any(|text| self.substring.is_match(text))
        {
            Match::Partial
        } else {
            Match::None
        }
    }
}

/// Returns the starts of the labels that a target pattern matches, or nothing if `target` is a single label.
fn pattern_starts(target: &str) -> Vec<String> {
    let (package, name) = target.split_once(':').unwrap_or_default();
    match package.strip_suffix("/...") {
        Some("/") => vec!["//".into()],
        Some(above) => vec![format!("{above}:"), format!("{above}/")],
        None => Vec::from_iter(["all", "*", "all-targets"].contains(&name).then(|| format!("{package}:"))),
    }
}

/// Returns whether `path` ends with `end`, in whole segments.
pub fn ends_with_segments(path: &str, end: &str) -> bool {
    path.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
}

impl Invocations {
    /// Parses what a user has typed.
    pub fn query(&self, typed: &str) -> Result<Query, Invalid> {
        let typed = typed.trim().trim_matches(['"', '\'']);
        // The link that Bazel prints ends in a build's id.
        let typed = typed.split_once("/build?id=").map_or(typed, |(_, id)| id.trim_start_matches('/'));
        if typed.is_empty() || typed.len() > MAX_QUERY_BYTES {
            return Err(invalid!(
                "name an output, a source file, a target or a digest, in at most {MAX_QUERY_BYTES} bytes"
            ));
        }
        let target = match typed.split_once("//") {
            Some((repository, rest)) if repository.is_empty() || repository.starts_with('@') => {
                Some(if rest.contains(':') {
                    format!("//{rest}")
                } else {
                    format!("//{rest}:{}", rest.rsplit('/').next().unwrap_or_default())
                })
            }
            _ => typed.starts_with(':').then(|| typed.to_owned()),
        };
        let path = ["./", "bazel-bin/", "bazel-testlogs/"]
            .iter()
            .fold(typed, |path, start| path.trim_start_matches(start));
        // A test's log is its standard output, but its test.xml lies beside that log and is among its outputs.
        let test_dir =
            path.strip_suffix("/test.log").or(path.rsplit_once("/test_attempts/").map(|(dir, _)| dir));
        let path = &test_dir.map_or(path.into(), |dir| format!("{dir}/test.xml"));
        let id = typed.rsplit("operations/").next().unwrap_or_default();
        let id = id
            .split_once(['/', ':'])
            .filter(|(hash, _)| hash.len() == 64)
            .map_or(id, |(hash, _)| hash)
            .to_ascii_lowercase();
        let hex_prefix = Some(id.replace('-', "")).filter(|hex_prefix| {
            hex_prefix.len() >= MIN_HEX_DIGITS && hex_prefix.chars().all(|c| c.is_ascii_hexdigit())
        });
        let builds = self.builds(
            |build| build.invocation == typed || hex_prefix.is_some() && build.invocation.starts_with(&id),
            16,
        );
        let substring = RegexBuilder::new(&regex::escape(path)).case_insensitive(true).build();
        Ok(Query {
            pattern_starts: target.as_deref().map(pattern_starts).unwrap_or_default(),
            target,
            repository: typed
                .split_once("//")
                .and_then(|(name, _)| name.strip_prefix('@'))
                .unwrap_or_default()
                .trim_matches(['@', '+', '~'])
                .into(),
            path: path.into(),
            hex_prefix,
            builds: builds.iter().map(|build| BuildKey::new(&build.instance, &build.invocation)).collect(),
            substring: substring.map_err(|_| invalid!("that is too long to search for"))?,
        })
    }

    /// Searches the actions of `instance`, and keeps those that match best. Of those, it returns the ones in progress
    /// and the latest for each output, the most relevant first.
    pub async fn find(&self, instance: &str, query: Query) -> Result<Vec<Uuid>, StoreError> {
        let instance = instance.to_owned();
        let keep = move |(best, latest): &mut (Match, HashMap<_, _>), row: &Row| {
            let quality = if *row.instance == instance { query.matches(row) } else { Match::None };
            if quality > *best {
                (*best, *latest) = (quality, HashMap::new());
            }
            if quality == *best {
                let key = |id| (row.output.clone(), row.name.clone(), id);
                let is_extra = row.state.is_in_progress() && latest.contains_key(&key(None));
                latest.entry(key(is_extra.then_some(row.id))).or_insert_with(|| (row.relevance(), row.id));
            }
        };
        let (_, latest) = self.fold((Match::Partial, HashMap::new()), keep).await?;
        let mut found: Vec<_> = latest.into_values().collect();
        found.sort_unstable();
        Ok(found.into_iter().map(|(_, id)| id).collect())
    }
}
