"""What ordinary programs do while they hold a device works behind the proxy as it does bare.

The scenarios are in tests/programs, and each checks its own traffic.
"""

import contextlib
import os
from pathlib import Path

import pytest

from harness import children, proxied, resources, run, start, traffic, wait_until

pytestmark = pytest.mark.usefixtures("leaves_nothing")

# Each scenario, and what it prints before "done".
SCENARIOS = {
    "lifecycle exit-without-closing": [],
    "lifecycle exec-at-once": [],
    "lifecycle main-thread-ends": [],
    "lifecycle opening-thread-ends": [],
    "lifecycle fork": [],
    "lifecycle fork-with-registered-memory": [],
    "lifecycle system-and-wait": ["SIGCHLD came 2 times"],
    "lifecycle job-control": ["SIGINT came 1 times"],
    "lifecycle timer-signals": [],
    "credentials setuid": [
        "root, over the limit: ok",
        "effective user, over the limit: ENOMEM",
        "root again, over the limit: ok",
        "user, over the limit: ENOMEM",
        "user, within the limit: ok",
    ],
    "credentials capset": ["without IPC_LOCK: ENOMEM", "with it: ok", "with it in a user namespace: ENOMEM"],
    "credentials setrlimit": [
        "4 MiB of 1: ENOMEM",
        "4 MiB of 6: ok",
        "another 4 MiB of 6: ENOMEM",
        "4 KiB of none: EPERM",
    ],
    "descriptors close-all": ["a call on the old context: ENOTTY"],
    "descriptors few": [],
    "descriptors one-spare": [],
    "descriptors none-spare": ["a channel: EMFILE"],
    "descriptors high": [],
    "descriptors channels-from-threads": ["at the end: 3 4"],
    "memory large-registration": [
        "a doorbell rings meanwhile",
        "this process registers meanwhile",
        "another process registers meanwhile",
    ],
    "memory overwrite-mmap-first": [],
    "memory overwrite-mmap-later": [],
}


def expect_output(process, *lines):
    assert process.wait().stdout.splitlines() == [*lines, "done"]


def start_until_waiting(command):
    process = start(*command)
    process.wait_for_output("waiting")
    return process


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(launch, scenario):
    with traffic():
        expect_output(start(*launch(*scenario.split())), *SCENARIOS[scenario])


def test_exec_frees_what_the_old_program_held(launch):
    before = resources()
    process = start_until_waiting(launch("lifecycle", "exec"))
    wait_until(lambda: not children(process.pid), "the old program's delegates to end")
    wait_until(lambda: resources() <= before, "the old program's objects to be freed")
    expect_output(process, "waiting")


@pytest.mark.parametrize("scenario", ["exit-without-closing", "child-exits-without-closing"])
def test_container_exits_though_its_pid_1_reaps_nothing(launch, scenario):
    expect_output(start(*launch("unshare", "--pid", "--fork", "--mount-proc", "lifecycle", scenario)))


def test_daemon_uses_the_inherited_context(launch):
    process = start(*launch("lifecycle", "daemonize"))
    process.wait()
    wait_until(lambda: process.stdout or process.stderr, "the daemon to finish")
    assert (process.stdout, process.stderr) == ("done\n", "")


def test_killing_all_children(launch):
    process = start(*launch("lifecycle", "kill-children"))
    expect_output(process)
    assert process.stderr.count("killed") >= (3 if launch is proxied else 0)


def test_delegate_follows_cpu_affinity(launch):
    process = start_until_waiting(launch("credentials", "affinity"))
    if launch is proxied:
        assert {1} in [os.sched_getaffinity(delegate) for delegate in children(process.pid)]
    expect_output(process, "waiting")


@pytest.fixture
def cgroup_of_20_objects():
    root = Path("/sys/fs/cgroup")
    (root / "cgroup.subtree_control").write_text("+rdma")
    group = root / "twenty-objects"
    group.mkdir()
    (group / "rdma.max").write_text("rxe0 hca_object=20")
    yield group
    (group / "cgroup.kill").write_text("1")
    wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "the cgroup to empty")
    group.rmdir()


def test_objects_are_charged_to_the_callers_new_cgroup(launch, cgroup_of_20_objects):
    process = start_until_waiting(launch("credentials", "cgroup"))
    (cgroup_of_20_objects / "cgroup.procs").write_text(str(process.pid))
    expect_output(process, "waiting", "20 PDs, then EAGAIN")


def test_no_descriptor_is_hidden_or_kept_by_a_delegate(launch):
    process = start_until_waiting(launch("descriptors", "nothing-hidden"))
    held = []
    for delegate in children(process.pid):
        with contextlib.suppress(FileNotFoundError):
            held += [os.readlink(fd) for fd in Path(f"/proc/{delegate}/fd").iterdir()]
    assert not [name for name in held if "infinibandevent" in name]
    expect_output(
        process, "at the start:", "with a context: 3 4", "with a channel: 3 4 5", "waiting", "at the end:"
    )


def test_huge_pages(launch):
    pool = Path("/proc/sys/vm/nr_hugepages")
    pool.write_text("2")
    try:
        expect_output(start(*launch("memory", "huge-pages")))
    finally:
        pool.write_text("0")


def test_under_strace(launch, tmp_path):
    expect_output(start(*launch("strace", "-f", "-o", tmp_path / "log", "lifecycle", "fork")))
    packed = "_IOC(_IOC_READ|_IOC_WRITE, 0x1b, 0xe6,"
    assert (packed if launch is proxied else "RDMA_VERBS_IOCTL") in (tmp_path / "log").read_text()


def test_under_gdb(launch):
    script = ["set breakpoint pending on", "break ibv_destroy_qp", "run", "delete", "continue"]
    options = [word for line in script for word in ("-ex", line)]
    gdb = ["gdb", "-nx", "-batch", "-readnever", "-return-child-result", *options]
    output = run(*launch(*gdb, "--args", "lifecycle", "traffic")).stdout
    assert " in ibv_destroy_qp " in output
    assert "done\n" in output
    assert "exited normally" in output
