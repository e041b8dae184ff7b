//! Tries a pool's settings with `sbatch --test-only`, and finds the way of asking for memory that the site accepts.

use headroom_proto::ByteSize;
use strum::VariantArray;

use super::{
    commands,
    config::{JobSize, MemoryRequest, SlurmConfig},
    failure::Failure,
    script,
};

/// Any site grants this much for each core. So if a site refuses it, the site refuses the flag and not the amount.
const SMALL_MEMORY_PER_CORE: ByteSize = ByteSize::mib(128);

/// What the site has said of one size of job.
pub struct Trial {
    /// The way in which jobs of this size should ask for memory.
    pub request: MemoryRequest,
    /// The reason why the site refuses such a job, if it does.
    pub refusal: Option<Failure>,
}

/// Tries a job of `size` in each way that the config allows, and returns the first way that the site knows.
pub async fn try_size(config: &SlurmConfig, size: &JobSize) -> Trial {
    let test = async |size: &JobSize, request| {
        commands::test_submission(&script::arguments(config, size, request, "headroom-test")).await
    };
    let small = JobSize { memory: ByteSize(SMALL_MEMORY_PER_CORE.0 * u64::from(size.cores)), ..size.clone() };
    let ways = config.memory_request.as_ref().map_or(MemoryRequest::VARIANTS, std::slice::from_ref);
    let mut refusals = Vec::new();
    for &request in ways {
        let Err(failure) = test(size, request).await else { return Trial { request, refusal: None } };
        // A size that is merely too large must not turn into a job that asks for no memory, and gets too little.
        if !failure.is_permanent || (request != MemoryRequest::None && test(&small, request).await.is_ok()) {
            return Trial { request, refusal: Some(failure) };
        }
        refusals.push((request, failure));
    }
    // The last way asks for the least, so its refusal names the setting that is really at fault.
    let (request, refusal) = refusals.pop().unzip();
    Trial { request: request.unwrap_or(MemoryRequest::PerNode), refusal }
}
