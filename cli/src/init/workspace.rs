//! Finds a Bazel workspace, and detects its project and its own toolchain. Reading the workspace blocks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use headroom_proto::platform::Version;

use super::{GENERATED_BAZELRC, bazelrc::Bazelrc, files, registrations::Registrations};

const ROOT_FILES: [&str; 5] =
    ["MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel", "WORKSPACE.bzlmod"];

pub enum Project {
    Jax(Version),
    /// The project is XLA, or TensorFlow, which contains XLA. The string is its name.
    Xla(&'static str),
    Other,
}

pub struct Workspace {
    pub root: PathBuf,
    pub project: Project,
    pub bazelrc: Bazelrc,
    pub registrations: Registrations,
}

impl Workspace {
    /// Finds the workspace that holds the directory `start`.
    pub fn find(start: &Path) -> Result<Self> {
        let start = start.canonicalize().with_context(|| format!("cannot use {}", start.display()))?;
        let root = start.ancestors().find(|dir| ROOT_FILES.iter().any(|name| dir.join(name).is_file()));
        let root = root.with_context(|| {
            format!(
                "{} is not in a Bazel workspace: it has no MODULE.bazel or WORKSPACE. Run this in one, or add --cmake",
                start.display()
            )
        })?;
        let bazelrc = Bazelrc::read(root)?;
        let registrations = Registrations::find(root, &ROOT_FILES, &bazelrc)?;
        Ok(Self { root: root.into(), project: detect_project(root), bazelrc, registrations })
    }

    pub fn jax(&self) -> Option<&Version> {
        if let Project::Jax(version) = &self.project { Some(version) } else { None }
    }

    /// Says whether the build downloads the clang of `rules_ml_toolchain`, as recent JAX and XLA do.
    pub fn has_ml_toolchain(&self) -> bool {
        match self.bazelrc.variable("USE_HERMETIC_CC_TOOLCHAIN") {
            Some(value) => value == "1",
            None => {
                self.jax().is_none()
                    && self
                        .registrations
                        .cpp
                        .as_ref()
                        .is_some_and(|label| label.contains("rules_ml_toolchain"))
            }
        }
    }

    /// Returns the reason for which the workspace is taken to have a C++ toolchain of its own, or `None` if it has
    /// none.
    pub fn own_toolchain(&self) -> Option<String> {
        let crosstool = self.bazelrc.default_values("crosstool_top").pop();
        let is_builtin =
            |label: &str| label.starts_with("@bazel_tools") || label.starts_with("@local_config_cc/");
        if self.jax().is_some() {
            Some("JAX's build chooses its own".into())
        } else if let Some(label) = crosstool.filter(|label| !is_builtin(label)) {
            Some(format!("its bazelrc has --crosstool_top={label}"))
        } else {
            self.registrations.cpp.as_ref().map(|name| format!("it registers one with {name}"))
        }
    }

    /// Returns the bazelrc file that should import the generated flags, or `None` if one does already.
    pub fn importing_bazelrc(&self) -> Option<PathBuf> {
        if self.bazelrc.imports(&self.root.join(GENERATED_BAZELRC)) {
            return None;
        }
        // These projects read this file last, and git ignores it. JAX does so from 0.3.17.
        let user_bazelrc = self.root.join(".bazelrc.user");
        let is_read = !matches!(self.project, Project::Other) && self.bazelrc.imports(&user_bazelrc);
        Some(if is_read { user_bazelrc } else { self.root.join(".bazelrc") })
    }
}

fn detect_project(root: &Path) -> Project {
    let source = files::read(&root.join("jax/version.py")).ok().flatten().unwrap_or_default();
    let version = source.lines().find_map(|line| {
        let (name, value) = line.split_once('=')?;
        let is_version = ["_version", "__version__"].contains(&name.trim_end());
        Version::leading(value.trim().trim_start_matches(['"', '\''])).filter(|_| is_version)
    });
    match version {
        Some(version) => Project::Jax(version),
        None if root.join("tensorflow/tensorflow.bzl").is_file() => Project::Xla("TensorFlow"),
        None if root.join("xla/xla_data.proto").is_file() => Project::Xla("XLA"),
        None => Project::Other,
    }
}
