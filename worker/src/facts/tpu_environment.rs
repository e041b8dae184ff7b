//! Derives the variables that tell libtpu about its host.
//!
//! Without them libtpu asks the cloud's metadata server, and waits for ever in a sandbox that has no network.

use std::collections::BTreeMap;

use headroom_proto::platform::TPU_VARIABLES;

use super::Probe;

/// Describes a host with `chips` of `generation` as a slice of its own. A value in the worker's `--env` or in
/// its own environment, as GKE sets them, takes the place of a derived one.
pub fn describe(probe: &Probe, generation: &str, chips: usize) -> BTreeMap<String, String> {
    let mut all = BTreeMap::from([("TPU_SKIP_MDS_QUERY", "true".to_owned())]);
    all.extend(derive(generation, chips).into_iter().flatten());
    let given =
        |name: &'static str| Some((name, probe.env.get(name).or(probe.process_env.get(name))?.clone()));
    all.extend(TPU_VARIABLES.into_iter().filter_map(given));
    all.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// Returns the columns and rows in which this many chips are wired together.
fn grid(chips: usize) -> Option<(usize, usize)> {
    [(1, 1), (1, 2), (2, 2), (2, 4)].into_iter().find(|(columns, rows)| columns * rows == chips)
}

/// Formats the grid of this many chips as libtpu's variables do, such as `2,2,1`.
pub fn chip_bounds(chips: usize) -> Option<String> {
    grid(chips).map(|(columns, rows)| format!("{columns},{rows},1"))
}

fn derive(generation: &str, chips: usize) -> Option<[(&'static str, String); 11]> {
    let (columns, rows) = grid(chips)?;
    // A type's number counts cores, and the topology of the larger chips has three dimensions.
    let (family, cores_per_chip, depth) = match generation {
        "v2" | "v3" => (generation, 2, ""),
        "v4" | "v5p" => (generation, 2, "x1"),
        "v5e" => ("v5litepod", 1, ""),
        "v6e" => (generation, 1, ""),
        "7x" => ("tpu7x", 2, "x1"),
        _ => return None,
    };
    let bounds = chip_bounds(chips)?;
    let ports: Vec<_> = (0..chips).map(|chip| (8431 + chip).to_string()).collect();
    Some([
        ("TPU_ACCELERATOR_TYPE", format!("{family}-{}", chips * cores_per_chip)),
        ("TPU_TOPOLOGY", format!("{columns}x{rows}{depth}")),
        ("TPU_TOPOLOGY_WRAP", "false,false,false".into()),
        ("TPU_TOPOLOGY_ALT", "false".into()),
        ("TPU_CHIPS_PER_HOST_BOUNDS", bounds.clone()),
        ("CHIPS_PER_HOST_BOUNDS", bounds),
        ("TPU_HOST_BOUNDS", "1,1,1".into()),
        ("HOST_BOUNDS", "1,1,1".into()),
        ("TPU_WORKER_ID", "0".into()),
        ("TPU_WORKER_HOSTNAMES", "localhost".into()),
        ("TPU_RUNTIME_METRICS_PORTS", ports.join(",")),
    ])
}
