//! Detects the facts of a worker's host: its processor, compilers, libraries and accelerators.

mod accelerators;
mod compilers;
mod cpu;
mod cuda;
pub mod image;
mod libraries;
mod probe;
mod problems;
mod software;
mod tpu_environment;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use headroom_proto::{
    DigestFunction, Invalid, invalid, limits,
    platform::{Facts, Version},
    v1,
};
use rustix::system::uname;

pub use accelerators::Device;
use accelerators::{GPU_VISIBILITY_VARIABLES, Gpus, TPU_VISIBILITY_VARIABLES, Tpus};
use cuda::Cuda;
use libraries::Libraries;
pub use probe::{DEFAULT_PATH, Probe};
pub use problems::Problem;
pub use software::{PrivateEntries, SearchRoots, Software, is_system};
pub use tpu_environment::chip_bounds;

/// Everything that was detected about the host. The operator's facts override the detected ones.
pub struct HostInfo {
    pub facts: Facts,
    pub toolset: v1::Toolset,
    pub gpus: Vec<Device>,
    pub tpu_chips: Vec<Device>,
    /// This says whether the host has GPUs, in which case an action that leases none must be kept from them.
    pub has_gpus: bool,
    pub has_tpu_chips: bool,
    /// The device nodes of all the host's GPUs.
    pub gpu_nodes: Vec<PathBuf>,
    /// The variables that describe the host to an action that leases TPU chips.
    pub tpu_environment: BTreeMap<String, String>,
    /// The starting points of the search for the software that a sandbox must show.
    pub software: SearchRoots,
    lacks_unified_memory: bool,
    image_problems: Option<Vec<Problem>>,
    pub probe: Probe,
    /// The facts that the operator stated, which override those that are detected.
    operator_facts: Facts,
    arch: String,
    cuda: Cuda,
    broken_compilers: Vec<String>,
}

impl HostInfo {
    /// Examines the host through `probe`. This blocks.
    pub fn detect(probe: Probe, operator_facts: &Facts) -> Result<Self, Invalid> {
        let kernel_arch = probe.text("/proc/sys/kernel/arch").filter(|_| probe.root.parent().is_some());
        let arch = kernel_arch
            .map_or_else(|| uname().machine().to_string_lossy().into(), |arch| arch.trim().to_owned());
        let libraries = Libraries::find(&probe, &arch);
        let mut broken_compilers = Vec::new();
        let compilers = compilers::find(&probe, &arch, &libraries, &mut broken_compilers);
        let (cuda, gpus, tpus) = (Cuda::find(&probe, &libraries), Gpus::find(&probe), Tpus::find(&probe));

        let version = |version: Option<&Version>| version.map(Version::to_string).unwrap_or_default();
        let count = |count: usize| if count == 0 { String::new() } else { count.to_string() };
        let distinct = |of: fn(&accelerators::Gpu) -> Option<String>| {
            Vec::from_iter(gpus.granted.iter().filter_map(of).collect::<BTreeSet<_>>()).join(",")
        };
        let detected = [
            ("os", std::env::consts::OS.into()),
            ("arch", arch.clone()),
            ("isa", cpu::extensions(&probe, &arch).join(",")),
            ("glibc", version(libraries.glibc(&probe).as_ref())),
            ("glibcxx", version(libraries.newest("libstdc++.so.6", "GLIBCXX").as_ref())),
            ("cxxabi", version(libraries.newest("libstdc++.so.6", "CXXABI").as_ref())),
            ("cuda", version(cuda.version.as_ref())),
            ("ptxas", version(cuda.ptxas.as_ref())),
            ("cudnn", version(cuda.cudnn.as_ref())),
            ("cuda-libs", cuda.libraries.join(",")),
            ("cuda-driver", version(gpus.driver.as_ref())),
            ("gpus", count(gpus.granted.len())),
            ("gpu-model", distinct(|gpu| Some(gpu.model.clone()))),
            ("compute-capability", distinct(|gpu| gpu.capability.as_ref().map(Version::to_string))),
            ("tpu", tpus.generation.unwrap_or_default().into()),
            ("tpu-chips", count(tpus.granted.len())),
        ];
        let of_compilers =
            compilers.iter().map(|compiler| (compiler.kind.as_str(), compiler.version.clone()));
        let facts = Facts::parse(detected.into_iter().chain(of_compilers))?.overridden_by(operator_facts)?;

        let lacks_unified_memory = !gpus.granted.is_empty() && !accelerators::ensure_uvm_node(&probe);
        let granted = gpus.granted.into_iter().map(|gpu| gpu.device).collect();
        let granted_gpus = devices(&probe, &facts, "gpus", granted, gpus.present, GPU_VISIBILITY_VARIABLES)?;
        let tpu_chips =
            devices(&probe, &facts, "tpu-chips", tpus.granted, tpus.present, TPU_VISIBILITY_VARIABLES)?;
        let listed = |(name, library): (String, libraries::Library)| {
            (name, v1::Library { versions: library.defines.into_iter().collect() })
        };
        let software = SearchRoots::new(&probe, &compilers, &cuda, &libraries);
        let chips = tpus.present.max(tpu_chips.len());
        let toolset = v1::Toolset {
            compilers,
            libraries: libraries.0.into_iter().map(listed).collect(),
            environment: probe.env.iter().map(|(name, value)| (name.clone(), redact(name, value))).collect(),
            processor: cpu::model_hash(&probe, facts.get("compute-capability").unwrap_or_default()),
            lacks_python3: probe.program("python3").is_none(),
        };
        Ok(Self {
            tpu_environment: tpu_environment::describe(&probe, facts.get("tpu").unwrap_or_default(), chips),
            facts,
            toolset,
            has_gpus: gpus.present + granted_gpus.len() > 0,
            has_tpu_chips: tpus.present + tpu_chips.len() > 0,
            gpus: granted_gpus,
            gpu_nodes: accelerators::numbered_nodes(&probe),
            tpu_chips,
            software,
            lacks_unified_memory,
            image_problems: None,
            probe,
            operator_facts: operator_facts.clone(),
            arch,
            cuda,
            broken_compilers,
        })
    }
}

/// Returns as many of the `granted` devices as the fact `fact` says. If none were detected, the operator's count is
/// trusted.
fn devices(
    probe: &Probe,
    facts: &Facts,
    fact: &str,
    mut granted: Vec<Device>,
    present: usize,
    variables: &[&str],
) -> Result<Vec<Device>, Invalid> {
    let count = facts.count(fact) as usize;
    if present == 0 {
        let names = match accelerators::granted_names(probe, variables) {
            Some(names) => names.into_iter().map(String::from).collect(),
            None => (0..count).map(|index| index.to_string()).collect::<Vec<_>>(),
        };
        granted = names.into_iter().map(|name| Device { identity: name.clone(), name, node: None }).collect();
    }
    if count > granted.len() {
        return Err(invalid!(
            "--fact {fact}={count} is more than the {} that this worker may use. Lower it, or check {}",
            granted.len(),
            variables.join(", ")
        ));
    }
    granted.truncate(count);
    for device in &mut granted {
        device.identity = format!("{}:{fact}:{}", probe.root.display(), device.identity);
    }
    Ok(granted)
}

/// Replaces a variable's value with a hash, unless it names files, a compiler or a locale. Any client can read a pool's
/// variables.
fn redact(name: &str, value: &str) -> String {
    let is_plain =
        value.starts_with('/') || name.ends_with("PATH") || ["CC", "CXX", "LANG", "LC_ALL"].contains(&name);
    if is_plain {
        value.into()
    } else {
        format!("#{}", DigestFunction::Sha256.digest(value.as_bytes()).short(12))
    }
}

pub fn process_environment() -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(key, value)| key.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

pub fn host_name() -> String {
    Some(headroom_support::process::host_name()).filter(|name| !name.is_empty()).unwrap_or("worker".into())
}

/// Returns the number of cores that affinity, the cgroup and Slurm allow.
pub fn cores() -> u32 {
    let allowed =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().try_into().unwrap_or(u32::MAX));
    let allocated = std::env::var("SLURM_CPUS_ON_NODE").ok().and_then(|cores| cores.trim().parse().ok());
    allowed.min(allocated.unwrap_or(u32::MAX)).clamp(1, limits::MAX_SLOTS)
}
