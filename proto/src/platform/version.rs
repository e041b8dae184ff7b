//! Parses and compares versions such as 2.17, and the version ranges in exec properties.

use std::{cmp::Ordering, fmt, str::FromStr};

use crate::{Invalid, invalid, quoted};

/// A version, as one or more numbers separated by dots.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(Vec<u32>);

impl Version {
    /// Parses the version that `text` begins with, as in `12.2.0-14`.
    pub fn leading(text: &str) -> Option<Self> {
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let numbers: Vec<_> = text[..end].split('.').map_while(|number| number.parse().ok()).collect();
        (!numbers.is_empty()).then_some(Self(numbers))
    }

    /// Splits a symbol version such as `GLIBCXX_3.4.20` into its family and its version.
    pub fn of_symbol(name: &str) -> Option<(&str, Self)> {
        let (family, version) = name.rsplit_once('_')?;
        Some((family, version.parse().ok()?))
    }

    /// Returns the first number.
    pub fn major(&self) -> u32 {
        self.0.first().copied().unwrap_or(0)
    }

    /// Compares this version with `bound`, using only as many numbers as `bound` has, so that 11.2.152 equals 11.2.
    pub fn compare_to(&self, bound: &[u32]) -> Ordering {
        self.0.iter().chain(std::iter::repeat(&0)).take(bound.len()).cmp(bound)
    }
}

impl FromStr for Version {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let strip = |prefixes: &[&str]| prefixes.iter().find_map(|prefix| lower.strip_prefix(prefix));
        let numbers = if let Some(digits) = strip(&["sm_", "compute_"]) {
            digits.trim_end_matches(['a', 'f']).parse().ok().map(|number: u32| vec![number / 10, number % 10])
        } else {
            let bare = strip(&["glibc_", "glibcxx_", "cxxabi_", "v"]).unwrap_or(&lower);
            let bare = bare.trim_end_matches(".x").trim_end_matches(".*");
            bare.split('.').map(|number| number.parse().ok()).collect()
        };
        numbers.map(Self).ok_or_else(|| invalid!("{} is not a version; write one like 11.2", quoted(text)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(u32::to_string).collect::<Vec<_>>().join("."))
    }
}

/// Returns the newest version among the symbol versions of one family, such as GLIBCXX.
pub fn newest<'a>(symbols: impl IntoIterator<Item = &'a String>, family: &str) -> Option<Version> {
    let versions = symbols.into_iter().filter_map(|symbol| Version::of_symbol(symbol));
    versions.filter(|(symbol_family, _)| *symbol_family == family).map(|(_, version)| version).max()
}

/// A set of versions. A version is in it if it meets every bound, and equals one of the alternatives if there are any.
#[derive(Debug, Default)]
pub struct VersionRange {
    bounds: Vec<(&'static [Ordering], Version)>,
    alternatives: Vec<Version>,
}

/// The comparison operators, with the orderings that each allows. Longer operators come first, so that `>=` is not
/// read as `>`.
const OPERATORS: [(&str, &[Ordering]); 5] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
];

impl VersionRange {
    pub fn contains(&self, version: &Version) -> bool {
        self.bounds.iter().all(|(allowed, bound)| allowed.contains(&version.compare_to(&bound.0)))
            && (self.alternatives.is_empty()
                || self.alternatives.iter().any(|alternative| version.compare_to(&alternative.0).is_eq()))
    }
}

impl FromStr for VersionRange {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let error = |_| {
            invalid!(
                "{} is not a version or a range; write one like 11.2, <=2.17 or >=11.2,<12",
                quoted(text)
            )
        };
        let mut range = Self::default();
        for term in text.trim_end_matches([',', ' ']).split(',').map(str::trim) {
            let with_operator = OPERATORS
                .iter()
                .find_map(|(operator, allowed)| Some((*allowed, term.strip_prefix(operator)?)));
            let or_later = || Some((OPERATORS[0].1, term.strip_suffix('+')?));
            match with_operator.or_else(or_later) {
                Some((allowed, bound)) => range.bounds.push((allowed, bound.parse().map_err(error)?)),
                None => range.alternatives.push(term.trim_start_matches('=').parse().map_err(error)?),
            }
        }
        Ok(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_compare_numbers() {
        for (range, inside, outside) in [
            ("11.2", "11.2 11.2.152", "11 11.1 11.20 12.2"),
            ("11.1", "11.1.1", "11.10"),
            ("<=2.17", "2.5 2.17 2.17.1", "2.18 2.100"),
            (">= 11.2, <12", "11.2 11.10", "11.1.105 12 12.0.1"),
            (">11.2", "11.3", "11.2.152"),
            ("==V11.x", "11.8", "12.0"),
            ("11.8, 12.*,", "11.8.89 12.4", "11.7 13"),
            ("12,!=12.1", "12.0 12.2", "12.1.105"),
            ("11.8+", "11.8 12", "11.1"),
            (">=sm_90a", "9.0 10.0", "8.9"),
            (">=GLIBCXX_3.4.20", "3.4.30", "3.4.3"),
        ] {
            let parsed: VersionRange = range.parse().unwrap();
            let holds = |version: &str| parsed.contains(&version.parse().unwrap());
            assert!(inside.split(' ').all(holds) && !outside.split(' ').any(holds), "{range}");
        }
        for range in ["", "new", ">=", "11..2", "=>11", "11.2 <12", "99999999999"] {
            assert!(range.parse::<VersionRange>().is_err(), "{range}");
        }
    }
}
