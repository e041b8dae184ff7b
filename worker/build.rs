//! Compiles the sandbox's launcher, which the worker embeds in its own executable.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["launcher/main.rs", "src/run/spawn.rs"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        "launcher/main.rs",
        "--crate-name=launcher",
        "--edition=2024",
        "--target",
        &env::var("TARGET")?,
    ]);
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS")?.split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join("launcher"));
    if rustc.status()?.success() { Ok(()) } else { Err("rustc failed on launcher/main.rs".into()) }
}
