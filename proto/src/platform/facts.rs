//! What a worker says about its machine, in canonical spelling.

use std::{collections::BTreeMap, fmt};

use crate::{Invalid, invalid, quoted};

const MAX_FACTS: usize = 128;
const MAX_TEXT: usize = 1024;

/// Each architecture's own name, then its aliases.
const ARCHITECTURES: [&[&str]; 5] = [
    &["x86_64", "amd64", "k8", "x86-64", "x64"],
    &["ppc64le", "ppc", "power-isa-le", "powerpc64le", "ppc64el"],
    &["aarch64", "arm64", "arm-a64"],
    &["s390x"],
    &["riscv64", "rv64g"],
];

/// Facts by name, such as `arch=x86_64`. A value may be a list with commas.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Facts(BTreeMap<String, String>);

impl Facts {
    /// Later pairs override earlier ones.
    pub fn parse<K: AsRef<str>, V: AsRef<str>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, Invalid> {
        let mut facts = BTreeMap::new();
        for (name, value) in pairs {
            let (name, value) = canonical(name.as_ref(), value.as_ref())?;
            facts.insert(name, value);
            if facts.len() > MAX_FACTS {
                return Err(invalid!("a worker may have at most {MAX_FACTS} facts"));
            }
        }
        Ok(Self(facts))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn as_map(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// Whether the fact `name` has, or lists, all that `wanted` lists. Letter case does not matter.
    pub fn provides(&self, name: &str, wanted: &str) -> bool {
        wanted.split(',').map(str::trim).all(|item| {
            let listed = self.get(name).unwrap_or_default().split(',');
            (name == "isa" && self.get("arch") == Some(item))
                || listed.map(str::trim).any(|have| have.eq_ignore_ascii_case(item))
        })
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(", "))
    }
}

/// The one spelling of a fact or an exec property, so that the two can be compared.
pub(super) fn canonical(name: &str, value: &str) -> Result<(String, String), Invalid> {
    let (name, value) = (name.trim(), value.trim());
    let fits = |text: &str| text.len() <= MAX_TEXT && !text.chars().any(char::is_control);
    if name.is_empty() || !fits(name) || !fits(value) {
        return Err(invalid!(
            "property {} needs a name, and at most {MAX_TEXT} printable characters in its name and value",
            quoted(name)
        ));
    }
    let name = name.to_ascii_lowercase();
    let lower = value.to_ascii_lowercase();
    Ok(match name.as_str() {
        "osfamily" | "os" => ("os".into(), lower),
        "arch" | "isa" => {
            let names = ARCHITECTURES.iter().find(|names| names.contains(&lower.as_str()));
            (name, names.map_or(lower, |names| names[0].into()))
        }
        _ => (name, value.into()),
    })
}
