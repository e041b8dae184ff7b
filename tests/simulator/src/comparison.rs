//! This module defines the simulated farms, runs each strategy on them, and formats the table of results.

use std::{collections::HashMap, fmt::Write, time::Duration};

use anyhow::Context;
use clap::ValueEnum;
use headroom_proto::ByteSize;
use rand::SeedableRng;

use crate::{
    baseline::{Baseline, Sizing},
    headroom::Headroom,
    host::Host,
    simulation::{self, Strategy, Totals},
    synthetic,
    trace::{Random, Trace},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Source {
    /// Made up, with the size of jaxlib
    Synthetic,
    /// Real compiles of the XLA workload
    Recorded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Farm {
    One,
    Equal,
    Mixed,
    /// Small enough for the recorded compiles to run short of memory
    Small,
}

impl Source {
    pub fn farms(self) -> &'static [Farm] {
        match self {
            Self::Synthetic => &[Farm::One, Farm::Equal, Farm::Mixed],
            Self::Recorded => &[Farm::One, Farm::Equal, Farm::Mixed, Farm::Small],
        }
    }
}

impl Farm {
    fn hosts(self) -> Vec<Host> {
        let host = |gib, cores| Host { memory: ByteSize::gib(gib), cores };
        match self {
            Self::One => vec![host(32, 32)],
            Self::Equal => vec![host(16, 8); 4],
            Self::Mixed => vec![host(32, 16), host(12, 8), host(8, 4), host(4, 4)],
            Self::Small => vec![Host { memory: ByteSize::mib(2816), cores: 4 }],
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Scenario {
    pub source: Source,
    pub farm: Farm,
    pub baselines: bool,
}

/// The results of one build under each strategy. The oracle's row comes first.
#[derive(Debug, PartialEq)]
pub struct Comparison {
    seed: u64,
    rows: Vec<(&'static str, Totals)>,
}

impl Scenario {
    /// Builds the same edited sources under every strategy. The history comes from a build before the edit.
    pub fn run(self, seed: u64) -> anyhow::Result<Comparison> {
        let mut random = Random::seed_from_u64(seed);
        let earlier = match self.source {
            Source::Synthetic => synthetic::jaxlib_sized(&mut random),
            Source::Recorded => Trace::recorded(&mut random)?,
        };
        let (trace, hosts) = (earlier.edited(&mut random), self.farm.hosts());
        let mut rows = Vec::new();
        let mut add = |name, strategy: &mut dyn Strategy| {
            let totals = simulation::build(&trace, &hosts, strategy)
                .with_context(|| format!("{name}, seed {seed}"))?;
            rows.push((name, totals));
            anyhow::Ok(())
        };
        add("Oracle", &mut Headroom::oracle())?;
        add("Headroom, no history", &mut Headroom::without_history())?;
        let mut warm = Headroom::without_history();
        simulation::build(&earlier, &hosts, &mut warm)?;
        add("Headroom, history", &mut warm.restarted())?;
        if self.baselines {
            let last_peak = || Baseline::new(Sizing::LastPeak(HashMap::new()));
            add("Last peak, no history", &mut last_peak())?;
            let mut warm = last_peak();
            simulation::build(&earlier, &hosts, &mut warm)?;
            add("Last peak, history", &mut warm.restarted())?;
            let worst = trace.actions().map(|action| action.peak).max().unwrap_or_default();
            add("Worst-case slots", &mut Baseline::new(Sizing::Fixed(worst)))?;
            add("A slot for each core", &mut Baseline::new(Sizing::Fixed(ByteSize::ZERO)))?;
        }
        Ok(Comparison { seed, rows })
    }

    /// Returns a Markdown table of the means over `results`.
    pub fn table(self, results: &[Comparison]) -> String {
        let hosts: Vec<_> = self
            .farm
            .hosts()
            .iter()
            .map(|host| format!("{} with {} cores", host.memory, host.cores))
            .collect();
        let mut text = format!(
            "{:?} trace, {} seeds, on {}\n\n\
             | Strategy | Seconds | To oracle | Worst seed | CPU wasted | CPU parking | Kills | Parks | Failures |\n\
             |---|--:|--:|--:|--:|--:|--:|--:|--:|\n",
            self.source,
            results.len(),
            hosts.join(", ")
        );
        for (row, (name, _)) in results.first().into_iter().flat_map(|first| &first.rows).enumerate() {
            let mean = |figure: &dyn Fn(&Comparison) -> f64| {
                results.iter().map(figure).sum::<f64>() / results.len() as f64
            };
            let worst =
                results.iter().max_by(|a, b| a.ratio(row).total_cmp(&b.ratio(row))).filter(|_| row > 0);
            _ = writeln!(
                text,
                "| {name} | {:.0} | {:.3} | {} | {:.2}% | {:.2}% | {:.1} | {:.1} | {:.2} |",
                mean(&|result| result.rows[row].1.makespan.as_secs_f64()),
                mean(&|result| result.ratio(row)),
                worst
                    .map(|worst| format!("{:.2} (seed {})", worst.ratio(row), worst.seed))
                    .unwrap_or_default(),
                mean(&|result| result.wasted_percent(row)),
                mean(&|result| result.percent_of_cpu(row, |totals| totals.parking_cpu)),
                mean(&|result| result.rows[row].1.kills.into()),
                mean(&|result| result.rows[row].1.parks.into()),
                mean(&|result| result.rows[row].1.failures.into()),
            );
        }
        text
    }
}

impl Comparison {
    /// Returns the build time of the strategy in `row`, divided by the oracle's.
    fn ratio(&self, row: usize) -> f64 {
        self.rows[row].1.makespan.div_duration_f64(self.rows[0].1.makespan)
    }

    fn wasted_percent(&self, row: usize) -> f64 {
        self.percent_of_cpu(row, |totals| totals.wasted_cpu)
    }

    /// Returns the share of all CPU time that the strategy in `row` spent on `part`.
    fn percent_of_cpu(&self, row: usize, part: impl Fn(&Totals) -> Duration) -> f64 {
        let totals = &self.rows[row].1;
        100.0 * part(totals).div_duration_f64(totals.wasted_cpu + totals.useful_cpu + totals.parking_cpu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Action, Target};

    #[test]
    fn recorded_builds_repeat_exactly_and_never_fail_under_headroom() {
        for &farm in Source::Recorded.farms() {
            let scenario = Scenario { source: Source::Recorded, farm, baselines: true };
            let result = scenario.run(0).unwrap();
            assert_eq!(result, scenario.run(0).unwrap());
            assert!(result.rows[..3].iter().all(|(_, totals)| totals.failures == 0), "{result:?}");
        }
    }

    #[test]
    fn on_a_small_host_the_recorded_build_stays_near_the_oracle() {
        let scenario = Scenario { source: Source::Recorded, farm: Farm::Small, baselines: false };
        let results: Vec<_> = (0..10).map(|seed| scenario.run(seed).unwrap()).collect();
        let mean = |row| results.iter().map(|result| result.ratio(row)).sum::<f64>() / 10.0;
        assert!(mean(1) < 1.0 && mean(2) < 1.0, "{} {}", mean(1), mean(2));
    }

    #[test]
    fn a_synthetic_build_on_mixed_hosts_never_fails_and_wastes_little() {
        let result =
            Scenario { source: Source::Synthetic, farm: Farm::Mixed, baselines: false }.run(0).unwrap();
        assert!(result.rows.iter().all(|(_, totals)| totals.failures == 0), "{result:?}");
        assert!(result.wasted_percent(1) > 0.0 && result.wasted_percent(1) < 3.0, "{result:?}");
        assert!(result.wasted_percent(2) < 0.3, "{result:?}");
    }

    #[test]
    fn the_synthetic_trace_is_as_the_manual_says() {
        for seed in 0..3 {
            let trace = synthetic::jaxlib_sized(&mut Random::seed_from_u64(seed));
            let above = |mib| trace.actions().filter(|action| action.peak > ByteSize::mib(mib)).count();
            assert_eq!([above(0), above(2047), above(16 << 10)], [7500, 36, 0]);
            assert!(above(500) < 750 && above(15 << 10) > 0);
        }
    }

    /// The build has two compiles of one target that fit on the host only one at a time, and then a link.
    #[test]
    fn the_simulation_counts_time_parks_and_kills() {
        let mut random = Random::seed_from_u64(0);
        let mut action =
            |name| Action::new("t", name, ByteSize::gib(2), Duration::from_secs(100), &mut random);
        let siblings = Target { actions: vec![action("a"), action("b")], dependencies: Vec::new() };
        let link = Target { actions: vec![action("link")], dependencies: vec![0] };
        let trace = Trace::new(vec![siblings, link], &mut random);
        let build =
            |strategy: &mut dyn Strategy| simulation::build(&trace, &Farm::Small.hosts(), strategy).unwrap();

        let serial = Duration::from_mins(5);
        assert_eq!(
            build(&mut Headroom::oracle()),
            Totals { makespan: serial, useful_cpu: serial, ..Totals::default() }
        );
        let cold = build(&mut Headroom::without_history());
        assert_eq!((cold.useful_cpu, cold.kills, cold.parks, cold.failures), (serial, 0, 1, 0));
        // The two compiles overlap until they fill the host, and parking one takes a few seconds.
        assert!(cold.makespan < serial && (5..20).contains(&cold.parking_cpu.as_secs()), "{cold:?}");
        assert_eq!(build(&mut Baseline::new(Sizing::Fixed(ByteSize::ZERO))).failures, 1);
    }
}
