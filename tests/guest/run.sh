#!/usr/bin/env bash
# run.sh 1|2 'FILE...' COMMAND: runs a shell command as root in a small virtual machine that has that
# version of cgroups, swap, and no network. Each FILE is there at its own path, with its libraries.
# The script needs no root and no KVM, but takes qemu, the kernel and BusyBox from Debian's packages.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/guest/common.sh
source "$here/common.sh"
[[ $# == 3 && $1 == [12] ]] || die "usage: run.sh 1|2 'FILE...' COMMAND"
guest=$tools/guest
unpack "$guest" amd64 linux-image-cloud-amd64 qemu-system-x86 seabios busybox-static

root=$scratch/root
mkdir -p "$root"/{bin,dev,proc,sys,tmp}
find "$guest" -path '*/bin/busybox' -type f -exec cp {} "$root/bin" \;
cp "$here/init" "$root"
echo "$3" >"$root/command"
read -ra files <<<"$2"
{ printf '%s\n' "${files[@]}"; ldd "${files[@]}" | grep -oP '\s\K/\S+(?= \()'; } | sort -u | while read -r file; do
  mkdir -p "$root${file%/*}"
  strip -o "$root$file" "$file"
done
truncate -s 1G "$scratch/disk" "$scratch/swap"

disks=()
for disk in disk swap; do
  disks+=(-drive "file=$scratch/$disk,format=raw,if=none,cache=unsafe,id=$disk" -device "nvme,serial=$disk,drive=$disk")
done
boot "$guest" x86_64 "$root" "${disks[@]}" -kernel "$guest"/boot/vmlinuz-* -append "console=ttyS0 loglevel=1 panic=-1 CGROUPS=$1"
