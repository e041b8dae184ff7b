//! Decides what `headroom init` writes into a workspace.

use std::fmt::Write;

use anyhow::Result;
use headroom_proto::{platform::Version, v1};

use super::{
    GENERATED_BAZELRC, GENERATED_DIR, accelerators, bazelrc,
    context::{BuildContext, Toolchain},
    files::Changes,
    flags, jax,
    toolchain::{self, PoolToolchain},
    workspace::Workspace,
};

/// The version of glibc that the clang of `rules_ml_toolchain` is linked against.
const MIN_HERMETIC_GLIBC: [u32; 2] = [2, 27];

/// The start of the line in the generated bazelrc that records the user's options.
pub const COMMAND_LINE_PREFIX: &str = "# To write this again: headroom init";

impl BuildContext<'_> {
    /// Adds the workspace's files to `changes`, and returns warnings. `recorded_flags` are the user's options, which
    /// go into a comment, and `flags` tell Bazel how to reach the server. This call blocks.
    pub fn plan(
        &self,
        toolchain: &Toolchain,
        pools: &[v1::Pool],
        recorded_flags: &str,
        mut flags: Vec<String>,
        changes: &mut Changes,
    ) -> Result<Vec<String>> {
        let Workspace { root, .. } = self.workspace;
        let routing = accelerators::route_tests(self, pools)?;
        flags.extend(flags::common(self));
        flags.extend(flags::strategies(self));
        flags.extend(self.platform_flags(toolchain, &routing.platforms));
        flags.extend(routing.flags);

        let (mut load, mut rules) = ("", self.platform(toolchain) + &routing.build_file);
        if let Toolchain::Pool(compiler) = toolchain {
            let toolchain = PoolToolchain { context: self, compiler };
            flags.extend(toolchain.flags());
            rules += &toolchain.generate(changes)?;
            load = toolchain::LOAD;
        }
        let build_file = format!("{load}\npackage(default_visibility = [\"//visibility:public\"])\n{rules}");
        changes.generate(root.join(GENERATED_DIR).join("BUILD.bazel"), &build_file)?;

        let mut lines = format!("{COMMAND_LINE_PREFIX}{recorded_flags}\n");
        for flag in &flags {
            writeln!(lines, "build:headroom {}", bazelrc::quote(flag)?)?;
        }
        for line in self.workspace.jax().into_iter().flat_map(jax::lines) {
            writeln!(lines, "{line}")?;
        }
        changes.generate(root.join(GENERATED_BAZELRC), &lines)?;
        if let Some(importing_bazelrc) = self.workspace.importing_bazelrc() {
            changes.add_line(importing_bazelrc, &format!("try-import %workspace%/{GENERATED_BAZELRC}"))?;
        }
        let mut warnings = [self.toolchain_warnings(toolchain), routing.warnings].concat();
        let unknown = &self.workspace.registrations.unknown;
        if matches!(toolchain, Toolchain::Pool(_))
            && !unknown.is_empty()
            && !recorded_flags.contains("--toolchain")
        {
            warnings.push(format!(
                "the workspace registers {}. If that is a C++ toolchain for this host, keep it with --toolchain workspace.",
                unknown.join(" and ")
            ));
        }
        Ok(warnings)
    }

    fn toolchain_warnings(&self, toolchain: &Toolchain) -> Vec<String> {
        let pool = &self.pool.name;
        match toolchain {
            Toolchain::Missing if self.image.is_some() => {
                vec!["the image has no gcc or clang in its PATH, so no C++ toolchain was written.".into()]
            }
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
        let too_old = glibc.filter(|version| version.compare_to(&MIN_HERMETIC_GLIBC).is_lt()).map(|glibc| {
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
