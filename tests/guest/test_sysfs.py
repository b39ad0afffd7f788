"""The view of a real kernel's sysfs, behind `rdmaproxy exec`."""

import errno
import functools
import json
import os
import re
from pathlib import Path

import pytest

from harness import pingpong, proxied, run, start, wait_until, workers
from harness.inspection import descriptors_of

EMPTY_GID = "0000:0000:0000:0000:0000:0000:0000:0000\n"
PORT = "class/infiniband/rxe0/ports/1"


def sandbox_sys(*devices):
    """Starts a sandbox that lasts for the test, and gives its /sys."""
    sandbox = start(*proxied("sh", "-c", "echo $$ ready; exec cat", devices=devices))
    sandbox.wait_for_output("ready")
    return Path(f"/proc/{sandbox.stdout.split()[0]}/root/sys")


def mounts_of(sys):
    """Starts a command line that sees that sandbox's mounts. Only such a reader sees its own netdevs."""
    return ["nsenter", f"--mount={sys.parents[1]}/ns/mnt"]


def script_output(script, devices=()):
    """On one CPU: on a busy host, each FUSE request to another emulated CPU waits for its turn."""
    return run("taskset", "-c", 0, *proxied("sh", "-ec", script, devices=devices)).stdout


def names(directory):
    return sorted(os.listdir(directory))


@pytest.fixture
def pod():
    """A network namespace. Calling this runs a command in it, and gives the words of its output."""
    run("ip", "netns", "add", "pod")
    yield lambda *command: run("nsenter", "--net=/run/netns/pod", *command).stdout.split()
    run("ip", "netns", "delete", "pod", check=False)


def test_of_four_devices_only_the_two_granted_show_and_both_open(add_rxe):
    second, third, fourth = add_rxe(), add_rxe(), add_rxe()
    granted = ["rxe0", third.name]
    script = """
        ls /sys/class/infiniband; echo =; ibstat; echo =; ibv_devices; echo =; ibv_devinfo; echo =
        echo "$RDMAPROXY_DEVICES"; echo =; ls /dev/infiniband; echo =; find /sys
    """
    *lists, nodes, paths = script_output(script, granted).split("\n=\n")
    for text in [*lists, paths]:
        assert set(re.findall(r"\brxe\d+", text)) == set(granted), text[:2000]
    assert lists[1].count("State: Active") == lists[3].count("PORT_ACTIVE") == 2
    hidden = {second.uverbs, fourth.uverbs}
    expected = {name for name in names("/sys/class/infiniband_verbs") if name.startswith("uverbs")} - hidden
    assert set(re.findall(r"uverbs\d+", nodes)) == set(re.findall(r"uverbs\d+", paths)) == expected


def test_port_state_and_counters_are_live_through_held_files(add_rxe):
    device = add_rxe()
    port = sandbox_sys("rxe0", device.name) / "class/infiniband"
    state_path, sent_path = port / device.name / "ports/1/state", port / "rxe0/ports/1/hw_counters/sent_pkts"
    with open(state_path, "rb") as state, open(sent_path, "rb") as sent:
        assert os.pread(state.fileno(), 64, 0) == b"4: ACTIVE\n"
        run("ip", "link", "set", device.netdev, "down")
        wait_until(lambda: os.pread(state.fileno(), 64, 0) == b"1: DOWN\n", "the port to go down")
        assert state_path.read_text() == "1: DOWN\n"

        before = int(os.pread(sent.fileno(), 64, 0))
        pingpong(proxied, proxied, rounds=10)
        assert int(os.pread(sent.fileno(), 64, 0)) >= before + 20


def test_the_worker_keeps_a_bounded_number_of_files_open():
    before = workers()
    slots = sandbox_sys() / PORT / "gids"
    (worker,) = workers() - before
    held = descriptors_of(worker)
    assert {(slots / str(index)).read_text() for index in range(100, 400)} == {EMPTY_GID}
    assert descriptors_of(worker) - held == 256


def test_a_grant_follows_a_rename_and_ends_with_its_device(add_rxe):
    device = add_rxe()
    node = device.uverbs
    sys = sandbox_sys(device.name)
    run("rdma", "dev", "set", device.name, "name", "renamed")
    try:
        assert names(sys / "class/infiniband") == ["renamed"]
        assert (sys / "class/infiniband_verbs" / node / "ibdev").read_text() == "renamed\n"
    finally:
        run("rdma", "dev", "set", "renamed", "name", device.name)

    with open(sys / "class/infiniband" / device.name / "node_guid", "rb") as held:
        device.remove()
        successor = add_rxe(device.name)
        assert successor.uverbs == node
        with pytest.raises(OSError) as failure:
            held.read()
        assert failure.value.errno == errno.ENODEV
    assert names(sys / "class/infiniband") == []
    assert names(sys / "class/infiniband_verbs") == ["abi_version"]
    assert not os.path.lexists(sys / "devices/virtual/infiniband" / device.name)
    assert "infiniband" not in names(sys / "devices/virtual")


def test_an_empty_gid_slot_opens_and_then_fails_with_einval():
    port = sandbox_sys("rxe0") / PORT
    assert names(port / "gid_attrs/types") == names(f"/sys/{PORT}/gid_attrs/types")
    assert (port / "gid_attrs/types/1").read_text() == "RoCE v2\n"
    assert (port / "gids/200").read_text() == EMPTY_GID
    for table in ("types", "ndevs"):
        with open(port / "gid_attrs" / table / "200", "rb") as slot, pytest.raises(OSError) as failure:
            slot.read()
        assert failure.value.errno == errno.EINVAL
        assert failure.value.filename is None, "it failed at open"


def test_a_pod_reads_hw_counters_that_its_own_sysfs_lacks(pod):
    assert "hw_counters" not in run("ip", "netns", "exec", "pod", "ls", f"/sys/{PORT}").stdout
    counter = f"{PORT}/hw_counters/sent_pkts"
    sys = sandbox_sys("rxe0")
    before = int(*pod("cat", sys / counter))
    pingpong(proxied, proxied, rounds=10)
    assert int(*pod("cat", sys / counter)) >= before + 20


def test_each_reader_sees_its_own_netdevs_and_its_namespace_can_end(pod):
    sys = sandbox_sys("rxe0")
    assert pod("ls", sys / "class/net") == []
    pod = functools.partial(pod, *mounts_of(sys))
    assert pod("ls", sys / "class/net") == ["lo"]
    run("ip", "link", "add", "outer", "type", "veth", "peer", "name", "d0", "mtu", "1234", "netns", "pod")
    assert pod("ls", sys / "class/net") == pod("ls", sys / "devices/virtual/net") == ["d0", "lo"]
    assert names(sys / "class/net") == names("/sys/class/net")
    for _ in range(2):
        assert (sys / "class/net/d0/mtu").read_text() == Path("/sys/class/net/d0/mtu").read_text()
        assert pod("cat", sys / "class/net/d0/mtu") == ["1234"]
    assert (sys / "class/net/outer/mtu").exists()
    assert pod("sh", "-c", f"test -e {sys}/devices/virtual/net/outer || echo absent") == ["absent"]

    run("ip", "netns", "delete", "pod")
    wait_until(lambda: not Path("/sys/class/net/outer").exists(), "the namespace to end")
    # Each new namespace may get the number of a dead one.
    for _ in range(3):
        assert run(*mounts_of(sys), "unshare", "--net", "ls", sys / "class/net").stdout == "lo\n"


def test_the_rest_of_sys_is_as_before():
    script = """
        cd /sys
        find class dev devices -maxdepth 2 -printf '%p %y\\n' | grep -v -e cuse -e /bdi/ | sort
        find class/net class/infiniband* class/dmi class/pci_bus class/misc -xtype l -printf 'dangles: %p\\n'
        cat /sys/class/dmi/id/product_name /sys/class/dmi/id/product_serial /sys/devices/system/cpu/online
        stat -f -c %T /sys/devices/system/cpu /sys/kernel/mm/hugepages /sys/fs/cgroup
    """
    inside = script_output(script)
    assert inside == run("sh", "-ec", script).stdout
    assert "dangles" not in inside
    assert inside.endswith("sysfs\nsysfs\ncgroup2fs\n")


def test_the_view_lends_no_privilege():
    sys = sandbox_sys("rxe0")
    config = "bus/pci/devices/0000:00:00.0/config"
    assert len(whole := Path("/sys", config).read_bytes()) > 64
    assert (sys / config).read_bytes() == whole[:64]
    with pytest.raises(OSError) as failure:
        (sys / PORT / "hw_counters/lifespan").write_text("5")
    assert failure.value.errno == errno.EROFS
    serial = run(*proxied("cat", "/sys/class/dmi/id/product_serial", user="nobody"), check=False)
    assert "Permission denied" in serial.stderr


@pytest.mark.machine("numa")
def test_lstopo_and_lspci_agree_inside_and_outside():
    script = """
        lstopo-no-graphics --whole-io -v; lspci -n; lspci -nt
        realpath -e /sys/class/pci_bus/0000:83/../../0000:83:00.0/driver
    """
    inside = script_output(script)
    assert inside == run("sh", "-ec", script).stdout
    assert re.search(
        r"NUMANode L#1.*PCIBridge.*0000:83:00.0.*eth0.*/sys/bus/pci/drivers/e1000e", inside, re.S
    )


@pytest.mark.machine("numa")
def test_a_physical_netdev_shows_in_the_namespace_that_it_moves_to(pod):
    sys = sandbox_sys("rxe0")
    directory = sys / Path("/sys/class/net/eth1").resolve().relative_to("/sys")
    address, was_up = (
        (directory / "address").read_text().strip(),
        "UP" in run("ip", "link", "show", "eth1").stdout,
    )
    run("ip", "link", "set", "eth1", "netns", "pod")
    try:
        assert pod(*mounts_of(sys), "cat", sys / "class/net/eth1/address", directory / "address") == [
            address,
            address,
        ]
        assert not directory.exists() and "eth1" not in names(sys / "class/net")
    finally:
        pod("ip", "link", "set", "eth1", "netns", os.getpid(), "up" if was_up else "down")


@pytest.mark.machine("numa")
def test_topology_places_a_soft_device_and_a_snapshot_keeps_that(tmp_path):
    report = run("rdmaproxy", "topology", "--json").stdout
    (nic,) = json.loads(report)["nics"]
    assert (nic["name"], nic["netdevs"], nic["pci"]["numa_node"]) == ("rxe0", ["eth0"], 1)
    assert [switch["address"] for switch in nic["pci"]["switches"]] == ["0000:81:00.0"]

    run("rdmaproxy", "snapshot", tmp_path / "snapshot.tar.gz")
    assert (
        run("rdmaproxy", "topology", "--json", "--sysfs-root", tmp_path / "snapshot.tar.gz").stdout == report
    )
    content = run("tar", "-xzOf", tmp_path / "snapshot.tar.gz").stdout
    assert "RoCE v2" in content
    for secret in ("class/net/eth0/address", "class/infiniband/rxe0/node_guid", f"{PORT}/gids/1"):
        assert Path("/sys", secret).read_text() not in content
