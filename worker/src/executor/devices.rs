//! Leases GPUs and TPU chips, each to one action at a time.
//!
//! The worker locks a device by binding an abstract socket that is named for it. That also excludes other workers on
//! the host, whoever runs them, and the kernel releases the lock if the worker dies.

use std::{
    collections::BTreeMap,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    path::PathBuf,
    time::Duration,
};

use headroom_proto::{DigestFunction, v1};
use tokio::sync::Mutex;

use crate::{
    facts::{Device, HostInfo, chip_bounds},
    failure::Failure,
};

/// The device nodes that any user of a GPU needs beside the GPU's own.
const GPU_CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-caps"];
/// The device node that any user of a chip needs if the chip is reached through VFIO.
const TPU_CONTROL_NODE: &str = "/dev/vfio/vfio";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Devices {
    /// The GPUs that this worker may lease, or `None` if the host has none. The same holds for `tpu_chips`.
    gpus: Option<Vec<Device>>,
    tpu_chips: Option<Vec<Device>>,
    gpu_nodes: Vec<PathBuf>,
    tpu_environment: BTreeMap<String, String>,
    /// The lock that serves leases in order, so that a lease that needs many devices is not starved.
    queue_lock: Mutex<()>,
}

/// The devices that one action holds. Dropping this releases them.
#[derive(Default)]
pub struct DeviceLease {
    /// The variables that select the devices. They override the action's own.
    pub environment: BTreeMap<String, String>,
    /// The device nodes that a sandbox must show.
    pub nodes: Vec<PathBuf>,
    _locks: Vec<UnixDatagram>,
}

/// A set of devices, with the sockets that lock them.
type LockedDevices<'a> = (Vec<&'a Device>, Vec<UnixDatagram>);

impl Devices {
    pub fn new(host_info: &HostInfo) -> Self {
        Self {
            gpus: host_info.has_gpus.then(|| host_info.gpus.clone()),
            tpu_chips: host_info.has_tpu_chips.then(|| host_info.tpu_chips.clone()),
            gpu_nodes: host_info.gpu_nodes.clone(),
            tpu_environment: host_info.tpu_environment.clone(),
            queue_lock: Mutex::new(()),
        }
    }

    /// Locks the devices that `lease` needs. The scheduler counts devices, so this waits only for an action that is
    /// being cancelled, or for another worker's action.
    pub async fn acquire(&self, lease: &v1::Lease, is_sandboxed: bool) -> Result<DeviceLease, Failure> {
        let (gpus, chips) =
            (self.gpus.as_deref().unwrap_or_default(), self.tpu_chips.as_deref().unwrap_or_default());
        let (gpu_count, chip_count) = (lease.gpus as usize, lease.tpu_chips as usize);
        if gpu_count > gpus.len() || chip_count > chips.len() {
            return Err(Failure::Fault("the action needs more devices than this worker has".into()));
        }
        let _queue_guard = if gpu_count + chip_count > 0 { Some(self.queue_lock.lock().await) } else { None };
        let failed = |error| Failure::Fault(format!("cannot lock a device: {error}"));
        let ((gpus, gpu_locks), (chips, chip_locks)) = loop {
            if let Some(gpus) = lock(gpus, gpu_count).map_err(failed)?
                && let Some(chips) = lock_block(chips, chip_count).map_err(failed)?
            {
                break (gpus, chips);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };

        let names = |devices: &[&Device]| {
            devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(",")
        };
        let leased_nodes: Option<Vec<_>> = gpus.iter().map(|gpu| gpu.node.clone()).collect();
        let gpu_names = match leased_nodes {
            // CUDA numbers only the GPUs that it can open.
            Some(_) if is_sandboxed => {
                (0..gpu_count).map(|index| index.to_string()).collect::<Vec<_>>().join(",")
            }
            _ => names(&gpus),
        };
        let mut nodes = leased_nodes.unwrap_or_else(|| self.gpu_nodes.clone());
        nodes.extend(GPU_CONTROL_NODES.into_iter().filter(|_| gpu_count > 0).map(PathBuf::from));
        nodes.extend(
            chips
                .iter()
                .filter_map(|chip| chip.node.clone())
                .chain((chip_count > 0).then(|| TPU_CONTROL_NODE.into())),
        );
        let (gpus, chips) = (gpu_names, names(&chips));

        let mut environment = Vec::new();
        if self.gpus.is_some() {
            // This order makes CUDA's indices agree with those of nvidia-smi and Slurm.
            environment
                .extend([("CUDA_VISIBLE_DEVICES", gpus.as_str()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]);
        }
        environment.extend(self.tpu_chips.is_some().then_some(("TPU_VISIBLE_CHIPS", chips.as_str())));
        let bounds = chip_bounds(chip_count);
        if let Some(bounds) = bounds.as_deref() {
            environment.extend(self.tpu_environment.iter().map(|(name, value)| (&**name, &**value)));
            environment.extend([
                ("TPU_CHIPS_PER_PROCESS_BOUNDS", bounds),
                ("TPU_PROCESS_BOUNDS", "1,1,1"),
                ("ALLOW_MULTIPLE_LIBTPU_LOAD", "1"),
            ]);
        }
        Ok(DeviceLease {
            environment: environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            nodes,
            _locks: gpu_locks.into_iter().chain(chip_locks).collect(),
        })
    }
}

/// Locks any `count` of `devices`. Locks none and returns `None` if too few are free.
fn lock(devices: &[Device], count: usize) -> io::Result<Option<LockedDevices<'_>>> {
    let (mut taken, mut locks) = (Vec::new(), Vec::new());
    for device in devices {
        if locks.len() == count {
            break;
        }
        let name = format!(
            "headroom-device-{}",
            DigestFunction::Sha256.digest(device.identity.as_bytes()).short(32)
        );
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?) {
            Ok(lock) => {
                taken.push(device);
                locks.push(lock);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
    }
    Ok((locks.len() == count).then_some((taken, locks)))
}

/// Locks an aligned block of `count` chips. The chips of one process must be wired together, as those of such a block
/// are.
fn lock_block(chips: &[Device], count: usize) -> io::Result<Option<LockedDevices<'_>>> {
    if count == 0 {
        return Ok(Some(LockedDevices::default()));
    }
    let first = |block: &[Device]| block.first()?.name.parse::<usize>().ok();
    let mut blocks: Vec<_> =
        chips.windows(count).filter(|block| first(block).is_some_and(|index| index % count == 0)).collect();
    // If the worker's chips hold no aligned block, they are used in the order given.
    if blocks.is_empty() {
        blocks.extend(chips.chunks_exact(count));
    }
    blocks.into_iter().find_map(|block| lock(block, count).transpose()).transpose()
}
