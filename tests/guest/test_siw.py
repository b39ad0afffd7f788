"""Soft-iWARP, the second driver that runs on a real kernel."""

import json

import pytest

from harness import prepared, proxied, run, start, unavailable

pytestmark = pytest.mark.needs("siw")

ADDRESS = "198.18.100.1"


@pytest.fixture(scope="module", autouse=True)
def siw0():
    module = prepared("siw") / "siw.ko"
    if not module.exists():
        unavailable("this distribution has no source for the guest's kernel")
    run("modprobe", "-a", "iw_cm", "libcrc32c")
    run("insmod", module)
    run("ip", "link", "add", "iwarp0", "up", "type", "dummy")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", "iwarp0")
    run("rdma", "link", "add", "siw0", "type", "siw", "netdev", "iwarp0")
    yield
    run("rdma", "link", "delete", "siw0")
    run("ip", "link", "delete", "iwarp0")


def test_short_and_long_messages_come_from_the_senders_memory():
    endpoints = start(*proxied("iwarp", "endpoints", devices=["siw0"]))
    endpoints.wait_for_output("waiting")
    connection = start("iwarp", "connect")
    connection.write(f"{ADDRESS} {endpoints.stdout.splitlines()[0]}\n")
    connection.wait_for_output("waiting")
    assert endpoints.wait().stdout.endswith("done\n")
    connection.wait()


def test_the_selftest_agrees_but_moves_no_data():
    result = run("rdmaproxy", "selftest", "--device", "siw0", "--json", check=False)
    (device,) = json.loads(result.stdout)["devices"]
    assert (result.status, device["verdict"]) == (1, "inconclusive")
    worked = {outcome["check"] for outcome in device["proxied"]["outcomes"] if outcome["worked"]}
    assert {"open", "register 4 MiB", "shared receive queue"} <= worked
