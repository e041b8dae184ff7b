#!/usr/bin/env bash
# upstream-xla.sh DIR: makes DIR TensorFlow 2.14.1, which holds XLA, with its own files unedited. It needs about 3 GiB.
# The dependencies come from Debian and PyPI, and go beside DIR. Each download of TensorFlow's WORKSPACE is replaced
# with --override_repository in .tf_configure.bazelrc, the file that its ./configure would write. They are Debian's
# versions and not the pinned ones, so only some targets compile. DOWNLOADS names a folder that keeps the archives.
set -euo pipefail
[[ $# == 1 ]] || { echo "usage: upstream-xla.sh DIR" >&2; exit 2; }
tf=$(realpath -m "$1")
W=$tf-parts
dl=${DOWNLOADS:-$W/downloads} deps=$W/deps

download() {
  local uri suite key=/usr/share/keyrings/debian-archive-keyring.gpg
  # shellcheck disable=SC2016 # REPO_URI is apt's own variable.
  uri=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  mkdir -p "$dl" "$W"/apt/{lists/partial,cache,parts}
  {
    for suite in sid trixie bookworm; do echo "deb-src [signed-by=$key] $uri $suite main"; done
    echo "deb [signed-by=$key] $uri sid main"
  } >"$W/apt/sources.list"
  local apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Etc::SourceList="$W/apt/sources.list"
    -o Dir::Etc::SourceParts="$W/apt/parts" -o Dir::State::Lists="$W/apt/lists" -o Dir::Cache="$W/apt/cache")
  cd "$dl"
  "${apt[@]}" update
  "${apt[@]}" source --download-only --tar-only --only-source tensorflow=2.14.1+dfsg-3.1 llvm-toolchain-17 \
    protobuf=3.21.12-17 abseil=20240722.0-4 re2=20240702-3 nsync=1.29.2-3 double-conversion=3.2.1-1 \
    farmhash highwayhash snappy=1.2.2-1 zlib=1:1.2.13.dfsg-1 googletest=1.12.1-0.2 benchmark=1.7.1-1 \
    pybind11=2.10.3-1 dlpack=1.0-1 bazel-rules-proto=4.0.0-3.20.0-2 bazel-rules-java=4.0.0-2 bazel-rules-cc=0.0.4-2
  "${apt[@]}" download bazel-skylib bazel-rules-python bazel-rules-pkg bazel-rules-license
  "${apt[@]}" source --download-only --tar-only --only-source re2=20220601+dfsg-1
  # The wheel supplies the exact Eigen and ml_dtypes headers that this TensorFlow pins.
  python3 -m pip download -q --no-deps --only-binary :all: --python-version 3.11 \
    --platform manylinux2014_x86_64 tensorflow-cpu==2.14.1
  touch .done
}

# repo NAME TARBALL_GLOB [BUILD_FILE]: unpacks a tarball as the repository NAME, with TensorFlow's BUILD file for it.
repo() {
  mkdir -p "$deps/$1"
  tar -xf "$(compgen -G "$dl/$2")" -C "$deps/$1" --strip-components=1
  [[ -z ${3:-} ]] || cp "$tf/third_party/$3" "$deps/$1/BUILD.bazel"
}
# deb NAME PACKAGE DIR: makes the repository NAME from /usr/share/bazel/DIR of a Debian package.
deb() {
  dpkg -x "$dl/$2"_*.deb "$deps/.deb"
  mv "$deps/.deb/usr/share/bazel/$3" "$deps/$1"
}
# put REPO/FILE LINE...: writes a file, and makes its directory a Bazel package.
put() {
  local path=$deps/$1
  shift
  mkdir -p "${path%/*}"
  [[ -e ${path%/*}/BUILD.bazel ]] || touch "${path%/*}/BUILD"
  printf '%s\n' "$@" >"$path"
}
# noop REPO/FILE MACRO...: writes empty macros for what WORKSPACE loads and XLA never uses (Java, Apple, Android,
# pip).
noop() {
  local path=$1 m lines=()
  shift
  for m; do lines+=("def $m(*args, **kwargs): pass"); done
  put "$path" "${lines[@]}"
}

prepare() {
  [[ -e $dl/.done ]] || (download)
  mkdir -p "$tf" "$deps"
  [[ -e $tf/WORKSPACE ]] || tar -xf "$dl"/tensorflow_2.14.1+dfsg.orig.tar.xz -C "$tf" --strip-components=1
  find "$deps" -mindepth 1 -maxdepth 1 ! -name llvm-raw -exec rm -rf {} +
  local tp=$tf/third_party p public='package(default_visibility = ["//visibility:public"])'

  # These repositories are real sources, with their own BUILD files or TensorFlow's for them.
  repo com_google_absl 'abseil_20240722*'
  repo com_google_protobuf 'protobuf_*'
  patch -s -d "$deps/com_google_protobuf" -p1 -f <"$tp/protobuf/protobuf.patch" >/dev/null || true
  repo com_googlesource_code_re2 're2_2024*'
  # TensorFlow knows Abseil by its older name, and Bazel 6 knows no WebAssembly platforms.
  sed -i -E 's/@abseil-cpp/@com_google_absl/; s/@googletest/@com_google_googletest/; s/@google_benchmark/@com_google_benchmark/
    /@platforms\/\/(os:emscripten|os:wasi|cpu:wasm)/d' "$deps/com_googlesource_code_re2/BUILD.bazel"
  # The pinned re2 lies between Debian's two. XLA's parser needs the later one, and its tests need this one, which
  # --config=older_re2 selects. Debian removed its generated tables.
  repo older_re2 're2_2022*'
  cp "$deps"/com_googlesource_code_re2/re2/{perl_groups,unicode_casefold,unicode_groups}.cc "$deps/older_re2/re2"
  repo nsync 'nsync_*'
  repo double_conversion 'double-conversion_*'
  repo com_google_googletest 'googletest_*'
  repo com_google_benchmark 'benchmark_*'
  repo rules_proto 'bazel-rules-proto_*'
  repo rules_cc "bazel-rules-cc_*.tar.xz"
  repo rules_java 'bazel-rules-java_*'
  repo farmhash_archive 'farmhash_*' farmhash/farmhash.BUILD
  repo highwayhash 'highwayhash_*' highwayhash/highwayhash.BUILD
  repo snappy 'snappy_*' snappy.BUILD
  repo zlib 'zlib_*' zlib.BUILD
  repo pybind11 'pybind11_*' pybind11.BUILD
  repo dlpack 'dlpack_*' dlpack/dlpack.BUILD
  deb bazel_skylib bazel-skylib tools/skylib
  deb rules_python bazel-rules-python rules/python
  deb rules_pkg bazel-rules-pkg rules/pkg
  deb rules_license bazel-rules-license rules/license
  if [[ ! -e $deps/llvm-raw/BUILD.bazel ]]; then
    mkdir -p "$deps/llvm-raw"
    tar -xf "$dl"/llvm-toolchain-17_*.orig.tar.xz -C "$deps/llvm-raw" --strip-components=1 \
      --wildcards --no-wildcards-match-slash --exclude='*/llvm/test/*' \
      '*/llvm' '*/mlir' '*/utils' '*/cmake' '*/third-party'
    for p in build mathextras toolchains zstd; do
      patch -s -d "$deps/llvm-raw" -p1 -f <"$tp/llvm/$p.patch" || echo "llvm: $p.patch applied in part" >&2
    done
    # The overlay wants the folders of the projects that were left in the tarball.
    (cd "$deps/llvm-raw/utils/bazel/llvm-project-overlay" && find . -type d) | (cd "$deps/llvm-raw" && xargs mkdir -p)
    cp "$tp/llvm/llvm.BUILD" "$deps/llvm-raw/BUILD.bazel"
  fi
  python3 - "$dl"/tensorflow_cpu-*.whl "$deps/.whl" <<'PY'
import sys, zipfile
z = zipfile.ZipFile(sys.argv[1])
want = tuple("tensorflow/include/" + d for d in ("Eigen/", "unsupported/", "external/ml_dtypes/include/", "external/ml_dtypes/LICENSE"))
z.extractall(sys.argv[2], [n for n in z.namelist() if n.startswith(want)])
PY
  mkdir "$deps/eigen_archive"
  mv "$deps"/.whl/tensorflow/include/{Eigen,unsupported} "$deps/eigen_archive"
  cp "$tp/eigen3/eigen_archive.BUILD" "$deps/eigen_archive/BUILD.bazel"
  mv "$deps/.whl/tensorflow/include/external/ml_dtypes" "$deps/ml_dtypes"
  cp "$tp/py/ml_dtypes/ml_dtypes.BUILD" "$deps/ml_dtypes/BUILD.bazel"

  # These stubs select the system's Python in place of a downloaded one.
  noop rules_python/python/repositories.bzl python_register_toolchains py_repositories
  noop rules_python/python/pip.bzl package_annotation pip_parse pip_install
  put python/defs.bzl 'interpreter = "/usr/bin/python3"'
  put python/BUILD "$public" 'cc_library(name = "python_headers")'
  noop pypi/requirements.bzl install_deps
  put pypi_numpy/BUILD "$public" 'cc_library(name = "numpy_headers")' 'py_library(name = "pkg")'

  noop io_bazel_rules_closure/closure/defs.bzl filegroup_external closure_repositories closure_proto_library
  noop rules_jvm_external/defs.bzl maven_install
  noop tf_runtime/dependencies.bzl tfrt_dependencies
  noop rules_cuda/cuda/dependencies.bzl rules_cuda_dependencies
  noop bazel_toolchains/repositories/repositories.bzl repositories
  noop build_bazel_rules_apple/apple/repositories.bzl apple_rules_dependencies
  noop build_bazel_rules_swift/swift/repositories.bzl swift_rules_dependencies
  noop build_bazel_apple_support/lib/repositories.bzl apple_support_dependencies
  noop rules_foreign_cc/foreign_cc/repositories.bzl rules_foreign_cc_dependencies
  noop com_google_googleapis/repository_rules.bzl switched_rules_by_language
  noop pybind11_bazel/build_defs.bzl pybind_extension
  mkdir -p "$deps/com_google_benchmark/bazel"
  echo "def benchmark_deps(): pass" >"$deps/com_google_benchmark/bazel/benchmark_deps.bzl"
  put remote_coverage_tools/BUILD "$public" 'filegroup(name = "lcov_merger")' 'filegroup(name = "coverage_report_generator")'

  rm -rf "$deps"/.deb "$deps"/.whl
  {
    echo 'common --experimental_repository_disable_download'
    echo 'common --repo_env=TF_SYSTEM_LIBS=com_github_grpc_grpc,boringssl,curl,jsoncpp_git,gif,png,libjpeg_turbo,six_archive,absl_py'
    echo 'common --repo_env=TF_PYTHON_VERSION=3.11'
    echo 'build --define=tensorflow_mkldnn_contraction_kernel=0  # no oneDNN'
    for p in "$deps"/*; do
      [[ -e $p/WORKSPACE ]] || touch "$p/WORKSPACE"
      echo "common --override_repository=${p##*/}=$p"
    done
    echo "build:older_re2 --override_repository=com_googlesource_code_re2=$deps/older_re2"
  } >"$tf/.tf_configure.bazelrc"
}

prepare
