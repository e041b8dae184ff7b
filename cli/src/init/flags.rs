//! The Bazel flags that send a workspace's actions to the farm.

use std::collections::BTreeMap;

use super::context::Setting;

/// Lists the flags that every workspace gets, beside those that name the server.
pub fn usual(setting: &Setting) -> Vec<String> {
    let usual = [
        // Bazel would otherwise look for results in another cache than the one that the workers fill.
        "--remote_cache=",
        "--jobs=200",
        "--remote_timeout=600",
        "--remote_retries=20",
        "--grpc_keepalive_time=30s",
        "--incompatible_strict_action_env",
    ];
    let mut flags = Vec::from(usual.map(String::from));
    // Bazel 4 refuses a disk cache beside remote execution.
    flags.extend((setting.bazel.major() < 5).then(|| "--disk_cache=".into()));
    if setting.bazel.compare_to(&[6, 5]).is_ge() {
        flags.push("--experimental_remote_cache_eviction_retries=5".into());
    }
    flags.extend(path(setting));
    flags
}

/// Gives actions the workers' PATH, which Bazel's own would hide, unless the workspace chooses one itself.
fn path(setting: &Setting) -> Vec<String> {
    let Some(path) = setting.toolset.environment.get("PATH") else { return Vec::new() };
    let is_unset = |flag: &&str| {
        !setting
            .workspace
            .bazelrc
            .default_values(flag)
            .iter()
            .any(|value| value.split('=').next() == Some("PATH"))
    };
    let of_actions = ["action_env", "host_action_env"].into_iter().filter(is_unset);
    let mut flags: Vec<_> = of_actions.map(|flag| format!("--{flag}=PATH={path}")).collect();
    // Repository rules run on the client, and would get that PATH too. Bazel 4 cannot take a name alone here.
    if is_unset(&"action_env") && is_unset(&"repo_env") && setting.bazel.major() >= 5 {
        flags.push("--repo_env=PATH".into());
    }
    flags
}

/// Puts `remote` ahead of every strategy that the workspace sets, under any of its configs.
pub fn strategies(setting: &Setting) -> Vec<String> {
    let bazelrc = &setting.workspace.bazelrc;
    // An empty list restores Bazel's own order, which begins with `remote`.
    let default = bazelrc.default_values("spawn_strategy").last().map(|own| remote_first(own));
    let mut flags = vec![format!("--spawn_strategy={}", default.unwrap_or_default())];

    let mut by_mnemonic = BTreeMap::new();
    // Up to 0.4.35, JAX's build.py writes this one into a file that may not exist yet.
    by_mnemonic.extend(setting.workspace.jax().is_some().then_some(("Genrule", "local")));
    by_mnemonic.extend(bazelrc.all_values("genrule_strategy").into_iter().map(|own| ("Genrule", own)));
    by_mnemonic.extend(bazelrc.all_values("strategy").into_iter().filter_map(|pair| pair.split_once('=')));
    flags.extend(
        by_mnemonic.iter().map(|(mnemonic, own)| format!("--strategy={mnemonic}={}", remote_first(own))),
    );

    let by_pattern =
        bazelrc.all_values("strategy_regexp").into_iter().filter_map(|pair| pair.rsplit_once('='));
    flags.extend(
        by_pattern.map(|(pattern, own)| format!("--strategy_regexp={pattern}={}", remote_first(own))),
    );
    flags
}

/// Keeps the workspace's choice for the actions that cannot run remotely. Bazel refuses a strategy that the
/// client lacks, such as `darwin-sandbox`, so only names that every client has are written.
fn remote_first(own: &str) -> String {
    let worker = own.contains("worker").then_some("worker");
    let sandboxed = own.contains("sandbox").then_some("sandboxed");
    [Some("remote"), worker, sandboxed, Some("local")].into_iter().flatten().collect::<Vec<_>>().join(",")
}
