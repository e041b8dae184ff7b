//! Lists what a checkout of JAX needs, which depends on its version.

use headroom_proto::platform::Version;

use super::context::BuildContext;

/// Lists the whole bazelrc lines that this version needs beside the usual flags.
pub fn lines(version: &Version) -> Vec<&'static str> {
    if version.compare_to(&[0, 3, 17]).is_ge() {
        return Vec::new();
    }
    // Before 0.3.17, build.py passes the config on a `common` line. Every command must then know the config, and the
    // strategy on JAX's `build` line comes later. A pattern overrides that strategy for everything but tests.
    vec![
        "common:headroom --logging=3",
        "build:headroom --strategy_regexp=.*=remote,local",
        "build:headroom --strategy=TestRunner=remote,local",
    ]
}

/// Returns the command that builds this version of jaxlib on the farm.
pub fn command(version: &Version) -> String {
    let subcommand = if version.compare_to(&[0, 4, 35]).is_le() { "" } else { " build --wheels=jaxlib" };
    format!("python build/build.py{subcommand} --bazel_options=--config=headroom")
}

/// Says whether the build downloads its clang, which exists only for some architectures.
pub fn is_hermetic(version: &Version, context: &BuildContext) -> bool {
    let has_clang = match context.arch {
        "x86_64" => true,
        "aarch64" => version.compare_to(&[0, 7, 2]).is_ge(),
        _ => false,
    };
    has_clang && context.workspace.has_ml_toolchain()
}

/// Lists what the workers need for a build with JAX's own toolchain.
pub fn warnings(version: &Version, context: &BuildContext) -> Vec<String> {
    let (pool, arch, client_arch) = (&context.pool.name, context.arch, context.client_arch);
    let mut warnings = Vec::new();
    if client_arch != arch {
        warnings.push(format!(
            "this machine is {client_arch} and pool \"{pool}\" is {arch}. JAX's build chooses its toolchain, and runs what it \
             builds, on the client, so run it on a {arch} host."
        ));
    }
    if !is_hermetic(version, context) {
        let compilers = context.toolset.compilers.iter();
        let compilers = compilers.map(|found| format!("{} ({} {})", found.path, found.kind, found.version));
        let compilers = Some(compilers.collect::<Vec<_>>().join(" and ")).filter(|all| !all.is_empty());
        warnings.push(format!(
            "JAX {version} on {arch} uses the client's compiler, by its path, so the workers need the same one there. The pool has {}.",
            compilers.as_deref().unwrap_or("none")
        ));
    }
    for (hermetic_from, what) in [(29, "Python"), (32, "CUDA, if you build for it,")] {
        if version.compare_to(&[0, 4, hermetic_from]).is_lt() {
            warnings.push(format!("{what} must be at the same path on the workers as on the client."));
        }
    }
    warnings
}
