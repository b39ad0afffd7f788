"""A program's user reads why a call failed, and the operator still can when the worker has gone."""

import os
import signal

import pytest

from harness import containers, proxied, run, start, wait_until
from harness.inspection import notices, status, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")
both = pytest.mark.parametrize("runtime", ["runc", pytest.param("runsc", marks=pytest.mark.needs("runsc"))])


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as made:
        yield made


def expect(container, *words):
    """One line on the program's standard error has these words, and so has the grant's log."""
    (line,) = notices(run(*container.command(), check=False))
    wait_until(lambda: all(word in container.log() for word in words), f"{words} in the log")
    assert all(word in line for word in words)


@both
def test_the_memlock_limit_is_named_once(make, runtime):
    container = make(runtime, "quotas", "mebibytes")
    container.spec["process"]["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "soft": 65536, "hard": 65536}]
    expect(container, "REG_MR", "memlock: asked 1048576", "limit 65536", "pinned_bytes")


@both
def test_an_address_that_needs_peermem_points_to_dma_buf(make, runtime):
    expect(
        make(runtime, "survival", "gpu-address"), "nvidia-peermem", "dma-buf", "UCX 1.14", "aws-ofi-nccl 1.20"
    )


@both
def test_a_refused_open_is_explained(make, runtime):
    container = make(runtime, "ibv_devinfo")
    container.options = ["--policy", write_policy(container.directory, "limits.open_files = 0")]
    expect(container, "open_files: asked 1", "under [limits]")


@pytest.mark.parametrize(("value", "count"), [("1", 0), ("TRUE", 0), ("0", 1), ("", 1)])
def test_notices_can_be_turned_off(make, value, count):
    container = make("runc", "env", f"RDMAPROXY_QUIET={value}", "survival", "gpu-address")
    assert len(notices(run(*container.command()))) == count


def test_under_exec_a_refusal_is_not_printed_twice():
    assert len(notices(run(*proxied("survival", "gpu-address")))) == 2
    elsewhere = run(*proxied("sh", "-c", "survival gpu-address 2>&1")).stdout
    assert elsewhere.count("rdmaproxy: REG_MR on rxe0 failed with EFAULT") == 1


def test_a_program_without_the_preload_is_told_so():
    result = run(*proxied("sh", "-c", "env -i /usr/bin/ibv_devinfo 2>&1 | cat"))
    assert result.stdout.count("rdmaproxy: the program has not loaded rdmaproxy's preload") == 1
    assert "has not loaded rdmaproxy's preload" in result.stderr


def test_no_room_for_a_delegate_is_explained(make):
    container = make("runc", "sh", "-c", "echo ready; read -r _; exec ibv_devinfo")
    cgroup, process = containers.Cgroup.of(container), start(*container.command())
    process.wait_for_output("ready")
    cgroup.write("pids.max", 1)
    (line,) = notices(process.wait(check=False))
    assert "pids.max" in line


def test_a_killed_worker_is_named_to_its_programs_and_outlives_itself(make):
    container = make("runc", "sh", "-c", "survival gpu-address; survival register-twice; ibv_devinfo")
    process = start(*container.command())
    process.wait_for_output("waiting")
    grant = container.grant()
    os.kill(grant["worker_pid"], signal.SIGKILL)

    def record():
        return [ended for ended in status()["ended"] if ended["instance"] == grant["instance"]]

    wait_until(record, "the record")
    # One from the program that was running, and one from the next.
    assert sum("worker that serves" in line for line in notices(process.wait(check=False))) == 2
    (ended,) = record()
    assert "killed by SIGKILL" in ended["failure"] and ended["failure"] in container.log()
    assert [kind["method"] for kind in ended["refusals"]["kinds"]] == ["REG_MR"]
    assert ended["failure"] in run("rdmaproxy", "status").stdout
    own = f'grant="{grant["name"]}",worker="{grant["worker_pid"]}"'
    metrics = run("rdmaproxy", "status", "--metrics").stdout
    assert f"rdmaproxy_worker_failure_info{{{own}," in metrics and f"refusals_total{{{own}}}" in metrics


def test_refusals_outlive_a_container_and_a_healthy_one_leaves_no_record(make):
    refused, healthy = make("runc", "survival", "gpu-address"), make("runc", "lifecycle", "traffic")
    assert not notices(run(*healthy.command()))
    run(*refused.command())

    def records(container):
        return [ended for ended in status()["ended"] if ended["name"].startswith(f"{container.id}@")]

    wait_until(lambda: records(refused), "the record")
    assert [(ended["failure"], ended["refusals"]["total"]) for ended in records(refused)] == [(None, 2)]
    assert not records(healthy)
