#!/usr/bin/env bash
# llvm.sh DIR: makes DIR a checkout of LLVM 14, from Debian 12's source, unedited.
set -euo pipefail
[[ $# == 1 ]] || { echo "usage: llvm.sh DIR" >&2; exit 2; }
downloads=$(mktemp -d)
trap 'rm -rf "$downloads"' EXIT
"$(dirname "$0")/offline/debian-source.sh" bookworm llvm-toolchain-14 "$downloads"
mkdir -p "$1"
tar -xf "$downloads"/*.orig.tar.* -C "$1" --strip-components=1 --wildcards --no-wildcards-match-slash '*/llvm' '*/cmake' '*/third-party'
git init -q "$1"
