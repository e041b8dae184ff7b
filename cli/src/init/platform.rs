//! Declares the Bazel platform that stands for a pool.

use std::collections::BTreeMap;

use headroom_proto::{PoolName, v1};
use serde_json::json;

use super::{
    GENERATED_DIR,
    context::{BuildContext, Toolchain},
    starlark,
};

impl BuildContext<'_> {
    /// Names a target of Bazel's `platforms` module. The canonical name works whatever MODULE.bazel lists.
    fn in_platforms(&self, target: &str) -> String {
        format!("{}platforms//{target}", if self.bazel.major() >= 6 { "@@" } else { "@" })
    }

    pub fn constraints(&self) -> [String; 2] {
        // The platforms that Bazel 6 brings know ppc64le only as ppc.
        let cpu = if self.arch == "ppc64le" && self.bazel.major() < 7 { "ppc" } else { self.arch };
        [self.in_platforms(&format!("cpu:{cpu}")), self.in_platforms("os:linux")]
    }

    /// Returns the pool's architecture as `--cpu` spells it.
    pub fn legacy_cpu(&self) -> &str {
        match self.arch {
            "x86_64" => "k8",
            "ppc64le" => "ppc",
            arch => arch,
        }
    }

    /// Lists the exec properties that select the pool. The pool `default` goes unnamed, so that a target's own
    /// properties can still select another.
    fn properties(&self) -> BTreeMap<&str, String> {
        let v1::Pool { name, fingerprint, .. } = self.pool;
        let pool = (name != PoolName::default().as_str()).then(|| ("Pool", name.clone()));
        // The platform repeats the default properties, since Bazel drops them once a platform has its own.
        let defaults = self.workspace.bazelrc.default_values("remote_default_exec_properties").into_iter();
        let defaults = defaults
            .filter_map(|pair| pair.split_once('='))
            .filter(|(key, _)| !key.eq_ignore_ascii_case("pool"));
        let defaults = defaults.map(|(key, value)| (key, value.into()));
        let software = match self.image {
            Some(image) => ("container-image", image.into()),
            None => ("pool-fingerprint", format!("{name}:{fingerprint}")),
        };
        defaults.chain(pool).chain([software]).collect()
    }

    /// Finds the platform that a local build runs on, whose constraints the workspace's toolchains may need.
    fn local_platform(&self, toolchain: &Toolchain) -> Option<&str> {
        let last = |flag| self.workspace.bazelrc.default_values(flag).pop();
        let named = last("extra_execution_platforms").and_then(|list| list.split(',').next());
        let host = match self.bazel.major() {
            ..8 => "@local_config_platform//:host",
            _ => "@bazel_tools//tools:host_platform",
        };
        let named =
            named.or(last("host_platform")).filter(|label| !label.is_empty() && !label.ends_with("all"));
        named.or(matches!(toolchain, Toolchain::Workspace(_)).then_some(host))
    }

    /// Declares the platform. It carries the exec properties because Bazel crashes if it gets
    /// `--remote_default_exec_properties` twice, as it does when the config is given twice.
    pub fn platform(&self, toolchain: &Toolchain) -> String {
        let parent = self.local_platform(toolchain);
        let is_like_client = parent.is_some() && self.arch == self.client_arch;
        starlark::call(
            "platform",
            &json!({
                "name": "platform",
                "parents": parent.map(|parent| [parent]),
                "constraint_values": (!is_like_client).then(|| self.constraints()),
                "exec_properties": self.properties(),
            }),
        )
    }

    /// Lists the flags that make Bazel run actions on the platform, or else on one of those named in `others`.
    pub fn platform_flags(&self, toolchain: &Toolchain, others: &[String]) -> Vec<String> {
        let label = |name: &str| format!("//{GENERATED_DIR}:{name}");
        let all: Vec<_> =
            ["platform"].into_iter().chain(others.iter().map(String::as_str)).map(label).collect();
        let mut flags = vec![format!("--extra_execution_platforms={}", all.join(","))];
        if matches!(toolchain, Toolchain::Workspace(_)) {
            return flags;
        }
        flags.push(format!("--host_platform={}", label("platform")));
        // Bazel builds for the host unless it is told otherwise, so a config that cross-compiles keeps working.
        if self.arch == self.client_arch {
            return flags;
        }
        let mut target = vec![("platforms", label("platform"))];
        // Older projects still select on `--cpu` and `--host_cpu`.
        if self.bazel.major() < 9 {
            target.extend(["cpu", "host_cpu"].map(|flag| (flag, self.legacy_cpu().into())));
        }
        target.retain(|(flag, _)| self.workspace.bazelrc.default_values(flag).is_empty());
        flags.extend(target.into_iter().map(|(flag, value)| format!("--{flag}={value}")));
        flags
    }
}
