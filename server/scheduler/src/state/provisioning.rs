//! This module holds what the scheduler knows about the workers that Slurm starts for a pool.

use std::{collections::VecDeque, sync::Arc};

use headroom_proto::{
    platform::{Constraints, Facts},
    v1,
};

use crate::{events::ProvisioningOffer, spec::WorkerSpec};

const MAX_FACT_SETS: usize = 16;

#[derive(Default)]
pub struct ProvisioningState {
    /// The autoscaler's latest report.
    pub offer: Option<ProvisioningOffer>,
    /// The distinct facts of the latest workers that Slurm started. The pool's other workers are left out, because no
    /// Slurm job would bring another like them.
    fact_sets: VecDeque<Arc<Facts>>,
}

impl ProvisioningState {
    pub fn record_worker(&mut self, worker: &WorkerSpec) {
        if !worker.slurm_job.is_empty() && !self.fact_sets.contains(&worker.platform.facts) {
            self.fact_sets.truncate(MAX_FACT_SETS - 1);
            self.fact_sets.push_front(worker.platform.facts.clone());
        }
    }

    /// Returns whether a new worker may meet `constraints`. Any constraints may be met until the first worker is seen.
    pub fn may_meet(&self, constraints: &Constraints) -> bool {
        self.fact_sets.is_empty() || self.fact_sets.iter().any(|facts| constraints.met_by(facts))
    }

    pub fn slurm_status(&self) -> Option<&v1::SlurmStatus> {
        self.offer.as_ref().map(|offer| &offer.status)
    }
}
