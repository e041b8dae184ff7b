#!/usr/bin/env bash
# abseil.sh DIR: makes DIR a Bazel 7 workspace holding Debian 12's abseil source (20220623.1).
# Abseil's libraries build in it, but its tests are not set up.
set -euo pipefail
[[ $# == 1 ]] || { echo "usage: abseil.sh DIR" >&2; exit 2; }
here=$(cd "$(dirname "$0")/offline" && pwd)
mkdir -p "$1"
cd "$1"
"$here/debian-source.sh" bookworm abseil downloads
tar -xf downloads/abseil_*.orig.tar.gz --strip-components=1
"$here/init.sh" 7 .

# Abseil needs one function of Skylib.
mkdir -p stubs/bazel_skylib/lib
touch stubs/bazel_skylib/{WORKSPACE,lib/BUILD}
cat >stubs/bazel_skylib/lib/selects.bzl <<'BZL'
def _group(name, match_any, **kwargs):
    # An alias of the first setting that matches, or else of the last one.
    for i, setting in enumerate(match_any):
        rest = "%s_%d" % (name, i + 1) if i + 1 < len(match_any) else setting
        native.alias(
            name = "%s_%d" % (name, i) if i else name,
            actual = select({setting: setting, "//conditions:default": rest}),
            **kwargs
        )

selects = struct(config_setting_group = _group)
BZL
echo "local_repository(name = 'bazel_skylib', path = 'stubs/bazel_skylib')" >>WORKSPACE
