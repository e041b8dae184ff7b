#!/usr/bin/env bash
# parking.sh aarch64|ppc64le: builds the tests of the crate headroom-park for that architecture, and runs them as an
# ordinary user on its real kernel, in a virtual machine. qemu's user mode cannot serve, since it has no ptrace.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=tests/guest/common.sh
source tests/guest/common.sh
case ${1:-} in
  aarch64)
    debian_arch=arm64 kernel=linux-image-cloud-arm64 target=aarch64 qemu=aarch64 package=qemu-system-arm console=ttyAMA0
    machine=(-machine virt -cpu "max,pauth-impdef=on")
    ;;
  ppc64le)
    debian_arch=ppc64el kernel=linux-image-powerpc64le target=powerpc64le qemu=ppc64 package=qemu-system-ppc console=hvc0
    # On POWER9 glibc makes its calls with `scv`, and the tracer makes its own with `sc`.
    machine=(-machine "pseries,x-vof=on" -cpu power9)
    ;;
  *) die "usage: parking.sh aarch64|ppc64le" ;;
esac
unpack "$tools/$package" amd64 "$package" busybox-static
unpack "$tools/guest-$debian_arch" "$debian_arch" "$kernel" busybox-static libc6

PATH=$(tests/setup/tool cross)/bin:$PATH
unset RUSTC RUSTUP_TOOLCHAIN
export CARGO_TARGET_DIR=$dev_cache/guest
tests=$(cargo-zigbuild test --locked --no-run -p headroom-park --target "$target-unknown-linux-gnu" \
  --config profile.dev.package.zstd-sys.opt-level=1 --message-format json | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

root=$scratch/root
mkdir -p "$root"/{bin,dev,etc,lib,proc,tmp}
cp "$tests" "$root/tests"
python3 -m ziglang cc -target "$target-linux-gnu" -O2 worker/park/src/test_program.c -o "$root/program"
find "$tools/guest-$debian_arch" -path '*/bin/busybox' -type f -exec cp {} "$root/bin" \;
find "$tools/guest-$debian_arch" -path '*-linux-gnu/*.so*' -not -path '*/gconv/*' -exec cp {} "$root/lib" \;
ln -s lib "$root/lib64"
echo 'nobody:x:65534:65534::/:/bin/sh' >"$root/etc/passwd"
cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc && mount -t devtmpfs dev /dev && chmod 1777 /tmp && uname -mr &&
  su nobody -c 'HAS_SVE=1 PARK_TEST_PROGRAM=/program PARK_TEST_ROUNDS=60 /tests --test-threads=1'
echo "guest: the command exited $?"
poweroff -f
INIT
chmod +x "$root/init"
boot "$tools/$package" "$qemu" "$root" "${machine[@]}" -kernel "$tools/guest-$debian_arch"/boot/vmlinu* -append "console=$console loglevel=1 panic=-1"
