"""Limits hold and programs go on through closes, pauses, crowds and exits (tests/programs/survival.c)."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import children, containers, proxied, resources, run, start, wait_until
from harness.containers import Cgroup
from harness.inspection import answers, grant_of, in_use, scaled, task_status, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")
RUNTIMES = ["runc", pytest.param("runsc", marks=pytest.mark.needs("runsc"))]
DEEPBIND = """
import ctypes, os
verbs = ctypes.CDLL("libibverbs.so.1", os.RTLD_LAZY | os.RTLD_DEEPBIND)
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = verbs.ibv_create_cq.restype = ctypes.c_void_p
context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
assert context and verbs.ibv_create_cq(ctypes.c_void_p(context), 4, None, None, 0)
print("done")
"""


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as made:

        def with_memlock(runtime, *command, policy=""):
            container = made(runtime, *command, nodes=["uverbs0", "rdma_cm"])
            container.options = ["--policy", write_policy(container.directory, policy)]
            limit = {"type": "RLIMIT_MEMLOCK", "soft": 1 << 32, "hard": 1 << 32}
            container.spec["process"]["rlimits"] = [limit]
            return container

        yield with_memlock


def waiting(container):
    process = start(*container.command())
    process.wait_for_output("waiting")
    return process


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_closed_context_is_charged_for_as_long_as_the_kernel_keeps_it(make, runtime):
    before, container = resources(), make(runtime, "survival", "close-while-mapped", policy="limits.qps = 1")
    process = waiting(container)

    def held():
        return (resources() - before)["qp"], in_use(container.grant()).get("qps", 0)

    wait_until(lambda: held() == (1, 1), "the books to agree")
    assert answers(process.wait().stdout)["after unmapping"] == "ok"


def test_a_pause_fails_no_call(make):
    container = make("runc", "survival", "make-objects")
    cgroup, process = Cgroup.of(container), start(*container.command())
    for _ in range(12):
        rounds = len(process.stdout)
        process.wait_for(lambda rounds=rounds: len(process.stdout) > rounds, "another round")
        with cgroup.frozen():
            pass
    run(*container.wrapper("pause", container.id))
    run(*container.wrapper("resume", container.id))
    assert container.grant()["refusals"]["total"] == 0
    process.wait()


def test_programs_that_end_leave_no_zombie_under_a_first_process_that_reaps_nothing(make):
    script = """for _ in {1..6}; do lifecycle exit-without-closing; done
        echo | lifecycle exec; timeout -s KILL 4 survival make-objects < <(sleep 5); sleep 2; echo ended"""
    container = make("runc", "bash", "-c", f"({script}; exec sleep infinity) & exec sleep infinity")
    cgroup = Cgroup.of(container)
    start(*container.command()).wait_for_output("ended")

    def zombies():
        tasks = Path(f"/proc/{container.pid()}/task/{container.pid()}/children").read_text().split()
        names = (task_status(Path("/proc", task))["Name"] for task in tasks)
        return [name for name in names if name in ("lifecycle", "survival")]

    # The program that `timeout` killed is orphaned with it, and is the container's own to reap.
    wait_until(lambda: zombies() in ([], ["survival"]), "the delegates to be reaped")
    assert int(cgroup.read("pids.current")) <= 5


def test_a_program_that_was_executed_has_no_zombie_child():
    process = start(*proxied("lifecycle", "exec"))
    process.wait_for_output("waiting")
    listing = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    wait_until(lambda: not listing.read_text(), "the old program's delegate to be reaped")
    assert process.wait().stdout.endswith("waiting\ndone\n")


@pytest.mark.timeout(scaled(240, 1500))
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_idle_delegates_give_way(make, runtime):
    # A gVisor program keeps one.
    ranks, policy = scaled(5, 72), "limits.delegates = " + ("4" if runtime == "runc" else "6")
    policy = "" if ranks == 72 else policy
    container = make(runtime, "env", f"RANKS={ranks}", "survival", "ranks-register", policy=policy)
    assert run(*container.command(), timeout=scaled(200, 1400)).stdout == "done\n"


def test_the_default_limits_fit_a_large_job(make):
    assert run(*make("runc", "survival", "many-files").command()).stdout == "done\n"
    process = start(*proxied("survival", "register-twice"))
    process.wait_for_output("waiting")
    limits = {key: usage["limit"] for key, usage in grant_of(process)["resources"].items()}
    assert limits["open_files"] >= 256 * 32 and limits["delegates"] >= 256 * 8


@pytest.mark.parametrize("room", [0, 1])
def test_threads_at_the_limit_on_tasks_wait_for_the_delegate_that_they_have(make, room):
    container = make("runc", "survival", "threads-register")
    cgroup, process = Cgroup.of(container), waiting(container)
    cgroup.write("pids.max", int(cgroup.read("pids.current")) + room)
    assert (process.wait().stdout, process.stderr) == ("waiting\ndone\n", "")


@pytest.fixture
def freezer(tmp_path):
    """Of cgroups v1, in which a frozen task cannot even be killed."""
    run("mount", "-t", "cgroup", "-o", "freezer", "freezer", tmp_path)
    (tmp_path / "stuck").mkdir()
    yield tmp_path / "stuck"
    (tmp_path / "stuck/freezer.state").write_text("THAWED")
    wait_until(lambda: not (tmp_path / "stuck/tasks").read_text(), "the freezer to empty")
    (tmp_path / "stuck").rmdir()
    run("umount", tmp_path)


def test_the_window_of_a_delegate_that_has_not_died_is_not_used_again(freezer, request):
    process = start(*proxied("survival", "register-twice"))
    process.wait_for_output("waiting")
    (delegate,) = children(process.pid)
    (freezer / "tasks").write_text(str(delegate))
    (freezer / "freezer.state").write_text("FROZEN")
    # In another cgroup the program needs another delegate, and the worker kills the first.
    elsewhere = Cgroup(Path("/sys/fs/cgroup/elsewhere"))
    os.makedirs(elsewhere.path, exist_ok=True)
    elsewhere.write("cgroup.procs", process.pid)
    process.write("\n")
    process.wait_for_output("a registration: ok")
    assert Path(f"/proc/{process.pid}/maps").read_text().count("rdmaproxy-window") == 2
    assert in_use(grant_of(process))["delegates"] == 2
    (freezer / "freezer.state").write_text("THAWED")
    wait_until(lambda: in_use(grant_of(process))["delegates"] == 1, "the first to die")
    process.wait()
    wait_until(lambda: not elsewhere.members(), "the cgroup to empty")
    elsewhere.path.rmdir()


@pytest.mark.parametrize("scenario", ["in-order", "killed"])
def test_a_doorbell_that_a_frozen_ringer_owes_is_neither_overtaken_nor_lost(scenario):
    process = start(*proxied("ringer", scenario))
    process.wait_for_output("waiting")
    ringer, apart = children(process.pid)[-1], Cgroup(Path("/sys/fs/cgroup", scenario))
    apart.path.mkdir()
    apart.write("cgroup.procs", ringer)
    with apart.frozen():
        process.write("\n")
        process.wait_for_output("posting")
        # Only time can show that something does not happen.
        time.sleep(2)
        assert "done" not in process.stdout
        if scenario == "killed":
            os.kill(ringer, signal.SIGKILL)
    assert process.wait().stdout.endswith("done\n")
    wait_until(lambda: not apart.members(), "the cgroup to empty")
    apart.path.rmdir()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "command",
    [["python3", "-c", DEEPBIND], ["sanitized"], ["built_in_verbs"], ["cm_calls", "under-a-timer"]],
    ids=["deepbind", "asan", "built-in", "timer"],
)
def test_a_program_works_however_it_is_built_or_interrupted(make, runtime, command):
    container = make(runtime, *command)
    # gVisor's ptrace is not enough for it, with or without a device.
    container.spec["process"]["env"].append("ASAN_OPTIONS=detect_leaks=0")
    assert run(*container.command()).stdout == "done\n"


def test_unread_events_of_rdma_cm_are_bounded(request):
    run("ip", "link", "add", "plain", "up", "type", "dummy")
    request.addfinalizer(lambda: run("ip", "link", "delete", "plain"))
    run("ip", "address", "add", "203.0.113.1/24", "dev", "plain")
    assert answers(run("cm_calls", "unread-events").stdout) == {"events queued": "40", "after reading": "ok"}
    result = run(*proxied("cm_calls", "unread-events"))
    assert answers(result.stdout) == {"events queued": "8", "after reading": "ok"}
    assert "rdma_get_cm_event" in result.stderr


def test_a_workers_cpu_and_memory_are_bounded(make):
    container = make("runc", "survival", "register-twice")
    waiting(container)
    cgroup = Cgroup(Path("/sys/fs/cgroup/rdmaproxy", container.grant()["instance"]))
    wait_until(
        lambda: (cgroup.path / "cpu.max").exists() and "max" not in cgroup.read("cpu.max"), "its limits"
    )
    pids = {container.grant()[f"{role}_pid"] for role in ("worker", "parser", "broker")}
    wait_until(lambda: set(cgroup.members()) == pids, "the worker's processes to be in it")
    assert 1 << 30 < int(cgroup.read("memory.max")) < 8 << 30
