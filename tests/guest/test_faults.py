"""Something dies or stops in mid-traffic, and another grant must go on (tests/programs/load.c)."""

import os
import signal
from pathlib import Path

import pytest

from harness import children, proxied, run, start, wait_until
from harness.inspection import descriptors_of, grant_of, in_use, processes_of, status, threads_of

# Like a container's, its exit waits until every task in it has been reaped.
CONTAINER = ["unshare", "--pid", "--fork"]


def user_processes():
    """Zombies are among them, and kernel threads, whose parent is 2, are not."""
    kernel = {"2", *Path("/proc/2/task/2/children").read_text().split()}
    found = set(filter(str.isdigit, os.listdir("/proc"))) - kernel
    return found - set(Path("/proc/2/task/2/children").read_text().split())


def goes_on(process):
    sent = len(process.stdout)
    process.wait_for(lambda: len(process.stdout) >= sent + 2, "more traffic")


def streaming(*wrapper, device="rxe0"):
    process = start(*proxied(*wrapper, "load", "stream", devices=[device]))
    goes_on(process)
    return process


@pytest.fixture(scope="module")
def bystander():
    process = streaming()
    yield process
    process.wait()


@pytest.fixture(autouse=True)
def harms_nothing_else(bystander, leaves_nothing):
    processes, mounts = user_processes(), Path("/proc/self/mounts").read_text()
    yield
    goes_on(bystander)
    wait_until(lambda: user_processes() <= processes, "every task to be gone")
    assert Path("/proc/self/mounts").read_text() == mounts


def test_killing_the_application_empties_a_grant_that_lives_on():
    process = start(
        *proxied(
            "sh", "-c", 'echo ready; read -r _; "$@"; echo ended; cat', "sh", *CONTAINER, "load", "stream"
        )
    )
    process.wait_for_output("ready")
    worker = grant_of(process)["worker_pid"]
    process.write("\n")
    goes_on(process)
    busy = descriptors_of(worker)
    (container,) = children(process.pid)
    (application,) = children(container)

    os.kill(application, signal.SIGKILL)
    process.wait_for_output("ended")
    wait_until(lambda: not in_use(grant_of(process)), "everything to come back")
    wait_until(
        lambda: "tracer" not in [thread["Name"] for thread in threads_of(worker)], "the tracers to end"
    )
    assert descriptors_of(worker) < busy
    links = [link for pid in processes_of(worker) for link in Path(f"/proc/{pid}/fd").iterdir()]
    assert not [link for link in links if link.is_char_device() and is_verbs(link)]
    process.wait()


def is_verbs(node):
    return os.major(node.stat().st_rdev) == 231


def test_a_killed_delegate_is_replaced():
    process = streaming(*CONTAINER)
    (application,) = children(process.pid)
    for _ in range(3):
        (delegate,) = children(application)
        os.kill(delegate, signal.SIGKILL)
        goes_on(process)
        assert delegate not in children(application)
    process.wait()


def ends_with_an_error(process):
    wait_until(lambda: not process.running(), "the container to exit")
    result = process.wait(check=False)
    assert (result.status, "failed: " in result.stderr) == (1, True), process


def test_killing_the_worker_fails_calls_and_lets_the_container_exit():
    process = streaming(*CONTAINER)
    os.kill(grant_of(process)["worker_pid"], signal.SIGKILL)
    ends_with_an_error(process)


def test_removing_the_device_fails_opens_and_waits_only_for_the_application(add_rxe):
    """rxe cannot take a context from its user, so with or without us a removal waits until that is closed."""
    device = add_rxe()
    process = streaming(*CONTAINER, device=device.name)

    def opens():
        in_sandbox = ["nsenter", "--mount", "--target", process.pid]
        return not run(*in_sandbox, "sh", "-c", f": <>/dev/infiniband/{device.uverbs}", check=False).status

    assert opens()
    removal = start("rdma", "link", "delete", device.name)
    wait_until(lambda: not opens(), "opens to fail")
    assert process.wait(check=False).status in (0, 1)
    removal.wait()


@pytest.mark.parametrize("role", ["parser", "broker"])
def test_a_stopped_child_of_the_worker_is_continued(bystander, role):
    process = streaming(*CONTAINER)
    grant = grant_of(process)
    child = grant[f"{role}_pid"]
    os.kill(child, signal.SIGSTOP)
    os.kill(child, signal.SIGCONT)
    goes_on(process)

    os.kill(child, signal.SIGSTOP)
    wait_until(lambda: all(thread["State"][0] == "T" for thread in threads_of(child)), f"the {role} to stop")
    if role == "parser":
        assert grant["worker_pid"] in [silent["worker_pid"] for silent in status(timeout=1)["unresponsive"]]
    goes_on(bystander)
    process.wait_for_output("continuing it")
    goes_on(process)
    process.wait()
