//! What an action's exec properties ask for.

use std::{collections::BTreeSet, fmt};

use super::facts::{Facts, canonical};
use crate::{ByteSize, Invalid, PoolName, invalid, quoted, reapi};

const MAX_PROPERTIES: usize = 128;

/// Hints for other farms, which change nothing about what an action computes.
const IGNORED: [&str; 12] = [
    "dockernetwork",
    "dockeraddcapabilities",
    "dockerdropcapabilities",
    "dockerprivileged",
    "dockerreuse",
    "dockerrunasroot",
    "dockeruseurandom",
    "estimatedfreediskbytes",
    "recycle-runner",
    "cache-silo-key",
    "network",
    "workload-isolation-type",
];

/// An action's exec properties.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Requirements {
    pub pool: Option<PoolName>,
    /// Without any `docker://` prefix.
    pub image: Option<String>,
    pub constraints: Constraints,
    /// The least memory to reserve. Amounts never select a pool.
    pub memory: ByteSize,
    pub cpus: Option<u32>,
}

/// The facts that a worker must have.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Constraints(BTreeSet<(String, String)>);

impl Constraints {
    pub fn met_by(&self, facts: &Facts) -> bool {
        self.iter().all(|(name, wanted)| facts.provides(name, wanted))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

impl Requirements {
    pub fn parse(properties: &[reapi::platform::Property]) -> Result<Self, Invalid> {
        if properties.len() > MAX_PROPERTIES {
            return Err(invalid!("an action may have at most {MAX_PROPERTIES} exec properties"));
        }
        let mut requirements = Self::default();
        for property in properties {
            let (name, value) = canonical(&property.name, &property.value)?;
            (requirements.add(name, value))
                .map_err(|error| error.within(format!("exec property {}", quoted(&property.name))))?;
        }
        Ok(requirements)
    }

    fn add(&mut self, name: String, value: String) -> Result<(), Invalid> {
        // An empty value is how a target drops a property that its platform sets.
        if value.is_empty() || IGNORED.contains(&name.as_str()) {
            return Ok(());
        }
        match name.as_str() {
            "pool" => set_once(&mut self.pool, value.parse()?)?,
            "container-image" => set_once(&mut self.image, value.trim_start_matches("docker://").into())?,
            "memory" | "mem" | "estimatedmemory" | "min-mem" => self.add_memory(&value, ByteSize(1))?,
            "memory_kb" => self.add_memory(&value, ByteSize::kib(1))?,
            "resources:memory" => self.add_memory(&value, ByteSize::mib(1))?,
            "cpus" | "cpu" | "cpu_count" | "min-cores" | "estimatedcpu" | "resources:cpu" => {
                self.cpus = self.cpus.max(Some(parse_cpus(&value)?));
            }
            "dockerruntime" if value.eq_ignore_ascii_case("runc") => {}
            _ => _ = self.constraints.0.insert((name, value)),
        }
        Ok(())
    }

    fn add_memory(&mut self, value: &str, unit: ByteSize) -> Result<(), Invalid> {
        let size = ByteSize::parse_in(value, unit)?;
        if size != ByteSize::ZERO {
            self.memory = self.memory.max(size.at_least(ByteSize::mib(1), "the amount")?);
        }
        Ok(())
    }
}

fn set_once<T: PartialEq>(slot: &mut Option<T>, value: T) -> Result<(), Invalid> {
    if slot.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(invalid!("it is given twice, with different values"));
    }
    *slot = Some(value);
    Ok(())
}

/// Reads `4`, `1.5` or `500m`, rounding up to whole cores.
fn parse_cpus(value: &str) -> Result<u32, Invalid> {
    let (number, scale) = value.strip_suffix('m').map_or((value, 1.0), |number| (number, 1000.0));
    let cores = (number.parse::<f64>().ok())
        .map(|number| (number / scale).ceil())
        .filter(|cores| (0.0..=65536.0).contains(cores))
        .ok_or_else(|| invalid!("{} is not a number of cores; write one like 4", quoted(value)))?;
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "in range")]
    Ok((cores as u32).max(1))
}

/// Lists what selects a pool.
impl fmt::Display for Requirements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = self.pool.iter().map(|pool| format!("Pool={pool}"));
        let image = self.image.iter().map(|image| format!("container-image={image}"));
        let facts = self.constraints.iter().map(|(name, value)| format!("{name}={value}"));
        match pool.chain(image).chain(facts).collect::<Vec<_>>().as_slice() {
            [] => f.write_str("nothing in particular"),
            all => f.write_str(&all.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Requirements, Invalid> {
        let properties = text.split(';').filter_map(|pair| pair.split_once('='));
        let properties = properties
            .map(|(name, value)| reapi::platform::Property { name: name.into(), value: value.into() });
        Requirements::parse(&properties.collect::<Vec<_>>())
    }

    #[test]
    fn properties_match_facts() {
        let facts = [("OS", "Linux"), ("arch", "ppc"), ("isa", "vsx"), ("libs", "cufft, cusolver")];
        let facts = Facts::parse(facts).unwrap();
        for (properties, expected) in [
            ("", true),
            ("OSFamily=linux;Arch=ppc64le", true),
            (" osfamily = LINUX ;ISA=power-isa-le;ISA=vsx", true),
            ("ISA=power-isa-le;ISA=avx2", false),
            ("OSFamily=Windows", false),
            ("Arch=k8", false),
            ("libs=cusolver,cuFFT", true),
            ("libs=cublas", false),
            ("dockerNetwork=off;dockerRuntime=runc;memory=1G;cpus=2;other=", true),
            ("dockerRuntime=nvidia", false),
        ] {
            assert_eq!(parse(properties).unwrap().constraints.met_by(&facts), expected, "{properties}");
        }
    }

    #[test]
    fn amounts_have_their_peers_units() {
        for properties in [
            "memory=2g",
            "EstimatedMemory=2GB",
            "min-mem=2147483648",
            "memory_kb=2097152",
            "resources:memory=2048",
        ] {
            assert_eq!(parse(properties).unwrap().memory, ByteSize::gib(2), "{properties}");
        }
        for properties in ["cpus=2", "min-cores=2", "EstimatedCPU=1500m", "resources:cpu=1.2"] {
            assert_eq!(parse(properties).unwrap().cpus, Some(2), "{properties}");
        }
    }

    #[test]
    fn bad_values_name_their_property() {
        for (properties, expected) in [
            ("memory=lots", "\"memory\": \"lots\" is not a size"),
            ("memory=4096", "add a unit"),
            ("cpus=NaN", "\"cpus\": \"NaN\" is not a number of cores"),
            ("Pool=a;pool=b", "given twice"),
            ("Pool=a b", "not a pool name"),
        ] {
            let error = parse(properties).unwrap_err();
            assert!(error.0.contains(expected), "{error}");
        }
    }
}
