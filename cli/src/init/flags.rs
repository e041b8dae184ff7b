//! Lists the Bazel flags that send a workspace's actions to the farm.

use std::collections::BTreeMap;

use headroom_client::connect::ServerUrl;
use headroom_proto::wire::NO_EVENT_FILES_HEADER;

use super::context::BuildContext;

/// Lists the flags that every workspace gets, beside those that name the server.
pub fn common(context: &BuildContext) -> Vec<String> {
    let fixed = [
        // Bazel would otherwise look for results in another cache than the one that the workers fill.
        "--remote_cache=",
        "--jobs=200",
        "--remote_timeout=600",
        "--remote_retries=20",
        "--grpc_keepalive_time=30s",
        "--incompatible_strict_action_env",
    ];
    let mut flags = Vec::from(fixed.map(String::from));
    // Bazel 4 refuses a disk cache beside remote execution.
    flags.extend((context.bazel.major() < 5).then(|| "--disk_cache=".into()));
    flags.extend(chunking(context));
    if context.bazel.compare_to(&[6, 5]).is_ge() {
        flags.push("--experimental_remote_cache_eviction_retries=5".into());
    }
    flags.extend(path_flags(context));
    flags
}

/// Lists the flags that make Bazel move large files as chunks, which it can from 8.7 and from 9.1.
fn chunking(context: &BuildContext) -> Vec<String> {
    let is_from = |minor_of_8, minor_of_9| {
        let first = if context.bazel.major() < 9 { [8, minor_of_8] } else { [9, minor_of_9] };
        context.bazel.compare_to(&first).is_ge()
    };
    let has_disk_cache = context.workspace.bazelrc.all_values("disk_cache").iter().any(|dir| !dir.is_empty());
    let chunking = "--experimental_remote_cache_chunking".to_owned();
    if is_from(8, 2) {
        vec![chunking]
    } else if is_from(7, 1) && !has_disk_cache {
        // With a disk cache, which a user's own bazelrc may set, these releases write one chunk in place of the whole file.
        vec![chunking, "--disk_cache=".into()]
    } else {
        Vec::new()
    }
}

/// Lists the flags that send Bazel's downloads to `server`. Bazel fetches by itself what the server will not. Bazel 4
/// and 5 cannot do that, and so get no flags.
pub fn downloader(context: &BuildContext, server: &ServerUrl) -> Vec<String> {
    if context.bazel.major() < 6 {
        return Vec::new();
    }
    vec![
        format!("--experimental_remote_downloader={server}"),
        "--experimental_remote_downloader_local_fallback".into(),
    ]
}

/// Lists the flags that report each build to `server`, unless the workspace reports to a service of its own.
pub fn build_events(context: &BuildContext, server: &ServerUrl, instance: &str) -> Vec<String> {
    if context.bazel.major() < 6
        || context.workspace.bazelrc.default_values("bes_backend").iter().any(|url| !url.is_empty())
    {
        return Vec::new();
    }
    let experimental_before = |major| if context.bazel.major() < major { "experimental_" } else { "" };
    vec![
        format!("--bes_backend={server}"),
        format!("--bes_instance_name={instance}"),
        format!("--bes_results_url={}/build?id=", server.for_http()),
        // A build then never fails because of its events, and does not wait for them.
        "--bes_upload_mode=fully_async".into(),
        format!("--{}build_event_upload_max_retries=10", experimental_before(9)),
        // Bazel 6 would otherwise ask about every local file that an event names.
        format!("--{}remote_build_event_upload=minimal", experimental_before(7)),
        format!("--remote_header={NO_EVENT_FILES_HEADER}=1"),
    ]
}

/// Gives actions the workers' PATH, which Bazel's own would hide, unless the workspace chooses one itself.
fn path_flags(context: &BuildContext) -> Vec<String> {
    let Some(path) = context.toolset.environment.get("PATH") else { return Vec::new() };
    let is_unset = |flag: &&str| {
        !context
            .workspace
            .bazelrc
            .default_values(flag)
            .iter()
            .any(|value| value.split('=').next() == Some("PATH"))
    };
    let of_actions = ["action_env", "host_action_env"].into_iter().filter(is_unset);
    let mut flags: Vec<_> = of_actions.map(|flag| format!("--{flag}=PATH={path}")).collect();
    // Repository rules run on the client, and would get that PATH too. Bazel 4 cannot take a name alone here.
    if is_unset(&"action_env") && is_unset(&"repo_env") && context.bazel.major() >= 5 {
        flags.push("--repo_env=PATH".into());
    }
    flags
}

/// Puts `remote` ahead of every strategy that the workspace sets, under any of its configs.
pub fn strategies(context: &BuildContext) -> Vec<String> {
    let bazelrc = &context.workspace.bazelrc;
    // An empty list restores Bazel's own order, which begins with `remote`.
    let default = bazelrc.default_values("spawn_strategy").last().map(|configured| remote_first(configured));
    let mut flags = vec![format!("--spawn_strategy={}", default.unwrap_or_default())];

    let mut by_mnemonic = BTreeMap::new();
    // Up to 0.4.35, JAX's build.py writes this strategy into a file that may not exist yet.
    by_mnemonic.extend(context.workspace.jax().is_some().then_some(("Genrule", "local")));
    by_mnemonic
        .extend(bazelrc.all_values("genrule_strategy").into_iter().map(|configured| ("Genrule", configured)));
    by_mnemonic.extend(bazelrc.all_values("strategy").into_iter().filter_map(|pair| pair.split_once('=')));
    flags.extend(
        by_mnemonic
            .iter()
            .map(|(mnemonic, configured)| format!("--strategy={mnemonic}={}", remote_first(configured))),
    );

    let by_pattern =
        bazelrc.all_values("strategy_regexp").into_iter().filter_map(|pair| pair.rsplit_once('='));
    flags
        .extend(by_pattern.map(|(pattern, configured)| {
            format!("--strategy_regexp={pattern}={}", remote_first(configured))
        }));
    flags
}

/// Keeps the workspace's choice for the actions that cannot run remotely. Bazel refuses a strategy that the
/// client lacks, such as `darwin-sandbox`, so only names that every client has are written.
fn remote_first(configured: &str) -> String {
    let worker = configured.contains("worker").then_some("worker");
    let sandboxed = configured.contains("sandbox").then_some("sandboxed");
    [Some("remote"), worker, sandboxed, Some("local")].into_iter().flatten().collect::<Vec<_>>().join(",")
}
