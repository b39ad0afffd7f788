"""rdma-core's own Python suite, on the bare device, behind the proxy and in gVisor."""

import json
from pathlib import Path

import pytest

from harness import bare, prepared, proxied, run
from harness.sandbox import sandboxes

pytestmark = [pytest.mark.needs("rdma-core-suite"), pytest.mark.timeout(900)]

# It fails now and then on the bare device too.
UNSTEADY = "tests.test_cq.CQTest.test_resize_cq"


def outcomes(launch):
    runner = Path(__file__).with_name("rdma_core_suite.py")
    result = run(*launch("/usr/bin/python3", runner, prepared("rdma-core-suite") / "tests"), timeout=700)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def expected():
    names = [name for name, outcome in outcomes(bare).items() if outcome == "passed" and name != UNSTEADY]
    assert len(names) >= 80, "too little of the suite passes on the bare device to compare with"
    return names


def compare(expected, launch):
    found = outcomes(launch)
    lost = [f"{name}: {found.get(name)}" for name in expected if found.get(name) != "passed"]
    print(f"{len(expected) - len(lost)} of {len(expected)} pass")
    if lost:
        pytest.fail("\n".join(lost), pytrace=False)


def test_what_passes_on_the_bare_device_passes_behind_the_proxy(expected):
    compare(expected, proxied)


@pytest.mark.needs("runsc")
def test_what_passes_on_the_bare_device_passes_in_gvisor(expected):
    with sandboxes(1) as (sandbox,):
        compare(expected, sandbox)
