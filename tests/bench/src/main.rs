//! The benchmarks. `speed` drives any REAPI server, and the others test Headroom at scale. Every reply is checked.

mod actions;
mod blobs;
mod crowd;
mod endpoint;
mod host;
mod placement;
mod speed;
mod transfers;

use clap::Parser;

// The client shares its cores with the server, so it should cost as little as it can.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Time the same work on each server in turn, and print the medians
    Speed(speed::Speed),
    /// Fill a server with blobs, and time its start and its look-ups
    Blobs(blobs::Blobs),
    /// Time the scheduler's core, with simulated workers
    Placement(placement::Placement),
    /// Keep many workers' connections busy, and check that none is lost
    Crowd(crowd::Crowd),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Speed(command) => command.run().await,
        Command::Blobs(command) => command.run().await,
        Command::Placement(command) => command.run(),
        Command::Crowd(command) => command.run().await,
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let at = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    f64::midpoint(at(values.len() / 2), at(values.len().saturating_sub(1) / 2))
}
