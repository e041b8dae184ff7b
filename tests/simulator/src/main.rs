//! The simulator runs builds under Headroom and under simpler strategies, and prints how they compare.
//! The same seeds always give the same figures.

mod baseline;
mod client;
mod comparison;
mod headroom;
mod host;
mod simulation;
mod synthetic;
mod trace;

use std::{num::NonZeroU64, thread};

use anyhow::anyhow;
use clap::{Parser, ValueEnum};

use comparison::{Farm, Scenario, Source};

#[derive(Parser)]
#[command(about)]
struct Args {
    /// How many builds each figure is the mean of
    #[arg(long, default_value = "100")]
    seeds: NonZeroU64,
    /// Tune on other seeds than those that the manual reports
    #[arg(long, default_value_t = 0)]
    first_seed: u32,
    /// Only this trace
    #[arg(long, ignore_case = true)]
    trace: Option<Source>,
    /// Only this farm
    #[arg(long, ignore_case = true)]
    farm: Option<Farm>,
    /// Compare with the oracle alone
    #[arg(long)]
    no_baselines: bool,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let seeds: Vec<_> = (0..args.seeds.get()).map(|seed| seed + u64::from(args.first_seed)).collect();
    anyhow::ensure!(
        (args.trace, args.farm) != (Some(Source::Synthetic), Some(Farm::Small)),
        "the synthetic trace does not fit the small farm"
    );
    let seeds_per_thread = seeds.len().div_ceil(thread::available_parallelism()?.get());
    for &source in
        Source::value_variants().iter().filter(|&&source| args.trace.is_none_or(|only| only == source))
    {
        for &farm in source.farms().iter().filter(|&&farm| args.farm.is_none_or(|only| only == farm)) {
            let scenario = Scenario { source, farm, baselines: !args.no_baselines };
            let run = |seeds: &[u64]| seeds.iter().map(|&seed| scenario.run(seed)).collect::<Vec<_>>();
            let results = thread::scope(|scope| {
                let threads: Vec<_> =
                    seeds.chunks(seeds_per_thread).map(|seeds| scope.spawn(|| run(seeds))).collect();
                threads.into_iter().map(thread::ScopedJoinHandle::join).collect::<Result<Vec<_>, _>>()
            });
            let results = results.map_err(|_| anyhow!("a simulation panicked"))?;
            println!("{}", scenario.table(&results.into_iter().flatten().collect::<Result<Vec<_>, _>>()?));
        }
    }
    Ok(())
}
