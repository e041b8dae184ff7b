//! What a checkout of JAX needs, by its version.

use std::path::Path;

use anyhow::{Context, Result};
use headroom_proto::platform::Version;

use super::{Setting, files};

pub struct Jax {
    pub version: Version,
    /// Its build brings its own clang, on the architectures that have one.
    is_hermetic: bool,
}

impl Jax {
    pub fn read(root: &Path) -> Result<Self> {
        let source = files::read(&root.join("jax/version.py"))?.unwrap_or_default();
        let version = source.lines().find_map(|line| {
            let (name, value) = line.split_once('=')?;
            let is_it = ["_version", "__version__"].contains(&name.trim_end());
            Version::leading(value.trim().trim_start_matches(['"', '\''])).filter(|_| is_it)
        });
        let version = version.with_context(|| {
            format!("{} is not a checkout of JAX: jax/version.py gives no version. Run this in one, or leave out --jax", root.display())
        })?;
        let bazelrc = files::read(&root.join(".bazelrc"))?.unwrap_or_default();
        Ok(Self { version, is_hermetic: bazelrc.contains("USE_HERMETIC_CC_TOOLCHAIN=1") })
    }

    fn is_old(&self) -> bool {
        self.version.compare_to(&[0, 4, 35]).is_le()
    }

    /// Its .bazelrc makes every action local, and its older build.py does the same for genrules.
    pub fn flags(&self, setting: &Setting) -> Vec<String> {
        let mut flags = vec!["--spawn_strategy=remote,local".to_owned()];
        flags.extend(self.is_old().then(|| "--strategy=Genrule=remote,local".into()));
        // A platform of ours would displace the toolchains that JAX selects.
        let properties = setting.properties().into_iter();
        flags.extend(
            properties.map(|(name, value)| format!("--remote_default_exec_properties={name}={value}")),
        );
        flags
    }

    pub fn command(&self) -> String {
        let subcommand = if self.is_old() { "" } else { " build --wheels=jaxlib" };
        format!("python build/build.py{subcommand} --bazel_options=--config=headroom")
    }

    pub fn warnings(&self, setting: &Setting) -> Vec<String> {
        let (pool, arch, own) = (&setting.pool.name, setting.arch, setting.client_arch);
        let mut warnings = Vec::new();
        if own != arch {
            warnings.push(format!(
                "this machine is {own} and pool \"{pool}\" is {arch}. JAX's build chooses its toolchain, and runs what it \
                 builds, on the client, so run it on a {arch} host."
            ));
        }
        let has_own_clang =
            arch == "x86_64" || (arch == "aarch64" && self.version.compare_to(&[0, 7, 2]).is_ge());
        if !self.is_hermetic || !has_own_clang {
            let compiler = setting
                .toolset
                .compilers
                .iter()
                .map(|compiler| format!("{} ({} {})", compiler.path, compiler.kind, compiler.version));
            let compilers = Some(compiler.collect::<Vec<_>>().join(" and ")).filter(|all| !all.is_empty());
            warnings.push(format!(
                "JAX {} on {arch} uses the client's compiler, by its path, so the workers need the same one there. The pool has {}.",
                self.version,
                compilers.as_deref().unwrap_or("none")
            ));
        }
        for (hermetic_from, what) in [(29, "Python"), (32, "CUDA, if you build for it,")] {
            if self.version.compare_to(&[0, 4, hermetic_from]).is_lt() {
                warnings.push(format!("{what} must be at the same path on the workers as on the client."));
            }
        }
        warnings
    }
}
