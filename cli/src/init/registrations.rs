//! Finds the C++ toolchains that a workspace registers itself, from the text of its files alone. Reading them blocks.
//!
//! Bazel could say for certain, but only after it has downloaded the workspace's dependencies.

use std::path::Path;

use anyhow::Result;
use regex::Regex;

use super::{bazelrc::Bazelrc, files};

/// The macros that register a C++ toolchain for the host.
const REGISTERING_MACROS: &str =
    r"\b(llvm_register_toolchains|gcc_register_toolchain|zig_toolchains|nixpkgs_cc_configure)\(";
/// The words that mark a label as another language's toolchain, a cross compiler, or Bazel's own detection.
const NON_CPP_LABELS: &str = "android|bats|bazel_lib|buf|cuda|emsdk|foreign_cc|go_|_go|java|jdk|kotlin|local_config|ndk|node|\
                      none.eabi|oci|perl|pkg|proto|py|ruby|rules_zig|rust|scala|shell|skylib|swift|wasm";
const CPP_LABELS: &str = r"[/:@_-](cc|cpp|cxx|gcc|clang|llvm|zig)([\d/:_-]|$)";

#[derive(Default)]
pub struct Registrations {
    /// A label or macro that registers a C++ toolchain.
    pub cpp: Option<String>,
    /// The registered labels that may or may not be C++ toolchains.
    pub unknown: Vec<String>,
}

impl Registrations {
    /// Reads the workspace's `root_files`, and the files of its own that they include or load.
    pub fn find(root: &Path, root_files: &[&str], bazelrc: &Bazelrc) -> Result<Self> {
        let mut text: String =
            root_files.iter().map(|name| read_without_comments(&root.join(name))).collect();
        let nested = Regex::new(r#"\b(?:include|load)\(\s*["']@?//([^:"']*):([^"']+)"#)?;
        text += &nested
            .captures_iter(&text)
            .map(|found| read_without_comments(&root.join(&found[1]).join(&found[2])))
            .collect::<String>();

        let (calls, strings) = (
            Regex::new(r"(?:^|\s|native\.)register_toolchains\(([^)]*)")?,
            Regex::new(r#"["']([^"']*//[^"']*)"#)?,
        );
        let arguments = calls.captures_iter(&text).filter_map(|call| call.get(1));
        let registered =
            arguments.flat_map(|list| strings.captures_iter(list.as_str())).filter_map(|label| label.get(1));
        let extra = bazelrc.default_values("extra_toolchains").into_iter().flat_map(|list| list.split(','));

        let by_macro = Regex::new(REGISTERING_MACROS)?.captures(&text).map(|found| found[1].to_owned());
        let mut all = Self { cpp: by_macro, unknown: Vec::new() };
        let (non_cpp, cpp_labels) = (Regex::new(NON_CPP_LABELS)?, Regex::new(CPP_LABELS)?);
        for label in registered.map(|label| label.as_str()).chain(extra) {
            let by_name = || {
                if non_cpp.is_match(label) { Some(false) } else { cpp_labels.is_match(label).then_some(true) }
            };
            match is_local_cpp(root, label).or_else(by_name) {
                Some(true) => _ = all.cpp.get_or_insert(label.into()),
                Some(false) => {}
                None => all.unknown.push(label.into()),
            }
        }
        Ok(all)
    }
}

/// Says whether `label` is in a package of the workspace that declares a C++ toolchain, if its BUILD file tells.
fn is_local_cpp(root: &Path, label: &str) -> Option<bool> {
    let package = root.join(label.trim_start_matches('@').strip_prefix("//")?.split(':').next()?);
    let text = ["BUILD", "BUILD.bazel"].map(|name| read_without_comments(&package.join(name))).concat();
    let is_cpp =
        ["cc_toolchain", "cpp:toolchain_type", "cc:toolchain_type"].iter().any(|word| text.contains(word));
    (is_cpp || text.contains("toolchain_type")).then_some(is_cpp)
}

/// Reads a Starlark file without its comments. A file that cannot be read declares nothing.
fn read_without_comments(path: &Path) -> String {
    let text = files::read(path).ok().flatten().unwrap_or_default();
    text.lines().flat_map(|line| [line.split('#').next().unwrap_or(line), "\n"]).collect()
}
