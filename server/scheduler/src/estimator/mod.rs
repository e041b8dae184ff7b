//! The estimator predicts an action's memory, duration and cores from the records of earlier runs.
//!
//! [`Estimator::estimate`] turns records into an estimate, and [`learn`] adds a run to the records. The caller loads
//! and stores the records under the keys of [`Tiers::of`]. Nothing here does I/O, so the simulator uses the same code.

mod builtin;
mod dependencies;
mod record;
mod signature;

use std::time::Duration;

use globset::GlobMatcher;
use headroom_proto::{ByteSize, wire};

pub use dependencies::{DependencyGraph, FileId};
pub use record::{Key, Record, Tiers, Variant, key_prefix, output_key};
pub use signature::{Signature, is_compile, portable_path, primary_output, printable};

use crate::{messages::estimate_basis, reasons::EstimateBasis, spec::Estimate};

/// The share of a finished run's peak that the next run is given. The margins are thin, because overestimates idle more
/// cores than evictions waste.
const MEASURED_PERCENT: u64 = 102;
/// The share of an unfinished run's peak that the next run is given.
const UNFINISHED_PERCENT: u64 = 110;
/// The share of its peak that a long action reserves at first, if it can be parked. Few actions hold their peak for
/// long, so several that do not fit together at their peaks can still do most of their work side by side.
const OVERLAP_PERCENT: u64 = 50;
/// The shortest duration for which that gains more than parking costs.
const MIN_DURATION_TO_OVERLAP: Duration = Duration::from_mins(1);
/// The smallest estimate. A brief action can end between two samples, and so seem to use no memory.
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
/// The number of sets of flags that an output's record keeps.
const MAX_VARIANTS: usize = 6;
/// The number of peaks that the record of a target or a tool keeps.
const MAX_PEAKS: usize = 64;
/// The number of peaks that a tool's record needs to be used. A tool's first few actions say too little about the rest.
const MIN_TOOL_PEAKS: usize = 5;

/// The measurements of one run.
#[derive(Debug, Clone, Copy)]
pub enum Observation {
    /// The run finished successfully.
    Succeeded {
        /// The most memory that the run used.
        peak: ByteSize,
        /// The time from the start of the run to its end.
        wall: Duration,
        /// The CPU time of all the run's processes.
        cpu: Duration,
    },
    /// The run failed at this peak, so a whole run takes at least as much.
    Reached(ByteSize),
    /// The run was killed for memory at this peak. Later runs of the action do not count on being parked.
    Evicted(ByteSize),
}

/// The estimator, with the operator's settings for actions that have no history.
#[derive(Debug, Clone)]
pub struct Estimator {
    /// The operator's guesses. The first rule whose glob matches an action's label or its primary output applies.
    pub rules: Vec<(GlobMatcher, ByteSize)>,
    /// The guess for an action to which no rule and no record applies.
    pub default: ByteSize,
    /// This says whether the peak in another instance may serve as a guess. Such a guess reveals that someone there has
    /// built that output.
    pub crosses_instances: bool,
    /// This says whether the figures that Headroom ships for XLA's files serve as guesses.
    pub uses_builtin_guesses: bool,
}

impl Default for Estimator {
    fn default() -> Self {
        Self {
            rules: Vec::new(),
            default: ByteSize::mib(256),
            crosses_instances: true,
            uses_builtin_guesses: true,
        }
    }
}

impl Estimator {
    /// Returns the estimate for `action`, and a phrase that tells a user where its memory comes from.
    pub fn estimate(&self, action: &Signature, records: &Tiers<Record>) -> (Estimate, &'static str) {
        let (mut estimate, mut basis) = self.estimate_from_best_source(action, records);
        let variants = &records.output.variants;
        let unfinished = variants.iter().find(|variant| variant.flags == action.flags).or(variants.first());
        let unfinished_peak = ByteSize(unfinished.map_or(0, |variant| variant.unfinished_peak));
        let lower_bounds = [
            (unfinished_peak.percent(UNFINISHED_PERCENT), EstimateBasis::UnfinishedRun),
            (MIN_MEMORY, EstimateBasis::Minimum),
        ];
        for (min, min_basis) in lower_bounds {
            estimate.bold_memory = estimate.bold_memory.max(min);
            if min > estimate.memory {
                (estimate.memory, basis) = (min, min_basis);
            }
        }
        if records.output.was_evicted {
            estimate.bold_memory = estimate.memory;
        }
        estimate.downstream = Duration::from_millis(records.output.downstream_ms);
        (estimate, estimate_basis(basis))
    }

    /// Returns the estimate from the most specific source that knows something about `action`.
    fn estimate_from_best_source(
        &self,
        action: &Signature,
        records: &Tiers<Record>,
    ) -> (Estimate, EstimateBasis) {
        let guess = Estimate::guess;
        let from_run = |variant: &Variant, measured| {
            let (peak, duration) = (ByteSize(variant.peak), Duration::from_millis(variant.duration_ms));
            Estimate { cpus: variant.cpus, measured, ..timed_estimate(peak, duration) }
        };
        // The default counts as one more peak, so that a single heavy action does not decide the median.
        let from_peaks = |memory: ByteSize, peaks: &[u64]| Estimate {
            bold_memory: lower_median(peaks.iter().copied().map(ByteSize).chain([self.default])).min(memory),
            ..guess(memory)
        };
        let applies = |glob: &GlobMatcher| glob.is_match(&*action.label) || glob.is_match(&action.output);
        if let Some(variant) = closest_success(&records.output, action.flags) {
            if variant.flags == action.flags {
                (from_run(variant, true), EstimateBasis::LastPeak)
            } else {
                (from_run(variant, false), EstimateBasis::LastPeakWithOtherFlags)
            }
        } else if let Some((_, memory)) = self.rules.iter().find(|(glob, _)| applies(glob)) {
            (guess(*memory), EstimateBasis::ConfigRule)
        } else if let Some(variant) = closest_success(&records.source, action.flags) {
            (from_run(variant, false), EstimateBasis::SameSource)
        } else if self.crosses_instances
            && let Some(variant) = closest_success(&records.shared_output, action.flags)
        {
            (from_run(variant, false), EstimateBasis::OtherInstance)
        } else if self.uses_builtin_guesses
            && let Some((peak, duration)) = builtin::guess_for(&action.label)
        {
            (timed_estimate(peak, duration), EstimateBasis::Builtin)
        } else if let Some(memory) = percentile_90(&records.target.peaks, 1) {
            (from_peaks(memory, &records.target.peaks), EstimateBasis::TargetPercentile)
        } else if let Some(memory) = percentile_90(&records.tool.peaks, MIN_TOOL_PEAKS) {
            (from_peaks(memory, &records.tool.peaks), EstimateBasis::ToolPercentile)
        } else {
            (guess(self.default), EstimateBasis::Default)
        }
    }
}

/// Adds `observation` to the records of `action`. The records that change are dated `now`, in seconds since 1970.
pub fn learn(action: &Signature, records: &mut Tiers<Record>, observation: Observation, now: u64) {
    let earlier = records.output.variants.iter().find(|variant| variant.flags == action.flags).copied();
    records.output.was_evicted |= matches!(observation, Observation::Evicted(peak) if peak > ByteSize::ZERO);
    let variant = match observation {
        Observation::Reached(peak) | Observation::Evicted(peak) => {
            let earlier = earlier.unwrap_or(Variant { flags: action.flags, ..Variant::default() });
            if peak.0 <= earlier.peak.max(earlier.unfinished_peak) {
                return;
            }
            Variant { unfinished_peak: peak.0, ..earlier }
        }
        Observation::Succeeded { peak, wall, cpu } => {
            // The records of a target and a tool are read only for new outputs, so only a new output adds to them. An
            // output that is rebuilt all day thus counts once.
            if closest_success(&records.output, action.flags).is_none() {
                let target = (!action.target.is_empty()).then_some(&mut records.target);
                for record in target.into_iter().chain([&mut records.tool]) {
                    record.peaks.insert(0, peak.0);
                    record.peaks.truncate(MAX_PEAKS);
                    record.updated = now;
                    record.pool = action.pool.to_string();
                }
            }
            let variant = Variant {
                flags: action.flags,
                peak: peak.0,
                duration_ms: wire::millis(wall),
                cpus: busy_cores(cpu, wall),
                unfinished_peak: 0,
            };
            record_variant(&mut records.shared_output, variant, now);
            if !action.source.is_empty() {
                record_variant(&mut records.source, variant, now);
                records.source.pool = action.pool.to_string();
            }
            variant
        }
    };
    record_variant(&mut records.output, variant, now);
    records.output.pool = action.pool.to_string();
    records.output.output.clone_from(&action.output);
    records.output.label = action.label.to_string();
}

/// Makes `variant` the latest of `record`, in place of any variant with the same flags, and dates the record `now`.
pub fn record_variant(record: &mut Record, variant: Variant, now: u64) {
    record.variants.retain(|other| other.flags != variant.flags);
    record.variants.insert(0, variant);
    record.variants.truncate(MAX_VARIANTS);
    record.updated = now;
}

/// Returns the estimate for an action that has been seen to reach `peak` and to take `duration`.
fn timed_estimate(peak: ByteSize, duration: Duration) -> Estimate {
    let memory = peak.percent(MEASURED_PERCENT);
    let bold_memory =
        if duration >= MIN_DURATION_TO_OVERLAP { peak.percent(OVERLAP_PERCENT) } else { memory };
    Estimate { bold_memory, duration: Some(duration), ..Estimate::guess(memory) }
}

/// Returns the successful run with `flags`, or else the latest successful run.
fn closest_success(record: &Record, flags: u64) -> Option<&Variant> {
    let succeeded = || record.variants.iter().filter(|variant| variant.has_succeeded());
    succeeded().find(|variant| variant.flags == flags).or_else(|| succeeded().next())
}

/// Returns the 90th percentile of `peaks`, or `None` if there are fewer than `min_count` of them.
fn percentile_90(peaks: &[u64], min_count: usize) -> Option<ByteSize> {
    let mut sorted = peaks.to_vec();
    sorted.sort_unstable();
    sorted.get(peaks.len() * 9 / 10).filter(|_| peaks.len() >= min_count).copied().map(ByteSize)
}

/// Returns the middle one of `sizes`, or the lower of the two in the middle.
pub(crate) fn lower_median(sizes: impl Iterator<Item = ByteSize>) -> ByteSize {
    let mut sorted: Vec<_> = sizes.collect();
    sorted.sort_unstable();
    sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// Returns the number of cores that a run kept busy, to the nearest one. A brief run counts as one core.
fn busy_cores(cpu: Duration, wall: Duration) -> u32 {
    let wall = wall.max(Duration::from_secs(1)).as_millis();
    u32::try_from((cpu.as_millis() + wall / 2) / wall).unwrap_or(u32::MAX).max(1)
}
