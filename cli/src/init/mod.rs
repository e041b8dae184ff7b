//! `headroom init` sets a Bazel workspace or a CMake project up to build on a pool.

mod accelerators;
mod bazelrc;
mod check;
mod cmake;
mod context;
mod credentials;
mod files;
mod flags;
mod jax;
mod plan;
mod platform;
mod pools;
mod registrations;
mod starlark;
mod toolchain;
mod workspace;

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Result, bail};
use headroom_proto::{PoolName, platform::Version, v1};
use headroom_support::{blocking, dirs};

use context::{BuildContext, Toolchain, ToolchainChoice};
use credentials::{Access, Credentials};
use files::Changes;
use workspace::{Project, Workspace};

use crate::{
    client::Client,
    downloads,
    exit::Exit,
    output::{print, print_json},
};

const GENERATED_DIR: &str = ".headroom";
const GENERATED_BAZELRC: &str = ".headroom/bazelrc";
const DEFAULT_BAZEL_VERSION: &str = "7";
const MIN_BAZEL_VERSION: [u32; 2] = [4, 2];

#[derive(clap::Args)]
#[allow(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Init {
    /// The pool to build for [default: default, or else the only one that has had a worker]
    #[arg(long)]
    pool: Option<PoolName>,
    /// Set a CMake project up, so that Ninja or Make compiles on the farm
    #[arg(long, conflicts_with_all = ["check", "toolchain", "compiler", "jax", "image", "bazel"])]
    cmake: bool,
    /// Build in this container image, with its compiler
    #[arg(long, value_name = "docker://NAME", value_parser = parse_image)]
    image: Option<String>,
    /// Build one tiny target, and say whether it ran on the farm. Alone, this keeps an existing set-up as it is
    #[arg(long)]
    check: bool,
    /// Whose C++ toolchain to build with [default: the workspace's if it has one, and otherwise the pool's]
    #[arg(long, value_name = "WHOSE", ignore_case = true)]
    toolchain: Option<ToolchainChoice>,
    /// Which of the pool's compilers to use [default: the kind that the workspace's CC names, or the first in the pool's PATH]
    #[arg(long, value_parser = ["gcc", "clang"], ignore_case = true)]
    compiler: Option<String>,
    /// Fail unless the workspace is a checkout of JAX, which is recognised without this too
    #[arg(long)]
    jax: bool,
    /// The version of Bazel to write for [default: what .bazelversion or `bazel --version` says]
    #[arg(long, env = "USE_BAZEL_VERSION", value_name = "VERSION")]
    bazel_version: Option<String>,
    /// Bazel's program, for --check and for its version
    #[arg(long, value_name = "PROGRAM", default_value = "bazel")]
    bazel: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
    /// The workspace, or a directory in it [default: the current one]
    directory: Option<PathBuf>,
}

/// A workspace, with what the command line adds to it.
struct Request {
    options: Init,
    workspace: Workspace,
    access: Access,
    /// The version of Bazel that the workspace uses, or `None` if nothing says.
    known_bazel: Option<Version>,
    /// The version of Bazel to write for: the known version, or else the default.
    bazel: Version,
}

/// The result of the command. Its field names are those of the JSON output.
#[derive(Default, serde::Serialize)]
struct Outcome {
    pool: String,
    changed: Vec<PathBuf>,
    warnings: Vec<String>,
    /// A sentence that says which C++ toolchain the build uses, and why.
    toolchain: String,
    command: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<check::CheckResult>,
}

impl Init {
    pub async fn run(self) -> Result<()> {
        if self.cmake {
            return self.set_up_cmake().await;
        }
        let mut request = blocking(move || Request::new(self)).await??;
        let connect = &request.options.client.connect;
        let token = connect.token().await?;
        let authority = connect.fetch_farm_ca().await.map_err(|error| Exit::Unreachable.error(error.0))?;
        request.access = Access { token, authority };
        let (request, is_check_only) =
            blocking(move || request.is_check_only().map(|is_check_only| (Arc::new(request), is_check_only)))
                .await??;
        let Init { client, json, pool, check, image, .. } = &request.options;
        let mut outcome = Outcome::default();
        if !is_check_only {
            let (request, (mut chosen, all)) = (request.clone(), pools::choose(client, pool.as_ref()).await?);
            let mut warnings = Vec::new();
            if let Some(image) = image {
                warnings = pools::apply_image(client, &mut chosen, image).await?;
            }
            let serves_downloads = downloads::stats(client).await?.serves_downloads;
            outcome = blocking(move || request.write(&chosen, &all, serves_downloads)).await??;
            outcome.warnings.extend(warnings);
            if !json {
                outcome.print()?;
            }
        }
        if *check {
            let request = request.clone();
            outcome.check = Some(blocking(move || request.check()).await??);
        }
        if *json {
            print_json(&outcome)?;
        }
        match outcome.check {
            Some(result) if !result.ran_on_farm => Err(Exit::CheckFailed.error(result.message)),
            Some(result) if !json => print(result.message),
            _ => Ok(()),
        }
    }

    async fn set_up_cmake(self) -> Result<()> {
        let directory = self.directory.clone();
        let project = blocking(move || cmake::Project::find(directory.as_deref())).await??;
        let (pool, _) = pools::choose(&self.client, self.pool.as_ref()).await?;
        let json = self.json;
        let outcome = blocking(move || {
            let (changed, warnings) = project.set_up(&self.client, &pool)?;
            let toolchain = "The project keeps its own compilers, which the workers must have too.".into();
            anyhow::Ok(Outcome {
                command: project.command(),
                pool: pool.name,
                changed,
                warnings,
                toolchain,
                check: None,
            })
        });
        let outcome = outcome.await??;
        if json { print_json(&outcome) } else { outcome.print() }
    }

    /// Formats the options that shape the set-up as command-line flags, each after a space.
    fn recorded_flags(&self) -> Result<String> {
        let connect = &self.client.connect;
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let toolchain = self.toolchain.and_then(|choice| clap::ValueEnum::to_possible_value(&choice));
        let all = [
            ("server", connect.server.as_ref().map(|_| connect.url().to_string())),
            ("instance", Some(self.client.instance()).filter(|name| !name.is_empty())),
            ("pool", self.pool.as_ref().map(ToString::to_string)),
            ("image", self.image.clone()),
            ("toolchain", toolchain.map(|value| value.get_name().into())),
            ("compiler", self.compiler.clone()),
            ("token-file", path(&connect.token_file).filter(|_| !self.client.is_logged_in)),
            ("ca-cert", path(&connect.ca_cert)),
            ("client-cert", path(&connect.client_cert)),
            ("client-key", path(&connect.client_key)),
        ];
        let given = all.into_iter().filter_map(|(flag, value)| Some((flag, value?)));
        let plaintext = (connect.allow_plaintext == Some(true)).then(|| Ok(" --allow-plaintext".into()));
        given
            .map(|(flag, value)| Ok(format!(" --{flag} {}", bazelrc::quote(&value)?)))
            .chain(plaintext)
            .collect()
    }

    /// Returns Bazel's program as an absolute path, unless it is a bare name to look for in PATH.
    fn bazel_program(&self) -> Result<PathBuf> {
        let program = dirs::expand_home(self.bazel.clone());
        Ok(if program.components().count() > 1 { std::path::absolute(program)? } else { program })
    }

    /// Finds the version as Bazelisk does, and otherwise asks Bazel. This call blocks.
    fn bazel_version(&self, root: &Path) -> Result<Option<Version>> {
        let read = |name| anyhow::Ok(files::read(&root.join(name))?.unwrap_or_default());
        let chosen = read(".bazeliskrc")?
            .lines()
            .find_map(|line| parse_bazel_version(line.strip_prefix("USE_BAZEL_VERSION=")?));
        let pinned = read(".bazelversion")?
            .lines()
            .filter(|line| !line.starts_with('#'))
            .find_map(parse_bazel_version);
        let mut command = Command::new(self.bazel_program()?);
        let installed = || {
            let output = command.arg("--version").current_dir(root).stderr(Stdio::null()).output().ok()?;
            String::from_utf8_lossy(&output.stdout).split_whitespace().find_map(Version::leading)
        };
        Ok(self
            .bazel_version
            .as_deref()
            .and_then(parse_bazel_version)
            .or(chosen)
            .or(pinned)
            .or_else(installed))
    }
}

impl Request {
    /// Reads the workspace. This call blocks, as do the other methods that read or write files.
    fn new(options: Init) -> Result<Self> {
        let workspace = Workspace::find(options.directory.as_deref().unwrap_or(Path::new(".")))?;
        if options.jax && workspace.jax().is_none() {
            bail!(
                "{} is not a checkout of JAX: jax/version.py gives no version. Run this in one, or leave out --jax",
                workspace.root.display()
            );
        }
        if options.compiler.is_some() && options.toolchain == Some(ToolchainChoice::Workspace) {
            bail!(
                "--compiler chooses one of the pool's compilers, so it cannot go with --toolchain workspace"
            );
        }
        let known_bazel = options.bazel_version(&workspace.root)?;
        let bazel = known_bazel.clone().map_or(DEFAULT_BAZEL_VERSION.parse(), Ok)?;
        Ok(Self { options, workspace, access: Access::default(), known_bazel, bazel })
    }

    fn credentials(&self) -> Credentials<'_> {
        Credentials {
            connect: &self.options.client.connect,
            access: &self.access,
            bazel: &self.bazel,
            root: &self.workspace.root,
        }
    }

    /// Lists the flags that say which server to use, and as whom.
    fn connection_flags(&self) -> Result<Vec<String>> {
        let Init { client, .. } = &self.options;
        let mut flags = vec![format!("--remote_executor={}", client.connect.url())];
        let instance = client.instance();
        if !instance.is_empty() || !self.workspace.bazelrc.default_values("remote_instance_name").is_empty() {
            flags.push(format!("--remote_instance_name={instance}"));
        }
        flags.extend(self.credentials().flags()?);
        Ok(flags)
    }

    /// Returns true if `--check` was given, and no other option asks for a set-up that differs from the existing one.
    fn is_check_only(&self) -> Result<bool> {
        let Init { check, pool, image, toolchain, compiler, client, .. } = &self.options;
        if !check || pool.is_some() || image.is_some() || toolchain.is_some() || compiler.is_some() {
            return Ok(false);
        }
        let Some(written) = files::read(&self.workspace.root.join(GENERATED_BAZELRC))? else {
            return Ok(false);
        };
        let is_written = |flag: &String| {
            bazelrc::quote(flag).is_ok_and(|flag| written.lines().any(|line| line.ends_with(&flag)))
        };
        // The first flag names the default server if the user named none.
        Ok(self.connection_flags()?.iter().skip(client.connect.server.is_none().into()).all(is_written))
    }

    fn write(&self, pool: &v1::Pool, pools: &[v1::Pool], serves_downloads: bool) -> Result<Outcome> {
        let (Some(toolset), Some(arch)) = (&pool.toolset, pool.facts.get("arch")) else {
            bail!(
                "pool \"{0}\" has had no worker, so its compiler is unknown. Start one with `headroom worker --pool {0}`",
                pool.name
            );
        };
        let Self { options, workspace, bazel, .. } = self;
        let client_arch = if env::consts::ARCH == "powerpc64" { "ppc64le" } else { env::consts::ARCH };
        let context = BuildContext {
            workspace,
            pool,
            image: options.image.as_deref(),
            toolset,
            arch,
            client_arch,
            bazel,
        };
        let toolchain = context.toolchain(options.toolchain, options.compiler.as_deref())?;
        let (mut changes, recorded_flags) = (Changes::default(), options.recorded_flags()?);
        self.credentials().generate(&mut changes)?;
        let mut server_flags = self.connection_flags()?;
        server_flags.extend(flags::build_events(
            &context,
            &options.client.connect.url(),
            &options.client.instance(),
        ));
        server_flags.extend(
            serves_downloads
                .then(|| flags::downloader(&context, &options.client.connect.url()))
                .into_iter()
                .flatten(),
        );
        let mut warnings = context.plan(&toolchain, pools, &recorded_flags, server_flags, &mut changes)?;
        warnings.extend(self.dropped_flags_warning(&recorded_flags)?);
        if let Some(text) =
            options.bazel_version.as_deref().filter(|text| parse_bazel_version(text).is_none())
        {
            warnings.push(format!("{text:?} is no version of Bazel, so this is for Bazel {bazel}."));
        }
        if self.known_bazel.is_none() {
            warnings.push(format!(
                "Bazel's version is unknown, so this is for Bazel {DEFAULT_BAZEL_VERSION}. Name another with --bazel-version."
            ));
        } else if bazel.compare_to(&MIN_BAZEL_VERSION).is_lt() {
            warnings.push(format!("Bazel {bazel} may not know these flags. Use 4.2 or later."));
        }
        let owner = match workspace.project {
            Project::Jax(_) => "JAX",
            Project::Xla(name) => name,
            Project::Other => "The workspace",
        };
        Ok(Outcome {
            pool: pool.name.clone(),
            changed: changes.apply()?,
            warnings,
            toolchain: match toolchain {
                Toolchain::Workspace(reason) => {
                    format!(
                        "{owner} keeps its C++ toolchain, since {reason}. `--toolchain pool` replaces it."
                    )
                }
                Toolchain::Pool(v1::Compiler { kind, version, path, .. }) => {
                    let whose = if options.image.is_some() { "image" } else { "pool" };
                    format!("{owner} compiles with the {whose}'s {kind} {version}, {path}.")
                }
                Toolchain::Missing => "There is no C++ toolchain.".into(),
            },
            command: workspace.jax().map_or("bazel build --config=headroom //...".into(), jax::command),
            check: None,
        })
    }

    /// Returns a warning if the existing set-up was written with an option that this run lacks.
    fn dropped_flags_warning(&self, recorded_flags: &str) -> Result<Option<String>> {
        let written = files::read(&self.workspace.root.join(GENERATED_BAZELRC))?.unwrap_or_default();
        let earlier =
            written.lines().find_map(|line| line.strip_prefix(plan::COMMAND_LINE_PREFIX)).unwrap_or_default();
        let is_dropped =
            |word: &str| word.starts_with("--") && !recorded_flags.split(' ').any(|kept| kept == word);
        Ok(earlier.split(' ').any(is_dropped).then(|| {
            format!(
                "this replaces a set-up that had more options. To have that back, run: headroom init{earlier}"
            )
        }))
    }

    fn check(&self) -> Result<check::CheckResult> {
        let written = files::read(&self.workspace.root.join(GENERATED_BAZELRC))?.unwrap_or_default();
        // A set-up with the pool's platform and without its toolchain is for a pool that has no compiler.
        let has_compiler = written.contains("--extra_toolchains") || !written.contains("--host_platform");
        check::run(&self.workspace, &self.options.bazel_program()?, &self.bazel, has_compiler)
    }
}

impl Outcome {
    fn print(&self) -> Result<()> {
        for warning in &self.warnings {
            eprintln!("warning: {warning}");
        }
        for path in &self.changed {
            print(format!("wrote {}", path.display()))?;
        }
        let state = if self.changed.is_empty() { "Nothing had to change. " } else { "" };
        print(format!(
            "{}\n{state}To build on pool \"{}\":\n\n    {}",
            self.toolchain, self.pool, self.command
        ))
    }
}

/// Returns an image's name as `container-image` has it.
fn parse_image(text: &str) -> Result<String> {
    let name = headroom_proto::platform::without_scheme(text);
    if name.is_empty() || name.contains(char::is_whitespace) {
        bail!("write the image's name like docker://ghcr.io/lab/build:1.2");
    }
    Ok(format!("docker://{name}"))
}

/// Reads a version as Bazelisk takes it, such as `7.4.1`, `7.x` or `fork/7.4.1`.
fn parse_bazel_version(text: &str) -> Option<Version> {
    Version::leading(text.trim().rsplit(['/', ' ']).next()?)
}
