//! Parses an action's exec properties into what the action requires of a worker.

use std::{collections::BTreeSet, fmt};

use super::{
    canonical::{NUMERIC_FACTS, canonicalize},
    facts::{Facts, parse_count},
    version::VersionRange,
};
use crate::{ByteSize, Invalid, PoolName, invalid, quoted, reapi};

const MAX_PROPERTIES: usize = 128;

/// The name and value of the fact of a worker whose sandbox can run an image, and can mount inputs at other paths.
pub const MOUNTS_FACT: (&str, &str) = ("sandbox-mounts", "yes");
/// The facts that an action's image provides, if it has one. Its worker provides all others.
const SOFTWARE_FACTS: [&str; 9] =
    ["glibc", "glibcxx", "cxxabi", "gcc", "clang", "cuda", "cudnn", "ptxas", "cuda-libs"];

/// The exec properties that are hints for other farms, or that Bazel adds by itself. They change nothing about what an
/// action computes.
const IGNORED_PROPERTIES: [&str; 14] = [
    "persistentworkerkey",
    "persistentworkerprotocol",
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

/// The requirements that an action's exec properties state.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Requirements {
    /// The pool that the `Pool` property names.
    pub pool: Option<PoolName>,
    /// The `container-image` property, without any `docker://` prefix.
    pub image: Option<String>,
    /// The `input-mount` properties, without their first slash. The command finds each of these directories of its
    /// input root at the same path beneath `/`.
    pub input_mounts: BTreeSet<String>,
    /// The facts that a worker must have.
    pub constraints: Constraints,
    /// The minimum memory to reserve. Amounts of memory and cores never select a pool.
    pub memory: ByteSize,
    /// The number of cores to reserve.
    pub cpus: Option<u32>,
    /// The number of GPUs to lease. Unlike memory and cores, a number of devices is also a constraint.
    pub gpus: Option<u32>,
    /// The number of TPU chips to lease.
    pub tpu_chips: Option<u32>,
    /// The pool and fingerprint that `headroom init` saw. It places no requirement on other pools.
    pub fingerprint: Option<(PoolName, String)>,
}

/// An image that a worker is to run an action in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageRequest {
    /// The image's name, as the action gives it.
    pub name: String,
    /// The facts that the image must have.
    pub constraints: Constraints,
}

/// The facts that a worker must have, as pairs of a name and a wanted value or range.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Constraints(BTreeSet<(String, String)>);

impl Constraints {
    /// Returns true if `facts` satisfy every constraint.
    pub fn met_by(&self, facts: &Facts) -> bool {
        self.iter().all(|(name, wanted)| facts.provides(name, wanted))
    }

    /// Iterates over the names and wanted values, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

impl Requirements {
    /// Parses exec properties. A property with no special meaning becomes a constraint on the fact of that name.
    pub fn parse(properties: &[reapi::platform::Property]) -> Result<Self, Invalid> {
        if properties.len() > MAX_PROPERTIES {
            return Err(invalid!("an action may have at most {MAX_PROPERTIES} exec properties"));
        }
        let mut requirements = Self::default();
        for property in properties {
            let (name, value) = canonicalize(&property.name, &property.value)?;
            (requirements.add(name, value))
                .map_err(|error| error.within(format!("exec property {}", quoted(&property.name))))?;
        }
        if requirements.input_mounts.is_empty() {
            return Ok(requirements);
        }
        let mounts = &requirements.input_mounts;
        let holder = |path: &String| path.match_indices('/').find_map(|(end, _)| mounts.get(&path[..end]));
        if let Some(outer) = mounts.iter().find_map(holder) {
            return Err(invalid!("the input-mount {} holds another. Keep the outer one", quoted(outer)));
        }
        requirements.require_mounts();
        Ok(requirements)
    }

    /// Takes the image out, with the constraints on its software. What is left selects a worker that can run images.
    pub fn take_image(&mut self) -> Option<ImageRequest> {
        let name = self.image.take()?;
        let software = self.constraints.0.extract_if(.., |(name, _)| SOFTWARE_FACTS.contains(&name.as_str()));
        let constraints = Constraints(software.collect());
        self.require_mounts();
        Some(ImageRequest { name, constraints })
    }

    fn require_mounts(&mut self) {
        self.constraints.0.insert((MOUNTS_FACT.0.into(), MOUNTS_FACT.1.into()));
    }

    /// Returns true if the action has `dockerRuntime=nvidia` and no number of GPUs, which is how XLA marks a GPU test.
    pub fn implies_a_gpu(&self) -> bool {
        self.gpus.is_none() && self.constraints.iter().any(|pair| pair == ("dockerruntime", "nvidia"))
    }

    /// Requires `count` devices of the kind `name`, which is `gpus` or `tpu-chips`. Fails if another count is set
    /// already, or if a process cannot use that many TPU chips.
    pub fn lease(&mut self, name: &str, count: u32) -> Result<(), Invalid> {
        if name == "tpu-chips" && ![0, 1, 2, 4, 8].contains(&count) {
            return Err(invalid!("a process can use 1, 2, 4 or 8 chips, but not {count}"));
        }
        self.constraints.0.extend((count > 0).then(|| (name.into(), format!(">={count}"))));
        set_once(if name == "gpus" { &mut self.gpus } else { &mut self.tpu_chips }, count)
    }

    fn add(&mut self, name: String, value: String) -> Result<(), Invalid> {
        // An empty value is how a target drops a property that its platform sets.
        if value.is_empty() || IGNORED_PROPERTIES.contains(&name.as_str()) {
            return Ok(());
        }
        match name.as_str() {
            "pool" => set_once(&mut self.pool, value.parse()?)?,
            "container-image" => set_once(&mut self.image, without_scheme(&value).into())?,
            "input-mount" => _ = self.input_mounts.insert(parse_mount(&value)?),
            "memory" | "mem" | "estimatedmemory" | "min-mem" => self.add_memory(&value, ByteSize(1))?,
            "memory_kb" => self.add_memory(&value, ByteSize::kib(1))?,
            "resources:memory" => self.add_memory(&value, ByteSize::mib(1))?,
            "cpus" | "cpu" | "cpu_count" | "min-cores" | "estimatedcpu" | "resources:cpu" => {
                self.cpus = self.cpus.max(Some(parse_cpus(&value)?));
            }
            "gpus" | "tpu-chips" => self.lease(&name, parse_count(value.trim_start_matches(">="))?)?,
            // Some farms use `gpu` for a count, while some sites use it as a fact of their own.
            "gpu" if parse_count(&value).is_ok() => self.lease("gpus", parse_count(&value)?)?,
            "pool-fingerprint" => {
                let (pool, hash) = value
                    .split_once(':')
                    .ok_or_else(|| invalid!("it is not as `headroom init` writes it; run that again"))?;
                set_once(&mut self.fingerprint, (pool.parse()?, hash.to_ascii_lowercase()))?;
            }
            "dockerruntime" if value == "runc" => {}
            _ => {
                if NUMERIC_FACTS.contains(&name.as_str()) {
                    value.parse::<VersionRange>()?;
                }
                self.constraints.0.insert((name, value));
            }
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

/// Parses an absolute path that has no `.` or `..`, and returns it without its first slash.
fn parse_mount(value: &str) -> Result<String, Invalid> {
    let path = value.trim_end_matches('/').strip_prefix('/');
    let path =
        path.ok_or_else(|| invalid!("{} is not a directory beneath /, such as /src", quoted(value)))?;
    path.split('/').try_for_each(crate::directory::check_name).map(|()| path.into())
}

/// Parses `4`, `1.5` or `500m`, rounding up to whole cores.
fn parse_cpus(value: &str) -> Result<u32, Invalid> {
    let (number, scale) = value.strip_suffix('m').map_or((value, 1.0), |number| (number, 1000.0));
    let cores = (number.parse::<f64>().ok())
        .map(|number| (number / scale).ceil())
        .filter(|cores| (0.0..=65536.0).contains(cores))
        .ok_or_else(|| invalid!("{} is not a number of cores; write one like 4", quoted(value)))?;
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "in range")]
    Ok((cores as u32).max(1))
}

/// Lists the requirements that select a pool.
impl fmt::Display for Requirements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = self.pool.iter().map(|pool| format!("Pool={pool}"));
        let image = self.image.iter().map(|image| format!("container-image={image}"));
        let facts = self.constraints.iter().map(|(name, value)| {
            format!("{name}{}{value}", if value.starts_with(['<', '>', '=', '!']) { "" } else { "=" })
        });
        match pool.chain(image).chain(facts).collect::<Vec<_>>().as_slice() {
            [] => f.write_str("nothing in particular"),
            all => f.write_str(&all.join(", ")),
        }
    }
}

/// Returns the name of an image without the `docker://` that may come before it.
pub fn without_scheme(name: &str) -> &str {
    let scheme = name.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("docker"));
    scheme.map_or(name.trim(), |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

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
            ("persistentWorkerKey=0f3a;persistentWorkerProtocol=json", true),
        ] {
            assert_eq!(parse(properties).unwrap().constraints.met_by(&facts), expected, "{properties}");
        }
    }

    #[test]
    fn versions_devices_and_aliases_match_facts() {
        let facts = "glibc=2.17;cuda=11.10.2;cuda-libs=cufft,cublas;gpus=2;compute-capability=7.0,8.0;\
                     gpu-model=Tesla V100-SXM2;tpu=v5e;arch=x86_64;isa=avx2,avx512f";
        let facts = Facts::parse(facts.split(';').filter_map(|pair| pair.split_once('='))).unwrap();
        for (properties, expected) in [
            ("GLIBC=<=2.17;CUDA_VERSION=>=11.2,<12;cuda_libs=libcuFFT", true),
            ("cuda=11.1", false),
            ("cudnn=<9", false),
            ("cuda-libs=cufft,cusolver", false),
            ("Compute_Capability=>=sm_70;gpu-model=v100", true),
            ("compute-capability=>=8", false),
            ("gpu=2;dockerRuntime=NVIDIA;tpu-chips=0", true),
            ("gpu_count=3", false),
            ("tpu=any;TPU=v5litepod", true),
            ("tpu=v4", false),
            ("tpu-chips=1", false),
            ("ISA=x86-64;ISA=x86-avx2;ISA=x86-avx-512", true),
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
            ("cuda=latest", "not a version or a range"),
            ("gpus=many", "not a number from 0"),
            ("tpu-chips=3", "1, 2, 4 or 8"),
            ("Pool=a b", "not a pool name"),
            ("input-mount=src", "not a directory beneath /"),
            ("input-mount=/", "not a directory beneath /"),
            ("input-mount=/a/../etc", "cannot name a file"),
            ("input-mount=/a/b;input-mount=/a-b;input-mount=/a", "\"a\" holds another"),
        ] {
            let error = parse(properties).unwrap_err();
            assert!(error.0.contains(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn order_case_and_spaces_change_nothing(
            pairs in prop::collection::vec("(pool|cuda|gpus|memory|cpus|isa|tpu-chips)=(1|2|>=2|2g|k8|x86_64|11.2,<12|)", 0..5),
        ) {
            let other: Vec<_> = pairs.iter().rev().map(|pair| format!(" {} ", pair.to_uppercase().replacen('=', " = ", 1))).collect();
            prop_assert_eq!(parse(&pairs.join(";")).ok(), parse(&other.join(";")).ok());
        }

        #[test]
        fn a_range_holds_what_lies_between_its_ends(ends: [(u8, u8); 2], version: (u8, u8)) {
            let facts = Facts::parse([("cuda", &*format!("{}.{}.7", version.0, version.1))]).unwrap();
            let range = parse(&format!("cuda=>={}.{},<{}.{}", ends[0].0, ends[0].1, ends[1].0, ends[1].1)).unwrap();
            prop_assert_eq!(range.constraints.met_by(&facts), (ends[0]..ends[1]).contains(&version));
        }
    }
}
