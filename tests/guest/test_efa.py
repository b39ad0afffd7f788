"""The kernel's own efa driver, with libefa and libfabric, on the emulated cards of `tests/cards`."""

import contextlib
import json
import re
from functools import partial

import pytest

from harness import conda_env, listening, pair, prepared, proxied, run, start, wait_until, workers
from harness.cards import grants
from harness.dma_bufs import lend_descriptors
from harness.inspection import answers, requests_served, threads_of
from harness.newer_calls import passed_on
from harness.rdma import DEVICES

pytestmark = pytest.mark.machine("efa")

CARDS = ("efa_0", "efa_1")
FI_PINGPONG_PORT = 47592

# What libibverbs calls each status, and the cases of `efa errors` that end with it.
ERRORS = {
    "remote access error": [
        "unknown remote key",
        "remote key of another PD",
        "past the remote end",
        "read without the right",
        "write without the right",
    ],
    "local protection error": [
        "unknown local key",
        "local key of another PD",
        "past the local end",
        "read into a read-only region",
        "read-only receive",
    ],
    "RNR retry counter exceeded": ["no receive"],
    "remote invalid request error": ["send to a short receive"],
    "local length error": ["short receive"],
    "bad response error": ["send to a read-only receive"],
    "remote invalid RD request": ["wrong Q_Key"],
    "Work Request Flushed Error": ["receive in the error state"],
}

both_libraries = pytest.mark.parametrize("rdma_core", [44, 65])


def counter(card, name):
    counters = DEVICES / card / "ports/1/hw_counters"
    (counters / "lifespan").write_text("0")  # Or the kernel may answer from its cache.
    return int((counters / name).read_text())


@contextlib.contextmanager
def counting(card, name, at_least):
    before = counter(card, name)
    yield
    assert counter(card, name) - before >= at_least, f"{name} of {card}"


def refusals(grant, *results):
    """The count in the status of its containers, or in the log that `exec` writes to standard error."""
    if grant.way == "exec":
        return sum(result.stderr.count(" refused ") for result in results)
    return sum(sandbox.grant()["refusals"]["total"] for sandbox in grant.sandboxes.values())


def with_conda_libraries():
    return ["env", f"LD_LIBRARY_PATH={conda_env('libfabric')}/lib"]


def scenario(grant, rdma_core, name):
    """Runs one of `efa`, with both cards, and gives its answers. It must cause no refusal."""
    prefix = with_conda_libraries() if rdma_core == 65 else []
    result = run(*grant(*CARDS)(*prefix, "efa", name))
    assert refusals(grant, result) == 0
    found = answers(result.stdout)
    assert ("conda" in found.pop("library"), found.pop("writes") == "yes") == (rdma_core == 65,) * 2
    return found


def test_the_driver_binds_without_complaint():
    assert {device.name for device in DEVICES.iterdir()} == set(CARDS)
    complaints = run("dmesg", "--level=emerg,alert,crit,err,warn").stdout.splitlines()
    # The module is unsigned, and was built outside the kernel's tree.
    assert [line for line in complaints if re.search(r"\befa", line) and "taint" not in line] == []


def test_a_grant_shows_its_card_as_the_host_does():
    granted = run(*proxied("ibv_devinfo", "-v", devices=["efa_1"])).stdout
    assert "PORT_ACTIVE" in granted and granted == run("ibv_devinfo", "-v", "-d", "efa_1").stdout


@pytest.mark.parametrize(
    ("options", "domain", "size"),
    [(["-e", "rdm", "-m", "tagged"], "rdm", 1 << 20), (["-e", "dgram"], "dgrm", 1024)],
    ids=["rdm", "dgram"],
)
def test_fi_pingpong_between_two_grants(grant, options, domain, size):
    """On rdm the first message goes in sends. Once the two sides have met, the receiver reads each."""
    rounds, reads = (2, 1) if domain == "rdm" else (20, 0)
    settings = ["FI_EFA_USE_DEVICE_RDMA=1"]
    if grant.way == "bare":
        # libfabric reaches a peer by shared memory if it can see that peer's card.
        settings.append("FI_EFA_ENABLE_SHM_TRANSFER=0")
    command = [*with_conda_libraries(), *settings, "fi_pingpong", "-p", "efa", *options]
    server, client = (
        grant(card)(*command, "-c", "-I", rounds, "-S", size, "-d", f"{card}-{domain}", *address)
        for card, address in zip(CARDS, [[], ["127.0.0.1"]], strict=True)
    )
    with contextlib.ExitStack() as counters:
        for card in CARDS:
            counters.enter_context(counting(card, "rx_bytes", rounds * size))
            counters.enter_context(counting(card, "rdma_read_bytes", reads * size))
        results = pair(server, client, ready=partial(listening, FI_PINGPONG_PORT))
    for result in results:
        assert re.search(rf"^\w+ +{rounds} +={rounds} ", result.stdout, re.M), result
    assert refusals(grant, *results) == 0


@both_libraries
def test_sends_reads_writes_and_events(grant, rdma_core):
    with counting("efa_1", "rdma_read_resp_bytes", 1 << 20):
        scenario(grant, rdma_core, "operations")


@both_libraries
def test_wrong_keys_and_rights_give_error_completions(grant, rdma_core):
    expected = {case: status for status, cases in ERRORS.items() for case in cases}
    if rdma_core == 44:
        del expected["write without the right"]
        # That libefa does not know the card's code for a wrong remote key.
        expected |= {case: "general error" for case, status in expected.items() if "remote access" in status}
    assert scenario(grant, rdma_core, "errors") == expected


def test_steady_posts_and_polls_send_the_worker_no_request(grant):
    messages, others = 500, workers()
    program = start(*grant(*CARDS)("env", f"MESSAGES={messages}", "efa", "steady"))
    program.wait_for_output("waiting")
    if grant.way == "bare":
        serving = set()
    elif grant.way == "exec":
        serving = workers() - others
    else:
        serving = {grant(*CARDS).grant()["worker_pid"]}
    # A thread that has just answered goes on reading for a moment.
    wait_until(
        lambda: all(task["State"].startswith("S") for pid in serving for task in threads_of(pid)),
        "the worker to sleep",
    )
    served = sum(map(requests_served, serving))
    with counting("efa_1", "recv_wrs", messages):
        program.write("\n")
        program.wait_for_output("posted")
    assert sum(map(requests_served, serving)) == served
    program.write("\n")
    program.wait_for_output("destroyed")
    assert grant.way == "bare" or sum(map(requests_served, serving)) > served, (
        "requests are not being counted"
    )
    program.wait()


# gVisor has no dma-bufs.
@pytest.mark.parametrize("grant", ["bare", "exec", "runc"], indirect=True)
@both_libraries
def test_a_dma_buf_is_written_and_read(grant, rdma_core):
    with counting("efa_1", "rdma_read_resp_bytes", 256 << 10):
        scenario(grant, rdma_core, "dma-buf")


def test_descriptors_are_only_lent_for_a_registration():
    assert lend_descriptors() == {
        "no descriptor": "EBADF",
        "closed descriptor": "EBADF",
        "another kind of file": "EINVAL",
        "dma-buf": "ok",
    }


@pytest.mark.parametrize("way", ["exec", "runc"])
def test_the_policy_can_turn_dma_bufs_off(way):
    with grants(way) as grant:
        result = run(*grant(*CARDS, policy="[features]\ndma_buf = false\n")("dma_buf_descriptors"))
        assert set(answers(result.stdout).values()) == {"EOPNOTSUPP"}
        wait_until(lambda: refusals(grant, result), "the refusals to show", timeout=20)


@pytest.mark.needs("newer-calls")
def test_methods_newer_than_the_kernel_reach_it():
    counters = ["COMP_CNTR_CREATE", "COMP_CNTR_MODIFY", "QP_ATTACH_COMP_CNTR", "COMP_CNTR_DESTROY"]
    passed_on(
        "efa", "EFA_IB_METHOD_MR_QUERY", "QUERY_PORT_SPEED", "CQ_CREATE", "QUERY_COMP_CNTR_CAPS", *counters
    )


@pytest.mark.parametrize("runtime", ["exec", "runc", pytest.param("runsc", marks=pytest.mark.needs("runsc"))])
def test_selftest_passes_by_a_datagram(runtime):
    where = {"exec": [], "runc": ["--runtime", "runc"]}.get(runtime)
    where = ["--runtime", prepared("runsc") / "runsc"] if where is None else where
    # One is sent bare, and one behind the proxy.
    with counting("efa_0", "recv_wrs", 2):
        (device,) = json.loads(run("rdmaproxy", "selftest", "--json", "--device", "efa_0", *where).stdout)[
            "devices"
        ]
    worked = {outcome["check"] for outcome in device["proxied"]["outcomes"] if outcome["worked"]}
    assert device["verdict"] == "passed" and "UD send" in worked
    assert not any(check.startswith("RC") for check in worked), "an EFA has no RC QPs"
    assert ({"UD send after a fork", "no receive in an unmapped region"} <= worked) == (runtime == "runsc")
