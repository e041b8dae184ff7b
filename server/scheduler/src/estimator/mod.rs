//! From records to an estimate, and from a run back to records. Nothing here does I/O, so the
//! simulator uses it too.

mod record;
mod signature;

use std::time::Duration;

use globset::GlobMatcher;
use headroom_proto::{ByteSize, wire};

pub use record::{Key, Record, Tiers, Variant, output_key, scope};
pub use signature::{Signature, portable, primary_output, printable};

use crate::Estimate;

/// Overestimates idle more cores than evictions waste, so the margins are thin.
const MEASURED_PERCENT: u64 = 102;
const UNFINISHED_PERCENT: u64 = 110;
/// A brief action can end between two samples.
const LEAST: ByteSize = ByteSize::mib(16);
const VARIANTS: usize = 6;
const PEAKS: usize = 64;
/// A tool's first few actions say too little about the rest.
const MIN_TOOL_PEAKS: usize = 5;

/// What a run showed.
#[derive(Debug, Clone, Copy)]
pub enum Observation {
    Succeeded {
        peak: ByteSize,
        wall: Duration,
        cpu: Duration,
    },
    /// It was stopped, or failed, so a whole run takes at least this.
    Reached(ByteSize),
}

/// What the operator says about actions that have no history.
#[derive(Debug, Clone)]
pub struct Estimator {
    /// The first glob that matches an action's name or its primary output applies.
    pub rules: Vec<(GlobMatcher, ByteSize)>,
    pub default: ByteSize,
    /// Another instance's peak may serve as a guess, which shows that someone there has built that output.
    pub crosses_instances: bool,
}

impl Default for Estimator {
    fn default() -> Self {
        Self { rules: Vec::new(), default: ByteSize::mib(256), crosses_instances: true }
    }
}

impl Estimator {
    /// The text says where the memory's figure comes from.
    pub fn estimate(&self, action: &Signature, known: &Tiers<Record>) -> (Estimate, &'static str) {
        let guess = |memory| Estimate { memory, duration: None, cpus: 1, measured: false };
        let from = |variant: &Variant, measured| Estimate {
            memory: ByteSize(variant.peak).percent(MEASURED_PERCENT),
            duration: Some(Duration::from_millis(variant.duration_ms)),
            cpus: variant.cpus,
            measured,
        };
        let own = closest(&known.output, action.flags);
        let rule = || {
            self.rules.iter().find(|(glob, _)| glob.is_match(&*action.label) || glob.is_match(&action.output))
        };
        let own = own.map(|variant| {
            if variant.flags == action.flags {
                (from(variant, true), "its last peak, plus 2%")
            } else {
                (from(variant, false), "its last peak with other flags, plus 2%")
            }
        });
        let shared = closest(&known.shared_output, action.flags).filter(|_| self.crosses_instances);
        let (mut estimate, mut basis) = own
            .or_else(|| Some((guess(rule()?.1), "a rule in the server's config")))
            .or_else(|| Some((from(shared?, false), "the same output's peak in another instance, plus 2%")))
            .or_else(|| {
                Some((
                    guess(ninetieth(&known.target.peaks, 1)?),
                    "the 90th percentile of its target's actions",
                ))
            })
            .or_else(|| {
                Some((
                    guess(ninetieth(&known.tool.peaks, MIN_TOOL_PEAKS)?),
                    "the 90th percentile of its tool's actions",
                ))
            })
            .unwrap_or((guess(self.default), "the default, since nothing like it has run"));

        let variants = &known.output.variants;
        let unfinished = variants.iter().find(|variant| variant.flags == action.flags).or(variants.first());
        let at_least = ByteSize(unfinished.map_or(0, |variant| variant.at_least));
        let floors = [
            (at_least.percent(UNFINISHED_PERCENT), "what an unfinished run reached, plus 10%"),
            (LEAST, "the least that any action is given"),
        ];
        for floor in floors {
            if floor.0 > estimate.memory {
                (estimate.memory, basis) = floor;
            }
        }
        (estimate, basis)
    }
}

/// Adds `seen` to the records of `action`. Those that change are dated `now`.
pub fn learn(action: &Signature, known: &mut Tiers<Record>, seen: Observation, now: u64) {
    let earlier = known.output.variants.iter().find(|variant| variant.flags == action.flags).copied();
    let variant = match seen {
        Observation::Reached(peak) => {
            let earlier = earlier.unwrap_or(Variant { flags: action.flags, ..Variant::default() });
            if peak.0 <= earlier.peak.max(earlier.at_least) {
                return;
            }
            Variant { at_least: peak.0, ..earlier }
        }
        Observation::Succeeded { peak, wall, cpu } => {
            // These tiers are asked about new outputs only, so an output that is rebuilt all day counts once.
            if closest(&known.output, action.flags).is_none() {
                let target = (!action.target.is_empty()).then_some(&mut known.target);
                for record in target.into_iter().chain([&mut known.tool]) {
                    record.peaks.insert(0, peak.0);
                    record.peaks.truncate(PEAKS);
                    record.updated = now;
                    record.pool = action.pool.to_string();
                }
            }
            let variant = Variant {
                flags: action.flags,
                peak: peak.0,
                duration_ms: wire::millis(wall),
                cpus: cores(cpu, wall),
                at_least: 0,
            };
            put_first(&mut known.shared_output, variant, now);
            variant
        }
    };
    put_first(&mut known.output, variant, now);
    known.output.pool = action.pool.to_string();
    known.output.output.clone_from(&action.output);
    known.output.label = action.label.to_string();
}

pub fn put_first(record: &mut Record, variant: Variant, now: u64) {
    record.variants.retain(|other| other.flags != variant.flags);
    record.variants.insert(0, variant);
    record.variants.truncate(VARIANTS);
    record.updated = now;
}

/// The successful run with these flags, or else the latest.
fn closest(record: &Record, flags: u64) -> Option<&Variant> {
    let succeeded = || record.variants.iter().filter(|variant| variant.has_succeeded());
    succeeded().find(|variant| variant.flags == flags).or_else(|| succeeded().next())
}

fn ninetieth(peaks: &[u64], fewest: usize) -> Option<ByteSize> {
    let mut sorted = peaks.to_vec();
    sorted.sort_unstable();
    sorted.get(peaks.len() * 9 / 10).filter(|_| peaks.len() >= fewest).copied().map(ByteSize)
}

/// The cores that a run kept busy, to the nearest one. A brief run counts as one.
fn cores(cpu: Duration, wall: Duration) -> u32 {
    let wall = wall.max(Duration::from_secs(1)).as_millis();
    u32::try_from((cpu.as_millis() + wall / 2) / wall).unwrap_or(u32::MAX).max(1)
}
