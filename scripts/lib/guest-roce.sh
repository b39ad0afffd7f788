# shellcheck shell=bash
# Part of the guest's start on the machine `roce`: binds the emulated cards, and gives their netdevs addresses.

# The default profile would have each card make thousands of memory keys in advance.
modprobe mlx5_core prof_sel=0
modprobe mlx5_ib
# Both netdevs are in one namespace and one subnet. Each must take the other's ARP requests, and answer only for
# its own address.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
for card in 0 1; do
    # The cards do not segment TCP, so Linux has to.
    ip -batch - <<END
link set eth$card gso_max_segs 1 up
address add 198.18.0.$((card + 1))/24 dev eth$card
END
done
for port in /sys/class/infiniband/mlx5_{0,1}/ports/1; do
    until [[ $(<"$port/state") == *ACTIVE && $(<"$port/gids/3") == *:c612:000? ]]; do sleep 0.1; done
done
