#!/usr/bin/env bash
# run.sh 1|2 'FILE...' COMMAND: runs a shell command as root in a small virtual machine that has that
# version of cgroups, swap, and no network. Each FILE is there at its own path, with its libraries.
# The script needs no root and no KVM, but takes qemu, the kernel and BusyBox from Debian's packages.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/setup/common.sh
source "$here/../../tests/setup/common.sh"
[[ $# == 3 && $1 == [12] ]] || die "usage: run.sh 1|2 'FILE...' COMMAND"
{ have apt-get && [[ $(dpkg --print-architecture) == amd64 ]]; } || die "the guest needs an x86-64 Debian host"
guest=$tools/guest
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The packages are only unpacked: installing qemu can remove packages that the host needs.
if [[ ! -e $guest/.complete ]]; then
  say "unpacking qemu, a kernel and BusyBox in $guest"
  mkdir -p "$guest"
  apt() { apt_in "$scratch/apt" "$@"; }
  apt apt-get update
  kernel=$(apt apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p' | head -n 1)
  mapfile -t missing < <(apt apt-get --simulate --no-install-recommends install qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
  (cd "$scratch/apt" && apt apt-get download "$kernel" busybox-static qemu-system-{x86,common,data} seabios "${missing[@]}")
  for package in "$scratch"/apt/*.deb; do dpkg -x "$package" "$guest"; done
  touch "$guest/.complete"
fi
busybox=$(find "$guest" -path '*/bin/busybox' -type f -print -quit)

root=$scratch/root
mkdir -p "$root"/{bin,dev,proc,sys,tmp}
cp "$busybox" "$root/bin"
cp "$here/init" "$root"
echo "$3" >"$root/command"
read -ra files <<<"$2"
{ printf '%s\n' "${files[@]}"; ldd "${files[@]}" | grep -oP '\s\K/\S+(?= \()'; } | sort -u | while read -r file; do
  mkdir -p "$root${file%/*}"
  strip -o "$root$file" "$file"
done
chmod -R a+rX "$root"
(cd "$root" && find . | "$busybox" cpio -o -H newc -R 0:0 2>/dev/null) >"$scratch/initrd"
truncate -s 1G "$scratch/disk" "$scratch/swap"

disks=()
for disk in disk swap; do
  disks+=(-drive "file=$scratch/$disk,format=raw,if=none,cache=unsafe,id=$disk" -device "nvme,serial=$disk,drive=$disk")
done
LD_LIBRARY_PATH=$guest/usr/lib/x86_64-linux-gnu:$guest/lib/x86_64-linux-gnu \
  QEMU_MODULE_DIR=$guest/usr/lib/x86_64-linux-gnu/qemu \
  timeout --foreground 30m "$guest/usr/bin/qemu-system-x86_64" -L "$guest/usr/share/qemu" -L "$guest/usr/share/seabios" \
  -accel tcg -smp 2 -m 1536 -nodefaults -nic none -display none -serial stdio -no-reboot "${disks[@]}" \
  -kernel "$guest"/boot/vmlinuz-* -initrd "$scratch/initrd" \
  -append "console=ttyS0 loglevel=1 panic=-1 CGROUPS=$1" </dev/null | tee "$scratch/console"
grep -q '^guest: the command exited 0' "$scratch/console"
