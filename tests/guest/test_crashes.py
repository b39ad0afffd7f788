"""The parser has no privilege, and is replaced when it or the broker crashes (tests/programs/crashes.c)."""

import json
import os
import random
import signal
import time
from pathlib import Path

import pytest

from harness import children, containers, proxied, resources, run, start, traffic, wait_until, workers
from harness.inspection import (
    answers,
    child_of,
    descriptors_of,
    grant_of,
    in_use,
    memory_of,
    scaled,
    status,
    task_status,
    threads_of,
    write_policy,
)
from harness.sandbox import Sandbox

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as maker:
        yield maker


def crash(worker, role="parser"):
    """Kills one of the worker's children. Returns how many seconds a new parser took to be there."""
    old, began = child_of(worker, "parser"), time.monotonic()
    os.kill(child_of(worker, role), signal.SIGKILL)
    wait_until(lambda: child_of(worker, "parser") not in (old, None), "a new parser")
    return time.monotonic() - began


def agrees_with_the_kernel(grant, before):
    held, counted = resources() - before, in_use(grant)
    return all(held[kind] == counted.get(f"{kind}s", 0) for kind in ("pd", "cq", "qp", "mr"))


def test_the_parser_has_no_privilege_and_the_broker_the_least_it_needs():
    dac_read_search, kill, ptrace, admin, nice, resource = (1 << bit for bit in (2, 5, 19, 21, 23, 24))
    process = start("prlimit", "--nofile=1024:", *proxied("load", "refusals"))
    process.wait_for_output("waiting")
    grant = grant_of(process)
    parser, broker = grant["parser_pid"], grant["broker_pid"]

    own_id = str(0x7000_0000 + parser)
    assert {"cuse", "status", "journal", "events"} <= {thread["Name"] for thread in threads_of(parser)}
    for thread in threads_of(parser):
        shown = json.dumps(thread)
        assert thread["Uid"].split() == thread["Gid"].split() == [own_id] * 4 and not thread["Groups"], shown
        assert {int(thread[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}, shown
        assert (thread["NoNewPrivs"], thread["Seccomp"]) == ("1", "2"), shown
    # The files of a task that cannot be dumped are root's.
    assert os.stat(f"/proc/{parser}/mem").st_uid == 0
    assert os.listdir(f"/proc/{parser}/root") == os.listdir(f"/proc/{parser}/cwd") == ["rdma_cm"]
    # None of its directories leads to the host's root.
    for link in Path(f"/proc/{parser}/fd").iterdir():
        if link.is_dir():
            assert not os.path.exists(f"{link}/../../../../etc"), os.readlink(link)

    assert "tracer" in [thread["Name"] for thread in threads_of(broker)]
    for thread in threads_of(broker):
        assert (thread["NoNewPrivs"], int(thread["CapBnd"], 16)) == ("1", 0)
        assert int(thread["CapPrm"], 16) == dac_read_search | kill | ptrace | admin | nice | resource
    for pid in (parser, broker):
        limits = run("prlimit", "--pid", pid, "--nofile", "--data", "--raw", "--noheadings", "-oSOFT,HARD")
        files, most_files, memory, most_memory = map(int, limits.stdout.split())
        assert 8192 < files == most_files < 1 << 19
        assert memory == most_memory < 3 << 30


@pytest.mark.parametrize("role", ["parser", "broker"])
def test_a_container_goes_on_after_a_crash_and_what_the_kernel_holds_stays_charged(make, role):
    before = resources()
    container = make(
        "runc", "sh", "-c", "survival gpu-address; crashes survivor; ls /sys/class/net/lo && echo ended; cat"
    )
    process = start(*container.command())
    process.wait_for_output("waiting")
    old = container.grant()
    crash(old["worker_pid"], role)
    wait_until(lambda: "delegates" not in in_use(container.grant()), "the delegate to be gone")
    assert in_use(container.grant()) | {"delegates": 1} == in_use(old)
    assert agrees_with_the_kernel(container.grant(), before)

    with traffic():
        process.write("\n")
        process.wait_for(lambda: process.stdout.count("waiting") == 2, "a new connection")
    assert answers(process.stdout)["the old context"] == "ENOTCONN"
    assert process.stderr.count("the proxy crashed and has restarted") == 1
    grant = container.grant()
    assert in_use(grant)["pinned_bytes"] == 2 * in_use(old)["pinned_bytes"]
    assert agrees_with_the_kernel(grant, before)
    assert (grant["isolation"], grant["refusals"]) == ("strict", old["refusals"]) and old["refusals"]["total"]

    cause = grant["crashes"]["last_cause"]
    assert grant["crashes"]["count"] == 1 and cause.startswith(f"the {role} was killed by SIGKILL")
    assert cause in container.log() and cause in run("rdmaproxy", "status").stdout
    counted = f'crashes_total{{grant="{grant["name"]}",worker="{grant["worker_pid"]}"}} 1'
    assert counted in run("rdmaproxy", "status", "--metrics").stdout

    process.write("\n")
    process.wait_for_output("ended")
    wait_until(lambda: not in_use(container.grant()) and resources() == before, "everything to come back")
    process.wait()
    wait_until(lambda: grant["worker_pid"] not in workers(), "the worker to end")
    wait_until(lambda: counted in run("rdmaproxy", "status", "--metrics").stdout, "the record")


def test_a_crash_gives_no_room_past_a_limit(tmp_path):
    process = start(*proxied("crashes", "survivor", policy=write_policy(tmp_path, "limits.qps = 3")))
    process.wait_for_output("waiting")
    crash(grant_of(process)["worker_pid"])
    assert "qps: asked 1, used 3, limit 3" in process.wait(check=False).stderr


@pytest.mark.needs("runsc")
def test_a_gvisor_sandbox_goes_on_after_its_pinned_pages_are_released(make):
    before, sandbox = resources(), Sandbox.start(make)
    process = start(*sandbox("crashes", "survivor"))
    process.wait_for_output("waiting")
    crash(sandbox.grant()["worker_pid"])
    assert resources() == before and not sandbox.delegates()
    with traffic():
        process.write("\n")
        process.wait_for(lambda: process.stdout.count("waiting") == 2, "a new connection")
    assert answers(process.wait().stdout)["the old context"] != "ok"
    assert run(*sandbox("lifecycle", "traffic")).stdout == "done\n"
    wait_until(lambda: not in_use(sandbox.grant()) and not sandbox.zombies(), "everything to come back")


@pytest.mark.timeout(scaled(240, 900))
def test_kills_in_mid_traffic_leak_nothing(make):
    kills, chance, before = scaled(8, 50), random.Random(1), resources()
    step = "cat /sys/class/infiniband/rxe0/ports/1/state; crashes stream; echo ended"
    container = make("runc", "sh", "-c", f"echo ready; while read -r _; do {step}; done")
    process = start(*container.command())
    process.wait_for_output("ready")
    worker, times = container.grant()["worker_pid"], []

    def settled():
        wait_until(lambda: resources() == before and not in_use(container.grant()), "everything to come back")
        wait_until(
            lambda: len(children(worker)) == 2,
            "the old broker to end",
        )
        return descriptors_of(worker), memory_of(worker)

    for count in range(1, kills + 1):
        with traffic():
            process.write("\n")
            process.wait_for(lambda count=count: process.stdout.count("streaming") == count, "traffic")
        time.sleep(chance.uniform(0, 0.3))
        times.append(crash(worker))
        process.wait_for(lambda count=count: process.stdout.count("ended") == count, "the program to fail")
        if count == 1:
            descriptors, kib = settled()
    assert process.stdout.count("ACTIVE") == kills == container.grant()["crashes"]["count"]
    last_descriptors, last_kib = settled()
    print(f"{kills} kills: replaced in {max(times):.2f} s at most; {kib} to {last_kib} KiB")
    assert last_descriptors <= descriptors + 4 and last_kib < kib + 1024
    tasks = Path(f"/proc/{container.pid()}/root/proc").glob("[0-9]*")
    assert [task_status(task)["Name"] for task in tasks] == ["sh"], "a task or a zombie is left"
    process.wait()


def test_a_crash_loop_ends(make):
    container = make("runc", "sh", "-c", "echo ready; cat")
    process = start(*container.command())
    process.wait_for_output("ready")
    grant = container.grant()
    for _ in range(63):
        crash(grant["worker_pid"])
    os.kill(container.grant()["parser_pid"], signal.SIGKILL)

    def record():
        return [ended for ended in status()["ended"] if ended["instance"] == grant["instance"]]

    (ended,) = wait_until(record, "the worker to give up")
    assert ended["failure"] and ended["crashes"]["count"] == 63
    wait_until(lambda: "64 crashes in an hour" in container.log(), "the reason to be logged")
    process.wait()
