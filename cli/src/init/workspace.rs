//! What a Bazel workspace is, and what it brings itself. All of it blocks.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result};
use headroom_proto::platform::Version;
use regex::Regex;

use super::{OWN_BAZELRC, bazelrc::Bazelrc, files};

const ROOT_FILES: [&str; 5] =
    ["MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel", "WORKSPACE.bzlmod"];

/// Matches the registration of a toolchain whose label names a C++ compiler, and the macros that register one.
static OWN_TOOLCHAIN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let by_label = r#"register_toolchains\([^)]*[/:@_-](cc|cpp|cxx|gcc|clang|llvm|zig)[\d/:_"'-]"#;
    let by_macro = r"(llvm_register_toolchains|gcc_register_toolchain|zig_toolchains)\(";
    Regex::new(&format!("{by_label}|{by_macro}")).ok()
});

pub enum Project {
    Jax(Version),
    /// XLA, or TensorFlow, which holds it.
    Xla(&'static str),
    Other,
}

pub struct Workspace {
    pub root: PathBuf,
    pub project: Project,
    pub bazelrc: Bazelrc,
    /// The text of MODULE.bazel and WORKSPACE, without comments.
    declarations: String,
}

impl Workspace {
    /// Finds the workspace that holds the directory `start`.
    pub fn find(start: &Path) -> Result<Self> {
        let start = start.canonicalize().with_context(|| format!("cannot use {}", start.display()))?;
        let root = start.ancestors().find(|dir| ROOT_FILES.iter().any(|name| dir.join(name).is_file()));
        let root = root.with_context(|| {
            format!(
                "{} is not in a Bazel workspace: it has no MODULE.bazel or WORKSPACE. Run this in one",
                start.display()
            )
        })?;
        let mut declarations = String::new();
        for path in ROOT_FILES.iter().map(|name| root.join(name)).filter(|path| path.is_file()) {
            let text = files::read(&path)?.unwrap_or_default();
            declarations.extend(text.lines().flat_map(|line| [line.split('#').next().unwrap_or(line), "\n"]));
        }
        Ok(Self { root: root.into(), project: recognise(root), bazelrc: Bazelrc::read(root)?, declarations })
    }

    pub fn jax(&self) -> Option<&Version> {
        if let Project::Jax(version) = &self.project { Some(version) } else { None }
    }

    /// Says whether the build downloads the clang of `rules_ml_toolchain`, as recent JAX and XLA do.
    pub fn has_ml_toolchain(&self) -> bool {
        match self.bazelrc.variable("USE_HERMETIC_CC_TOOLCHAIN") {
            Some(value) => value == "1",
            None => self.jax().is_none() && self.declarations.contains("rules_ml_toolchain//cc"),
        }
    }

    /// Says why the workspace is taken to have a C++ toolchain of its own, if it is.
    pub fn own_toolchain(&self) -> Option<String> {
        let pattern = OWN_TOOLCHAIN.as_ref()?;
        let extra = self.bazelrc.default_values("extra_toolchains").join("\"");
        if self.jax().is_some() {
            Some("JAX's build chooses its own".into())
        } else if let Some(label) = self.bazelrc.default_values("crosstool_top").last() {
            Some(format!("its bazelrc has --crosstool_top={label}"))
        } else if pattern.is_match(&format!("register_toolchains({extra}\")")) {
            Some("its bazelrc names one with --extra_toolchains".into())
        } else {
            // These are Bazel's own detection, which many workspaces name.
            let text = self.declarations.replace("local_config_cc", "");
            pattern.is_match(&text).then(|| "its MODULE.bazel or WORKSPACE registers one".into())
        }
    }

    /// Names the file that should import the flags, unless one does already.
    pub fn importer(&self) -> Option<PathBuf> {
        if self.bazelrc.imports(&self.root.join(OWN_BAZELRC)) {
            return None;
        }
        // These projects read this file last, and git ignores it. JAX does so from 0.3.17.
        let personal = self.root.join(".bazelrc.user");
        let is_read = !matches!(self.project, Project::Other) && self.bazelrc.imports(&personal);
        Some(if is_read { personal } else { self.root.join(".bazelrc") })
    }
}

fn recognise(root: &Path) -> Project {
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
