//! Detects the GPUs and TPU chips that this worker may lease out. It makes no network request.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use headroom_proto::platform::Version;

use super::probe::{Probe, ProgramOutput, text_after};

const NVIDIA_PROC_DIR: &str = "/proc/driver/nvidia";
const PCI_DEVICES_DIR: &str = "/sys/bus/pci/devices";
pub const GPU_VISIBILITY_VARIABLES: &[&str] = &["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"];
pub const TPU_VISIBILITY_VARIABLES: &[&str] = &["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"];
pub const UVM_NODE: &str = "/dev/nvidia-uvm";
const GOOGLE_VENDOR_ID: &str = "0x1ae0";
/// The compute capabilities of GPU models. Drivers before 510, which POWER9 hosts have, do not report them.
const CAPABILITIES: [(&str, &str); 12] = [
    ("K80", "3.7"),
    ("P100", "6.0"),
    ("P40", "6.1"),
    ("V100", "7.0"),
    ("T4", "7.5"),
    ("A100", "8.0"),
    ("A30", "8.0"),
    ("A10", "8.6"),
    ("A40", "8.6"),
    ("L4", "8.9"),
    ("H100", "9.0"),
    ("H200", "9.0"),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    /// The name by which an action selects the device, such as an entry of `CUDA_VISIBLE_DEVICES`.
    pub name: String,
    /// An identifier of the device that is the same for every worker on the host.
    pub identity: String,
    /// The device's node under /dev, if that is known.
    pub node: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Gpu {
    pub device: Device,
    pub model: String,
    pub capability: Option<Version>,
}

#[derive(Default)]
pub struct Gpus {
    pub driver: Option<Version>,
    /// The number of GPUs that the host shows, whether or not this worker may use them.
    pub present: usize,
    pub granted: Vec<Gpu>,
}

#[derive(Default)]
pub struct Tpus {
    pub generation: Option<&'static str>,
    pub present: usize,
    pub granted: Vec<Device>,
}

impl Gpus {
    pub fn find(probe: &Probe) -> Self {
        let (mut present, driver) = from_smi(probe).unwrap_or_else(|| from_proc(probe));
        // A GPU's index says nothing of its node's number.
        let (listed, nodes) = (from_proc(probe).0, numbered_nodes(probe));
        let only = nodes.first().filter(|_| nodes.len() == 1 && present.len() == 1);
        for Gpu { device, .. } in &mut present {
            let same = listed.iter().find(|gpu| gpu.device.identity == device.identity);
            device.node = same.and_then(|gpu| gpu.device.node.as_ref()).or(only).cloned();
        }
        let is_slurm_job = probe.process_env.contains_key("SLURM_JOB_ID");
        let granted = match granted_names(probe, GPU_VISIBILITY_VARIABLES) {
            Some(names) => names.into_iter().map_while(|name| find_gpu(&present, name)).collect(),
            // Slurm sets one of those variables for any job that has GPUs.
            None if is_slurm_job => Vec::new(),
            None => present.clone(),
        };
        Self { driver, present: present.len(), granted }
    }
}

/// Runs NVIDIA's setuid helper to make the unified memory node, and returns true if the node exists. CUDA would run the
/// helper on first use after a boot, but no setuid program works in a sandbox.
pub fn ensure_uvm_node(probe: &Probe) -> bool {
    // Under WSL, CUDA uses /dev/dxg instead.
    let node_exists = || probe.exists(UVM_NODE) || probe.exists("/dev/dxg");
    if !node_exists()
        && let Some(helper) =
            probe.program("nvidia-modprobe").or_else(|| probe.program("/usr/bin/nvidia-modprobe"))
    {
        probe.run(&helper, &["-u", "-c", "0"]);
    }
    node_exists()
}

/// Lists the device nodes of all GPUs.
pub fn numbered_nodes(probe: &Probe) -> Vec<PathBuf> {
    let is_gpu_node =
        |name: &String| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    probe.list("/dev").into_iter().filter(is_gpu_node).map(|name| Path::new("/dev").join(name)).collect()
}

/// Returns the device names in the first of `variables` that is set, without repeats.
pub fn granted_names<'a>(probe: &'a Probe, variables: &[&str]) -> Option<Vec<&'a str>> {
    let list = variables.iter().find_map(|name| probe.env.get(*name).or(probe.process_env.get(*name)))?;
    let mut names = Vec::new();
    for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Some(names)
}

/// Finds the GPU that an entry of `CUDA_VISIBLE_DEVICES` names. The caller stops at an entry that names nothing, as
/// CUDA does.
fn find_gpu(present: &[Gpu], name: &str) -> Option<Gpu> {
    if name.starts_with("MIG-") {
        let device = Device { name: name.into(), identity: name.into(), node: None };
        return present.first().map(|gpu| Gpu { device, ..gpu.clone() });
    }
    let has_name = |Device { name: index, identity, .. }: &Device| {
        index == name || (name.starts_with("GPU-") && identity.starts_with(name))
    };
    present.iter().find(|gpu| has_name(&gpu.device)).cloned()
}

fn gpu(index: &str, uuid: &str, model: &str, capability: Option<&str>) -> Gpu {
    let by_model = || CAPABILITIES.iter().find(|(name, _)| model.split([' ', '-']).any(|word| word == *name));
    Gpu {
        device: Device { name: index.into(), identity: uuid.into(), node: None },
        model: model.into(),
        capability: capability.and_then(Version::leading).or_else(|| Version::leading(by_model()?.1)),
    }
}

fn from_smi(probe: &Probe) -> Option<(Vec<Gpu>, Option<Version>)> {
    let smi = probe.program("nvidia-smi").or_else(|| probe.program("/usr/bin/nvidia-smi"))?;
    let query = |extra_fields| {
        let fields = format!("--query-gpu=index,uuid,driver_version,name{extra_fields}");
        probe.run(&smi, &[&fields, "--format=csv,noheader"]).and_then(ProgramOutput::if_succeeded)
    };
    let text = query(",compute_cap").or_else(|| query(""))?;
    let (mut gpus, mut version) = (Vec::new(), None);
    for line in text.lines() {
        if let [index, uuid, driver, model, rest @ ..] = &line.split(", ").collect::<Vec<_>>()[..]
            && index.parse::<u32>().is_ok()
        {
            version = Version::leading(driver);
            gpus.push(gpu(index, uuid, model, rest.last().copied()));
        }
    }
    Some((gpus, version))
}

/// Reads the GPUs and the driver's version from /proc. The directories there are named for PCI addresses, so their
/// order is that of the indices.
fn from_proc(probe: &Probe) -> (Vec<Gpu>, Option<Version>) {
    let dir = Path::new(NVIDIA_PROC_DIR).join("gpus");
    let gpus = probe.list(&dir).into_iter().filter_map(|address| {
        let text = probe.text(dir.join(&address).join("information"))?;
        // A container lists all of the host's GPUs, but has nodes only for its own.
        let node = PathBuf::from(format!("/dev/nvidia{}", text_after(&text, "Device Minor:")?));
        probe.exists(&node).then_some((address, text, node))
    });
    let gpus = gpus.enumerate().map(|(index, (address, text, node))| {
        let uuid = text_after(&text, "GPU UUID:").filter(|uuid| !uuid.contains('?')).unwrap_or(&address);
        let mut gpu = gpu(&index.to_string(), uuid, text_after(&text, "Model:").unwrap_or_default(), None);
        gpu.device.node = Some(node);
        gpu
    });
    let banner = probe.text(Path::new(NVIDIA_PROC_DIR).join("version")).unwrap_or_default();
    (gpus.collect(), banner.split_whitespace().filter(|word| word.contains('.')).find_map(Version::leading))
}

impl Tpus {
    pub fn find(probe: &Probe) -> Self {
        let mut chips = BTreeMap::new();
        for address in probe.list(PCI_DEVICES_DIR) {
            let id = |file: &str| {
                probe.text(Path::new(PCI_DEVICES_DIR).join(&address).join(file)).unwrap_or_default()
            };
            if id("vendor").trim() != GOOGLE_VENDOR_ID {
                continue;
            }
            let generation = match id("device").trim() {
                "0x0027" if id("subsystem_device").trim() == "0x004e" => "v2",
                "0x0027" => "v3",
                "0x005e" => "v4",
                "0x0062" => "v5p",
                "0x0063" => "v5e",
                "0x006f" => "v6e",
                "0x0076" => "7x",
                "0x007c" => "8t",
                "0x0083" => "8i",
                // Google's disks and network cards have the same vendor.
                _ => continue,
            };
            // A chip can have several functions.
            chips.insert(address.split('.').next().unwrap_or_default().to_owned(), generation);
        }
        let allowed = granted_names(probe, TPU_VISIBILITY_VARIABLES);
        let all = chips.keys().enumerate().map(|(index, address)| Device {
            name: index.to_string(),
            identity: address.clone(),
            node: tpu_node(probe, index, address),
        });
        let granted =
            all.filter(|chip| allowed.as_ref().is_none_or(|names| names.contains(&chip.name.as_str())));
        Self { generation: chips.values().next().copied(), present: chips.len(), granted: granted.collect() }
    }
}

/// Finds a chip's device node. Chips up to v4 have a driver of their own, and later ones are reached through their
/// IOMMU group.
fn tpu_node(probe: &Probe, index: usize, address: &str) -> Option<PathBuf> {
    let group = probe.resolve(format!("{PCI_DEVICES_DIR}/{address}.0/iommu_group"));
    let vfio = group.and_then(|group| Some(Path::new("/dev/vfio").join(group.file_name()?)));
    [Some(format!("/dev/accel{index}").into()), vfio].into_iter().flatten().find(|node| probe.exists(node))
}
