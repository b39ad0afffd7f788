"""libmlx5's optional features and DEVX on the emulated ConnectX, and the policy's switches for them."""

import contextlib
import os
from pathlib import Path

import pytest

from harness import run, start
from harness.cards import CONNECTX, DEVX, RUNTIMES, combinations, query_card, rdma_core
from harness.inspection import answers

pytestmark = [pytest.mark.machine("connectx"), pytest.mark.needs("runsc")]

VERSIONS = (44, 65)
each_runtime = pytest.mark.parametrize(
    ("grant", "version"),
    combinations([("exec", 44), ("exec", 65), ("runc", 65), ("runsc", 44)], RUNTIMES, VERSIONS),
    indirect=["grant"],
)
under_exec = pytest.mark.parametrize("grant", ["exec"], indirect=True)
each_version = pytest.mark.parametrize("version", VERSIONS)

VERBS = {
    "on demand": "ok",
    "unmapped region": "EFAULT",
    "device memory": "ok",
    "offered options": "0x10000003",
    "agreed options": "0x10000001",
    "SRQ in use": "EBUSY",
    "too few attributes": "EINVAL",
    "raw packet QP": "EOPNOTSUPP",
}
DMA_BUFS = {"dma-buf probe": "EBADF", "dma-buf": "ok", "not a dma-buf": "EINVAL", "closed dma-buf": "EBADF"}
DEVX_OBJECTS = {
    "UMEM": "ok",
    "CQ in no UMEM": "EREMOTEIO",
    "status": "5",
    "query of another QP": "EINVAL",
    "state": "3",
    "eventfd": "ok",
    "freeing a UMEM in use": "EINVAL",
    "freeing it afterwards": "ok",
}


def ask(grant, version, *command, policy=""):
    return answers(run(*grant(*CONNECTX, policy=policy)(*rdma_core(version), *command)).stdout)


@each_runtime
def test_verbs_features(grant, version):
    lacking = {"on demand": "EOPNOTSUPP"} if grant.way == "runsc" else {}
    assert ask(grant, version, "connectx_features", "verbs") == VERBS | lacking


@under_exec
@each_version
def test_dma_bufs_get_the_bare_cards_answers(grant, version):
    assert answers(run(*rdma_core(version), "connectx_features", "dma-bufs").stdout) == DMA_BUFS
    assert ask(grant, version, "connectx_features", "dma-bufs") == DMA_BUFS


@under_exec
def test_the_memory_features_can_be_switched_off(grant):
    policy = "[features]\ndma_buf = false\non_demand_paging = false\ndevice_memory = false\n"
    off = dict.fromkeys(["on demand", "device memory"], "EOPNOTSUPP")
    assert ask(grant, 44, "connectx_features", "verbs", policy=policy) == VERBS | off
    assert ask(grant, 44, "connectx_features", "dma-bufs", policy=policy) == dict.fromkeys(
        DMA_BUFS, "EOPNOTSUPP"
    )


@under_exec
def test_data_direct_is_denied_so_that_nccl_goes_on(grant):
    launch = grant(*CONNECTX, policy="[features]\ndata_direct = false\n")
    result = run(*launch(*rdma_core(65), "connectx_features", "data-direct"))
    assert answers(result.stdout) == {"probe": "EBADF", "path": "ENODEV", "region": "EOPNOTSUPP"}
    # The card has no such path either, so only the log shows whose answer that was.
    assert "`data_direct = true`" in result.stderr


def writes_in_any_order(card, key):
    query_mkey, relaxed_ordering_write = 0x201, 1 << 2
    return bool(query_card(card, query_mkey, key >> 8)[1] & relaxed_ordering_write)


def dma_bufs_open():
    """The descriptors of dma-bufs, in all processes."""
    found = []
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if "dmabuf" in os.readlink(link):
                found.append(link)
    return found


@under_exec
@each_version
def test_relaxed_ordering_reaches_the_card(grant, version):
    program = start(*grant("mlx5_0")(*rdma_core(version), "connectx_features", "ordering"))
    program.wait_for_output("waiting")
    relaxed = {what: writes_in_any_order("mlx5_0", int(key)) for what, key in answers(program.stdout).items()}
    assert relaxed == {"strict": False, "relaxed": True, "relaxed dma-buf": True}
    assert dma_bufs_open() == [], "the proxy has kept the descriptor that the program closed"
    program.wait()


@each_version
@pytest.mark.parametrize("scenario", ["objects", "objects-in-dma-buf"])
def test_devx_objects_on_the_bare_card(version, scenario):
    assert answers(run(*rdma_core(version), "connectx_devx", scenario).stdout) == DEVX_OBJECTS


@each_runtime
def test_devx_objects_move_data_only_if_the_policy_allows(grant, version):
    # A descriptor of gVisor's own cannot reach the host's kernel.
    lacking = {"eventfd": "EBADF"} if grant.way == "runsc" else {}
    assert ask(grant, version, "connectx_devx", "objects", policy=DEVX) == DEVX_OBJECTS | lacking
    assert ask(grant, version, "connectx_devx", "objects") == {"UMEM": "EOPNOTSUPP"}


@under_exec
@each_version
def test_devx_objects_in_a_dma_buf(grant, version):
    result = run(*grant(*CONNECTX, policy=DEVX)(*rdma_core(version), "connectx_devx", "objects-in-dma-buf"))
    assert answers(result.stdout) == DEVX_OBJECTS and "refused" not in result.stderr


def allowed(survey):
    assert set(survey.values()) <= {"ok", "EOPNOTSUPP"}, survey
    return {what for what, answer in survey.items() if answer == "ok"}


@under_exec
@each_version
def test_without_devx_the_library_falls_back_and_the_log_names_the_method(grant, version):
    result = run(*grant("mlx5_0")(*rdma_core(version), "connectx_devx", "survey"))
    assert allowed(answers(result.stdout)) == {"capabilities"}
    lines = [line for line in result.stderr.splitlines() if "`devx = true`" in line]
    for method in ["DEVX_UMEM_REG", "DEVX_OBJ_CREATE", "DEVX_ASYNC_EVENT_FD_ALLOC"]:
        assert any(f"{method} on mlx5_0" in line for line in lines), method


@under_exec
@pytest.mark.parametrize(
    ("switches", "extra"),
    [("", set()), ("raw_packet = true\nflow_steering = true\n", {"Ethernet queue", "flow table"})],
    ids=["alone", "with the others"],
)
def test_devx_opens_no_other_switch(grant, switches, extra):
    usual = {"open for DEVX", "capabilities", "RoCE address", "UMEM", "event channel", "CQ", "RMP"}
    assert allowed(ask(grant, 65, "connectx_devx", "survey", policy=DEVX + switches)) == usual | extra


@pytest.mark.parametrize(("grant",), combinations([("exec",), ("runsc",)], RUNTIMES), indirect=True)
def test_devx_counts_against_the_limits(grant):
    policy = DEVX + '[limits]\npinned_bytes = "2MiB"\ndevx_objects = 2\n'
    assert ask(grant, 44, "connectx_devx", "limits", policy=policy) == {
        "within the limit": "ok",
        "again": "ok",
        "past the limit": "ENOMEM",
        "third object": "ENOMEM",
        "in the first one's place": "ok",
    }
