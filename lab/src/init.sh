#!/bin/busybox sh
# shellcheck shell=dash
# The lab's first process. It mounts the caller's root under a writable layer, and runs mvm in it.
# When it fails, the kernel panics and QEMU exits, with the cause on the console.
set -eu
/bin/busybox --install -s /bin

for module in /modules/*; do
    insmod "$module"
done

# QEMU delivers an injected interrupt a second time, even with interrupts off, if its CPU thread is
# disturbed before the guest's next exit. That can panic or hang the guest. A trace snapshot makes
# this CPU interrupt itself, so the guest exits right after each injection. It needs Linux 6.6.
mkdir /tracing
mount -t tracefs tracing /tracing &&
    echo 'p:lab/entry svm_vcpu_run injected=vcpu->arch.interrupt.injected' >/tracing/kprobe_events &&
    echo 'snapshot if injected == 1' >/tracing/events/lab/entry/trigger ||
    echo "this kernel cannot keep QEMU from repeating a guest's interrupts" >&2

options=trans=virtio,version=9p2000.L,msize=512000
mkdir -p /host /layer /new
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs -o size=90% layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
# KVM's statistics and the tracepoints, which a kernel need not have.
mount -t debugfs debug /new/sys/kernel/debug || true
mount -t tracefs tracing /new/sys/kernel/tracing || true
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

# Each file in /shares holds the path of one shared folder, and is named after its 9p tag.
for share in /shares/*; do
    [ -f "$share" ] || continue
    mkdir -p "/new$(cat "$share")"
    mount -t 9p -o "$options" "${share##*/}" "/new$(cat "$share")"
done

# A nested page fault is very slow here, and a guest's kernel zeroes all of its memory as it boots.
huge=/new/sys/kernel/mm/transparent_hugepage/shmem_enabled
[ ! -f "$huge" ] || echo advise >"$huge"

hostname lab
ip link set lo up
exec switch_root /new "$(cat /program)" lab --inside
