"""A sandbox sees and uses only the GIDs of its network namespace."""

from ipaddress import IPv6Address
from pathlib import Path

import pytest

from harness import (
    ADDRESS,
    bare,
    cm_listening,
    pair,
    pingpong,
    process,
    proxied,
    run,
    start,
    traffic,
    wait_until,
)
from harness.inspection import grant_of

WAYS = ["entry", "table", "sysfs", "handle", "qp", "alternate"]
NO_ADDRESS = "the container has no address on"


def ip(*lines, inside=None):
    for line in lines:
        run("ip", *(["-n", inside] if inside else []), *line.split())


def within(namespace, *command):
    return ["nsenter", f"--net=/run/netns/{namespace}", *command]


def listed(*indexes):
    """What gid_slots prints if just these are filled."""
    return "".join(f"{way}:{''.join(f' {index}' for index in indexes)}\n" for way in WAYS)


def await_gid(device, index, address):
    slot = Path(f"/sys/class/infiniband/{device.name}/ports/1/gids/{index}")
    wanted = IPv6Address(f"::ffff:{address}" if address else "::")
    wait_until(lambda: IPv6Address(slot.read_text().strip()) == wanted, f"GID {index} to be {address}")


def bring_up(namespace, address):
    ip(
        "link set net1 addrgenmode none",
        f"address add {address}/24 dev net1",
        "link set net1 up",
        inside=namespace,
    )


@pytest.fixture
def add_namespace():
    added = []
    started_before = process.started_count()

    def add(name):
        ip(f"netns add {name}", f"-n {name} link set lo up")
        added.append(name)
        return name

    yield add
    process.end_since(started_before)
    for name in added:
        ip(f"netns delete {name}")


@pytest.fixture
def pods(add_rxe, add_namespace):
    """A device with the host's GIDs 0 and 1, pod a's 2 and pod b's 3. Their links share name and index."""
    device = add_rxe()
    for index, name in [(2, "a"), (3, "b")]:
        ip(f"link add net1 link {device.netdev} index 77 netns {add_namespace(name)} type macvlan")
        bring_up(name, f"198.18.1.{index}")
        await_gid(device, index, f"198.18.1.{index}")
    return device


def test_each_namespace_has_only_its_own_slots(pods):
    slots = ["gid_slots", pods.name]
    assert run(*within("a", *slots)).stdout == listed(0, 1, 2, 3)
    script = f"gid_slots $0 && {' '.join(within('a', 'gid_slots $0'))}"
    result = run(*proxied("sh", "-c", script, pods.name))
    assert result.stdout == listed(0, 1) + listed(2)
    assert "is an address of another network namespace" in result.stderr
    # The worker is in the pod's namespace too.
    assert run(*within("b", *proxied(*slots))).stdout == listed(3)


def test_the_table_follows_a_netdev_that_moves(pods, add_namespace):
    watcher = start(*proxied(*within(add_namespace("c"), "gid_slots", pods.name)))
    rounds = []

    def expect(*indexes):
        rounds.append(listed(*indexes))
        watcher.wait_for(lambda: watcher.stdout.count("alternate") == len(rounds), "a listing")
        assert watcher.stdout == "".join(rounds)

    expect()
    for source, target, indexes in [("a", "c", [2]), ("c", "a", [])]:
        ip(f"link set net1 netns {target}", inside=source)
        await_gid(pods, 2, None)
        bring_up(target, f"198.18.1.{10 + len(rounds)}")
        await_gid(pods, 2, f"198.18.1.{10 + len(rounds)}")
        watcher.write("\n")
        expect(*indexes)


def test_a_slot_is_no_source_from_the_moment_its_netdev_has_left(pods, add_namespace):
    # Started beforehand, so that little time passes between the two listings.
    editors = {name: start("ip", "-n", name, "-batch", "-") for name in ("a", add_namespace("c"))}
    watcher = start(*proxied(*within("a", "gid_slots", pods.name, "handle")))
    watcher.wait_for_output("handle: 2\n")

    def edit(namespace, *lines):
        editor = editors[namespace]
        done = editor.stdout.count("LOOPBACK")
        editor.write("\n".join([*lines, "link show lo\n"]))
        editor.wait_for(lambda: editor.stdout.count("LOOPBACK") > done, "ip to finish")

    def sources_after_moving(source, target):
        edit(source, f"link set net1 netns {target}")
        await_gid(pods, 2, None)
        edit(
            target, "link set net1 addrgenmode none", "address add 198.18.1.2/24 dev net1", "link set net1 up"
        )
        await_gid(pods, 2, "198.18.1.2")
        listings = watcher.stdout.count("\n")
        watcher.write("\n")
        watcher.wait_for(lambda: watcher.stdout.count("\n") > listings, "a listing")
        return watcher.stdout.splitlines()[-1]

    for _ in range(3):
        assert sources_after_moving("a", "c") == "handle:"
        assert sources_after_moving("c", "a") == "handle: 2"


def test_status_finds_a_gid_behind_a_long_run_of_empty_slots(add_rxe, add_namespace, tmp_path):
    device = add_rxe()

    def change_neighbours(action):
        lines = (f"address {action} 198.19.0.{n}/32 dev {device.netdev}\n" for n in range(1, 71))
        (tmp_path / "batch").write_text("".join(lines))
        run("ip", "-batch", tmp_path / "batch")

    change_neighbours("add")
    await_gid(device, 71, "198.19.0.70")
    ip(f"link add net1 link {device.netdev} netns {add_namespace('a')} type macvlan")
    bring_up("a", "198.18.1.2")
    await_gid(device, 72, "198.18.1.2")
    change_neighbours("delete")
    await_gid(device, 71, None)

    pod = start(*within("a", *proxied("sh", "-c", "echo ready; exec cat", devices=[device.name])))
    pod.wait_for_output("ready")
    assert grant_of(pod)["devices"][0]["ports"] == [{"port": 1, "gid_indexes": [72]}]


def test_a_netdev_with_60_kib_of_alternative_names_keeps_its_gids(pods, tmp_path):
    lines = (f"link property add dev net1 altname {n:0127}\n" for n in range(450))
    (tmp_path / "batch").write_text("".join(lines))
    run("ip", "-n", "a", "-batch", tmp_path / "batch")
    assert run(*proxied(*within("a", "gid_slots", pods.name))).stdout == listed(2)


@pytest.mark.parametrize("link", ["type dummy", "link under type macvlan"], ids=["dummy", "stacked"])
def test_a_lookalike_netdev_owns_nothing(pods, add_namespace, link):
    # `under` copies the port's own netdev, and net1 pod a's.
    host_index = Path(f"/sys/class/net/{pods.netdev}/ifindex").read_text()
    ip(
        f"link add under index {host_index} up type dummy",
        f"link add net1 index 77 {link}",
        inside=add_namespace("c"),
    )
    bring_up("c", "198.18.1.2")
    ip(f"address add {pods.address}/32 dev under", inside="c")
    assert run(*proxied(*within("c", "gid_slots", pods.name))).stdout == listed()


def test_a_namespace_with_no_address_is_told_so(add_namespace):
    ip(f"link add net1 netns {add_namespace('a')} type veth peer name peer netns a")
    bring_up("a", "203.0.113.2")
    ip("link set peer up", "route add default dev net1", inside="a")
    for command in (["gid_slots", "rxe0"], ["cm_calls", "bind-each"], ["rping", "-c", "-a", "203.0.113.2"]):
        result = run(*proxied(*within("a", *command)), check=False)
        assert f"{NO_ADDRESS} rxe0" in result.stderr and "macvlan" in result.stderr, command


def test_ids_are_made_in_the_callers_namespace(pods):
    ip("address add 192.0.2.1/32 dev net1", inside="a")
    await_gid(pods, 4, ADDRESS)
    guid = Path(f"/sys/class/infiniband/{pods.name}/node_guid").read_text().strip().replace(":", "")
    # On the host this address is rxe0's.
    assert run(*proxied(*within("a", "cm_calls", "routes"))).stdout.startswith(f"bind: ok {guid}\n")


@pytest.fixture
def exclusive_mode():
    def switch(mode):
        # The kernel refuses while a deleted namespace lingers.
        wait_until(
            lambda: run("rdma", "system", "set", "netns", mode, check=False).status == 0, f"{mode} mode"
        )

    switch("exclusive")
    yield
    switch("shared")


def test_exclusive_mode(exclusive_mode, add_namespace):
    pingpong(proxied, bare, rounds=5)
    options = ["-a", ADDRESS, "-C", 2, "-V"]
    with traffic(8):
        pair(proxied("rping", "-s", *options), proxied("rping", "-c", *options), cm_listening)
    # The device is the host namespace's.
    elsewhere = run(
        *proxied(*within(add_namespace("a"), "sh", "-c", ": </dev/infiniband/uverbs0")), check=False
    )
    assert elsewhere.status != 0 and "rdma dev set NAME netns" in elsewhere.stderr


def test_a_program_that_is_told_to_use_the_hosts_gid_learns_its_own(pods):
    command = proxied(*within("a", "ibv_rc_pingpong", "-d", pods.name, "-g", 0, "-n", 1))
    server = start(*command)
    server.wait_for(
        lambda: ":4853 " in run(*within("a", "cat", "/proc/net/tcp", "/proc/net/tcp6")).stdout, "it"
    )
    ip("link set lo up", inside="a")
    run(*command, "127.0.0.1", check=False)
    assert "use one of the container's own GID indexes: 2" in server.wait(check=False).stderr
