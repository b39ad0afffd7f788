"""The real libmlx5 and libefa, through the real proxy, against the model of their kernel side.

The model stands behind rxe0's node. The libraries take that node for their own because of a small sysfs.
"""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from harness import conda_env, prepared, proxied, run, start, wait_until, workers
from harness.inspection import requests_served

pytestmark = pytest.mark.needs("model")

PCI_IDS = {"mlx5": "v000015B3d00001021", "efa": "v00001D0Fd0000EFA1"}
UAR = 0x1008
DMA_BUF_ANSWERS = {
    "dma-buf probe": "EBADF",
    "dma-buf": "ok",
    "not a dma-buf": "EINVAL",
    "closed dma-buf": "EBADF",
}

both_libraries = pytest.mark.parametrize("library", ["system", "conda"])


@pytest.fixture
def client(tmp_path):
    """Starts a scenario of one of the clients."""

    def launch(library, program, scenario, policy=None):
        if library == "conda":
            conda_env("rdma-core")
        driver = "efa" if program == "efa" else "mlx5"
        (node,) = Path("/sys/class/infiniband_verbs").glob("uverbs*")
        files = {
            "infiniband_verbs/abi_version": "6",
            f"infiniband_verbs/{node.name}/ibdev": "model0",
            f"infiniband_verbs/{node.name}/abi_version": "1",
            f"infiniband_verbs/{node.name}/dev": (node / "dev").read_text().strip(),
            "infiniband/model0/node_type": "1: CA",
            "infiniband/model0/device/modalias": f"pci:{PCI_IDS[driver]}sv00000000sd00000000bc02sc07i00",
        }
        for name, text in files.items():
            (tmp_path / "class" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "class" / name).write_text(text + "\n")
        if policy:
            (tmp_path / "policy.toml").write_text(policy)
        command = ["env", f"SYSFS_PATH={tmp_path}", "without_netlink", prepared("model") / library / program]
        _, *arguments = proxied(
            *command, scenario, devices=["rxe0"], policy=policy and tmp_path / "policy.toml"
        )
        return start("rdmaproxy-model", *arguments, env={"RDMAPROXY_MODEL": driver})

    return launch


def finish(process):
    """Waits for a clean end. Gives what the client reported, and the log of the worker and the model."""
    answers = dict(re.findall(r"^(.+): (.+)$", process.wait().stdout, re.M))
    opened = max(process.stderr.count("model: context"), 1)
    wait_until(lambda: process.stderr.count("model: closed") >= opened, "the files to be closed")
    assert "violation" not in process.stderr
    # The library leaves its doorbell pages to the kernel.
    for kinds in re.findall(r"model: closed with \[(.*)\]", process.stderr):
        assert set(re.findall(r"\d+", kinds)) <= {str(UAR)}
    return answers, process.stderr


def dma_bufs_open():
    """The processes that have a descriptor of a dma-buf."""
    holders = []
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if "dmabuf" in os.readlink(link):
                holders.append(link.parts[2])
    return holders


def post_with_the_worker_stopped(process, others):
    process.wait_for_output("waiting")
    assert dma_bufs_open() == []
    (worker,) = workers() - others
    os.kill(worker, signal.SIGSTOP)
    try:
        threads = Path(f"/proc/{worker}/task")
        wait_until(
            lambda: all("T (stopped)" in status.read_text() for status in threads.glob("*/status")),
            "the worker to stop",
        )
        process.write("\n")
        process.wait_for_output("posted")
    finally:
        os.kill(worker, signal.SIGCONT)


@both_libraries
def test_mlx5_verbs(client, library):
    answers, _ = finish(client(library, "mlx5", "verbs"))
    assert answers == DMA_BUF_ANSWERS | {
        "region": "ok",
        "on demand": "ok",
        "unmapped region": "EFAULT",
        "device memory": "ok",
        "raw packet QP": "EOPNOTSUPP",
    }


def test_mlx5_verbs_with_the_memory_features_off(client):
    policy = "[features]\ndma_buf = false\non_demand_paging = false\ndevice_memory = false\n"
    answers, _ = finish(client("system", "mlx5", "verbs", policy))
    assert {answers[what] for what in [*DMA_BUF_ANSWERS, "on demand", "device memory"]} == {"EOPNOTSUPP"}
    assert answers["region"] == "ok"


@both_libraries
def test_the_calls_of_nccl(client, library):
    others = workers()
    process = client(library, "mlx5", "nccl")
    post_with_the_worker_stopped(process, others)
    answers, log = finish(process)
    expected = {"dma-buf probe": "EBADF", "agreed options": "0x10000001"}
    if library == "conda":
        expected |= {"data-direct probe": "EBADF", "data-direct path": "ok", "data-direct": "ok"}
        assert "model: dma-buf region of 1048576 bytes, flags 0x1" in log
    assert answers == expected
    assert "model: region of 1048576 bytes, access 0x100007" in log, "relaxed ordering was lost"
    assert "model: doorbell: 2 posted" in log


def test_a_million_posts_and_polls_send_no_request(client):
    others = workers()
    process = client("system", "mlx5", "million-posts")
    process.wait_for_output("waiting")
    (worker,) = workers() - others
    before = requests_served(worker)
    process.write("\n")
    process.wait_for_output("posted")
    assert requests_served(worker) == before
    process.write("\n")
    process.wait_for_output("destroyed")
    assert requests_served(worker) >= before + 3, "requests are not being counted"
    process.write("\n")
    assert "model: doorbell: 16960 posted" in finish(process)[1], "a million, in 16 bits"


def test_data_direct_is_denied_so_that_nccl_goes_on(client):
    answers, _ = finish(client("conda", "mlx5", "data-direct", "[features]\ndata_direct = false\n"))
    assert answers == {
        "data-direct probe": "EBADF",
        "data-direct path": "ENODEV",
        "data-direct": "EOPNOTSUPP",
    }


def test_methods_newer_than_the_guests_kernel(client):
    answers, _ = finish(client("conda", "mlx5", "newest", '[limits]\npinned_bytes = "2MiB"\n'))
    assert answers == {
        "within the limit": "ok",
        "again": "ok",
        "past the limit": "ENOMEM",
        "dma-buf past the limit": "ok",
    }


def passed(answers):
    assert set(answers.values()) <= {"ok", "EOPNOTSUPP"}
    return {what for what, answer in answers.items() if answer == "ok"}


@both_libraries
def test_without_devx_the_library_falls_back_and_the_log_names_the_method(client, library):
    process = client(library, "devx", "survey")
    answers, log = finish(process)
    assert passed(answers) == {"capabilities"}
    assert "model: context without DEVX" in log and "model: context with DEVX" not in log
    assert set(re.findall(r"firmware command (\w+)", log)) == {"0x100"}
    for method in ["GET_CONTEXT", "DEVX_UMEM_REG", "DEVX_OBJ_CREATE", "DEVX_ASYNC_EVENT_FD_ALLOC"]:
        line = re.compile(rf"refused \w*{method} on rxe0 .*`devx = true`")
        wait_until(lambda line=line: line.search(process.stderr), f"the refusal of {method}")


@pytest.mark.parametrize(
    ("switches", "extra"),
    [("", set()), ("raw_packet flow_steering", {"Ethernet queue", "flow table"})],
    ids=["alone", "with the others"],
)
def test_devx_opens_no_other_switch(client, switches, extra):
    policy = "[features]\n" + "".join(f"{key} = true\n" for key in ["devx", *switches.split()])
    answers, _ = finish(client("conda", "devx", "survey", policy))
    usual = {"open for DEVX", "capabilities", "RoCE address", "UMEM", "event channel", "CQ", "RMP"}
    assert passed(answers) == usual | extra


@both_libraries
def test_a_devx_queue_pair_in_a_dma_buf(client, library):
    answers, log = finish(client(library, "devx", "gdaki", "[features]\ndevx = true\n"))
    assert answers == {"QP without memory": "EREMOTEIO", "syndrome": "0x123456"}
    assert "refused" not in log


def test_devx_counts_against_the_limits(client):
    policy = '[features]\ndevx = true\n[limits]\npinned_bytes = "2MiB"\ndevx_objects = 2\n'
    answers, _ = finish(client("system", "devx", "limits", policy))
    assert answers == {
        "within the limit": "ok",
        "again": "ok",
        "past the limit": "ENOMEM",
        "third object": "ENOMEM",
        "in the first one's place": "ok",
    }


@both_libraries
def test_efa_srd(client, library):
    others = workers()
    process = client(library, "efa", "srd")
    post_with_the_worker_stopped(process, others)
    answers, log = finish(process)
    assert answers == DMA_BUF_ANSWERS
    assert "model: doorbell: 1 posted" in log and "refused" not in log


def test_a_real_kernel_answers_for_a_dma_buf_as_it_does_bare():
    """rxe takes none, but this is the one driver at hand for which a delegate is lent the descriptor."""
    command = [prepared("model") / "system/efa", "dma-bufs"]
    process = start(*proxied(*command))
    process.wait_for_output("waiting")
    assert dma_bufs_open() == [str(process.pid)]
    assert process.wait().stdout == run(*command).stdout
