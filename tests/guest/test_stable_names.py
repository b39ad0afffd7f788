"""With `stable_names`, every source of a device's name gives the same one, and it leads to that device."""

import os
import re
import signal
from functools import partial
from pathlib import Path

import pytest

from harness import (
    bare,
    cm_listening,
    containers,
    listening,
    nccl,
    pair,
    proxied,
    run,
    start,
    traffic,
    wait_until,
)
from harness.cards import RUNTIMES, carried
from harness.inspection import answers, child_of, grant_of, notices, status, write_policy
from harness.rdma import DEVICES

STABLE = "stable_names = true\n"
# Prints what each source of names says, and the GUID of the first device that libibverbs lists.
NAMES = """
echo variable: $RDMAPROXY_DEVICES
echo class: $(ls /sys/class/infiniband)
echo links: $(realpath -e /sys/class/infiniband/* | sed 's,.*/,,')
echo uevent: $(sed -n s/^NAME=//p /sys/class/infiniband/*/uevent)
echo ibdev: $(sort /sys/class/infiniband_verbs/*/ibdev)
set -- $(ibv_devices | tail -n +3)
echo verbs: $1 $3
echo guid: $2
"""


def expect_names(output, first, *names):
    """`first` is the host's name of the device that has the first of the names."""
    expected = dict.fromkeys(["class", "links", "uevent", "ibdev", "verbs"], " ".join(names))
    guid = (DEVICES / first / "node_guid").read_text().strip().replace(":", "")
    assert answers(output) == expected | {"variable": ",".join(names), "guid": guid}


@pytest.fixture
def stably(tmp_path, leaves_nothing):
    return partial(proxied, policy=write_policy(tmp_path, STABLE))


@pytest.mark.machine("connectx")
@pytest.mark.needs("nccl", "runsc")
@pytest.mark.parametrize("grant", RUNTIMES, indirect=True)
def test_a_grant_of_the_second_card_uses_it_as_mlx5_0(grant):
    """Its peer has the bare mlx5_0, so both run the same command."""
    launch = grant("mlx5_1", policy=STABLE)
    expect_names(run(*launch("sh", "-ec", NAMES)).stdout, "mlx5_1", "mlx5_0")

    pingpong = ["ibv_rc_pingpong", "-d", "mlx5_0", "-n", 30, "-c"]
    with carried(30 * 4096, "mlx5_1", "mlx5_0"):
        for result in pair(pingpong, launch(*pingpong, "127.0.0.1")):
            assert "30 iters in" in result.stdout and "invalid data" not in result.stdout, result

    receiver, sender = (
        nccl.command(each, "nccl_transport", role, "host", NCCL_IB_HCA="mlx5_0")
        for each, role in [(bare, "receive"), (launch, "send")]
    )
    with carried(1 << 20, "mlx5_1", "mlx5_0"):
        nccl.finish(ends := nccl.transfer(receiver, sender))
    for end in ends:
        assert answers(end.stdout)["host"] == "1157025 bytes"
    function = (DEVICES / "mlx5_1/device").resolve()
    assert answers(ends[1].stdout)["device 0"].startswith(f"mlx5_0 port 1 at {function},")


def test_rdma_cm_and_ucx_on_the_second_soft_device(add_rxe, stably):
    device = add_rxe()
    launch = partial(stably, devices=[device.name])
    options = ["-a", device.address, "-C", 10, "-V", "-v"]
    with traffic(40, device.name):
        _, client = pair(launch("rping", "-s", *options), launch("rping", "-c", *options), cm_listening)
    assert client.stdout.count("ping data: rdma-ping-") == 10

    test = "127.0.0.1 -t am_bw -x rc_verbs -d rxe0:1 -D bcopy -s 512 -n 100 -w 2".split()
    with traffic(100, device.name):
        _, client = pair(launch("ucx_perftest"), launch("ucx_perftest", *test), lambda: listening(13337))
    assert re.search(r"Final: +100 ", client.stdout) and "ERROR" not in client.stdout


@pytest.mark.needs("runsc")
def test_gvisor_lists_devices_in_order_whatever_the_host_calls_them(add_rxe, leaves_nothing):
    """With no netlink there, libibverbs knows a Soft-RoCE device only by the start of its name."""
    second, first = add_rxe("second"), add_rxe("first")
    with containers.bundles() as make:
        container = make("runsc", "sh", "-ec", NAMES, nodes=[second.uverbs, first.uverbs])
        container.options = ["--policy", write_policy(container.directory, STABLE)]
        expect_names(run(*container.command()).stdout, "first", "rxe0", "rxe1")


def test_a_container_that_may_open_netlink_gets_the_same_names(add_rxe, leaves_nothing, tmp_path, request):
    device = add_rxe("card")
    policy = write_policy(tmp_path, STABLE + "limits.qps = 0")
    run("rdmaproxy", "grant", "create", "stable", "--device", "card", "--policy", policy)
    request.addfinalizer(lambda: run("rdmaproxy", "grant", "remove", "stable"))
    script = f"{NAMES} echo --; netlink_ways; echo --; rdma dev; ! ibv_rc_pingpong -d rxe0"
    with containers.bundles() as make:
        container = make("runc", "sh", "-ec", script, nodes=[])
        container.spec["linux"]["seccomp"] = {
            "defaultAction": "SCMP_ACT_ALLOW",
            "syscalls": [{"names": ["pidfd_getfd"], "action": "SCMP_ACT_ERRNO"}],
        }
        result = run(*container.with_grant("stable"))
    names, ways, listed = result.stdout.split("--\n")
    expect_names(names, device.name, "rxe0")
    assert answers(ways)["socket"] == "open"
    assert answers(ways)["rxe0"] == answers(run("netlink_ways").stdout)["card"]
    assert re.findall(r"^\d+: (\w+):", listed, re.M) == ["rxe0"]

    # The program's user reads the sandbox's name, and the operator both.
    assert "QP_CREATE on rxe0 failed" in notices(result)[0]
    log = Path("/run/rdmaproxy/logs/stable.log")
    wait_until(lambda: "QP_CREATE on card (rxe0 in the sandbox)" in log.read_text(), "the log's line")
    (grant,) = (grant for grant in status()["grants"] if grant["name"] == "stable")
    assert [(each["name"], each["stable_name"]) for each in grant["devices"]] == [("card", "rxe0")]
    assert {kind["device"] for kind in grant["refusals"]["kinds"]} == {"card"}
    assert "card (rxe0 in the sandbox), port 1" in run("rdmaproxy", "status", "--timeout", 60).stdout


def test_names_outlast_a_rename_a_crash_and_the_loss_of_a_device(add_rxe, stably):
    first, second = add_rxe(), add_rxe()
    shell = start(*stably("sh", "-e", devices=[first.name, second.name]))

    def ask(script):
        before = len(shell.stdout)
        shell.write(f"{script}\necho done\n")
        shell.wait_for(lambda: shell.stdout[before:].endswith("done\n"), "the answer")
        return shell.stdout[before:].removesuffix("done\n")

    ask("cd -P /sys/class/infiniband/rxe0")
    run("rdma", "dev", "set", first.name, "name", "zzz")
    try:
        worker = grant_of(shell)["worker_pid"]
        os.kill(child_of(worker, "parser"), signal.SIGKILL)
        wait_until(lambda: "has been replaced" in shell.stderr, "a new parser")
        # Only a parser that serves answers this.
        assert grant_of(shell)["crashes"]["count"] == 1
        expect_names(ask(NAMES), "zzz", "rxe0", "rxe1")
        assert ask("cat parent") == f"{first.netdev}\n"
    finally:
        run("rdma", "dev", "set", "zzz", "name", first.name)

    first.remove()
    wait_until(lambda: "rxe1 (rxe0 in the sandbox) has been removed" in shell.stderr, "the node to go")
    assert ask("cd /; ls /sys/class/infiniband; ibv_devinfo -l").split() == [
        "rxe1",
        "1",
        "HCA",
        "found:",
        "rxe1",
    ]
