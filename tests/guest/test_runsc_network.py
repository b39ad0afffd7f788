"""RoCE addresses under each of runsc's kinds of network."""

import socket
from ipaddress import IPv6Address
from pathlib import Path

import pytest

from harness import containers, run, start, traffic, wait_until

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.needs("runsc")]

# On Linux 6.12, runsc 20240729 takes every network namespace for the host's, and refuses --network=sandbox.
netstack = pytest.mark.kernel("6.1")
each_kind = pytest.mark.parametrize("kind", [pytest.param("sandbox", marks=netstack), "host", "none"])

NAMESPACE = "/run/netns/pod"
POD, POD_V6, PEER, PEER_V6 = "198.18.1.2", "2001:db8::2", "198.18.1.3", "2001:db8::3"
GIDS = {IPv6Address(f"::ffff:{POD}"), IPv6Address(POD_V6)}
# The shell reads the table itself, so nothing else has run before.
LIST_GIDS = "for i in {0..9}; do read gid </sys/class/infiniband/rxe1/ports/1/gids/$i; echo gid $gid; done"


def ip(*lines):
    for line in lines:
        run("ip", *line.split())


def gids_in(output):
    listed = {IPv6Address(line.split()[1]) for line in output.splitlines() if line.startswith("gid ")}
    return {gid for gid in listed if not gid.is_unspecified and not gid.is_link_local}


def await_gids(device):
    table = Path(f"/sys/class/infiniband/{device.name}/ports/1/gids")
    slots = [table / str(index) for index in range(10)]
    wait_until(lambda: {IPv6Address(slot.read_text().strip()) for slot in slots} >= GIDS, "the pod's GIDs")


def configuration():
    script = "ip -br address show net1 | grep -o '[^ ]*/[0-9]*' | sort; ip route; ip -6 route"
    return run("nsenter", f"--net={NAMESPACE}", "sh", "-c", script).stdout


def filters():
    return run("tc", "-n", "pod", "filter", "show", "dev", "net1", "ingress").stdout


@pytest.fixture
def device(add_rxe):
    """rxe1, with a macvlan in a pod's namespace, and another on the host for its peer."""
    device = add_rxe()
    ip(
        f"address flush dev {device.netdev}",
        "netns add pod",
        f"link add peer link {device.netdev} up type macvlan mode bridge",
        f"address add {PEER}/24 dev peer",
        f"address add {PEER_V6}/64 dev peer nodad",
        f"link add net1 link {device.netdev} index 77 netns pod type macvlan mode bridge",
        "netns exec pod sysctl -q net.ipv6.conf.net1.accept_dad=0",
        "-n pod link set lo up",
        "-n pod link set net1 up",
        f"-n pod address add {POD}/24 dev net1",
        f"-n pod address add {POD_V6}/64 dev net1 nodad",
        f"-n pod route add default via {PEER}",
    )
    await_gids(device)
    yield device
    ip("netns delete pod")


@pytest.fixture
def bundle(device, leaves_nothing):
    with containers.bundles() as make:
        yield make


def on_network(container, kind, path=NAMESPACE):
    container.flags = [f"--network={kind}", "--ignore-cgroups"]
    container.join_network(path)
    return container


@each_kind
def test_the_first_program_has_the_gids_of_its_namespace(bundle, device, kind):
    before = configuration()
    container = on_network(bundle("runsc", "bash", "-c", LIST_GIDS, nodes=[device.uverbs]), kind)
    assert gids_in(run(*container.command()).stdout) == GIDS
    assert (configuration(), filters()) == (before, "") and "GIDs" not in container.log()


@each_kind
def test_traffic_flows_from_the_pods_own_address(bundle, device, kind):
    # Soft-RoCE looks every route up in the host's namespace, by the link's index and address. A twin of the
    # link there lets it deliver packets from the pod's address to itself; none can leave the namespace.
    ip("link add twin index 77 up type dummy", f"address add {POD}/32 dev twin")
    rping = f"rping -a {POD} -C 10 -V -v"
    container = bundle(
        "runsc", "sh", "-c", f"{rping} -s & read go; {rping} -c && wait $!", nodes=[device.uverbs]
    )
    try:
        with traffic(at_least=40, device=device.name):
            process = start(*on_network(container, kind).command())
            listeners = ["nsenter", f"--net={NAMESPACE}", "rdma", "resource", "show", "cm_id"]
            process.wait_for(lambda: "LISTEN" in run(*listeners).stdout, "the server to listen")
            process.write("go\n")
            assert process.wait().stdout.count("ping data: rdma-ping-9:") == 2
    finally:
        ip("link delete twin")


@netstack
def test_the_sandboxs_tcp_works_while_the_host_has_its_addresses(bundle, device):
    before = configuration()
    with socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True) as server:
        server.settimeout(100)
        port = server.getsockname()[1]
        echo = f"for to in {PEER} {PEER_V6}; do exec 3<>/dev/tcp/$to/{port}; read -u3 a; echo $a >&3; done"
        container = bundle(
            "runsc", "bash", "-c", f"{LIST_GIDS}; {echo}; sleep infinity", nodes=[device.uverbs]
        )
        output = on_network(container, "sandbox").launch()
        for address in (f"::ffff:{POD}", POD_V6):
            connection, source = server.accept()
            with connection:
                connection.settimeout(60)
                connection.sendall(b"hello\n")
                assert (source[0], connection.recv(16)) == (address, b"hello\n")
    assert gids_in(output.stdout) == GIDS and configuration() == before

    # The host's stack still finds neighbours, which it does for the NIC too.
    for address in (PEER, PEER_V6):
        ip(f"-n pod neighbour flush to {address}")
        run("ip", "netns", "exec", "pod", "bash", "-c", f"echo >/dev/udp/{address}/9")
        neighbour = ["ip", "-n", "pod", "neighbour", "show", "to", address, "nud", "reachable"]
        wait_until(lambda neighbour=neighbour: run(*neighbour).stdout, f"{address} to answer")

    # RoCE's own packets reach the host's stack, and no others.
    listen = """import select, socket, sys
ports = [socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) for _ in range(2)]
for one, number in zip(ports, (4790, 4791)): one.bind(("", number))
print("listening", flush=True)
print(ports[1].recv(9), ports[1].recv(9), select.select(ports, [], [], 0)[0])"""
    listener = start("nsenter", f"--net={NAMESPACE}", "/usr/bin/python3", "-c", listen)
    listener.wait_for_output("listening")
    for address in (POD, POD_V6):
        run("bash", "-c", f"printf x >/dev/udp/{address}/4790; printf y >/dev/udp/{address}/4791")
    assert listener.wait().stdout.endswith("b'y' b'y' []\n")


@netstack
def test_a_pods_member_has_the_gids_of_a_root_that_lists_no_device(bundle, device):
    root = on_network(bundle.pod_root("runsc"), "sandbox")
    root.launch()
    # The member's own spec names no namespace.
    output = bundle.member(root, "bash", "-c", f"{LIST_GIDS}; echo end", nodes=[device.uverbs]).launch()
    wait_until(lambda: "end" in output.stdout, "the member to list its GIDs")
    assert gids_in(output.stdout) == GIDS


@netstack
def test_a_link_that_carries_no_gid_is_left_to_runsc(bundle):
    ip("-n pod link add eth0 up type veth peer name other0", "-n pod address add 203.0.113.2/24 dev eth0")
    on_network(bundle.pod_root("runsc"), "sandbox").launch()
    addresses = run("ip", "-n", "pod", "address").stdout
    assert POD in addresses and "203.0.113.2" not in addresses


def test_a_new_namespace_has_none_of_the_hosts_addresses(bundle, device):
    script = f"{LIST_GIDS}; timeout 20 rping -s -a {PEER}"
    container = on_network(bundle("runsc", "bash", "-c", script, nodes=[device.uverbs]), "host", path=None)
    result = run(*container.command(), check=False)
    assert gids_in(result.stdout) == set() and "rdma_bind_addr" in result.stderr
    assert "/run/rdmaproxy/bundles" not in Path("/proc/mounts").read_text()


@pytest.mark.parametrize(
    ("kind", "path"), [pytest.param("sandbox", None, marks=netstack), ("none", NAMESPACE)]
)
def test_a_lent_netdev_keeps_its_gids(bundle, device, kind, path, tmp_path):
    ip("-n pod link delete net1", f"link add lent0 link {device.netdev} up type macvlan")
    ip(f"address add {POD}/24 dev lent0", f"address add {POD_V6}/64 dev lent0 nodad")
    (tmp_path / "runtime.toml").write_text('allow.netdevs = ["lent0"]')
    # With `-d`, rping says when it has bound its address.
    script = f"{LIST_GIDS}; grep -m1 'rdma_bind_addr successful' < <(stdbuf -oL rping -s -d -a {POD})"
    container = bundle("runsc", "bash", "-c", script, nodes=[device.uverbs])
    container.spec["annotations"] = {"rdmaproxy.io/netdevs": "lent0"}
    container.options = ["--settings", tmp_path / "runtime.toml"]
    assert gids_in(run(*on_network(container, kind, path).command()).stdout) == GIDS
    assert POD in run("ip", "address", "show", "lent0").stdout
