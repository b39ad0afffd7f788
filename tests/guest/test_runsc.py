"""Debian's runsc, which has no --rdmaproxy: the view, and the tunnel for discovery and queries."""

import pytest

from harness import containers, run, start, wait_until

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.needs("runsc")]

QUERIES = "ibv_devices; ibv_devinfo -v; ibstat"
TREES = """cd /sys; readlink -f bus/pci/devices/*
    grep . bus/pci/devices/*/numa_node bus/pci/devices/*/device devices/system/node/node*/cpulist
    cat devices/system/node/node*/distance"""


@pytest.fixture
def bundle(leaves_nothing):
    with containers.bundles() as make:
        yield make


def test_discovery_and_queries_give_the_hosts_values(bundle, add_rxe):
    # Taken while the granted device is the host's only one.
    expected = run("sh", "-c", f"{QUERIES}; {TREES}").stdout
    assert "::ffff:192.0.2.1" in expected and "/numa_node:" in expected
    add_rxe()
    container = bundle("runsc", "sh", "-c", f"{QUERIES}; {TREES}; ibv_rc_pingpong -g 1")
    result = run(*container.command(), check=False, timeout=200)
    assert result.stdout == expected
    assert "Couldn't register MR" in result.stderr
    wait_until(lambda: "use a runsc that has --rdmaproxy" in container.log(), "the reason to be logged")


def test_a_device_that_only_a_pods_member_lists(bundle):
    root = bundle("runsc", "sleep", "infinity", nodes=[])
    root.spec["annotations"] = {"io.kubernetes.cri.container-type": "sandbox"}
    member = bundle("runsc", "ibv_devinfo")
    member.spec["annotations"] = {
        "io.kubernetes.cri.container-type": "container",
        "io.kubernetes.cri.sandbox-id": root.id,
    }
    run(*root.command("create"))
    run(*root.wrapper("start", root.id))
    # runsc binds a member's mounts only when it starts, long after the wrapper has gone.
    run(*member.command("create"))
    started = start(*member.wrapper("start", member.id))
    started.wait()
    wait_until(lambda: "PORT_ACTIVE" in started.stdout, "the member to query its device", timeout=180)
