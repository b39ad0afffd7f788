"""A container that joins the pid namespace of one with devices, as for `kubectl debug --target`."""

import json

import pytest

from harness import containers, run, start
from harness.inspection import write_policy

# Prints the errno of pidfd_getfd for a bad descriptor: EBADF if it is allowed.
PROBE = ["perl", "-e", "syscall(438, -1, -1, 0); print $!+0"]
DENIED, ALLOWED = "1", "9"


@pytest.fixture
def bundle(leaves_nothing):
    with containers.bundles() as make:
        yield make
    run("rdmaproxy", "grant", "remove", "job", check=False)


def started(command):
    process = start(*command)
    process.write("echo ready\n")
    process.wait_for_output("ready")
    return process


def joiner(bundle, target):
    container = bundle("runc", *PROBE, nodes=[])
    del container.spec["linux"]["seccomp"]
    pid = json.loads(run("runc", "state", target.id).stdout)["pid"]
    container.spec["linux"]["namespaces"][0]["path"] = f"/proc/{pid}/ns/pid"
    return container


@pytest.mark.parametrize("way", ["wrapper", "standing-grant"])
def test_a_joiner_is_confined_like_its_target(bundle, way, tmp_path):
    if way == "wrapper":
        target = bundle("runc", "sh")
        process = started(target.command())
    else:
        run("rdmaproxy", "grant", "create", "job")
        target = bundle("runc", "sh", nodes=[])
        process = started(target.with_grant("job"))
    assert run(*joiner(bundle, target).command()).stdout == DENIED

    admin = joiner(bundle, target)
    admin.spec["process"]["capabilities"]["bounding"].append("CAP_SYS_ADMIN")
    said = run(*admin.command(), check=False).stderr
    assert "joins the pid namespace of a container with RDMA devices" in said and "CAP_SYS_ADMIN" in said
    admin.options = ["--policy", write_policy(tmp_path, 'waive = ["pid_namespace"]')]
    assert run(*admin.command()).stdout == ALLOWED
    process.wait()


def test_a_joiner_of_a_container_without_devices_is_untouched(bundle):
    target = bundle("runc", "sh", nodes=[])
    processes = [started(bundle("runc", "sh").command()), started(target.command())]
    assert run(*joiner(bundle, target).command()).stdout == ALLOWED
    for process in processes:
        process.wait()
