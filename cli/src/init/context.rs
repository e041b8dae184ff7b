//! Holds the inputs from which the files are generated, and chooses the C++ toolchain.

use anyhow::{Context, Result};
use headroom_proto::{platform::Version, v1};

use super::workspace::Workspace;

/// The workspace, the pool and the version of Bazel, which together decide what is written.
pub struct BuildContext<'a> {
    pub workspace: &'a Workspace,
    pub pool: &'a v1::Pool,
    /// Actions run in this container image. The pool's facts and toolset are then the image's.
    pub image: Option<&'a str>,
    pub toolset: &'a v1::Toolset,
    pub arch: &'a str,
    pub client_arch: &'a str,
    pub bazel: &'a Version,
}

/// The source of the build's C++ toolchain.
pub enum Toolchain<'a> {
    /// The workspace keeps its own toolchain, for the reason given.
    Workspace(String),
    /// The build uses this compiler of the pool's.
    Pool(&'a v1::Compiler),
    /// The pool has no compiler.
    Missing,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ToolchainChoice {
    Pool,
    Workspace,
}

impl<'a> BuildContext<'a> {
    /// Chooses the toolchain, given the user's `--toolchain` and `--compiler`.
    pub fn toolchain(&self, choice: Option<ToolchainChoice>, kind: Option<&str>) -> Result<Toolchain<'a>> {
        let (pool, compilers) = (&self.pool.name, &self.toolset.compilers);
        let of_kind = |kind: &str| compilers.iter().find(|compiler| compiler.kind.eq_ignore_ascii_case(kind));
        if choice == Some(ToolchainChoice::Workspace) {
            return Ok(Toolchain::Workspace("--toolchain asks for that".into()));
        }
        if let Some(kind) = kind {
            return of_kind(kind).map(Toolchain::Pool).with_context(|| {
                format!("pool \"{pool}\" has no {kind}. `headroom pool show {pool}` lists its compilers")
            });
        }
        if let Some(reason) = self.workspace.own_toolchain().filter(|_| choice.is_none()) {
            return Ok(Toolchain::Workspace(reason));
        }
        let named = self.workspace.bazelrc.variable("CC").filter(|name| !name.is_empty());
        let same = named.and_then(|name| compilers.iter().find(|compiler| is_named(compiler, name)));
        Ok(match (same, named) {
            (Some(compiler), _) => Toolchain::Pool(compiler),
            (None, Some(name)) if choice.is_none() => Toolchain::Workspace(format!(
                "its bazelrc sets CC={name}, which is not the pool's. The workers need that compiler at the client's path"
            )),
            (None, _) => compilers.first().map_or(Toolchain::Missing, Toolchain::Pool),
        })
    }
}

/// Says whether a value of CC, such as `clang`, `gcc-12` or `/usr/bin/gcc`, names this compiler.
fn is_named(compiler: &v1::Compiler, name: &str) -> bool {
    let major = Version::leading(&compiler.version).map_or(0, |version| version.major());
    let program =
        name.strip_prefix("/usr/bin/").filter(|_| compiler.path.starts_with("/usr/bin/")).unwrap_or(name);
    name == compiler.path || program == compiler.kind || program == format!("{}-{major}", compiler.kind)
}
