//! Decides what `headroom init` writes into a workspace.

use std::fmt::Write;

use anyhow::{Context, Result};
use headroom_proto::{platform::Version, v1};

use super::{
    DIRECTORY, OWN_BAZELRC, accelerators, bazelrc,
    files::Changes,
    flags, jax,
    toolchain::{self, PoolToolchain},
    workspace::Workspace,
};

/// The clang that `rules_ml_toolchain` downloads is linked against this glibc.
const HERMETIC_GLIBC: [u32; 2] = [2, 27];

/// All that decides what is written.
pub struct Setting<'a> {
    pub workspace: &'a Workspace,
    pub pool: &'a v1::Pool,
    pub toolset: &'a v1::Toolset,
    pub arch: &'a str,
    pub client_arch: &'a str,
    pub bazel: &'a Version,
}

/// Where the build's C++ toolchain comes from.
pub enum Toolchain<'a> {
    /// The workspace keeps its own, for the reason given.
    Workspace(String),
    Pool(&'a v1::Compiler),
    /// The pool has no compiler.
    Missing,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ToolchainChoice {
    Pool,
    Workspace,
}

impl<'a> Setting<'a> {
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
        let kind = named.map(|name| if name.contains("clang") { "clang" } else { "gcc" });
        Ok(match (kind.and_then(of_kind), named) {
            (Some(compiler), _) => Toolchain::Pool(compiler),
            (None, Some(name)) if choice.is_none() => {
                Toolchain::Workspace(format!("its bazelrc sets CC={name}, and the pool has no such compiler"))
            }
            (None, _) => compilers.first().map_or(Toolchain::Missing, Toolchain::Pool),
        })
    }

    /// Adds the workspace's files to `changes`, and returns warnings. `flags` reach the server. This blocks.
    pub fn plan(
        &self,
        toolchain: &Toolchain,
        pools: &[v1::Pool],
        mut flags: Vec<String>,
        changes: &mut Changes,
    ) -> Result<Vec<String>> {
        let Workspace { root, .. } = self.workspace;
        let routes = accelerators::routes(self, pools)?;
        flags.extend(flags::usual(self));
        flags.extend(flags::strategies(self));
        flags.extend(self.platform_flags(toolchain, &routes.platforms));
        flags.extend(routes.flags);

        let (mut load, mut rules) = ("", self.platform(toolchain) + &routes.build_file);
        if let Toolchain::Pool(compiler) = toolchain {
            let toolchain = PoolToolchain { setting: self, compiler };
            flags.extend(toolchain.flags());
            rules += &toolchain.generate(changes)?;
            load = toolchain::LOAD;
        }
        let build_file = format!("{load}\npackage(default_visibility = [\"//visibility:public\"])\n{rules}");
        changes.generate(root.join(DIRECTORY).join("BUILD.bazel"), &build_file)?;

        let mut lines = String::new();
        for flag in &flags {
            writeln!(lines, "build:headroom {}", bazelrc::quote(flag)?)?;
        }
        for line in self.workspace.jax().into_iter().flat_map(jax::lines) {
            writeln!(lines, "{line}")?;
        }
        changes.generate(root.join(OWN_BAZELRC), &lines)?;
        if let Some(importer) = self.workspace.importer() {
            changes.add_line(importer, &format!("try-import %workspace%/{OWN_BAZELRC}"))?;
        }
        Ok([self.toolchain_warnings(toolchain), routes.warnings].concat())
    }

    fn toolchain_warnings(&self, toolchain: &Toolchain) -> Vec<String> {
        let pool = &self.pool.name;
        match toolchain {
            Toolchain::Missing => vec![format!(
                "pool \"{pool}\" has no compiler, so no C++ toolchain was written. Give its workers one with --env PATH=..."
            )],
            Toolchain::Pool(v1::Compiler { path, unloaded_runtime, .. }) if !unloaded_runtime.is_empty() => {
                vec![format!(
                    "what {path} builds may not start in pool \"{pool}\". Give its workers --env LD_LIBRARY_PATH={unloaded_runtime}"
                )]
            }
            Toolchain::Pool(_) => Vec::new(),
            Toolchain::Workspace(_) => {
                let jax = self.workspace.jax();
                let mut warnings = jax.map(|version| jax::warnings(version, self)).unwrap_or_default();
                if jax.map_or(self.workspace.has_ml_toolchain(), |version| jax::is_hermetic(version, self)) {
                    warnings.extend(self.hermetic_clang_warnings());
                }
                warnings
            }
        }
    }

    fn hermetic_clang_warnings(&self) -> Vec<String> {
        let pool = &self.pool.name;
        let glibc = self.pool.facts.get("glibc").and_then(|version| Version::leading(version));
        let too_old = glibc.filter(|version| version.compare_to(&HERMETIC_GLIBC).is_lt()).map(|glibc| {
            format!(
                "the clang that this build downloads needs glibc 2.27, and pool \"{pool}\" has {glibc}. \
                 Start its workers with --image and a newer system, such as Rocky Linux 8."
            )
        });
        let no_python = self.toolset.lacks_python3.then(|| {
            format!(
                "this build's wrapper of nvcc needs python3, and pool \"{pool}\" has none. \
                 Start its workers with an --image that has it, or put it in their --env PATH."
            )
        });
        too_old.into_iter().chain(no_python).collect()
    }
}
