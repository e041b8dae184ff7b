//! The directories that hold what was found, for a sandbox to show.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use headroom_proto::v1::Compiler;

use super::{cuda::Cuda, libraries::Libraries, probe::Probe};

pub fn find(probe: &Probe, compilers: &[Compiler], cuda: &Cuda, libraries: &Libraries) -> Vec<PathBuf> {
    let programs = compilers.iter().flat_map(|compiler| compiler.tools.values().chain([&compiler.path]));
    let programs = programs.map(PathBuf::from).chain(cuda.nvcc.clone());
    let programs = programs.flat_map(|program| [probe.resolve(&program), Some(program)]).flatten();
    // A compiler finds its parts relative to its `bin`.
    let prefixes = programs
        .flat_map(|program| program.ancestors().skip(1).take(2).map(PathBuf::from).collect::<Vec<_>>());
    let headers = compilers.iter().flat_map(|compiler| &compiler.include_directories).map(PathBuf::from);
    let loaded = libraries.0.values().filter_map(|library| library.path.parent().map(PathBuf::from));
    let named = ["PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH"]
        .into_iter()
        .flat_map(|name| probe.directories(name));
    let all: BTreeSet<_> =
        prefixes.chain(headers).chain(loaded).chain(named).chain(cuda.home.clone()).collect();

    // A compiler in ~/bin or ~/.local/bin must not bring the user's keys along.
    let home = probe.own_env.get("HOME").and_then(|home| probe.resolve(home));
    let is_private = |dir: &Path| home.as_ref().is_some_and(|home| home.join(".local").starts_with(dir));
    all.into_iter().filter(|dir| probe.resolve(dir).is_some_and(|real| !is_private(&real))).collect()
}
