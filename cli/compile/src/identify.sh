# shellcheck shell=sh
version=$(LC_ALL=C "$1" --version 2>&1)
echo "$version" | head -n 1
case $version in
  *clang*) ;;
  *"Free Software Foundation"*) LC_ALL=C "$("$1" -print-prog-name=as)" --version 2>&1 | head -n 1 ;;
  *) exit 1 ;;
esac
