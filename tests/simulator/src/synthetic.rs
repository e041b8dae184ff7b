//! This module makes up a build with the size and shape of jaxlib's. None of its figures was measured.
//!
//! Tools are compiled and linked, they generate code, most libraries need some of that code, and one
//! link needs everything.

use std::{ops::Range, time::Duration};

use headroom_proto::ByteSize;
use rand::RngExt;
use rand_distr::StandardNormal;

use crate::trace::{Action, MAX_PEAK, Random, Target, Trace, scaled};

const ACTIONS: usize = 7500;
const TOOLS: usize = 4;
const ACTIONS_PER_TOOL: usize = 120;
const GENERATORS: usize = 600;
/// The targets whose actions all need much memory: the number of actions, and the range of their typical peak in GiB.
const HEAVY_TARGETS: [(usize, Range<f64>); 4] =
    [(12, 2.5..4.0), (4, 3.0..12.0), (4, 3.0..12.0), (4, 3.0..12.0)];
/// The number of actions that need much memory, in targets whose other actions need little.
const ISOLATED_HEAVY_ACTIONS: usize = 12;
const MIN_HEAVY_PEAK: ByteSize = ByteSize::gib(2);
const MEDIAN_PEAK: ByteSize = ByteSize::mib(200);
/// The compile time for each MiB of peak. The value is about half the pace of the recorded trace.
const SECONDS_PER_MIB: f64 = 1.0 / 15.0;

struct Builder<'a> {
    random: &'a mut Random,
    targets: Vec<Target>,
    actions: usize,
}

pub fn jaxlib_sized(random: &mut Random) -> Trace {
    let mut build = Builder { random, targets: Vec::new(), actions: 0 };
    let mut tools = Vec::new();
    for _ in 0..TOOLS {
        let libraries = build.libraries(ACTIONS_PER_TOOL, &[]);
        tools.push(build.add(&[ByteSize::mib(400)], libraries));
    }
    let generated: Vec<_> =
        (0..GENERATORS).map(|index| build.add(&[ByteSize::mib(30)], vec![tools[index % TOOLS]])).collect();

    for (count, typical) in HEAVY_TARGETS {
        let typical = scaled(ByteSize::gib(1), build.log_uniform(typical));
        let peaks: Vec<_> =
            (0..count).map(|_| scaled(typical, build.random.random_range(0.8..1.25))).collect();
        let dependencies = build.random_dependencies(&generated);
        build.add(&peaks, dependencies);
    }
    for index in 0..ISOLATED_HEAVY_ACTIONS {
        let mut peaks = build.light_peaks(4);
        // Every build has one action that nearly fills a 16 GiB host.
        let range = if index == 0 { 7.5..8.0 } else { 1.0..8.0 };
        let position = build.random.random_range(0..=peaks.len());
        peaks.insert(position, scaled(MIN_HEAVY_PEAK, build.log_uniform(range)).min(MAX_PEAK));
        let dependencies = build.random_dependencies(&generated);
        build.add(&peaks, dependencies);
    }
    build.libraries(ACTIONS - 1 - build.actions, &generated);
    build.add(&[ByteSize::mib(1500)], (0..build.targets.len()).collect());
    Trace::new(build.targets, build.random)
}

impl Builder<'_> {
    /// Adds a target, and returns its index.
    fn add(&mut self, peaks: &[ByteSize], dependencies: Vec<usize>) -> usize {
        let index = self.targets.len();
        let mut actions = Vec::new();
        for (action_index, &peak) in peaks.iter().enumerate() {
            let duration =
                Duration::from_secs_f64((peak.0 >> 20) as f64 * SECONDS_PER_MIB * self.log_normal(0.3));
            actions.push(Action::new(
                &format!("t{index}"),
                &format!("t{index}_{action_index}"),
                peak,
                duration,
                self.random,
            ));
        }
        self.actions += actions.len();
        self.targets.push(Target { actions, dependencies });
        index
    }

    /// Adds light targets with `count` actions between them. Most are small, and a few are large.
    fn libraries(&mut self, mut count: usize, generated: &[usize]) -> Vec<usize> {
        let mut added = Vec::new();
        while count > 0 {
            let max = if self.random.random_ratio(1, 10) { 60 } else { 4 };
            let size = self.random.random_range(1..=max).min(count);
            let (peaks, dependencies) = (self.light_peaks(size), self.random_dependencies(generated));
            added.push(self.add(&peaks, dependencies));
            count -= size;
        }
        added
    }

    /// Returns the peaks of one light target, which are more alike than the peaks of different targets.
    fn light_peaks(&mut self, count: usize) -> Vec<ByteSize> {
        let typical = scaled(MEDIAN_PEAK, self.log_normal(0.5));
        (0..count).map(|_| scaled(typical, self.log_normal(0.35)).min(MIN_HEAVY_PEAK.percent(90))).collect()
    }

    fn random_dependencies(&mut self, targets: &[usize]) -> Vec<usize> {
        let count = self.random.random_range(0..=3).min(targets.len());
        (0..count).map(|_| targets[self.random.random_range(0..targets.len())]).collect()
    }

    fn log_normal(&mut self, sigma: f64) -> f64 {
        (sigma * self.random.sample::<f64, _>(StandardNormal)).exp()
    }

    fn log_uniform(&mut self, range: Range<f64>) -> f64 {
        self.random.random_range(range.start.ln()..range.end.ln()).exp()
    }
}
