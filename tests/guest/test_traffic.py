"""Unmodified verbs programs behind the proxy."""

import os
import re
from pathlib import Path

import pytest

from harness import (
    bare,
    conda_env,
    listening,
    pair,
    pingpong,
    proxied,
    run,
    sent_packets,
    start,
    traffic,
)

pytestmark = pytest.mark.usefixtures("leaves_nothing")

PINGPONGS = {"rc": [], "uc": [], "ud": [], "srq": ["-q", 4]}
MIB = 1 << 20


def test_devinfo_prints_what_it_prints_on_the_bare_device(launch):
    on_bare = run("ibv_devinfo", "-v")
    assert "PORT_ACTIVE" in on_bare.stdout and "192.0.2.1" in on_bare.stdout
    assert run(*launch("ibv_devinfo", "-v")) == on_bare


@pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polled", "events"])
@pytest.mark.parametrize("transport", PINGPONGS)
def test_pingpong(launch, transport, waiting):
    pingpong(launch, launch, *PINGPONGS[transport], *waiting, program=f"ibv_{transport}_pingpong")


def test_pingpong_with_the_extended_post_api(launch):
    pingpong(launch, launch, "-N")


@pytest.mark.parametrize(("server", "client"), [(proxied, bare), (bare, proxied)])
def test_pingpong_with_a_bare_peer(server, client):
    pingpong(server, client)


@pytest.mark.parametrize(
    "benchmark",
    [
        "ib_write_bw -s 4096",
        "ib_read_bw -s 4096",
        "ib_send_bw -s 4096",
        "ib_send_bw -s 4096 --use-srq",
        "ib_send_bw -s 1024 -c UD",
        "ib_atomic_bw",
        "ib_write_lat",
        "ib_send_lat",
    ],
)
def test_perftest(launch, benchmark):
    command = [*benchmark.split(), "-d", "rxe0", "-x", 1, "-F", "-n", 100]
    with traffic(100):
        _, client = pair(launch(*command), launch(*command, "127.0.0.1"))
    assert re.search(r"^ *\d+ +100 +\d", client.stdout, re.MULTILINE), "no line of results"


def test_ucx_which_hooks_mmap(launch):
    env = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_NET_DEVICES": "rxe0:1", "UCX_UD_VERBS_ETH_DGID_CHECK": "n"}
    test = ["127.0.0.1", "-t", "tag_bw", "-s", 65536, "-n", 20, "-w", 2]
    with traffic(20 * 64):
        _, client = pair(launch("ucx_perftest"), launch("ucx_perftest", *test), lambda: listening(13337), env)
    assert "Final:" in client.stdout
    assert "ERROR" not in client.stdout


def test_asyncwatch_sees_the_port_go_down_and_up(launch, add_rxe):
    device = add_rxe()
    watcher = start(*launch("ibv_asyncwatch", "-d", device.name))
    watcher.wait_for_output("async event FD")
    run("ip", "link", "set", device.netdev, "down")
    watcher.wait_for_output("IBV_EVENT_PORT_ERR")
    run("ip", "link", "set", device.netdev, "up")
    watcher.wait_for_output("IBV_EVENT_PORT_ACTIVE")


def test_rdma_core_65_devinfo(launch):
    prefix = conda_env("rdma-core")
    devinfo = prefix / "bin/ibv_devinfo"
    result = run(*launch("env", "LD_DEBUG=files", devinfo, "-v"))
    assert re.search(rf"calling init: {re.escape(str(prefix))}/\S*librxe-rdmav65", result.stderr)
    assert result.stdout == run(devinfo, "-v").stdout


@pytest.mark.parametrize(
    ("transport", "options"),
    [("rc", ""), ("rc", "-e"), ("rc", "-N"), ("uc", ""), ("ud", "-e"), ("srq", "-e")],
)
def test_rdma_core_65_pingpong(launch, transport, options):
    program = conda_env("rdma-core") / f"bin/ibv_{transport}_pingpong"
    pingpong(launch, launch, *PINGPONGS[transport], *options.split(), program=program)


@pytest.fixture
def as_limited_user(launch):
    """Launches as uid 1000, with 1 MiB of lockable memory."""

    def limited(*command):
        if launch is proxied:
            as_user = proxied(*command, user="1000:1000")
        else:
            as_user = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", *command]
        return ["prlimit", f"--memlock={MIB}", *as_user]

    return limited


def test_user_runs_traffic(as_limited_user):
    status = run(*as_limited_user("cat", "/proc/self/status")).stdout
    assert "Uid:\t1000\t1000\t1000\t1000\n" in status
    assert "CapEff:\t0000000000000000\n" in status
    pingpong(as_limited_user, as_limited_user, "-e")


def test_user_cannot_register_past_the_memlock_limit(as_limited_user):
    result = run(*as_limited_user("ibv_rc_pingpong", "-d", "rxe0", "-g", 1, "-s", 2 * MIB), check=False)
    assert result.status == 1
    assert "Couldn't register MR" in result.stderr


def test_only_a_bare_application_holds_the_hosts_device(launch):
    command = ["ibv_rc_pingpong", "-d", "rxe0", "-g", 1, "-e", "-n", 100_000_000]
    server = start(*launch(*command))
    server.wait_for(listening, "the server to listen")
    before = sent_packets()
    client = start(*launch(*command, "127.0.0.1"))
    client.wait_for(lambda: sent_packets() > before + 100, "traffic")

    host_node = os.stat("/dev/infiniband/uverbs0").st_rdev
    for process in (server, client):
        numbers = [fd.stat().st_rdev for fd in Path(f"/proc/{process.pid}/task").glob("*/fd/*")]
        (held,) = {number for number in numbers if os.major(number) == os.major(host_node)}
        assert held == host_node if launch is bare else os.minor(held) >= 65536
