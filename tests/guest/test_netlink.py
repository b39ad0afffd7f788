"""RDMA netlink shows a sandbox nothing foreign, and libibverbs still learns from it what it must."""

import pytest

from harness import Rxe, containers, proxied, run, start
from harness.inspection import answers, grant_of, status, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")

WAYS = ["socket", "high bits", "io_uring", "i386 socket", "i386 socketcall"]
SCRIPT = "netlink_ways; echo --; rdma dev; rdma resource show qp; ibv_devinfo"
ARCHITECTURES = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]


@pytest.fixture
def renamed(leaves_nothing):
    """A device whose driver libibverbs can tell only by its id."""
    device = Rxe.add(7, "card")
    yield device
    device.remove()


def check(output):
    on_host, found = answers(run("netlink_ways").stdout), answers(output.partition("\n--\n")[0])
    assert [on_host[way] for way in WAYS] == ["open"] * len(WAYS)
    assert [found[way] for way in WAYS] == ["closed"] * len(WAYS)
    assert (found["card"], found["copy on fork"]) == (on_host["card"], "1")
    assert "card: node_type ca" in output and "hca_id:\tcard" in output
    assert "rxe0" not in output and "lqpn" not in output


def test_under_exec(renamed):
    check(run(*proxied("sh", "-c", SCRIPT, devices=["card"])).stdout)


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("profile", ["none", "wide"])
def test_in_a_container(renamed, runtime, profile):
    with containers.bundles() as make:
        container = make(runtime, "sh", "-c", SCRIPT, nodes=[renamed.uverbs])
        seccomp = container.spec["linux"].pop("seccomp")
        if profile == "wide":
            seccomp["syscalls"] = [rule for rule in seccomp["syscalls"] if rule["names"] != ["socket"]]
            seccomp["syscalls"][0]["names"] += ["socket", "socketcall", "io_uring_setup"]
            container.spec["linux"]["seccomp"] = seccomp | {"architectures": ARCHITECTURES}
        check(run(*container.command()).stdout)


def test_status_says_where_it_may_be_open(tmp_path, request):
    policy = write_policy(tmp_path, "features.rdma_netlink = true")
    shown = start(*proxied("sh", "-c", "rdma resource show qp; exec cat", policy=policy))
    hidden = start(*proxied("sh", "-c", "echo ready; exec cat"))
    shown.wait_for_output("lqpn")
    hidden.wait_for_output("ready")
    run("rdmaproxy", "grant", "create", "standing")
    request.addfinalizer(lambda: run("rdmaproxy", "grant", "remove", "standing"))
    (standing,) = (grant for grant in status()["grants"] if grant["name"] == "standing")
    assert "rdma_netlink is on" in grant_of(shown)["notes"][0]
    assert "rdmaproxy oci seccomp" in standing["notes"][0]
    assert grant_of(hidden)["notes"] == []
