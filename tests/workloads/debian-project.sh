#!/usr/bin/env bash
# debian-project.sh cctz|yaml-cpp DIR: makes DIR that project's workspace, from Debian 13's source, unedited.
# The only addition is a .bazelrc, which replaces the project's downloads with Debian's copies beside DIR.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: debian-project.sh cctz|yaml-cpp DIR" >&2; exit 2; }
offline=$(cd "$(dirname "$0")/offline" && pwd)
workspace=$(realpath -m "$2")
parts=$workspace-parts

# unpack SUITE PACKAGE DIR: downloads a Debian source package, and unpacks it in DIR.
unpack() {
  "$offline/debian-source.sh" "$1" "$2" "$parts/downloads"
  mkdir -p "$3"
  tar -xf "$parts/downloads/$2"_*.orig.tar.* -C "$3" --strip-components=1
}
unpack trixie "$1" "$workspace"
"$offline/init.sh" 7 "$parts/offline"
repositories=$parts/offline/stubs
unpack bookworm googletest "$repositories/com_google_googletest"
unpack bookworm benchmark "$repositories/com_github_google_benchmark"
cp -R "$("$offline/install-base.sh" 7.7.1)/platforms" "$repositories"

{
  echo 'common --noenable_bzlmod --experimental_repository_disable_download'
  for repository in "$repositories"/*; do echo "common --override_repository=${repository##*/}=$repository"; done
} >"$workspace/.bazelrc"
