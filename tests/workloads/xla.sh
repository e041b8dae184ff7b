#!/usr/bin/env bash
# xla.sh [--source] DIR [BAZEL_MAJOR]: makes DIR a Bazel workspace that compiles real XLA code.
# Headers and the CPU runtime come from the tensorflow-cpu wheel. --source adds hlo_evaluator.cc and
# its neighbours from Debian sid's source package of the same version.
# DOWNLOADS names a folder in which to keep the archives (default DIR/downloads).
set -euo pipefail
version=2.14.1
wheel_sha256=7f9d705b4d57acc5835de9d926515a70535e3a178a89ad59f0d380503b69f705
source_sha256=9dfff0627def4e999f66a80d0fb57fd0651d12d525dcd67d6c24f1e9bca72b93
xla=tensorflow/compiler/xla

with_source=false
if [[ ${1:-} == --source ]]; then with_source=true; shift; fi
[[ $# == [12] ]] || { echo "usage: xla.sh [--source] DIR [BAZEL_MAJOR]" >&2; exit 2; }
offline=$(cd "$(dirname "$0")/offline" && pwd)
downloads=$(realpath -m "${DOWNLOADS:-$1/downloads}")
if [[ -n $(ls -A "$1" 2>/dev/null) && ! -e $1/.xla-workload ]]; then
  echo "$1 is not empty and was not made by this script" >&2
  exit 1
fi
mkdir -p "$1" "$downloads"
cd "$1"
touch .xla-workload
rm -rf include lib runtime src visitors tensorflow
"$offline/init.sh" "${2:-7}" .
echo downloads >>.bazelignore

wheel=$downloads/tensorflow_cpu-$version-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl
[[ -f $wheel ]] || "$("$offline/../../../tests/setup/tool" pip)" -m pip download -q --no-deps --only-binary :all: --python-version 3.11 \
  --platform manylinux2014_x86_64 -d "$downloads" "tensorflow-cpu==$version"
sha256sum --quiet -c <<<"$wheel_sha256  $wheel"
"$("$offline/../../../tests/setup/tool" unzip)" -q "$wheel" 'tensorflow/include/*' 'tensorflow/xla_aot_runtime_src/*' 'tensorflow/libtensorflow_*'
mkdir lib visitors src
mv tensorflow/include include
mv tensorflow/xla_aot_runtime_src runtime
mv tensorflow/libtensorflow_* lib
rmdir tensorflow

# The script generates one translation unit for each element type, and one with all of them.
header=$xla/hlo/evaluator/hlo_evaluator_typed_visitor.h
unit() { printf '#include "%s"\nnamespace xla {\n%s\n}\n' "$header" "$2" >"visitors/$1.cc"; }
instances=$(sed -n 's/^extern template/template/p' "include/$header")
unit all "$instances"
while read -r line; do
  unit "$(sed -E 's/.*<([a-zA-Z]+::)?([^,>]+).*/\2/' <<<"$line")" "$line"
done <<<"$instances"

if $with_source; then
  tarball=$downloads/tensorflow_$version+dfsg.orig.tar.xz
  [[ -f $tarball ]] || "$offline/debian-source.sh" sid tensorflow "$downloads"
  sha256sum --quiet -c <<<"$source_sha256  $tarball"
  tar -xf "$tarball" -C src --strip-components=4 --wildcards --no-wildcards-match-slash \
    "*/$xla/*.cc" "*/$xla/hlo/ir/*.cc" "*/$xla/hlo/evaluator/hlo_evaluator.cc"
  # The wheel has a header for each library that TensorFlow links. Drop the rest, tests included.
  find src -name '*.cc' | while read -r f; do
    h=${f#src/}
    [[ -f include/$xla/${h%.cc}.h ]] || rm "$f"
  done
fi

cat >evaluate_test.cc <<'CC'
#include "tensorflow/compiler/xla/hlo/evaluator/hlo_evaluator.h"
#include "tensorflow/compiler/xla/service/hlo_parser.h"

int main() {
  auto module = xla::ParseAndReturnUnverifiedModule(R"(
    HloModule m
    ENTRY e {
      a = f32[] constant(6)
      b = f32[] constant(7)
      ROOT r = f32[] multiply(a, b)
    })");
  xla::HloEvaluator evaluator;
  auto result = evaluator.Evaluate(*module.value(), absl::Span<const xla::Literal* const>());
  return result.value().Get<float>({}) == 42 ? 0 : 1;
}
CC

cat >BUILD <<'BZL'
load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "headers",
    hdrs = glob(["include/**", "runtime/**/*.h"], exclude = ["**/*.so"]),
    defines = ["EIGEN_MAX_ALIGN_BYTES=64"],
    includes = [
        "include",
        "include/external/com_googlesource_code_re2",
        "include/external/farmhash_archive/src",
        "include/external/llvm-project/llvm/include",
        "include/external/llvm-project/mlir/include",
        "runtime",
    ],
)

SOURCES = [
    (prefix + f.split("/")[-1][:-3], f)
    for prefix, pattern in [("visitor_", "visitors/*.cc"), ("", "runtime/**/*.cc"), ("", "src/**/*.cc")]
    for f in glob([pattern], allow_empty = True)
]

# One target per unit. Where the wheel and the source package both have a file, one copy is built.
UNITS = dict(SOURCES)

[cc_library(
    name = name,
    srcs = [src],
    copts = ["-g"] if name == "visitor_all" else [],
    linkstatic = True,
    deps = [":headers"],
) for name, src in UNITS.items()]

filegroup(
    name = "light",
    srcs = [
        "cpu_function_runtime",
        "custom_call_status",
        "env_time",
        "executable_run_options",
        "runtime_custom_call_status",
        "runtime_fork_join",
        "runtime_fp16",
        "runtime_key_value_sort",
        "runtime_pow",
        "runtime_topk",
    ],
)

EVALUATOR = ["hlo_evaluator"] if "hlo_evaluator" in UNITS else []

filegroup(name = "heavy", srcs = ["visitor_all"] + EVALUATOR)

filegroup(name = "mixed", srcs = ["heavy", "light", "visitor_bool", "visitor_float"])

# Runs the evaluator compiled here, if there is one. The rest of XLA is the wheel's 523 MiB library.
cc_test(
    name = "evaluate_test",
    srcs = ["evaluate_test.cc"] + glob(["lib/*"]),
    tags = ["manual"],
    deps = [":headers"] + EVALUATOR,
)
BZL

cat >>.bazelrc <<'RC'
build -c opt --force_pic --cxxopt=-std=c++17 --copt=-w
# GCC skips garbage collection, so the same compiles take about 40% more memory.
build:hungry --copt=--param=ggc-min-heapsize=8388608
RC
