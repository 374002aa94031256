#!/bin/busybox sh
# shellcheck shell=dash
# The lab's first process. It enters the caller's root, and hands over to mvm there.
# When it fails, the kernel panics and QEMU exits, with the cause on the console.
set -eu
/bin/busybox --install -s /bin

for module in /modules/*; do
    insmod "$module"
done

options=trans=virtio,version=9p2000.L,msize=512000
mkdir -p /host /layer /new
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs -o size=90% layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/pts /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t tmpfs -o size=90% run /new/run
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

# Each of these files holds one path.
for share in /shares/*; do
    [ -f "$share" ] || continue
    mkdir -p "/new$(cat "$share")"
    mount -t 9p -o "$options" "${share##*/}" "/new$(cat "$share")"
done

hostname lab
ip link set lo up
exec switch_root /new "$(cat /program)" lab --inside
