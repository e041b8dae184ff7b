//! Holds the facts that a worker reports about its machine, and matches exec properties against them.

use std::{collections::BTreeMap, fmt};

use super::{
    Version,
    canonical::{NUMERIC_FACTS, canonicalize},
    version::VersionRange,
};
use crate::{Invalid, invalid, limits, quoted};

const MAX_FACTS: usize = 128;

/// A worker's facts by name, such as `arch=x86_64`, in canonical spelling. A value may be a comma-separated list.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Facts(BTreeMap<String, String>);

impl Facts {
    /// Validates and canonicalizes pairs of name and value. Later pairs override earlier ones.
    pub fn parse<K: AsRef<str>, V: AsRef<str>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, Invalid> {
        let mut facts = BTreeMap::new();
        for (name, value) in pairs {
            let (name, value) = canonicalize(name.as_ref(), value.as_ref())?;
            check_numeric_fact(&name, &value)?;
            facts.insert(name, value);
            if facts.len() > MAX_FACTS {
                return Err(invalid!("a worker may have at most {MAX_FACTS} facts"));
            }
        }
        Ok(Self(facts))
    }

    /// Returns these facts with `overrides` applied. An empty value removes a fact.
    pub fn overridden_by(self, overrides: &Self) -> Result<Self, Invalid> {
        let mut all = Self::parse(self.0.iter().chain(&overrides.0))?;
        all.0.retain(|_, value| !value.is_empty());
        Ok(all)
    }

    /// Returns the number in a fact such as `gpus` or `tpu-chips`, or zero if there is none.
    pub fn count(&self, name: &str) -> u32 {
        self.get(name).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Returns the value of the fact whose canonical name is `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Returns all the facts, by name.
    pub fn as_map(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// Returns true if the fact `name` satisfies `wanted`. A numeric fact must lie in the range `wanted`, and any
    /// other fact must list every item that `wanted` lists. Letter case does not matter.
    pub fn provides(&self, name: &str, wanted: &str) -> bool {
        let listed = || self.get(name).unwrap_or_default().split(',').map(str::trim);
        if NUMERIC_FACTS.contains(&name) {
            // Every listed value must be in range, since an action may get any of a worker's kinds of GPU.
            let is_in_range = |range: VersionRange| {
                listed().all(|value| value.parse().is_ok_and(|value| range.contains(&value)))
            };
            return wanted.parse().is_ok_and(is_in_range);
        }
        wanted.split(',').map(str::trim).all(|item| {
            let is_implied = match (name, item) {
                ("isa", _) => self.get("arch") == Some(item),
                ("tpu", "any") => self.get("tpu").is_some(),
                ("dockerruntime", "nvidia") => self.count("gpus") > 0,
                ("gpu-model", _) => {
                    listed().all(|model| model.split([' ', '-']).any(|word| word.eq_ignore_ascii_case(item)))
                }
                _ => false,
            };
            is_implied || listed().any(|value| value.eq_ignore_ascii_case(item))
        })
    }
}

fn check_numeric_fact(name: &str, value: &str) -> Result<(), Invalid> {
    let checked = match name {
        _ if value.is_empty() || !NUMERIC_FACTS.contains(&name) => Ok(()),
        "gpus" | "tpu-chips" => parse_count(value).map(drop),
        _ => value.split(',').try_for_each(|version| version.parse::<Version>().map(drop)),
    };
    checked.map_err(|error| error.within(format!("fact {name}")))
}

pub(super) fn parse_count(value: &str) -> Result<u32, Invalid> {
    let count = value.parse().ok().filter(|count| *count <= limits::MAX_DEVICES);
    count.ok_or_else(|| invalid!("{} is not a number from 0 to {}", quoted(value), limits::MAX_DEVICES))
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(", "))
    }
}
