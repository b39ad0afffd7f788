"""The kernel's own mlx5 driver and the real libmlx5, on the emulated cards of `tests/cards`."""

import contextlib
import fcntl
import json
import re
import struct
from pathlib import Path

import pytest

from harness import proxied, run, start, wait_until, workers
from harness.cards import CONNECTX, RUNTIMES, driver_complaints, grants, packets
from harness.inspection import (
    answers,
    in_use,
    requests_served,
    scaled,
    task_status,
    threads_of,
)

pytestmark = [
    pytest.mark.machine("connectx"),
    pytest.mark.usefixtures("leaves_nothing"),
    pytest.mark.needs("runsc"),
]

DEVICES = Path("/sys/class/infiniband")
DRIVER = Path("/sys/bus/pci/drivers/mlx5_core")
PAGE = 4096

# What libibverbs calls each status, and the cases of `connectx errors` that end with it.
ERRORS = {
    "remote access error": [
        "remote key byte",
        "remote key of another PD",
        "past the remote end",
        "before the remote start",
        "write without the right",
        "read without the right",
        "atomic without the right",
        "deregistered remote key",
    ],
    "remote invalid request error": [
        "misaligned atomic",
        "write that the QP forbids",
        "send to a short receive",
    ],
    "remote operation error": ["send to a read-only receive"],
    "local protection error": [
        "local key byte",
        "local key of another PD",
        "past the local end",
        "read into a read-only region",
        "read-only receive",
    ],
    "local length error": ["short receive"],
    "Work Request Flushed Error": ["after an error", "receive after an error"],
    "RNR retry counter exceeded": ["no receive"],
    "transport retry counter exceeded": ["no peer"],
}


@pytest.fixture
def own_grant(request, leaves_nothing):
    """Like `grant`, but its containers end with the test, so that what they leave behind shows."""
    with grants(request.param) as made:
        yield made


behind_each_runtime = pytest.mark.parametrize("own_grant", RUNTIMES, indirect=True)
bare_and_behind_each = pytest.mark.parametrize("own_grant", ["bare", *RUNTIMES], indirect=True)


def test_the_driver_binds_without_complaint():
    assert {device.name for device in DEVICES.iterdir()} == set(CONNECTX)
    assert driver_complaints() == []


def test_the_kernel_answers_a_management_datagram_from_the_other_card():
    """Nothing serves the class, so the answer is the kernel's refusal. The layouts are in ib_user_mad.h."""
    register, unserved_class, get, get_response = 0xC01C1B01, 0x22, 0x01, 0x81
    lid = int((DEVICES / "mlx5_1/ports/1/lid").read_text(), 16)
    run("modprobe", "ib_umad")
    try:
        with open("/dev/infiniband/umad0", "r+b", buffering=0) as port:
            client = fcntl.ioctl(port, register, struct.pack("20xBBB5x", 1, unserved_class, 1))[:4]
            header = client + struct.pack("4xI8x", 60_000) + struct.pack(">IIH26x", 1, 0x80010000, lid)
            port.write(header + struct.pack("BBBB252x", 1, unserved_class, 1, get))
            assert port.read(len(header) + 256)[len(header) + 3] == get_response
    finally:
        run("rmmod", "ib_umad")


def test_a_grant_shows_its_card_as_the_host_does():
    granted = run(*proxied("ibv_devinfo", "-v", devices=["mlx5_1"])).stdout
    assert "PORT_ACTIVE" in granted and "InfiniBand" in granted
    assert granted == run("ibv_devinfo", "-v", "-d", "mlx5_1").stdout


@pytest.mark.parametrize(
    "where", [["--device", "mlx5_0"], ["--device", "mlx5_1", "--runtime", "runc"]], ids=["exec", "runc"]
)
def test_selftest_passes(where):
    (device,) = json.loads(run("rdmaproxy", "selftest", "--json", *where).stdout)["devices"]
    worked = {outcome["check"] for outcome in device["proxied"]["outcomes"] if outcome["worked"]}
    assert device["verdict"] == "passed"
    assert {"RC send", "RC write", "RC read", "RC send with an event", "UD send"} <= worked


def test_a_dma_buf_is_written_and_read(launch):
    run(*launch("connectx", "dma-buf"))


@bare_and_behind_each
def test_wrong_keys_and_rights_give_error_completions(own_grant):
    launch = own_grant(*CONNECTX)
    # libmlx5 prints each failed completion too.
    output = re.sub(r"^mlx5: .*", "", run(*launch("connectx", "errors")).stdout, flags=re.M)
    assert answers(output) == {case: status for status, cases in ERRORS.items() for case in cases}


@pytest.mark.timeout(scaled(240, 1200))
@behind_each_runtime
def test_steady_posts_and_polls_send_the_worker_no_request(own_grant):
    messages = scaled(5000, 1_000_000)
    program = start(*own_grant(*CONNECTX)("env", f"MESSAGES={messages}", "connectx", "steady"))
    program.wait_for_output("waiting")
    (worker,) = workers()
    # A thread that has just answered goes on reading for a moment.
    wait_until(
        lambda: all(task["State"].startswith("S") for task in threads_of(worker)), "the worker to sleep"
    )
    served, sent = requests_served(worker), packets("mlx5_0", "xmit")
    program.write("\n")
    program.wait_for_output("posted", timeout=scaled(120, 1100))
    assert (requests_served(worker), packets("mlx5_0", "xmit")) == (served, sent + messages)
    program.write("\n")
    program.wait_for_output("destroyed")
    assert requests_served(worker) > served, "requests are not being counted"
    program.wait()


@behind_each_runtime
def test_queue_buffers_count_as_the_kernel_pins_them(own_grant):
    launch = own_grant(*CONNECTX)
    program = start(*launch("connectx", "queues"))
    pinned = []
    for step in ["CQ", "QP", "SRQ", "resize", "destroy"]:
        program.wait_for_output(f"\n{step}: ok" if pinned else f"{step}: ok")
        counted = in_use(own_grant.status(launch, program)).get("pinned_bytes", 0)
        pinned.append(pinned_bytes())
        # The three doorbell records share a page, and each is counted as a whole one.
        assert pinned[-1] <= counted <= pinned[-1] + 2 * PAGE, step
        program.write("\n")
    assert 0 < pinned[0] < pinned[1] < pinned[2] < pinned[3] and counted == 0
    program.wait()


def pinned_bytes():
    """What the kernel has pinned for the one program that uses a card. Its delegates share its count."""
    counts = []
    for task in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            counts.append(int(task_status(task).get("VmPin", "0").split()[0]) * 1024)
    return max(counts)


@behind_each_runtime
def test_queue_buffers_are_refused_past_the_limit(own_grant):
    launch = own_grant(*CONNECTX, policy='[limits]\npinned_bytes = "1100KiB"\n')
    steps = answers(run(*launch("connectx", "queues")).stdout)
    assert steps == {"CQ": "ok", "QP": "ENOMEM", "SRQ": "ENOMEM", "resize": "ENOMEM", "destroy": "ok"}


@pytest.fixture
def unbind():
    """Gives a function that takes mlx5_0 from the driver. The card is bound again after the test."""
    address = (DEVICES / "mlx5_0/device").resolve().name
    yield lambda: run("sh", "-c", f"echo {address} >{DRIVER}/unbind")
    if not (DRIVER / address).exists():
        (DRIVER / "bind").write_text(address)
    for node in Path("/dev/infiniband").iterdir():
        node.chmod(0o666)
    run("connectx", "dma-buf")


@bare_and_behind_each
def test_unbinding_in_mid_traffic_leaves_nothing(unbind, own_grant):
    program = start(*own_grant(*CONNECTX)("connectx", "until-unbound"))
    program.wait_for_output("streaming")
    sent = packets("mlx5_0", "xmit")
    program.wait_for(lambda: packets("mlx5_0", "xmit") > sent, "traffic")
    pinned = pinned_bytes()
    unbind()
    program.wait_for_output("fatal event")
    # The program still runs, and has only what it had on the other card.
    assert {device.name for device in DEVICES.iterdir()} == {"mlx5_1"}
    assert 0 < pinned_bytes() == pinned // 2
    assert answers(program.wait().stdout) == {"fatal event": "ok", "first device": "EIO", "last device": "ok"}
