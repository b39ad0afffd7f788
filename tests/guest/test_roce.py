"""RoCE on the kernel's own mlx5 driver: pods with macvlans on the emulated cards' Ethernet ports."""

import hashlib
import random
import re
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path

import pytest

from harness import pair, run, start, ucx, wait_until
from harness.cards import DEVX, RUNTIMES, between, carried, combinations, driver_complaints, query_card
from harness.inspection import answers
from harness.rdma import DEFAULT_PORT, DEVICES

pytestmark = [pytest.mark.machine("roce"), pytest.mark.needs("runsc"), pytest.mark.usefixtures("pods")]

# eth0's address, which is mlx5_0's GIDs 2 and 3.
HOST = "198.18.0.1"
PINGPONG = ["-n", 30, "-c", "-e", "-g"]
WAYS = ["entry", "table", "sysfs", "handle", "qp", "alternate"]


@dataclass(frozen=True)
class Pod:
    """A network namespace with a macvlan on a card's netdev."""

    name: str
    card_number: int
    address: str
    # Its GIDs for RoCE v1 and v2.
    slots: tuple[int, int]

    @property
    def card(self):
        return f"mlx5_{self.card_number}"

    @property
    def network(self):
        return Path("/run/netns", self.name)

    def launch(self, grant, policy=""):
        return grant(self.card, policy=policy, network=self.network)

    def enter(self, *command):
        return ["nsenter", f"--net={self.network}", *command]

    def listens(self, port):
        return bool(run(*self.enter("ss", "-Hltn", f"sport = {port}")).stdout)

    def cm_listens(self):
        return "LISTEN" in run(*self.enter("rdma", "resource", "show", "cm_id")).stdout


# The first two share a port.
A, B, FAR = (
    Pod("a", 0, "198.18.0.11", (4, 5)),
    Pod("b", 0, "198.18.0.12", (6, 7)),
    Pod("far", 1, "198.18.0.13", (4, 5)),
)


@pytest.fixture(scope="module")
def pods():
    for pod in (A, B, FAR):
        for line in [
            f"netns add {pod.name}",
            f"link add net1 link eth{pod.card_number} netns {pod.name} type macvlan mode bridge",
            f"-n {pod.name} link set net1 addrgenmode none",
            f"-n {pod.name} address add {pod.address}/24 dev net1",
            f"-n {pod.name} link set net1 up",
            f"-n {pod.name} link set lo up",
        ]:
            run("ip", *line.split())
        slot, gid = DEVICES / pod.card / f"ports/1/gids/{pod.slots[1]}", IPv6Address(f"::ffff:{pod.address}")
        wait_until(lambda slot=slot, gid=gid: IPv6Address(slot.read_text().strip()) == gid, f"the GID {gid}")
    yield
    for pod in (A, B, FAR):
        run("ip", "netns", "delete", pod.name)


def test_the_driver_binds_without_complaint():
    assert driver_complaints() == []


def test_the_netdevs_carry_tcp(tmp_path):
    data = random.randbytes(300_001)
    (tmp_path / "data").write_bytes(data)
    serve = """import hashlib, socket
print(hashlib.sha256(socket.create_server(("", 5001)).accept()[0].makefile("rb").read()).hexdigest())"""
    send = f"cat {tmp_path}/data >/dev/tcp/{A.address}/5001"
    server, _ = pair(
        A.enter("/usr/bin/python3", "-c", serve), FAR.enter("bash", "-c", send), lambda: A.listens(5001)
    )
    assert server.stdout.strip() == hashlib.sha256(data).hexdigest()
    assert "csum failure" not in run("dmesg").stdout


def check_pingpong(results):
    for result in results:
        assert "30 iters in" in result.stdout and "invalid data" not in result.stdout, result


@pytest.mark.parametrize("grant", ["exec"], indirect=True)
@pytest.mark.parametrize("gid_index", [0, 1, 3], ids=["v1", "v2 over IPv6", "v2 over IPv4"])
def test_datagrams_between_the_cards_on_the_host(grant, gid_index):
    check_pingpong(between(grant, "ibv_ud_pingpong", *PINGPONG, gid_index, at_least=30))


def test_pingpong_between_pods_on_the_two_cards(grant):
    server, client = (
        pod.launch(grant)("ibv_rc_pingpong", *PINGPONG, pod.slots[1], "-d", pod.card) for pod in (A, FAR)
    )
    with carried(30 * 4096, FAR.card, A.card):
        check_pingpong(pair(server, [*client, A.address], lambda: A.listens(DEFAULT_PORT)))


@pytest.mark.parametrize("peer", [B, FAR], ids=["on one port", "on two cards"])
def test_pods_connect_by_rdma_cm(grant, peer):
    """rping sends, reads and writes, and checks the data."""
    options = ["-a", A.address, "-C", 10, "-S", 4096, "-V"]
    server, client = A.launch(grant)("rping", "-s", *options), peer.launch(grant)("rping", "-c", *options)
    grant.new_refusals()
    with carried(10 * 4096, peer.card, A.card):
        results = pair(server, client, A.cm_listens)
    assert "mismatch" not in results[1].stderr and grant.new_refusals(*results) == set()


@pytest.mark.parametrize("pod", [A, B], ids=["a", "b"])
def test_a_pod_sees_and_uses_only_its_own_gids(grant, pod):
    # The kernel itself lets every namespace use every slot.
    slots = " ".join(map(str, range(8) if grant.way == "bare" else pod.slots))
    assert answers(run(*pod.launch(grant)("gid_slots", pod.card)).stdout) == dict.fromkeys(WAYS, slots)


def test_a_pod_cannot_bind_to_anothers_address(grant):
    for address in (B.address, HOST):
        result = run(*A.launch(grant)("rping", "-s", "-a", address), check=False, timeout=60)
        assert result.status != 0 and "rdma_bind_addr" in result.stderr, address


def test_a_dc_target_that_names_no_source_gets_the_pods_own(grant):
    query_dct, my_addr_index = 0x713, 0x168 // 8
    program = start(*B.launch(grant)("connectx_features", "dc-sources"))
    program.wait_for_output("waiting")
    sources = [
        query_card(B.card, query_dct, int(answer))[my_addr_index] if answer.isdigit() else answer
        for answer in answers(program.stdout).values()
    ]
    assert sources == (list(range(8)) if grant.way == "bare" else [6, *5 * ["ENODATA"], 6, 7])
    program.wait()


def check_ucx(grant, version, policy=""):
    """UCX in a pod has every transport, and moves data by DC."""
    grant.new_refusals()
    found, listing = ucx.transports(A.launch(grant, policy), version, A.card)
    assert found == set(ucx.TRANSPORTS)

    def perftest(pod, address):
        # On the bare card UCX would choose the host's GID.
        settings = [f"UCX_IB_GID_INDEX={pod.slots[1]}"] if grant.way == "bare" else []
        return pod.launch(grant, policy)(
            *ucx.perftest(version, "dc_mlx5", pod.card, *settings, server=address)
        )

    with carried(ucx.PERFTEST_BYTES, B.card, A.card):
        results = pair(perftest(A, ""), perftest(B, A.address), lambda: A.listens(ucx.PERFTEST_PORT))
    ucx.check_perftest(*results)
    assert grant.new_refusals(listing, *results) == set()


@pytest.mark.parametrize(
    ("grant",), combinations([("bare",), ("exec",), ("runc",)], ["bare", *RUNTIMES]), indirect=True
)
def test_ucx_in_pods(grant):
    check_ucx(grant, "1.22")


@pytest.mark.parametrize(
    ("grant", "devx", "version"),
    combinations([("exec", False, "1.13"), ("exec", True, "1.22")], RUNTIMES, [False, True], ucx.VERSIONS),
    indirect=["grant"],
)
def test_ucx_in_pods_by_version_and_policy(grant, devx, version):
    check_ucx(grant, version, DEVX if devx else "")


@pytest.mark.parametrize(("grant",), combinations([("exec",)], RUNTIMES), indirect=True)
def test_fi_pingpong_between_pods(grant):
    command = ["fi_pingpong", "-p", "verbs", "-e", "msg", "-d", A.card, "-I", 20, "-S", 4096, "-c"]
    server, client = A.launch(grant)(*command), B.launch(grant)(*command, A.address)
    grant.new_refusals()
    with carried(20 * 4096, B.card, A.card):
        results = pair(server, client, lambda: A.listens(47592))
    assert re.search(r"^4k +20 +=20 ", results[1].stdout, re.M) and grant.new_refusals(*results) == set()
