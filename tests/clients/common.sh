# shellcheck shell=bash
# Each script here builds something small with one client, twice, on the farm at $FARM. It runs in an empty directory,
# with the client in PATH, and fails unless the outputs are right. docs/clients.md gives the same settings.
set -euo pipefail
export HOME=$PWD/home
mkdir -p home project
cd project

# expect TEXT COMMAND...: fails unless COMMAND prints TEXT.
expect() {
  local printed
  printed=$("${@:2}" 2>&1) || true
  [[ $printed == *"$1"* ]] || { echo "${*:2} did not print '$1', but: $printed" >&2; exit 1; }
}

commit_all() {
  git init -q -b main
  git add .
  git -c user.name=test -c user.email=test@example.org commit -q -m first
}
