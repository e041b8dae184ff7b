# shellcheck shell=bash
# The set-up scripts source this file, which defines where tools are kept and how they are installed.

dev_cache=${DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/headroom-dev}
tools=$dev_cache/tools

say() { echo "setup: $*" >&2; }
die() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# take_turn NAME: waits for the lock NAME, which this shell or subshell then holds until it ends.
take_turn() {
  local lock
  mkdir -p "$tools"
  exec {lock}>"$tools/.$1.lock"
  flock "$lock"
}

# conda_command: prints the path of the first of micromamba, mamba and conda that exists.
conda_command() {
  local candidate
  for candidate in "${MAMBA_EXE:-}" micromamba mamba "${CONDA_EXE:-}" conda; do
    if [[ $candidate ]] && command -v "$candidate"; then return; fi
  done
  return 1
}

# conda_env NAME SPEC...: makes sure that $tools/NAME holds those conda-forge packages.
# The function fails if there is no conda, or if conda cannot provide the packages.
conda_env() {
  local prefix=$tools/$1 conda
  shift
  [[ -e $prefix/.complete ]] && return
  conda=$(conda_command) || return 1
  (
    take_turn conda-forge
    [[ -e $prefix/.complete ]] && exit
    say "installing $* in $prefix"
    rm -rf "$prefix"
    "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || exit 1
    if [[ ${after_create:-} ]]; then "$after_create" "$conda" "$prefix" >&2 || exit 1; fi
    touch "$prefix/.complete"
  )
}

# apt_in DIR apt-get|apt-cache ARG...: runs that program with its lists and cache in DIR, so that it needs no root.
apt_in() {
  mkdir -p "$1"/{lists,archives}/partial
  "$2" -qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o "APT::Sandbox::User=$(id -un)" "${@:3}"
}

# apt_suite DIR deb|deb-src SUITE ARG...: runs apt-get in DIR for one suite of Debian, as if nothing were installed. It uses
# the mirror that apt already uses.
apt_suite() {
  local uri
  have apt-get || die "this needs Debian, whose packages it unpacks"
  # shellcheck disable=SC2016 # REPO_URI is apt's own variable.
  uri=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$') ||
    die "apt knows no Debian mirror"
  mkdir -p "$1/parts"
  touch "$1/status"
  echo "$2 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $uri $3 main" >"$1/sources.list"
  apt_in "$1" apt-get -o Dir::Etc::SourceList="$1/sources.list" -o Dir::Etc::SourceParts="$1/parts" \
    -o Dir::State::Status="$1/status" -o Debug::NoLocking=1 "${@:4}"
}

# system_install WHAT 'DEBIAN PACKAGES' 'FEDORA PACKAGES' [conda]: installs the system's packages, or exits and says
# how to. A fourth argument adds the advice that micromamba can install WHAT without root.
system_install() (
  local what=$1 sudo=() debian fedora
  read -ra debian <<<"$2"
  read -ra fedora <<<"$3"
  ((EUID == 0)) || sudo=(sudo -n)
  if "${sudo[@]}" true 2>/dev/null; then
    # The lock is needed because a second apt-get would fail, and not wait.
    take_turn system-packages
    say "installing $what from the system's packages"
    if have apt-get; then
      "${sudo[@]}" apt-get -qq update >&2 &&
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install "${debian[@]}" >&2 &&
        return
    elif have dnf; then
      "${sudo[@]}" dnf -q -y install "${fedora[@]}" >&2 && return
    fi
  fi
  die "$what is missing. Install it with one of these, then run this again:
    sudo apt-get install $2
    sudo dnf install $3${4:+
  Without root, put micromamba (https://mamba.readthedocs.io) on PATH and it is installed for you.}"
)
