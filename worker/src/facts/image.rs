//! Detects the facts of an image. This program runs inside the image, and reports to the worker outside.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use headroom_proto::{Invalid, invalid, platform::Facts, v1};
use prost::Message;

use super::{HostInfo, Probe, Problem};

/// The first argument that makes this program print a report and exit.
pub const FLAG: &str = "--internal-survey";
/// The argument that, after [`FLAG`], makes this program exit at once, which shows only that it can run.
pub const NO_OP_ARGUMENT: &str = "nothing";
/// The facts that come from the host, whatever the image.
const HARDWARE_FACTS: [&str; 6] =
    ["compute-capability", "cuda-driver", "gpu-model", "gpus", "tpu", "tpu-chips"];

/// Prints the facts of the root file system that this process runs in. This process's variables must be the worker's
/// `--env`.
pub fn report() -> io::Result<()> {
    if std::env::args_os().any(|argument| argument == NO_OP_ARGUMENT) {
        return Ok(());
    }
    let probe = Probe { root: "/".into(), env: super::process_environment(), process_env: BTreeMap::new() };
    let host_info = HostInfo::detect(probe, &Facts::default())
        .map_err(io::Error::other)
        .inspect_err(|error| eprintln!("{error}"))?;
    let errors = host_info.all_problems().into_iter().filter(|problem| problem.severity == "error");
    let errors = errors.map(|problem| problem.message).collect();
    let mut stdout = io::stdout();
    stdout.write_all(
        &v1::Survey { facts: host_info.facts.as_map().clone(), toolset: Some(host_info.toolset), errors }
            .encode_to_vec(),
    )?;
    stdout.flush()
}

impl HostInfo {
    /// Replaces what was found of the host's software with what [`report`] found in the image `name`.
    pub fn apply_image_report(&mut self, name: &str, report: &[u8]) -> Result<(), Invalid> {
        let v1::Survey { facts, toolset, errors } =
            v1::Survey::decode(report).map_err(|error| invalid!("cannot look into the image: {error}"))?;
        let is_hardware = |(name, _): &(String, String)| HARDWARE_FACTS.contains(&name.as_str());
        let own = self.facts.as_map().clone().into_iter().filter(is_hardware);
        let all = facts
            .into_iter()
            .filter(|fact| !is_hardware(fact))
            .chain(own)
            .chain([("image".into(), name.into())]);
        self.facts = Facts::parse(all)?.overridden_by(&self.operator_facts)?;
        self.toolset =
            v1::Toolset { processor: self.toolset.processor.clone(), ..toolset.unwrap_or_default() };
        self.image_problems =
            Some(errors.into_iter().map(|error| Problem::error(format!("in the image, {error}"))).collect());
        Ok(())
    }
}
