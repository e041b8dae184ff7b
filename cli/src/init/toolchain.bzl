"""A C++ toolchain for a compiler that is installed on a pool's workers."""

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

_LIST_HEADERS = """
output=$1
shift
{
  echo 'module "crosstool" [system] {'
  find -L "$@" -type f 2>/dev/null | LC_ALL=C sort -u | sed 's/[\\\\"]/\\\\&/g; s/.*/  textual header "&"/'
  echo '}'
} >"$output"
"""

def _module_map(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".modulemap")
    ctx.actions.run_shell(
        outputs = [output],
        arguments = [output.path] + ctx.attr.directories,
        command = _LIST_HEADERS,
        mnemonic = "SystemModuleMap",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

# clang's layering check needs a list of the system's headers, which only a worker can make.
_system_module_map = rule(implementation = _module_map, attrs = {"directories": attr.string_list()})

def pool_toolchain(name, constraints, scripts, has_suite, **config):
    """Declares Bazel's own Unix toolchain with the pool's facts.

    Args:
      name: The name of the toolchain.
      constraints: The pool's CPU and operating system.
      scripts: The files of this package that `tool_paths` names. The other tools are on the workers.
      has_suite: Whether to declare a target for --crosstool_top, which Bazel 8 has dropped.
      **config: The attributes of Bazel's `cc_toolchain_config`.
    """
    manual = ["manual"]
    native.filegroup(name = name + "_no_files", tags = manual)
    native.filegroup(name = name + "_scripts", srcs = scripts, tags = manual)
    cc_toolchain_config(name = name + "_config", tags = manual, **config)
    is_clang = config["compiler"] == "clang"
    if is_clang:
        _system_module_map(name = name + "_headers", directories = config["cxx_builtin_include_directories"], tags = manual)
    native.cc_toolchain(
        name = name + "_cc",
        all_files = name + "_scripts",
        ar_files = name + "_scripts",
        as_files = name + "_no_files",
        compiler_files = name + "_scripts",
        dwp_files = name + "_no_files",
        linker_files = name + "_no_files",
        module_map = name + "_headers" if is_clang else None,
        objcopy_files = name + "_no_files",
        strip_files = name + "_no_files",
        supports_header_parsing = "parse_headers" in config["tool_paths"],
        supports_param_files = True,
        tags = manual,
        toolchain_config = name + "_config",
    )
    native.toolchain(
        name = name,
        exec_compatible_with = constraints,
        tags = manual,
        target_compatible_with = constraints,
        toolchain = name + "_cc",
        toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
    )
    if has_suite:
        native.cc_toolchain_suite(name = name + "_suite", toolchains = {config["cpu"]: name + "_cc"}, tags = manual)
