//! Finding actions by what people know of them.

use std::collections::HashMap;

use headroom_proto::{Invalid, invalid};
use headroom_scheduler::estimator::portable;
use headroom_store::StoreError;
use regex::{Regex, RegexBuilder};
use uuid::Uuid;

use super::{BuildKey, Invocations, Row, State};
use crate::auth::PUBLIC_DIGEST_DIGITS;

const MAX_QUERY: usize = 1000;
/// Fewer hex digits than this are more likely a word.
const MIN_DIGITS: usize = 6;
/// People switch between a few sets of flags, so the last action is not always the one that a miss grew from.
const MAX_PREDECESSORS: usize = 4;

pub struct Query {
    /// With no repository, and with its name spelt out.
    target: Option<String>,
    /// The target's, if one was typed.
    repository: String,
    path: String,
    /// In lower case, if it could start a digest or an id.
    hex: Option<String>,
    builds: Vec<BuildKey>,
    anywhere: Regex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    None,
    Part,
    Whole,
}

impl Query {
    pub fn matches(&self, row: &Row) -> Match {
        let starts = |bytes: &[u8], compared: usize| {
            let digits = bytes
                .iter()
                .flat_map(|byte| [byte >> 4, byte & 15])
                .map(|digit| char::from_digit(digit.into(), 16));
            self.hex.as_ref().is_some_and(|hex| {
                hex.len() <= 2 * bytes.len()
                    && hex.chars().zip(digits).take(compared).all(|(a, b)| Some(a) == b)
            })
        };
        // Bazel sends canonical names, such as `@@abseil-cpp+`.
        let mut repositories = row.target.split("//").next().unwrap_or_default().split(['@', '+', '~']);
        let is_target = self.target.as_ref().map(|target| row.target.ends_with(target));
        let texts = || [&row.name, &row.output].into_iter().chain(&row.other_outputs);
        let is_path = |own: &str| {
            !own.is_empty() && (ends_with(own, &self.path) || ends_with(&self.path, portable(own)))
        };
        if starts(&row.hash, PUBLIC_DIGEST_DIGITS)
            || starts(row.id.as_bytes(), usize::MAX)
            || row.builds.iter().any(|build| self.builds.contains(build))
            || is_target.unwrap_or_else(|| texts().any(|text| is_path(text)))
                && (self.repository.is_empty() || repositories.any(|name| name == self.repository))
        {
            Match::Whole
        } else if is_target == Some(true)
            || texts().chain([&row.target]).any(|text| self.anywhere.is_match(text))
        {
            Match::Part
        } else {
            Match::None
        }
    }
}

/// In whole segments.
fn ends_with(path: &str, end: &str) -> bool {
    path.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
}

impl Invocations {
    pub fn query(&self, typed: &str) -> Result<Query, Invalid> {
        let typed = typed.trim().trim_matches(['"', '\'']);
        if typed.is_empty() || typed.len() > MAX_QUERY {
            return Err(invalid!(
                "name an output, a source file, a target or a digest, in at most {MAX_QUERY} bytes"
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
        let id = typed.rsplit("operations/").next().unwrap_or_default();
        let id = id
            .split_once(['/', ':'])
            .filter(|(hash, _)| hash.len() == 64)
            .map_or(id, |(hash, _)| hash)
            .to_ascii_lowercase();
        let hex = Some(id.replace('-', ""))
            .filter(|hex| hex.len() >= MIN_DIGITS && hex.chars().all(|c| c.is_ascii_hexdigit()));
        let builds = self.builds(
            |build| build.invocation == typed || hex.is_some() && build.invocation.starts_with(&id),
            16,
        );
        let anywhere = RegexBuilder::new(&regex::escape(path)).case_insensitive(true).build();
        Ok(Query {
            target,
            repository: typed
                .split_once("//")
                .and_then(|(name, _)| name.strip_prefix('@'))
                .unwrap_or_default()
                .trim_matches(['@', '+', '~'])
                .into(),
            path: path.into(),
            hex,
            builds: builds.iter().map(|build| BuildKey::new(&build.instance, &build.invocation)).collect(),
            anywhere: anywhere.map_err(|_| invalid!("that is too long to search for"))?,
        })
    }

    /// Of the actions that match best, those in progress and the latest for each output, the most interesting first.
    pub async fn find(&self, instance: &str, query: Query) -> Result<Vec<Uuid>, StoreError> {
        let instance = instance.to_owned();
        let keep = move |(best, latest): &mut (Match, HashMap<_, _>), row: &Row| {
            let fit = if *row.instance == instance { query.matches(row) } else { Match::None };
            if fit > *best {
                (*best, *latest) = (fit, HashMap::new());
            }
            if fit == *best {
                let key = |own| (row.output.clone(), row.name.clone(), own);
                let is_extra = row.state.is_in_progress() && latest.contains_key(&key(None));
                latest.entry(key(is_extra.then_some(row.id))).or_insert_with(|| (row.interest(), row.id));
            }
        };
        let (_, latest) = self.fold((Match::Part, HashMap::new()), keep).await?;
        let mut found: Vec<_> = latest.into_values().collect();
        found.sort_unstable();
        Ok(found.into_iter().map(|(_, id)| id).collect())
    }

    /// The earlier actions that say most about why this one missed the cache, the latest first: the very same one,
    /// or else the last few with its output, or else those with that output in another configuration.
    pub async fn predecessors(&self, id: Uuid) -> Result<Vec<Row>, StoreError> {
        let Some(own) = self.row(id).filter(|row| !row.output.is_empty()) else {
            return Ok(Vec::new());
        };
        let (stem, is_object) = in_any_configuration(&own.output);
        let stem = stem.to_owned();
        let keep = move |(closest, found): &mut (u8, Vec<Row>), row: &Row| {
            if row.id >= id
                || row.instance != own.instance
                || in_any_configuration(&row.output) != (&stem, is_object)
            {
                return;
            }
            let was_cached = matches!(row.state, State::Succeeded | State::Uploaded);
            let is_same = row.hash == own.hash && (was_cached || found.is_empty());
            let closeness = u8::from(row.output == own.output) + u8::from(is_same);
            // A build compiles a file for its tools as well as for its targets.
            let is_twin = closeness == 0 && row.builds.iter().any(|build| own.builds.contains(build));
            if closeness > *closest {
                (*closest, *found) = (closeness, Vec::new());
            }
            let is_new =
                (is_same || row.hash != own.hash) && found.iter().all(|other| other.hash != row.hash);
            if !is_twin && is_new && closeness == *closest && found.len() < MAX_PREDECESSORS {
                found.push(row.clone());
            }
        };
        Ok(self.fold((0, Vec::new()), keep).await?.1)
    }
}

/// An output's stem, and whether it is an object file, which is `.pic.o` in some configurations.
fn in_any_configuration(output: &str) -> (&str, bool) {
    let output = portable(output);
    output.strip_suffix(".o").map_or((output, false), |stem| (stem.trim_end_matches(".pic"), true))
}
