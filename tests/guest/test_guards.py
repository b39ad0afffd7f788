"""A hostile tenant of our own node (tests/programs/guard_*.c). See docs/security.md."""

from pathlib import Path

import pytest

from harness import bare, cuse_nodes, proxied, run, sent_packets, start
from harness.inspection import (
    answers,
    grant_of,
    kill_worker,
    processes_of,
    qp_types_at_the_driver,
    scaled,
    write_policy,
)

pytestmark = pytest.mark.usefixtures("leaves_nothing")

RC, RAW_PACKET = 2, 8
REPLACEMENTS = ["map over", "move over", "move away", "unmap"]
each_kernel = pytest.mark.parametrize(
    "kernel", ["6.12", pytest.param("6.1", marks=pytest.mark.kernel("6.1"))]
)


def race(launch, rounds):
    process = start(*launch("guard_calls", "race"), env={"ROUNDS": rounds})
    process.wait_for_output("waiting")
    with qp_types_at_the_driver() as seen:
        process.wait(timeout=120 + rounds / 20)
    return seen


@pytest.mark.timeout(scaled(400, 6000))
def test_a_call_rewritten_under_way_reaches_the_kernel_as_it_was_checked():
    assert race(bare, 20)[RAW_PACKET] > 0, "the probe would not notice"
    rounds = scaled(1000, 100_000)
    seen = race(proxied, rounds)
    print(f"{rounds} rounds; the driver saw {dict(seen)}")
    assert set(seen) == {RC}
    assert rounds / 10 < seen[RC] < rounds


@each_kernel
def test_the_window_cannot_be_changed(kernel):
    outcomes = answers(run(*proxied("guard_memory", "window")).stdout)
    assert len(outcomes) == 16
    assert outcomes == dict.fromkeys(outcomes, "denied")


def test_the_sealed_loop_cannot_be_changed_or_overheard():
    outcomes = answers(run(*proxied("guard_memory", "sealed-loop")).stdout)
    assert len(outcomes) == 18
    assert outcomes == dict.fromkeys(outcomes, "denied")


def test_a_filter_of_the_tenants_cannot_fake_a_result():
    assert answers(run(*proxied("guard_memory", "filter-on-the-loop")).stdout) == {
        "unmapped memory": "EFAULT"
    }


@pytest.mark.kernel("6.1")
def test_a_system_v_segment_does_not_pass_for_a_window(tmp_path):
    policy = write_policy(tmp_path, 'waive = ["window_guard"]')
    outcomes = answers(run(*proxied("guard_memory", "forged-window", policy=policy)).stdout)
    assert outcomes == {"a call": "ok", "a new window": "ok"}


@each_kernel
def test_a_filter_of_the_tenants_cannot_fake_the_seal(kernel):
    outcomes = answers(run(*proxied("guard_memory", "faking-filter")).stdout)
    assert outcomes == dict.fromkeys(REPLACEMENTS, "denied")


def test_the_hosts_file_is_out_of_reach_even_for_root():
    assert answers(run(*proxied("guard_memory", "host-file")).stdout) == {
        "own descriptors": "none",
        "own mappings": "denied",
        "the delegate's descriptors": "denied",
        "pidfd_getfd": "denied",
    }


def test_a_forged_handle_frees_no_bytes(tmp_path):
    policy = write_policy(tmp_path, "limits.pinned_bytes = '2MiB'")
    assert answers(run(*proxied("guard_calls", "handle", policy=policy)).stdout) == {
        "another context's handle": "ENOENT",
        "1 MiB more": "ENOMEM",
        "the rest": "ok",
    }


def test_descriptor_numbers_mean_only_the_callers_own():
    outcomes = answers(run(*proxied("guard_calls", "descriptor")).stdout)
    assert outcomes == {"a descriptor socket that is no socket pair": "EBADF"}


def test_only_a_child_in_the_callers_memory_becomes_a_delegate():
    outcomes = answers(run(*proxied("guard_calls", "delegate")).stdout)
    assert list(outcomes.values()) == ["EPERM"] * 5, outcomes


def test_a_task_that_never_answers_is_ended_and_holds_nobody_up():
    assert answers(run(*proxied("guard_calls", "silent")).stdout) == {
        "a task that makes no system call": "EIO"
    }


def test_queues_and_buffers_work_without_the_worker():
    sent = sent_packets()
    process = start(*proxied("load", "unattended"))
    process.wait_for_output("waiting")
    process.wait_for(lambda: sent_packets() > sent, "the doorbell to be served")
    worker = grant_of(process)["worker_pid"]
    kill_worker(worker)
    assert process.wait().stdout == "waiting\ndone\n"


@pytest.mark.parametrize(
    ("switch", "user", "errno", "reaches_driver"),
    [("false", None, "EOPNOTSUPP", False), ("true", "1000", "EPERM", False), ("true", None, None, True)],
    ids=["switched-off", "without-the-capability", "with-both"],
)
def test_a_raw_packet_qp_takes_the_switch_and_the_callers_capability(
    tmp_path, switch, user, errno, reaches_driver
):
    policy = write_policy(tmp_path, f"features.raw_packet = {switch}")
    with qp_types_at_the_driver() as seen:
        result = run(*proxied("guard_calls", "raw-packet", policy=policy, user=user))
    assert (RAW_PACKET in seen) == reaches_driver
    # rxe itself has no such type.
    assert errno is None or answers(result.stdout) == {"raw packet QP": errno}
    assert ("raw_packet = true" in result.stderr) == (switch == "false")


def test_another_grants_node_and_worker_are_out_of_reach(add_rxe):
    device, nodes_before = add_rxe(), cuse_nodes()
    other = start(*proxied("load", "stream", devices=[device.name], user="1001"))
    other.wait_for_output(".")
    uverbs, rdma_cm = cuse_nodes() - nodes_before
    worker = grant_of(other)["worker_pid"]
    (socket,) = Path("/run/rdmaproxy/workers").glob(f"*.{worker}.sock")
    paths = [
        f"/dev/{uverbs}",
        f"/dev/{rdma_cm}",
        f"/dev/infiniband/{device.uverbs}",
        f"/proc/{other.pid}/root/dev/infiniband/{device.uverbs}",
        f"/proc/{worker}/root/dev/infiniband/{device.uverbs}",
        *(f"/proc/{pid}/mem" for pid in processes_of(worker)),
        socket,
    ]
    assert all(Path(path).exists() for path in paths)
    script = 'for path; do if test -w "$path"; then echo "$path"; fi; done'
    own = "/dev/infiniband/uverbs0"
    assert (
        run(*proxied("sh", "-c", script, "sh", own, *paths, devices=["rxe0"], user="1000")).stdout
        == own + "\n"
    )
