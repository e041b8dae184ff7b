"""A C++ toolchain for a compiler that is installed on a pool's workers."""

load("@bazel_tools//tools/cpp:cc_toolchain_config_lib.bzl", "feature", "flag_group", "flag_set", "tool_path")

_CXX = ["c++-compile", "c++-header-parsing", "c++-module-codegen", "c++-module-compile", "linkstamp-compile"]
_COMPILE = _CXX + ["assemble", "c-compile", "lto-backend", "preprocess-assemble"]
_LINK = ["c++-link-dynamic-library", "c++-link-executable", "c++-link-nodeps-dynamic-library"]

def _flags(actions, flags):
    return flag_set(actions = actions, flag_groups = [flag_group(flags = flags)])

def _config(ctx):
    # With these, the compiler reports its own headers by the paths that it lists for them.
    literal_paths = "-fno-canonical-system-headers" if ctx.attr.kind == "gcc" else "-Wno-unused-command-line-argument"
    timeless = ["-Wno-builtin-macro-redefined"] + ['-D__%s__="redacted"' % name for name in ["DATE", "TIME", "TIMESTAMP"]]
    defaults = [_flags(_COMPILE, [literal_paths, "-fno-omit-frame-pointer"] + timeless)]
    if ctx.attr.standard:
        defaults.append(_flags(_CXX, ["-std=" + ctx.attr.standard]))
    return cc_common.create_cc_toolchain_config_info(
        ctx = ctx,
        toolchain_identifier = ctx.label.name,
        compiler = ctx.attr.kind,
        target_cpu = ctx.attr.cpu,
        target_libc = "glibc",
        target_system_name = ctx.attr.cpu + "-linux-gnu",
        cxx_builtin_include_directories = ctx.attr.include_directories,
        tool_paths = [tool_path(name = name, path = path) for name, path in ctx.attr.tools.items()],
        features = [
            feature(name = "default_compile_flags", enabled = True, flag_sets = defaults),
            feature(name = "opt", flag_sets = [
                _flags(_COMPILE, ["-g0", "-O2", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"]),
                _flags(_LINK, ["-Wl,--gc-sections"]),
            ]),
            feature(name = "dbg", flag_sets = [_flags(_COMPILE, ["-g"])]),
            feature(name = "supports_pic", enabled = True),
            feature(name = "supports_dynamic_linker", enabled = True),
            feature(name = "default_link_libs", enabled = True, flag_sets = [_flags(_LINK, ["-lstdc++", "-lm"])]),
        ],
    )

_toolchain_config = rule(
    implementation = _config,
    attrs = {
        "cpu": attr.string(),
        "include_directories": attr.string_list(),
        "kind": attr.string(),
        "standard": attr.string(),
        "tools": attr.string_dict(),
    },
    provides = [CcToolchainConfigInfo],
)

def pool_toolchain(name, constraints, **compiler):
    """Its files are on the workers already, so it has no inputs."""
    manual = ["manual"]
    native.filegroup(name = name + "_no_files", tags = manual)
    _toolchain_config(name = name + "_config", tags = manual, **compiler)
    native.cc_toolchain(
        name = name + "_cc",
        toolchain_config = name + "_config",
        supports_param_files = True,
        tags = manual,
        **{kind + "_files": name + "_no_files" for kind in ["all", "compiler", "dwp", "linker", "objcopy", "strip"]}
    )
    native.toolchain(
        name = name,
        exec_compatible_with = constraints,
        target_compatible_with = constraints,
        toolchain = name + "_cc",
        toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
    )
