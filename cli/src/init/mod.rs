//! `headroom init`: sets a Bazel workspace up for a pool.

mod credentials;
mod files;
mod jax;
mod toolchain;

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail};
use headroom_proto::{PoolName, platform::Version, v1};

use crate::client::{Client, print, print_json};
use files::Changes;
use jax::Jax;

const DIRECTORY: &str = ".headroom";
const ROOT_FILES: [&str; 4] = ["MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel"];
const ASSUMED_BAZEL: &str = "7";

#[derive(clap::Args)]
pub struct Init {
    /// The pool to build for [default: default, or else the only one that has had a worker]
    #[arg(long)]
    pool: Option<PoolName>,
    /// For a checkout of JAX: override its local strategies, and keep its own toolchains
    #[arg(long)]
    jax: bool,
    /// Which of the pool's compilers to use [default: the first in its PATH]
    #[arg(long, value_parser = ["gcc", "clang"], ignore_case = true, conflicts_with = "jax")]
    compiler: Option<String>,
    /// The version of Bazel to write for [default: what .bazelversion or `bazel --version` says]
    #[arg(long, env = "USE_BAZEL_VERSION", value_name = "VERSION")]
    bazel_version: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
    /// The workspace, or a directory in it [default: the current one]
    directory: Option<PathBuf>,
}

/// All that decides what is written.
struct Setting<'a> {
    pool: &'a v1::Pool,
    toolset: &'a v1::Toolset,
    arch: &'a str,
    client_arch: &'a str,
    bazel: Version,
}

#[derive(serde::Serialize)]
struct Outcome {
    pool: String,
    changed: Vec<PathBuf>,
    warnings: Vec<String>,
    command: String,
}

impl Init {
    pub async fn run(self) -> Result<()> {
        let (pools, json) = (self.client.pools(self.pool.as_ref(), false).await?, self.json);
        let outcome = tokio::task::spawn_blocking(move || self.write(&choose(pools)?)).await??;
        if json {
            return print_json(&outcome);
        }
        for warning in &outcome.warnings {
            eprintln!("warning: {warning}");
        }
        for path in &outcome.changed {
            print(format!("wrote {}", path.display()))?;
        }
        let state = if outcome.changed.is_empty() { "Nothing had to change. " } else { "" };
        print(format!("{state}To build on pool \"{}\":\n\n    {}", outcome.pool, outcome.command))
    }

    fn write(&self, pool: &v1::Pool) -> Result<Outcome> {
        let start = self.directory.as_deref().unwrap_or(Path::new("."));
        let start = start.canonicalize().with_context(|| format!("cannot use {}", start.display()))?;
        let root = start.ancestors().find(|dir| ROOT_FILES.iter().any(|name| dir.join(name).is_file()));
        let root = root.with_context(|| {
            format!(
                "{} is not in a Bazel workspace: it has no MODULE.bazel or WORKSPACE. Run this in one",
                start.display()
            )
        })?;
        let (Some(toolset), Some(arch)) = (&pool.toolset, pool.facts.get("arch")) else {
            bail!(
                "pool \"{0}\" has had no worker, so its compiler is unknown. Start one with `headroom worker --pool {0}`",
                pool.name
            );
        };
        let mut warnings = Vec::new();
        let client_arch = if env::consts::ARCH == "powerpc64" { "ppc64le" } else { env::consts::ARCH };
        let setting = Setting { pool, toolset, arch, client_arch, bazel: self.bazel(root, &mut warnings)? };

        let (mut changes, own) = (Changes::default(), root.join(DIRECTORY));
        let mut flags = self.flags(&setting)?;
        let (users_file, command) = if self.jax {
            let jax = Jax::read(root)?;
            flags.extend(jax.flags(&setting));
            warnings.extend(jax.warnings(&setting));
            // JAX reads this file last, and git ignores it.
            (".bazelrc.user", jax.command())
        } else {
            let compiler = self.compiler(&setting, &mut warnings)?;
            flags.extend(setting.toolchain_flags(compiler.is_some()));
            changes.generate(own.join("BUILD.bazel"), &setting.build_file(compiler))?;
            changes.generate(own.join("toolchain.bzl"), &setting.toolchain_rules())?;
            warnings.extend(setting.missing_modules(root)?);
            if root.join("jax/version.py").exists() {
                bail!("this is a checkout of JAX, whose own .bazelrc keeps every action local. Add --jax");
            }
            (".bazelrc", "bazel build --config=headroom //...".into())
        };
        if let Some(path) = &self.client.connect.token_file {
            changes.generate_script(own.join(credentials::HELPER), &credentials::helper(path)?)?;
        }
        let lines: Vec<_> = flags
            .iter()
            .map(|flag| Ok(format!("build:headroom {}\n", word(flag)?)))
            .collect::<Result<_>>()?;
        changes.generate(own.join("bazelrc"), &lines.concat())?;
        let imported = format!("{DIRECTORY}/bazelrc");
        changes.add_line(root.join(users_file), &format!("try-import %workspace%/{imported}"), &imported)?;
        Ok(Outcome { pool: pool.name.clone(), changed: changes.apply()?, warnings, command })
    }

    /// Those that every workspace gets.
    fn flags(&self, setting: &Setting) -> Result<Vec<String>> {
        let mut flags = vec![format!("--remote_executor={}", self.client.connect.url())];
        flags.extend(
            Some(self.client.instance())
                .filter(|name| !name.is_empty())
                .map(|name| format!("--remote_instance_name={name}")),
        );
        flags.extend(credentials::flags(&self.client.connect, &setting.bazel)?);
        let usual = [
            "--jobs=200",
            "--remote_timeout=600",
            "--remote_retries=20",
            "--grpc_keepalive_time=30s",
            "--incompatible_strict_action_env",
        ];
        flags.extend(usual.map(String::from));
        if setting.bazel.compare_to(&[6, 5]).is_ge() {
            flags.push("--experimental_remote_cache_eviction_retries=5".into());
        }
        // Bazel gives actions a PATH of its own, which would hide the workers'.
        if let Some(path) = setting.toolset.environment.get("PATH") {
            flags.extend(["action_env", "host_action_env"].map(|flag| format!("--{flag}=PATH={path}")));
        }
        Ok(flags)
    }

    fn compiler<'a>(
        &self,
        setting: &Setting<'a>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<&'a v1::Compiler>> {
        let (name, mut all) = (&setting.pool.name, setting.toolset.compilers.iter());
        let compiler = match &self.compiler {
            Some(kind) => {
                Some(all.find(|compiler| compiler.kind.eq_ignore_ascii_case(kind)).with_context(|| {
                    format!("pool \"{name}\" has no {kind}. `headroom pool show {name}` lists its compilers")
                })?)
            }
            None => all.next(),
        };
        match compiler {
            None => warnings.push(format!(
                "pool \"{name}\" has no compiler, so no C++ toolchain was written. Give its workers one with --env PATH=..."
            )),
            Some(v1::Compiler { path, unloaded_runtime, .. }) if !unloaded_runtime.is_empty() => warnings.push(format!(
                "what {path} builds may not start in pool \"{name}\". Give its workers --env LD_LIBRARY_PATH={unloaded_runtime}"
            )),
            Some(_) => {}
        }
        Ok(compiler)
    }

    fn bazel(&self, root: &Path, warnings: &mut Vec<String>) -> Result<Version> {
        let version = |text: &str| Version::leading(text.trim().rsplit(['/', ' ']).next()?);
        let pinned =
            files::read(&root.join(".bazelversion"))?.and_then(|text| text.lines().find_map(version));
        let installed = || {
            let output = Command::new("bazel")
                .arg("--version")
                .current_dir(root)
                .stderr(Stdio::null())
                .output()
                .ok()?;
            String::from_utf8_lossy(&output.stdout).split_whitespace().find_map(Version::leading)
        };
        let found = self.bazel_version.as_deref().and_then(version).or(pinned).or_else(installed);
        if found.is_none() {
            warnings.push(format!("Bazel's version is unknown, so this is for Bazel {ASSUMED_BAZEL}. Name another with --bazel-version."));
        }
        Ok(found.map_or(ASSUMED_BAZEL.parse(), Ok)?)
    }
}

impl Setting<'_> {
    /// `default` goes unnamed, so that a target's own properties can still select another pool.
    fn properties(&self) -> Vec<(&'static str, String)> {
        let v1::Pool { name, fingerprint, .. } = self.pool;
        let pool = (name != PoolName::default().as_str()).then(|| ("Pool", name.clone()));
        pool.into_iter().chain([("pool-fingerprint", format!("{name}:{fingerprint}"))]).collect()
    }

    /// With bzlmod alone, a workspace sees only the modules that it names.
    fn missing_modules(&self, root: &Path) -> Result<Vec<String>> {
        let has_workspace =
            self.bazel.major() < 8 && ROOT_FILES[2..].iter().any(|name| root.join(name).exists());
        let Some(module) = files::read(&root.join("MODULE.bazel"))?.filter(|_| !has_workspace) else {
            return Ok(Vec::new());
        };
        let needed =
            [Some(("platforms", "1.0.0")), (self.bazel.major() >= 9).then_some(("rules_cc", "0.2.14"))];
        let missing = needed
            .into_iter()
            .flatten()
            .filter(|(name, _)| !module.replace('\'', "\"").contains(&format!("\"{name}\"")));
        Ok(missing
            .map(|(name, version)| {
                format!("MODULE.bazel needs this line: bazel_dep(name = \"{name}\", version = \"{version}\")")
            })
            .collect())
    }
}

fn choose(mut pools: Vec<v1::Pool>) -> Result<v1::Pool> {
    if pools.iter().any(|pool| pool.toolset.is_some()) {
        pools.retain(|pool| pool.toolset.is_some());
    }
    let default = pools.iter().position(|pool| pool.name == PoolName::default().as_str());
    let Some(index) = default.or((pools.len() == 1).then_some(0)) else {
        let names: Vec<_> = pools.iter().map(|pool| pool.name.as_str()).collect();
        bail!("the farm has several pools: {}. Choose one with --pool", names.join(", "));
    };
    Ok(pools.swap_remove(index))
}

/// One word of a bazelrc, which splits at spaces and knows a shell's quotes.
fn word(text: &str) -> Result<String> {
    if text.contains(char::is_control) {
        bail!(
            "{text:?} has a control character, which a bazelrc cannot hold. Correct it on the pool's workers"
        );
    }
    if !text.contains([' ', '#', '"', '\'', '\\']) {
        return Ok(text.into());
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}
