#!/bin/bash
# PID 1 of the guest: makes its RDMA devices, runs the job that scripts/guest wrote, and powers off.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
control=/run/control
trap 'echo o >/proc/sysrq-trigger; sleep 60' EXIT

declare ROOT TARGET CACHE kernel_dir efa_module machine merge_output
declare -a command environment
# shellcheck source=/dev/null
. $control/job

# An empty /tmp, through which the checkout and the cache still show, and to every user.
mkdir /run/tmp
mount -t tmpfs tmpfs /run/tmp
for dir in "$ROOT" "$TARGET" "$CACHE"; do
    if [[ $dir == /tmp/* && -d $dir ]]; then
        mkdir -p "/run$dir"
        mount --bind "$dir" "/run$dir"
    fi
    while [[ -n $dir ]]; do
        [[ ! -d $dir ]] || reachable+=("$dir")
        dir=${dir%/*}
    done
done
chmod a+rx "${reachable[@]}"
mount --move /run/tmp /tmp

release=$(<"$kernel_dir/release")
mkdir -p "/lib/modules/$release"
mount --bind "$kernel_dir/lib/modules/$release" "/lib/modules/$release"
modprobe -a fuse cuse dummy veth rdma_rxe ib_uverbs rdma_ucm
modprobe -q crc32_generic || true # Later kernels need no such module.

echo guest >/proc/sys/kernel/hostname
rm -f /etc/hosts /etc/resolv.conf
echo "127.0.0.1 localhost guest" >/etc/hosts
: >/etc/resolv.conf

if [[ $machine == numa || $machine == cluster ]]; then
    modprobe e1000e
    modprobe virtio_net
    netdev=eth0
else
    netdev=d0
    ip link add d0 type dummy
fi
ip -batch - <<END
link set lo up
address add 192.0.2.1/24 dev $netdev
link set $netdev up
END
if [[ $machine == cluster ]]; then
    # tests/harness/control_plane.py adds this NIC.
    modprobe e1000
    ip address add 10.96.0.15/24 dev eth2
    ip link set eth2 up
fi
# The first memory cgroup makes the kernel patch its allocator, which under emulation can crash a second CPU.
# So one is made, and kept, while the kernel still runs on the one CPU that it boots on: see scripts/guest.
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/first-memory-cgroup
# The first limit on CPU time, which each worker has, makes it patch its scheduler.
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
echo 100000 >/sys/fs/cgroup/first-memory-cgroup/cpu.max
if [[ $machine == connectx ]]; then
    # The default profile would have each card make thousands of memory keys in advance.
    modprobe mlx5_core prof_sel=0
    modprobe mlx5_ib
    for device in mlx5_0 mlx5_1; do
        grep -q ACTIVE /sys/class/infiniband/$device/ports/1/state
    done
elif [[ $machine == roce ]]; then
    # shellcheck source=scripts/lib/guest-roce.sh
    . "$ROOT/scripts/lib/guest-roce.sh"
elif [[ $machine == efa ]]; then
    insmod "$efa_module"
    for device in efa_0 efa_1; do
        grep -q ACTIVE /sys/class/infiniband/$device/ports/1/state
    done
else
    echo 1 >/sys/devices/system/cpu/cpu1/online
    rdma link add rxe0 type rxe netdev $netdev
    port=/sys/class/infiniband/rxe0/ports/1
    until [[ $(<$port/state) == *ACTIVE && $(<$port/gids/1) == *:c000:0201 ]]; do sleep 0.1; done
fi
# The modes that udev gives them.
chmod 666 /dev/infiniband/* /dev/fuse
ulimit -l unlimited
ulimit -Hn 1048576

exec 3> >(exec cat >>$control/stdout)
copiers=($!)
if ((merge_output)); then
    exec 4>&3
else
    exec 4> >(exec cat >>$control/stderr 3>&-)
    copiers+=($!)
fi
cd "$ROOT"
: >$control/begun
status=0
setsid -w env -i "${environment[@]}" "${command[@]}" </dev/null >&3 2>&4 3>&- 4>&- || status=$?
exec 3>&- 4>&-

# A daemon that the job left behind can hold the pipes open for ever.
for _ in {1..30}; do
    kill -0 "${copiers[@]}" 2>/dev/null || break
    sleep 0.1
done
echo "$status" >$control/status
