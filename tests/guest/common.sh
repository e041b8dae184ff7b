# shellcheck shell=bash
# These functions get qemu and a guest's files from Debian's packages. They need no root, and install nothing:
# installing qemu can remove packages that the host needs.

# shellcheck source=tests/setup/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../setup/common.sh"
{ have apt-get && [[ $(dpkg --print-architecture) == amd64 ]]; } || die "the guest needs an x86-64 Debian host"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# unpack DIR ARCHITECTURE PACKAGE...: unpacks Debian's packages in DIR, once. A package linux-image-* stands for the
# kernel that it depends on, and a package qemu-* brings what the host lacks to run it.
unpack() {
  local dir=$1 lists=$scratch/apt-$2 options=(-o "APT::Architecture=$2" -o "APT::Architectures=$2") package all=()
  [[ -e $dir/.complete ]] && return
  say "unpacking ${*:3} in $dir"
  apt() { apt_in "$lists" "$1" "${options[@]}" "${@:2}"; }
  apt apt-get update
  for package in "${@:3}"; do
    case $package in
      linux-image-*) all+=("$(apt apt-cache depends "$package" | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p' | head -n 1)") ;;
      qemu-*)
        all+=("$package" qemu-system-{common,data})
        mapfile -t -O "${#all[@]}" all < <(apt apt-get --simulate --no-install-recommends install "$package" | awk '$1 == "Inst" { print $2 }')
        ;;
      *) all+=("$package") ;;
    esac
  done
  mkdir -p "$dir" "$lists/packages"
  (cd "$lists/packages" && apt apt-get download "${all[@]}")
  for package in "$lists"/packages/*.deb; do dpkg -x "$package" "$dir"; done
  rm -r "$lists/packages"
  touch "$dir/.complete"
}

# boot QEMU_DIR MACHINE ROOT ARG...: boots the files in ROOT, and succeeds if the guest says that its command did.
boot() {
  local qemu=$1
  chmod -R a+rX "$3"
  (cd "$3" && find . | "$(find "$qemu" -path '*/bin/busybox' -type f -print -quit)" cpio -o -H newc -R 0:0 2>/dev/null) >"$scratch/initrd"
  LD_LIBRARY_PATH=$qemu/usr/lib/x86_64-linux-gnu:$qemu/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$qemu/usr/lib/x86_64-linux-gnu/qemu \
    timeout --foreground 40m "$qemu/usr/bin/qemu-system-$2" -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios" \
    -accel tcg -smp 2 -m 1536 -nodefaults -nic none -display none -serial stdio -no-reboot -initrd "$scratch/initrd" \
    "${@:4}" </dev/null | tee "$scratch/console"
  grep -q '^guest: the command exited 0' "$scratch/console"
}
