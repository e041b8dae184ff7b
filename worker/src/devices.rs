//! Leasing GPUs and TPU chips, each to one action at a time.
//!
//! A device is held by binding an abstract socket that is named for it. That keeps other workers on
//! the host off it too, whoever runs them, and the kernel frees it if the worker dies.

use std::{
    collections::BTreeMap,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    time::Duration,
};

use headroom_proto::{DigestFunction, v1};
use tokio::sync::Mutex;

use crate::{
    facts::{Device, Survey},
    failure::Failure,
};

const RETRY: Duration = Duration::from_millis(50);

pub struct Devices {
    /// `None` if the host has none of that kind.
    gpus: Option<Vec<Device>>,
    tpu_chips: Option<Vec<Device>>,
    /// Serves leases in order, so that one that needs many devices gets its turn.
    turn: Mutex<()>,
}

/// Dropping it frees the devices.
#[derive(Default)]
pub struct Held {
    /// These override the action's own.
    pub environment: BTreeMap<String, String>,
    _locks: Vec<UnixDatagram>,
}

/// Some devices' names, with commas between, and their locks.
type Locked = (String, Vec<UnixDatagram>);

impl Devices {
    pub fn new(survey: &Survey) -> Self {
        Self {
            gpus: survey.has_gpus.then(|| survey.gpus.clone()),
            tpu_chips: survey.has_tpu_chips.then(|| survey.tpu_chips.clone()),
            turn: Mutex::new(()),
        }
    }

    /// The scheduler counts devices, so this waits only for a cancelled action, or another worker's.
    pub async fn take(&self, lease: &v1::Lease) -> Result<Held, Failure> {
        let (gpus, chips) =
            (self.gpus.as_deref().unwrap_or_default(), self.tpu_chips.as_deref().unwrap_or_default());
        let (gpu_count, chip_count) = (lease.gpus as usize, lease.tpu_chips as usize);
        if gpu_count > gpus.len() || chip_count > chips.len() {
            return Err(Failure::Fault("the action needs more devices than this worker has".into()));
        }
        let _turn = if gpu_count + chip_count > 0 { Some(self.turn.lock().await) } else { None };
        let failed = |error| Failure::Fault(format!("cannot lock a device: {error}"));
        let ((gpus, gpu_locks), (chips, chip_locks)) = loop {
            if let Some(gpus) = lock(gpus, gpu_count).map_err(failed)?
                && let Some(chips) = lock_block(chips, chip_count).map_err(failed)?
            {
                break (gpus, chips);
            }
            tokio::time::sleep(RETRY).await;
        };

        let mut environment = Vec::new();
        if self.gpus.is_some() {
            // Indices are then those of nvidia-smi and Slurm.
            environment
                .extend([("CUDA_VISIBLE_DEVICES", gpus.as_str()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]);
        }
        environment.extend(self.tpu_chips.is_some().then_some(("TPU_VISIBLE_CHIPS", chips.as_str())));
        let bounds = [(1, "1,1,1"), (2, "1,2,1"), (4, "2,2,1"), (8, "2,4,1")];
        if let Some((_, bounds)) = bounds.iter().find(|(count, _)| *count == chip_count) {
            environment.extend([
                ("TPU_CHIPS_PER_PROCESS_BOUNDS", *bounds),
                ("TPU_PROCESS_BOUNDS", "1,1,1"),
                ("ALLOW_MULTIPLE_LIBTPU_LOAD", "1"),
            ]);
        }
        Ok(Held {
            environment: environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            _locks: gpu_locks.into_iter().chain(chip_locks).collect(),
        })
    }
}

/// Any `count` of `devices`, or none.
fn lock(devices: &[Device], count: usize) -> io::Result<Option<Locked>> {
    let (mut names, mut locks) = (Vec::new(), Vec::new());
    for device in devices {
        if locks.len() == count {
            break;
        }
        let name = format!(
            "headroom-device-{:.32}",
            DigestFunction::Sha256.digest(device.identity.as_bytes()).to_string()
        );
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?) {
            Ok(lock) => {
                names.push(device.name.as_str());
                locks.push(lock);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
    }
    Ok((locks.len() == count).then(|| (names.join(","), locks)))
}

/// The chips of one process must be wired together, as each aligned block of them is.
fn lock_block(chips: &[Device], count: usize) -> io::Result<Option<Locked>> {
    if count == 0 {
        return Ok(Some(Locked::default()));
    }
    let first = |block: &[Device]| block.first()?.name.parse::<usize>().ok();
    let mut blocks: Vec<_> =
        chips.windows(count).filter(|block| first(block).is_some_and(|index| index % count == 0)).collect();
    // A grant that holds no such block is used as it stands.
    if blocks.is_empty() {
        blocks.extend(chips.chunks_exact(count));
    }
    blocks.into_iter().find_map(|block| lock(block, count).transpose()).transpose()
}
