# shellcheck shell=sh disable=SC2154
# Checks that a header compiles by itself. Bazel expects an output file, which the compiler does not write then.
"$compiler" "$@" || exit
case $1 in
  @*) sed -n '/^-o$/{n;p;}' "${1#@}" ;;
  *) printf '%s\n' "$@" | sed -n '/^-o$/{n;p;}' ;;
esac | while IFS= read -r output; do : >"$output"; done
