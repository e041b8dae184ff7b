//! A Bazel platform and C++ toolchain for a pool's own compiler.

use std::fmt::Write;

use headroom_proto::{
    platform::{TOOLS, Version},
    v1,
};

use super::{DIRECTORY, Setting};

/// Bazel 9 has these only in `rules_cc`.
const LOADS: &str = r#"load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/toolchains:cc_toolchain.bzl", "cc_toolchain")
load("@rules_cc//cc/toolchains:cc_toolchain_config_info.bzl", "CcToolchainConfigInfo")

_CXX ="#;

/// A Starlark string.
fn literal(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Setting<'_> {
    pub fn toolchain_rules(&self) -> String {
        let rules = include_str!("toolchain.bzl");
        if self.bazel.major() < 9 {
            return rules.into();
        }
        rules.replacen("\n_CXX =", LOADS, 1).replace("native.cc_toolchain(", "cc_toolchain(")
    }

    pub fn build_file(&self, compiler: Option<&v1::Compiler>) -> String {
        // The platforms that Bazel 6 brings know ppc64le only as ppc.
        let cpu = if self.arch == "ppc64le" && self.bazel.major() < 7 { "ppc" } else { self.arch };
        let mut text = format!(
            "{}\npackage(default_visibility = [\"//visibility:public\"])\n\n\
             CONSTRAINTS = [\n    {},\n    \"@platforms//os:linux\",\n]\n\n\
             platform(\n    name = \"platform\",\n    constraint_values = CONSTRAINTS,\n    exec_properties = {{\n",
            if compiler.is_some() { "\nload(\":toolchain.bzl\", \"pool_toolchain\")\n" } else { "" },
            literal(&format!("@platforms//cpu:{cpu}")),
        );
        for (name, value) in self.properties() {
            _ = writeln!(text, "        {}: {},", literal(name), literal(&value));
        }
        text += "    },\n)\n";
        let Some(compiler) = compiler else { return text };

        _ = write!(
            text,
            "\npool_toolchain(\n    name = \"toolchain\",\n    constraints = CONSTRAINTS,\n    cpu = {},\n    include_directories = [\n",
            literal(self.legacy_cpu())
        );
        for dir in &compiler.include_directories {
            _ = writeln!(text, "        {},", literal(dir));
        }
        _ = writeln!(
            text,
            "    ],\n    kind = {},\n    standard = {},\n    tools = {{",
            literal(&compiler.kind),
            literal(standard(compiler))
        );
        let tools = TOOLS.map(|name| (name, compiler.tools.get(name).map_or("/bin/false", String::as_str)));
        for (name, path) in [("gcc", compiler.path.as_str())].into_iter().chain(tools) {
            _ = writeln!(text, "        {}: {},", literal(name), literal(path));
        }
        text + "    },\n)\n"
    }

    pub fn toolchain_flags(&self, has_compiler: bool) -> Vec<String> {
        let mut flags: Vec<_> = ["platforms", "host_platform", "extra_execution_platforms"]
            .map(|flag| format!("--{flag}=//{DIRECTORY}:platform"))
            .into();
        if has_compiler {
            flags.push(format!("--extra_toolchains=//{DIRECTORY}:toolchain"));
            flags.push("--repo_env=BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN=1".into());
        }
        if self.bazel.major() < 7 {
            flags.push("--incompatible_enable_cc_toolchain_resolution".into());
        }
        // Older projects still select on these.
        if self.bazel.major() < 9 {
            flags.extend(["cpu", "host_cpu"].map(|flag| format!("--{flag}={}", self.legacy_cpu())));
        }
        flags
    }

    fn legacy_cpu(&self) -> &str {
        match self.arch {
            "x86_64" => "k8",
            "ppc64le" => "ppc",
            arch => arch,
        }
    }
}

/// C++17, or the nearest that an old compiler has. One whose own default is that or later keeps it.
fn standard(compiler: &v1::Compiler) -> &'static str {
    match (compiler.kind.as_str(), Version::leading(&compiler.version).map_or(0, |version| version.major())) {
        ("gcc", 11..) | ("clang", 16..) => "",
        ("gcc", 7..) | ("clang", 5..) => "gnu++17",
        ("gcc", 5..) => "gnu++14",
        _ => "gnu++11",
    }
}
