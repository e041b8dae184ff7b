//! Sets a CMake project up to compile through `headroom compile`. Everything here blocks.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use headroom_proto::{platform::MOUNTS_FACT, v1};
use headroom_support::dirs;

use super::{
    GENERATED_DIR,
    files::{self, Changes},
};
use crate::client::Client;

/// CMake reads a file of this name at the top of a project, before it reads anything else.
const PRELOAD_FILE: &str = "PreLoad.cmake";
const PRELOAD_LINE: &str = r#"include("${CMAKE_CURRENT_LIST_DIR}/.headroom/preload.cmake" OPTIONAL)"#;

/// A CMake project.
pub struct Project {
    /// This directory has the top CMakeLists.txt.
    root: PathBuf,
}

impl Project {
    /// Finds the project in `directory`. With none, it is the outermost project of this repository that holds the
    /// current directory, since a subdirectory may call `project()` too.
    pub fn find(directory: Option<&Path>) -> Result<Self> {
        let start = dirs::expand_home(directory.unwrap_or(Path::new(".")).into());
        let start = start.canonicalize().with_context(|| format!("cannot use {}", start.display()))?;
        let mut root = None;
        for dir in start.ancestors() {
            let lists = files::read(&dir.join("CMakeLists.txt"))?.unwrap_or_default().to_ascii_lowercase();
            let declares = |line: &str| {
                line.trim().strip_prefix("project").is_some_and(|rest| rest.trim().starts_with('('))
            };
            root = lists.lines().any(declares).then_some(dir).or(root);
            if root.is_some() && (directory.is_some() || dir.join(".git").exists()) {
                break;
            }
        }
        let root = root.with_context(|| {
            format!("{} is not in a CMake project: no CMakeLists.txt there or above it calls project(). Run this in one", start.display())
        })?;
        Ok(Self { root: root.into() })
    }

    /// Writes the project's files for `pool`. Returns the paths that have changed, and warnings.
    pub fn set_up(&self, client: &Client, pool: &v1::Pool) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let name = &pool.name;
        let Some(toolset) = &pool.toolset else {
            bail!(
                "pool \"{name}\" has had no worker, so its compiler is unknown. Start one with `headroom worker --pool {name}`"
            );
        };
        let (dir, mut changes) = (self.root.join(GENERATED_DIR), Changes::default());
        changes.generate(dir.join("preload.cmake"), include_str!("preload.cmake"))?;
        changes.generate(
            dir.join("launchers.cmake"),
            &(self.settings(client, pool)? + include_str!("launchers.cmake")),
        )?;
        let preload = self.root.join(PRELOAD_FILE);
        if !files::read(&preload)?.unwrap_or_default().lines().any(|line| line.trim() == PRELOAD_LINE) {
            changes.add_line(preload, PRELOAD_LINE)?;
        }
        let lacks_mounts = (!pool.facts.contains_key(MOUNTS_FACT.0)).then(|| {
            format!("only workers whose sandbox is namespaces, bwrap or apptainer can take these compiles, and some or all of pool \"{name}\" have another.")
        });
        Ok((changes.apply()?, lacks_mounts.into_iter().chain(compiler_warning(name, toolset)).collect()))
    }

    /// Returns the command that builds the project.
    pub fn command(&self) -> String {
        let source =
            if env::current_dir().is_ok_and(|cwd| cwd == self.root) { Path::new(".") } else { &self.root };
        let source = source.to_string_lossy();
        format!(
            "cmake -S {} -B build -G Ninja && ninja -C build -j200",
            shlex::try_quote(&source).unwrap_or_default()
        )
    }

    /// Returns the steps, such as `/..`, that lead from the generated directory to the top of the checkout. That is the
    /// top of the repository, since a project such as LLVM uses directories beside its own.
    fn path_to_top(&self) -> String {
        let is_top = |dir: &Path| dir.join(".git").exists() && env::home_dir().as_deref() != Some(dir);
        "/..".repeat(1 + self.root.ancestors().position(is_top).unwrap_or(0))
    }

    /// Returns the lines that set the variables which launchers.cmake reads.
    fn settings(&self, client: &Client, pool: &v1::Pool) -> Result<String> {
        let connect = &client.connect;
        let mut words =
            vec!["--server".into(), connect.url().to_string(), "--pool".into(), pool.name.clone()];
        // A login brings its own instance and files, which differ between the people who share a checkout.
        words
            .extend(client.named_instance().into_iter().flat_map(|instance| ["--instance".into(), instance]));
        for (flag, path) in [
            ("--token-file", &connect.token_file),
            ("--ca-cert", &connect.ca_cert),
            ("--client-cert", &connect.client_cert),
            ("--client-key", &connect.client_key),
        ] {
            if let Some(path) = path.clone().filter(|_| !client.is_logged_in) {
                words.extend([
                    flag.into(),
                    std::path::absolute(dirs::expand_home(path))?.display().to_string(),
                ]);
            }
        }
        words.extend((connect.allow_plaintext == Some(true)).then(|| "--allow-plaintext".into()));
        let settings = [
            ("program", env::current_exe()?.display().to_string()),
            ("flags", shlex::try_join(words.iter().map(String::as_str))?),
            ("path_to_top", self.path_to_top()),
        ];
        Ok(settings.map(|(name, value)| format!("set(headroom_{name} [==[{value}]==])\n")).concat())
    }
}

/// Returns a warning unless the C++ compiler that CMake would choose here is one of the pool's.
fn compiler_warning(pool: &str, toolset: &v1::Toolset) -> Option<String> {
    let named = env::var("CXX").unwrap_or_default();
    let program = named.split_whitespace().next().unwrap_or("c++");
    let verbose = Command::new(program)
        .arg("-v")
        .env("LC_ALL", "C")
        .output()
        .map(|output| output.stderr)
        .unwrap_or_default();
    let verbose = String::from_utf8_lossy(&verbose);
    let banner = verbose.lines().find(|line| line.contains(" version ")).map_or("missing", str::trim);
    let target = verbose.lines().find_map(|line| line.strip_prefix("Target: ")).unwrap_or_default();
    if toolset.compilers.iter().any(|compiler| compiler.banner == banner && compiler.target == target) {
        return None;
    }
    let describe =
        |compiler: &v1::Compiler| format!("{} for {} at {}", compiler.banner, compiler.target, compiler.path);
    let theirs = toolset.compilers.iter().map(describe).reduce(|all, next| format!("{all} and {next}"));
    Some(format!(
        "{program} here is {banner} for {target}, but pool \"{pool}\" has {}. A file is compiled on the farm only if the workers have \
         its compiler, at the same path and in the same version.",
        theirs.unwrap_or("no compiler".into())
    ))
}
