#!/usr/bin/env bash
# bazel.sh VERSION ARG...: runs that version of Bazel, and installs it first if need be.
# The script calls conda's bazel-real because bin/bazel there splits arguments at spaces and, in 9.0.0, forces --batch.
set -euo pipefail
setup=$(cd "$(dirname "$0")/../../../tests/setup" && pwd)
# shellcheck source=tests/setup/common.sh
source "$setup/common.sh"
bazel=$("$setup/tool" bazel "$1")
export USE_BAZEL_VERSION=$1
root=$dev_cache/bazel/$1
shift
[[ $bazel == */bazel-real ]] || exec "$bazel" --nohome_rc --nosystem_rc --output_user_root="$root" "$@"

prefix=${bazel%/bin/bazel-real}
export JAVA_HOME=$prefix/lib/jvm
# Only the install base that conda ships has working helpers: in one that Bazel unpacks itself,
# process-wrapper and daemonize cannot find libprotobuf. So start from a copy of conda's, with lib/
# at the same relative place. Date it afresh: conda's fixed date ages into "corrupt installation".
out=$root/share/bazel
if [[ ! -d $out/install ]]; then
  mkdir -p "$out"
  [[ -e $root/lib ]] || ln -sfnT "$prefix/lib" "$root/lib"
  tmp=$(mktemp -d "$out/install.XXXXXX")
  cp -R "$prefix"/share/bazel/install/. "$tmp"
  find "$tmp" -type f -exec touch -d '+10 years' {} +
  mv -T "$tmp" "$out/install" 2>/dev/null || rm -rf "$tmp"
fi
exec "$bazel" --nohome_rc --nosystem_rc --output_user_root="$out" "$@"
