//! Generates a C++ toolchain for a pool's own compiler.
//!
//! The features come from Bazel's own Unix toolchain configuration. This module gives it what that version of
//! Bazel would have detected on a worker.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use headroom_proto::{
    platform::{TOOLS, Version},
    v1,
};
use serde_json::{Value, json};

use super::{GENERATED_DIR, context::BuildContext, files::Changes, starlark};

pub const LOAD: &str = "\nload(\":toolchain.bzl\", \"pool_toolchain\")\n";
/// Bazel 9 has these rules only in `rules_cc`, whose canonical name works whatever MODULE.bazel lists.
const BAZEL_9_LOADS: &str = r#"load("@@rules_cc+//cc/toolchains:cc_toolchain.bzl", "cc_toolchain")
load("@bazel_tools//"#;
const PARSE_HEADER: &str = "parse-header";
const VALIDATE_ARCHIVE: &str = "validate-archive";

pub struct PoolToolchain<'a> {
    pub context: &'a BuildContext<'a>,
    pub compiler: &'a v1::Compiler,
}

impl PoolToolchain<'_> {
    /// Adds the toolchain's own files to `changes`, and returns its part of the BUILD file.
    pub fn generate(&self, changes: &mut Changes) -> Result<String> {
        let dir = self.context.workspace.root.join(GENERATED_DIR);
        let mut rules = include_str!("toolchain.bzl").to_owned();
        if self.bazel_major() >= 9 {
            rules = rules
                .replace("load(\"@bazel_tools//", BAZEL_9_LOADS)
                .replace("native.cc_toolchain(", "cc_toolchain(");
        }
        changes.generate(dir.join("toolchain.bzl"), &rules)?;

        let mut tools: BTreeMap<_, _> = TOOLS.into_iter().map(|name| (name, self.tool(name))).collect();
        tools.insert("gcc", &self.compiler.path);
        let mut scripts = Vec::new();
        if self.bazel_major() >= 7 {
            let variable =
                |name: &str, path: &str| anyhow::Ok(format!("{name}={}\n", shlex::try_quote(path)?));
            let parse = variable("compiler", &self.compiler.path)? + include_str!("parse-header.sh");
            let validate = variable("nm", self.tool("nm"))?
                + &variable("demangler", self.tool("c++filt"))?
                + include_str!("validate-archive.sh");
            for (tool, name, text) in [
                ("parse_headers", PARSE_HEADER, parse),
                ("validate_static_library", VALIDATE_ARCHIVE, validate),
            ] {
                changes.generate_script(dir.join(name), &text)?;
                tools.insert(tool, name);
                scripts.push(name);
            }
        }
        Ok(starlark::call("pool_toolchain", &self.attributes(&tools, &scripts)))
    }

    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec![
            format!("--extra_toolchains=//{GENERATED_DIR}:toolchain"),
            "--repo_env=BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN=1".into(),
        ];
        // The workspace decides whether C++ rules use toolchain resolution. These flags apply if they do not.
        if self.bazel_major() < 8 {
            flags.extend(
                ["crosstool_top", "host_crosstool_top"]
                    .map(|flag| format!("--{flag}=//{GENERATED_DIR}:toolchain_suite")),
            );
        }
        flags
    }

    fn attributes(&self, tools: &BTreeMap<&str, &str>, scripts: &[&str]) -> Value {
        let coverage = if self.variable("BAZEL_USE_LLVM_NATIVE_COVERAGE").is_some_and(|value| value == ["1"])
        {
            [&["-fprofile-instr-generate", "-fcoverage-mapping"][..], &["-fprofile-instr-generate"]]
        } else {
            [&["--coverage"][..], &["--coverage"]]
        };
        let literal_paths =
            if self.is_clang() { "-no-canonical-prefixes" } else { "-fno-canonical-system-headers" };
        let has_no_cxx_modules =
            self.is_clang() && self.compiler_major() >= 14 && self.context.bazel.compare_to(&[7, 7]).is_ge();
        json!({
            "name": "toolchain",
            "constraints": self.context.constraints(),
            "scripts": scripts,
            "has_suite": self.bazel_major() < 8,
            "cpu": self.context.legacy_cpu(),
            // Projects select on this name, and Bazel 5 has none for GCC.
            "compiler": if self.is_clang() || self.bazel_major() >= 6 { &self.compiler.kind } else { "compiler" },
            "toolchain_identifier": "local",
            "host_system_name": "local",
            "target_system_name": "local",
            "target_libc": "local",
            "abi_version": "local",
            "abi_libc_version": "local",
            "cxx_builtin_include_directories": self.compiler.include_directories,
            "tool_paths": tools,
            "compile_flags": self.compile_flags(),
            "conly_flags": self.variable("BAZEL_CONLYOPTS").filter(|_| self.bazel_major() >= 7),
            "cxx_flags": self.variable("BAZEL_CXXOPTS").unwrap_or(vec![self.standard().into()]),
            "dbg_compile_flags": ["-g"],
            "opt_compile_flags": ["-g0", "-O2", "-D_FORTIFY_SOURCE=1", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"],
            "unfiltered_compile_flags": [
                literal_paths,
                "-Wno-builtin-macro-redefined",
                "-D__DATE__=\"redacted\"",
                "-D__TIMESTAMP__=\"redacted\"",
                "-D__TIME__=\"redacted\"",
            ],
            "extra_flags_per_feature": has_no_cxx_modules.then(|| json!({ "use_module_maps": ["-Xclang", "-fno-cxx-modules"] })),
            "link_flags": self.link_flags(),
            "link_libs": self.variable("BAZEL_LINKLIBS").map_or_else(|| json!(self.libraries()), |configured| json!(configured)),
            "opt_link_flags": ["-Wl,--gc-sections"],
            "coverage_compile_flags": coverage[0],
            "coverage_link_flags": coverage[1],
            "supports_start_end_lib": !self.compiler.linker.is_empty(),
        })
    }

    fn compile_flags(&self) -> Vec<&str> {
        let (is_clang, major) = (self.is_clang(), self.compiler_major());
        let flags = [
            // Later versions of the configuration add this flag themselves.
            ("-U_FORTIFY_SOURCE", self.bazel_major() < 5),
            ("-fstack-protector", true),
            ("-Wall", true),
            ("-Wthread-safety", is_clang),
            ("-Wself-assign", is_clang),
            ("-Wunused-but-set-parameter", !is_clang || major >= 13),
            ("-Wno-free-nonheap-object", !is_clang || major >= 12),
            ("-fcolor-diagnostics", is_clang),
            ("-fno-omit-frame-pointer", true),
        ];
        flags.into_iter().filter_map(|(flag, applies)| applies.then_some(flag)).collect()
    }

    fn link_flags(&self) -> Vec<String> {
        let v1::Compiler { linker, path, .. } = self.compiler;
        let mut flags = Vec::from_iter((!linker.is_empty()).then(|| format!("-fuse-ld={linker}")));
        // Bazel before 7 does not quote the words of a parameter file.
        let search = Path::new(path).parent().map(|dir| format!("-B{}", dir.display()));
        flags.extend(search.filter(|flag| self.bazel_major() >= 7 || !flag.contains(' ')));
        // Without --no-as-needed, Debian's GCC drops a library that only registers itself.
        flags.extend(["-Wl,--no-as-needed", "-Wl,-z,relro,-z,now"].map(String::from));
        flags.extend((!self.is_clang()).then(|| "-pass-exit-codes".into()));
        flags.extend(self.variable("BAZEL_LINKOPTS").unwrap_or_default());
        flags
    }

    fn libraries(&self) -> Vec<&str> {
        let libraries = ["-lstdc++", "-lm"];
        if self.bazel_major() >= 7 && self.compiler.linker_has_push_state {
            libraries
                .into_iter()
                .flat_map(|name| ["-Wl,--push-state,-as-needed", name, "-Wl,--pop-state"])
                .collect()
        } else {
            libraries.into()
        }
    }

    /// Returns this Bazel's default standard, or the nearest that an old compiler has.
    fn standard(&self) -> &'static str {
        match (self.bazel_major(), self.compiler_major()) {
            (8.., 5..) => "-std=c++17",
            (6.., 5..) => "-std=c++14",
            _ => "-std=c++0x",
        }
    }

    /// Reads a list of options, such as `BAZEL_CXXOPTS`, that the workspace gives Bazel's own detection.
    fn variable(&self, name: &str) -> Option<Vec<String>> {
        let (mut options, mut characters) =
            (vec![String::new()], self.context.workspace.bazelrc.variable(name)?.chars());
        // Colons divide the options, and `%` escapes the next character, as in `-l%:libstdc++.a`.
        while let Some(character) = characters.next() {
            match character {
                ':' => options.push(String::new()),
                '%' => options.last_mut()?.extend(characters.next()),
                _ => options.last_mut()?.push(character),
            }
        }
        options.retain(|option| !option.is_empty());
        Some(options)
    }

    fn tool(&self, name: &str) -> &str {
        self.compiler.tools.get(name).map_or("/bin/false", String::as_str)
    }

    fn is_clang(&self) -> bool {
        self.compiler.kind == "clang"
    }

    fn compiler_major(&self) -> u32 {
        Version::leading(&self.compiler.version).map_or(0, |version| version.major())
    }

    fn bazel_major(&self) -> u32 {
        self.context.bazel.major()
    }
}
