#!/usr/bin/env bash
# site.sh DIR COMPILER CCACHE: installs software in DIR as a cluster would, and prints the variables that select it.
# COMPILER is a relocatable clang, or the system's gcc. DIR/sw is a link to DIR/net/sw, which holds everything.
set -euo pipefail
[[ $# == 3 ]] || { echo "usage: site.sh DIR COMPILER CCACHE" >&2; exit 2; }
compiler=$2 ccache=$3 sw=$1/sw
mkdir -p "$1/net/sw"
ln -s net/sw "$sw"
cd "$sw"
copy() { cp -a --link "$1" "$2" 2>/dev/null || { rm -rf "$2"; cp -a "$1" "$2"; }; }

name=${compiler##*/}
if [[ $name == clang ]]; then
  copy "${compiler%/bin/clang}" compiler
else
  own=$(dirname "$(gcc -print-libgcc-file-name)")
  programs=$(dirname "$(gcc -print-prog-name=cc1plus)")
  mkdir -p compiler/bin
  cp -L "$compiler" compiler/bin/gcc
  for dir in "$own" "$programs"; do
    mkdir -p "compiler/$(dirname "${dir#/usr/}")"
    [[ -e compiler/${dir#/usr/} ]] || cp -RL "$dir" "compiler/${dir#/usr/}"
  done
  # GCC looks for its headers relative to its own path.
  ln -s /usr/include compiler/include
fi

mkdir masquerade
ln -s "$ccache" masquerade/gcc
[[ $name == gcc ]] || ln -s "$ccache" "masquerade/$name"

/usr/bin/python3 -m venv --without-pip venv
packages=$(echo venv/lib/python3*/site-packages)
mkdir checkout modules
echo "$sw/checkout" >"$packages/editable.pth"
for module in "$packages/installed" checkout/editable modules/loose; do echo "NAME = '${module##*/}'" >"$module.py"; done

mkdir -p greeter/{bin,share} linked/bin answers/lib
echo hello >greeter/share/greeting
# shellcheck disable=SC2016 # The script expands it.
printf '#!/bin/sh\ncat "${0%%/*}/../share/greeting"\n' >greeter/bin/greeter
chmod +x greeter/bin/greeter
echo 'int answer(void) { return 42; }' | gcc -xc - -shared -fPIC -o answers/lib/libanswer.so
printf '#include <stdio.h>\nint answer(void);\nint main() { printf("%%d", answer()); }' |
  gcc -xc - -Lanswers/lib -lanswer -Wl,-rpath,"$sw/answers/lib" -o linked/bin/linked

echo "PATH=$sw/masquerade:$sw/compiler/bin:$sw/venv/bin:$sw/greeter/bin:$sw/linked/bin:/usr/bin:/bin"
echo "PYTHONPATH=$sw/modules"
