#!/usr/bin/env bash
# install-base.sh VERSION: prints the folder that holds the files which that version of Bazel brings.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/workspace"
cd "$scratch/workspace"
touch WORKSPACE
"$here/bazel.sh" "$1" --batch --output_base="$scratch/base" info --noenable_bzlmod install_base 2>"$scratch/log" ||
  { cat "$scratch/log" >&2; exit 1; }
