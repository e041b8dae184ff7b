//! The settings of a pool whose workers are Slurm jobs.

use std::{path::PathBuf, str::FromStr, time::Duration};

use headroom_client::connect::ServerUrl;
use headroom_proto::{ByteSize, Invalid, PoolName, invalid, limits::memory_margin, quoted};
use headroom_scheduler::ProvisioningLimits;

/// The contents of one `[pools.NAME.slurm]` table.
#[derive(Debug, Clone)]
pub struct SlurmConfig {
    pub pool: PoolName,
    /// The sizes that a job can have, the smallest first. There is at least one.
    pub sizes: Vec<JobSize>,
    /// The pool has at most this many jobs, of all sizes together.
    pub max_jobs: u32,
    /// Each job's time limit, in whole minutes.
    pub time: Duration,
    /// The way in which jobs ask for memory. `None` leaves it to the server to find the way that the site accepts.
    pub memory_request: Option<MemoryRequest>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub gres: Option<String>,
    /// The lines of Bash that a job runs before it starts its worker.
    pub setup: String,
    /// The directory on the node in which a job keeps its files. The job's shell expands any variables in it.
    pub scratch: Option<String>,
    /// The worker's executable. The default is the server's own.
    pub program: Option<PathBuf>,
    /// The address that workers connect to. The default is the server's own.
    pub server: Option<ServerUrl>,
    pub log_dir: PathBuf,
    pub sbatch_args: Vec<String>,
    pub worker_args: Vec<String>,
    /// A worker exits after it has been idle for this long, and a pending job is cancelled after it has been surplus
    /// for this long.
    pub idle_timeout: Duration,
    /// An action waits at most this long for a worker.
    pub max_wait: Duration,
    /// At least this much time passes between two calls of sbatch.
    pub submit_interval: Duration,
}

/// The resources that one kind of job asks Slurm for.
#[derive(Debug, Clone)]
pub struct JobSize {
    pub name: String,
    pub memory: ByteSize,
    pub cores: u32,
    pub partition: Option<String>,
    pub max_jobs: u32,
}

/// A way in which a job asks Slurm for its memory. Many sites accept only some of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum MemoryRequest {
    /// The job passes `--mem`.
    PerNode,
    /// The job passes `--mem-per-cpu`.
    PerCpu,
    /// The job does not ask, and gets the memory that comes with its node or its cores.
    None,
}

impl FromStr for MemoryRequest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let typed = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        let found = <Self as strum::VariantArray>::VARIANTS.iter().find(|way| way.to_string() == typed);
        found.copied().ok_or_else(|| {
            invalid!(
                "{} is not a way to ask for memory; write per-node, per-cpu or none, or leave the key out",
                quoted(text)
            )
        })
    }
}

impl JobSize {
    /// Returns the memory that a worker of this size will have for actions.
    pub(super) fn capacity(&self) -> ByteSize {
        self.memory - memory_margin(self.memory)
    }
}

impl SlurmConfig {
    /// Returns what the scheduler may expect of a worker that is yet to start.
    pub fn provisioning_limits(&self) -> ProvisioningLimits {
        ProvisioningLimits {
            max_capacity: self.sizes.iter().map(JobSize::capacity).max().unwrap_or_default(),
            // Part of a job's time goes to setting up and cleaning up.
            max_duration: self.time.saturating_sub((self.time / 5).min(Duration::from_mins(5))),
            max_wait: self.max_wait,
        }
    }

    /// Returns how many GPUs `gres` gives each job, such as 2 for `gpu:a100:2`. The result is at least 1, since a job
    /// can ask for GPUs in other ways.
    pub(super) fn gpus(&self) -> u32 {
        let items = self.gres.iter().flat_map(|gres| gres.split(','));
        let gpus =
            items.filter(|item| item.trim().trim_start_matches("gres/").split(':').next() == Some("gpu"));
        let count =
            |item: &str| item.rsplit(':').next().and_then(|count| count.trim().parse().ok()).unwrap_or(1);
        gpus.map(count).fold(0, u32::saturating_add).max(1)
    }
}
