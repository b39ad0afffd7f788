"""rdma_cm behind the proxy: it behaves as the kernel's, and reaches only the granted devices."""

import re
import signal
from pathlib import Path

import pytest

from harness import (
    ADDRESS,
    bare,
    cm_listening,
    pair,
    perftest_by_cm,
    pingpong,
    proxied,
    run,
    start,
    traffic,
    wait_until,
    workers,
)
from harness.inspection import answers, threads_of

pytestmark = pytest.mark.usefixtures("leaves_nothing")

ROUTES = [
    "bind",
    "old bind",
    "source",
    "route",
    "old route",
    "AF_IB",
    "AF_IB loopback",
    "loopback",
    "wildcard",
]
OUTSIDE = "outside the grant"


@pytest.fixture(autouse=True)
def _no_listener_is_left():
    wait_until(lambda: not cm_listening(), "earlier listeners to go")


@pytest.mark.parametrize(("server", "client"), [(proxied, proxied), (proxied, bare), (bare, proxied)])
def test_rping(server, client):
    options = ["-a", ADDRESS, "-C", 10, "-V", "-v"]
    with traffic(40):
        _, result = pair(server("rping", "-s", *options), client("rping", "-c", *options), cm_listening)
    assert result.stdout.count("ping data: rdma-ping-") == 10


def test_ucmatose_with_migration():
    options = ["-c", 4, "-m", "-t", 32]
    with traffic(80):
        results = pair(
            proxied("ucmatose", "-b", ADDRESS, *options),
            proxied("ucmatose", "-s", ADDRESS, *options),
            cm_listening,
        )
    for result in results:
        assert "migrating to new" in result.stdout and "return status 0" in result.stdout


def test_synchronous_wildcard_listener():
    with traffic(4):
        server, client = pair(proxied("rdma_server"), proxied("rdma_client", "-s", ADDRESS), cm_listening)
    assert "end 0" in server.stdout and "end 0" in client.stdout


def test_perftest():
    command = ["ib_write_bw", "-d", "rxe0", "-F", "-n", 100, "-s", 4096, "-R"]
    with traffic(100):
        client = perftest_by_cm(proxied(*command), proxied(*command, ADDRESS))
    assert re.search(r"^ *4096 +100 +\d", client.stdout, re.MULTILINE), "no line of results"


def test_calls_end_as_on_the_bare_device():
    script = "set -e; for each in waiting edges migration multicast bad-calls fork; do cm_calls $each; done"
    on_bare = run("sh", "-c", script).stdout
    assert "non-blocking: EAGAIN\nsignal: EINTR\nwith SA_RESTART: ok\ndone\nbad buffer: EFAULT\n" in on_bare
    result = run(*proxied("sh", "-c", script, trace=True))
    assert result.stdout == on_bare
    assert re.search(r"rdma_cm RESOLVE_ADDR\(id=\d+ src=none dst=192\.0\.2\.1:1 .*\) = ok", result.stderr)
    assert re.search(r"rdma_cm GET_EVENT\(event=ROUTE_RESOLVED id=\d+ status=0\) = ok", result.stderr)


def test_an_id_that_was_made_ahead_serves_only_its_own_kind(launch):
    assert answers(run(*launch("cm_calls", "bursts")).stdout) == {
        "a port": "ok",
        "the same port": "EADDRNOTAVAIL",
        "in another port space": "ok",
        "in the first again": "EADDRNOTAVAIL",
        "in another namespace": "ok",
    }


def test_blocked_callers_hold_no_thread_and_can_be_killed():
    before = workers()
    program = start(*proxied("cm_calls", "many-threads"))
    program.wait_for_output("waiting")
    (worker,) = workers() - before

    def in_ioctl():
        calls = Path(f"/proc/{program.pid}/task").glob("*/syscall")
        return sum(call.read_text().startswith("16 ") for call in calls)

    wait_until(lambda: in_ioctl() == 200, "every thread to block")
    # Requests are read in order, so by now each of theirs has been.
    program.write("\n")
    program.wait_for_output("served")
    assert in_ioctl() == 200
    assert len(threads_of(worker)) < 100
    program.signal(signal.SIGKILL)
    assert program.wait(check=False).status == -signal.SIGKILL


def test_no_route_reaches_a_device_outside_the_grant(add_rxe):
    other = add_rxe()
    script = ["sh", "-c", "cm_calls routes && cm_calls unread-event && cm_calls bind-each"]
    guid = Path("/sys/class/infiniband/rxe0/node_guid").read_text().strip().replace(":", "")

    def expected(outcome, unread, binds):
        lines = [f"{route}: {outcome}" for route in ROUTES]
        return [*lines, "done", f"route: {unread}", "done", *binds, *binds, "done"]

    reached = expected(f"ok {guid}", "ok", ["rxe0: ok", "rxe1: EINVAL"])
    assert run(*script).stdout.splitlines() == reached
    assert run(*proxied(*script, devices=["rxe0"])).stdout.splitlines() == reached
    # A refused id is on no device, keeps its options, and can be bound again.
    confined = run(*proxied(*script, devices=[other.name]))
    assert confined.stdout.splitlines() == expected(f"ENODEV {0:016}", "ENODEV", ["rxe0: ENODEV", "rxe1: ok"])
    assert OUTSIDE in confined.stderr


def test_wildcard_listener_hears_only_granted_devices(add_rxe):
    other = add_rxe()

    def heard_by(*listener):
        process = start(*listener)
        process.wait_for_output("listening")
        for address, device in [(other.address, other.name), (ADDRESS, "rxe0")]:
            with traffic(2, device):
                caller = run("rping", "-c", "-a", address, "-p", 7471, check=False)
            assert "RDMA_CM_EVENT_REJECTED" in caller.stderr
        process.signal(signal.SIGTERM)
        return process.wait(check=False).stdout.split()[1:]

    assert heard_by("cm_calls", "listen") == ["readable", other.address, "readable", ADDRESS]
    assert heard_by(*proxied("cm_calls", "listen", devices=["rxe0"])) == ["readable", ADDRESS]


def test_no_capability_is_lent():
    assert run("cm_calls", "low-port").stdout == "bind: ok\ndone\n"
    result = run(*proxied("cm_calls", "low-port", user="1000"))
    assert result.stdout == "bind: EACCES\ndone\n"


def test_policy_limits_ids_or_removes_the_node(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("[limits]\ncm_ids = 3\n")
    limited = run(*proxied("cm_calls", "routes", policy=policy), check=False)
    assert len(limited.stdout.splitlines()) == 3
    assert "cm_ids: asked 1, used 3, limit 3" in limited.stderr
    policy.write_text("[features]\nrdma_cm = false\n")
    assert run(*proxied("ls", "/dev/infiniband", policy=policy)).stdout == "uverbs0\n"


def test_verbs_work_without_rdma_ucm():
    wait_until(lambda: run("rmmod", "rdma_ucm", check=False).status == 0, "rdma_ucm to be unused")
    try:
        result = run(*proxied("ls", "/dev/infiniband"))
        assert result.stdout == "uverbs0\n"
        assert "modprobe rdma_ucm" in result.stderr
        pingpong(proxied, bare, rounds=5)
    finally:
        run("modprobe", "rdma_ucm")
        Path("/dev/infiniband/rdma_cm").chmod(0o666)
