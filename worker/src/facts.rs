//! What a worker finds out about its machine.

use rustix::system::uname;

pub fn detect() -> Vec<(String, String)> {
    vec![
        ("os".into(), std::env::consts::OS.into()),
        ("arch".into(), uname().machine().to_string_lossy().into()),
    ]
}

pub fn host_name() -> String {
    Some(uname().nodename().to_string_lossy().into_owned())
        .filter(|name| !name.is_empty())
        .unwrap_or("worker".into())
}

/// The cores that affinity, the cgroup and Slurm allow.
pub fn cores() -> u32 {
    let allowed =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().try_into().unwrap_or(u32::MAX));
    let allocated = std::env::var("SLURM_CPUS_ON_NODE").ok().and_then(|cores| cores.trim().parse().ok());
    allowed.min(allocated.unwrap_or(u32::MAX)).clamp(1, headroom_proto::limits::SLOTS)
}
