#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: puts a throw-away overlay on the host's root, and goes on there.
set -e
/bin/busybox --install -s /bin
while read -r module; do insmod "/modules/$module"; done </modules/order

# scripts/guest boots this far to learn whether KVM works.
if [ -n "${probe:-}" ]; then
    echo "the guest boots"
    poweroff -f
fi

options=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /changes /new
mount -t 9p -o "$options,cache=loose,ro" host /host
mount -t tmpfs -o mode=755 tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new

mount -t devtmpfs devtmpfs /new/dev
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir -p /new/dev/pts /new/dev/shm /new/run/control /new/run/share /new/run/lock
mount -t devpts -o ptmxmode=666 devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t 9p -o "$options" control /new/run/control
mount -t 9p -o "$options" share /new/run/share
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
exec switch_root /new /bin/bash /run/control/init
