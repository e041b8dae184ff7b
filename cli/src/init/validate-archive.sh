# shellcheck shell=sh disable=SC2154
# Fails if two members of the archive $1 define one symbol, and otherwise creates the file $2.
symbols=$("$nm" --portability --extern-only --defined-only "$1") || exit
twice=$(printf '%s\n' "$symbols" | awk '$2 ~ /^[A-TX-Z]$/ && seen[$1]++ == 1 { print $1 }')
if [ -n "$twice" ]; then
  echo "$1 has duplicate symbols:" >&2
  printf '%s\n' "$twice" | "$demangler" >&2
  exit 1
fi
: >"$2"
