"""What a gVisor sandbox sees, what it may hold, and what the host holds after it."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import containers, listening, pingpong, resources, run, sent_packets, start, wait_until
from harness.inspection import answers, descriptors_of, in_use, memory_of, processes_of, scaled, task_status
from harness.sandbox import Sandbox

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.needs("runsc")]

QUERIES = "ibv_devices; ibv_devinfo -v; ibstat"
TREES = """cd /sys; readlink -f bus/pci/devices/*
    grep . bus/pci/devices/*/numa_node bus/pci/devices/*/device devices/system/node/node*/cpulist
    cat devices/system/node/node*/distance"""
MIB = 1 << 20


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as made:
        yield made


def holding(sandbox):
    """A program that has regions, queues and a channel, and its pid in the sandbox."""
    program = start(*sandbox("sh", "-c", "echo $$; exec pinned hold"))
    program.wait_for_output("waiting")
    return program, program.stdout.split()[0]


def has_ended(pid):
    return not Path(f"/proc/{pid}/exe").exists()


def test_discovery_and_queries_give_the_hosts_values(make, add_rxe):
    # Taken while the granted device is the host's only one.
    expected = run("sh", "-c", f"{QUERIES}; {TREES}").stdout
    assert "::ffff:192.0.2.1" in expected and "/numa_node:" in expected
    add_rxe()
    assert run(*make("runsc", "sh", "-c", f"{QUERIES}; {TREES}").command(), timeout=200).stdout == expected


@pytest.mark.kernel("6.1")
def test_isolation_is_strict_without_mseal(make):
    sandbox = Sandbox.start(make)
    pingpong(sandbox, sandbox, "-e")
    assert run(*sandbox("pinned", "write-to-unmapped")).stdout == "done\n"
    assert (sandbox.grant()["isolation"], sandbox.grant()["not_guaranteed"]) == ("strict", [])


def test_a_sentry_with_no_access_to_the_hosts_files_carries_traffic(make):
    sandbox = Sandbox.start(make, "", "--directfs=false", "--network=none")
    assert task_status(Path(f"/proc/{sandbox.sentry}"))["Uid"].split()[0] == "65534"
    assert run(*sandbox("pinned", "fork-with-heap-buffer")).stdout == "done\n"


def test_only_delegates_hold_the_hosts_files_and_they_have_no_capability(make):
    sandbox = Sandbox.start(make)
    assert run(*sandbox("id", "-u")).stdout == "1000\n"
    command = ["ibv_rc_pingpong", "-d", "rxe0", "-g", 1, "-e", "-n", 100_000_000]
    start(*sandbox("rping", "-s")).wait_for(lambda: resources()["cm_id"], "rping to listen")
    start(*sandbox(*command)).wait_for(listening, "the server to listen")
    before = sent_packets()
    start(*sandbox(*command, "127.0.0.1")).wait_for(lambda: sent_packets() > before + 100, "traffic")

    host_nodes = {os.stat(f"/dev/infiniband/{name}").st_rdev for name in ("uverbs0", "rdma_cm")}
    holders = run("sh", "-c", "stat -Lc '%r %n' /proc/[0-9]*/fd/* 2>/dev/null; true").stdout.splitlines()
    holders = {int(line.split("/")[2]) for line in holders if int(line.split()[0]) in host_nodes}
    delegates, tasks = sandbox.delegates(), sandbox.tasks()
    assert holders - {sandbox.grant()["parser_pid"]} <= set(delegates) and len(holders) >= 3
    assert int(tasks[sandbox.sentry]["CapEff"], 16)
    for pid in delegates:
        assert int(tasks[pid]["CapPrm"], 16) == 0
        # A socket and the host's file, and none of the sentry's.
        assert descriptors_of(pid) <= 2


def test_a_trace_goes_to_the_grants_log(make):
    bundle = make("runsc", "lifecycle", "traffic")
    bundle.options = ["--trace"]
    run(*bundle.command())
    assert {"REG_MR", "QP_CREATE", "POST_SEND"} <= set(re.findall(r"[A-Z_]+", bundle.log()))


def test_limits_hold(make):
    counts = {"pds": 3, "cqs": 4, "qps": 5, "mrs": 6, "srqs": 2, "ahs": 7, "other_objects": 8}
    limits = counts | {"open_files": 3, "pinned_bytes": 3 * MIB}
    sandbox = Sandbox.start(make, "".join(f"limits.{key} = {count}\n" for key, count in limits.items()))
    twice = [f"{key}: {count}, then ENOMEM" for key, count in counts.items() for _ in range(2)]
    assert run(*sandbox("quotas", "counts")).stdout.splitlines() == [*twice, "open_files: 3", "done"]
    assert run(*sandbox("quotas", "mebibytes")).stdout == 2 * "MiB: 3, then ENOMEM\n" + "done\n"
    assert "pinned_bytes: asked 1048576, used 3145728, limit 3145728" in sandbox.bundle.log()


def test_the_specs_memlock_limit_holds(make):
    sandbox = Sandbox.start(make, memlock=2 * MIB)
    assert answers(run(*sandbox("quotas", "mebibytes")).stdout) == {"MiB": "2, then ENOMEM"}


def test_a_killed_application_leaves_nothing(make):
    sandbox, before = Sandbox.start(make), resources()
    _, pid = holding(sandbox)
    assert in_use(sandbox.grant())["pinned_bytes"] > MIB
    run(*sandbox("sh", "-c", f"kill -9 {pid}"))
    wait_until(lambda: resources() == before and not in_use(sandbox.grant()), "the host to hold nothing")
    assert not sandbox.delegates()


@pytest.mark.parametrize("victim", ["sentry", "worker", "broker", "stub"])
def test_a_kill_ends_the_sandbox_and_leaves_nothing(make, victim):
    sandbox, before = Sandbox.start(make), resources()
    holding(sandbox)
    tasks, (delegate,) = sandbox.tasks(), sandbox.delegates()
    pids = {
        "sentry": sandbox.sentry,
        "worker": sandbox.grant()["worker_pid"],
        "broker": sandbox.grant()["broker_pid"],
        "stub": int(tasks[delegate]["PPid"]),
    }
    os.kill(pids[victim], signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, tasks)) and resources() == before, "the host to hold nothing")
    if victim == "sentry":
        assert "sandbox was ended" not in sandbox.bundle.log()
    else:
        wait_until(lambda: "sandbox was ended" in sandbox.bundle.log(), "the reason to be logged")


def test_without_worker_and_supervisor_the_sentry_frees_no_pinned_page(make):
    sandbox = Sandbox.start(make)
    program, _ = holding(sandbox)
    worker = sandbox.grant()["worker_pid"]
    supervisor = int(task_status(Path(f"/proc/{worker}"))["PPid"])
    processes = processes_of(worker)
    os.kill(supervisor, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, processes)), "the worker to end")
    program.write("u")

    def is_held():
        return any("userfaultfd" in Path(f"/proc/{pid}/stack").read_text() for pid in sandbox.tasks())

    wait_until(is_held, "the stub to wait in its munmap")
    assert "unmapped" not in program.stdout
    sandbox.bundle.delete()
    # What the supervisor would have done.
    for grant in (containers.RUN_DIRECTORY / "grants").glob(f"{sandbox.bundle.id}@*"):
        run("sh", "-c", f"umount -l {grant}/sys {grant}/dev/infiniband {grant}/lib; rm -r {grant}")


def test_a_reused_stub_carries_nothing_over(make):
    sandbox = Sandbox.start(make)
    program, _ = holding(sandbox)
    (delegate,) = sandbox.delegates()
    stub = Path("/proc", sandbox.tasks()[delegate]["PPid"])
    node = os.stat("/dev/infiniband/uverbs0")
    in_maps = f" {os.major(node.st_dev):02x}:{os.minor(node.st_dev):02x} {node.st_ino} "
    assert in_maps in (stub / "maps").read_text() and task_status(stub)["VmPin"] != "0 kB"
    program.wait()
    # The pool gives out the stubs that came back last.
    start(*sandbox("sh", "-c", "sleep 99 | sleep 99 | sleep 99"))
    # Only a program has memory this high, below the stub's own.
    wait_until(lambda: re.search(r"^7e\w{10}-", (stub / "maps").read_text(), re.MULTILINE), "its reuse")
    maps = (stub / "maps").read_text()
    assert in_maps not in maps and "memfd:rdmaproxy" not in maps
    assert task_status(stub)["VmPin"] == "0 kB" and not sandbox.delegates()


@pytest.mark.timeout(scaled(400, 1200))
def test_many_programs_in_turn_and_at_once_leave_memory_flat_and_no_zombie(make):
    sandbox = Sandbox.start(make)
    worker = sandbox.grant()["worker_pid"]

    def use(script):
        output = run(*sandbox("bash", "-c", script), timeout=scaled(300, 1000)).stdout
        wait_until(lambda: not sandbox.delegates() and not sandbox.zombies(), "the delegates to be reaped")
        wait_until(lambda: not in_use(sandbox.grant()), "the books to be empty")
        return output.count("done"), memory_of(worker), descriptors_of(sandbox.sentry), descriptors_of(worker)

    in_turn = "for _ in {1..%d}; do lifecycle exit-without-closing; done"
    first, more = scaled(5, 20), scaled(20, 180)
    _, resident, in_sentry, in_worker = use(in_turn % first)
    after = use(in_turn % more)
    print(f"the worker has {resident} KiB after {first} programs, and {after[1]} KiB after {more} more")
    assert after[0] == more and after[1] < resident + 1024
    assert after[2] <= in_sentry + 8 and after[3] <= in_worker + 8
    assert use("for _ in {1..16}; do lifecycle traffic & done; wait")[0] == 16
