//! This module describes a build: its actions, what they depend on, and how their memory grows.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use headroom_proto::{
    ByteSize, Instance, PoolName,
    command::{Command, Output, OutputKind},
    reapi::{RequestMetadata, command::OutputDirectoryFormat},
};
use headroom_scheduler::estimator::Signature;
use rand::{RngExt, seq::SliceRandom};

pub type Random = rand::rngs::Xoshiro256PlusPlus;

/// The highest peak of any action, so that each action fits on some host of every farm.
pub const MAX_PEAK: ByteSize = ByteSize::gib(16);

/// The way in which an action's memory grows to its peak.
#[derive(Debug, Clone, Copy)]
enum MemoryGrowth {
    /// The action reaches its peak after a quarter of its time.
    Early,
    Linear,
    /// The memory grows with the cube of the time: halfway through, the action has an eighth of its peak.
    Late,
}

#[derive(Debug, Clone)]
pub struct Action {
    pub signature: Signature,
    pub peak: ByteSize,
    pub duration: Duration,
    growth: MemoryGrowth,
}

/// A set of actions that become ready together.
#[derive(Debug, Clone)]
pub struct Target {
    pub actions: Vec<Action>,
    /// The targets that must be finished first, by index.
    pub dependencies: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct Trace {
    pub targets: Vec<Target>,
    /// The position of each target. Of the targets that are ready, the client submits the lowest position first.
    pub order: Vec<usize>,
}

impl Action {
    /// Creates a compile, from a client that sends no RequestMetadata.
    pub fn new(target: &str, name: &str, peak: ByteSize, duration: Duration, random: &mut Random) -> Self {
        let object = format!("bazel-out/k8-opt/bin/_objs/{target}/{name}.o");
        let command = Command {
            arguments: ["gcc", "-c", &format!("{name}.cc"), "-o", &object].map(String::from).into(),
            environment: BTreeMap::new(),
            working_directory: String::new(),
            outputs: vec![Output { declared: object.clone(), path: object, kind: OutputKind::Any }],
            directory_format: OutputDirectoryFormat::TreeOnly,
            platform: None,
        };
        let signature = Signature::new(
            Instance::default(),
            PoolName::default(),
            &command,
            &[],
            &RequestMetadata::default(),
        );
        let growth =
            [MemoryGrowth::Early, MemoryGrowth::Linear, MemoryGrowth::Late][random.random_range(0..3)];
        Self { signature, peak: peak.min(MAX_PEAK), duration, growth }
    }

    pub fn usage_at(&self, age: Duration) -> ByteSize {
        let progress = age.div_duration_f64(self.duration).min(1.0);
        let share = match self.growth {
            MemoryGrowth::Early => (4.0 * progress).min(1.0),
            MemoryGrowth::Linear => progress,
            MemoryGrowth::Late => progress.powi(3),
        };
        scaled(self.peak, share)
    }
}

impl Trace {
    pub fn new(targets: Vec<Target>, random: &mut Random) -> Self {
        let mut order: Vec<_> = (0..targets.len()).collect();
        order.shuffle(random);
        Self { targets, order }
    }

    /// Returns the compiles of the XLA workload, as `make record-trace` measured them. The seed decides only how their
    /// memory grows, and their order.
    pub fn recorded(random: &mut Random) -> anyhow::Result<Self> {
        let mut targets = BTreeMap::<_, Vec<_>>::new();
        for row in include_str!("../xla.tsv").lines().skip(1) {
            let [source, peak, millis] = row.split('\t').collect::<Vec<_>>()[..] else {
                anyhow::bail!("xla.tsv has a row without three fields: {row}");
            };
            let (peak, millis) = peak.parse().ok().zip(millis.parse().ok()).context(row)?;
            // The workload gives each file a target. XLA keeps the typed visitors in one.
            let target = if source.starts_with("visitors/") { "visitors" } else { source };
            let action = Action::new(target, source, ByteSize(peak), Duration::from_millis(millis), random);
            targets.entry(target).or_default().push(action);
        }
        let targets = targets.into_values().map(|actions| Target { actions, dependencies: Vec::new() });
        Ok(Self::new(targets.collect(), random))
    }

    /// Returns the same build after an edit to every source: peaks move by up to 3%, times by up to 10%, and
    /// the client takes the targets in another order.
    pub fn edited(&self, random: &mut Random) -> Self {
        let mut targets = self.targets.clone();
        for action in targets.iter_mut().flat_map(|target| &mut target.actions) {
            action.peak = scaled(action.peak, random.random_range(0.97..1.03)).min(MAX_PEAK);
            action.duration = action.duration.mul_f64(random.random_range(0.9..1.1));
        }
        Self::new(targets, random)
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.targets.iter().flat_map(|target| &target.actions)
    }
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn scaled(size: ByteSize, factor: f64) -> ByteSize {
    ByteSize((size.0 as f64 * factor) as u64)
}
