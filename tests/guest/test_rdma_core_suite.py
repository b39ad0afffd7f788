"""rdma-core's own Python suite, on the bare device, behind the proxy and in gVisor."""

import pytest

from harness import bare, proxied
from harness.inspection import scaled
from harness.sandbox import sandboxes
from harness.suite import require_passes, run_suite

pytestmark = [pytest.mark.needs("rdma-core-suite"), pytest.mark.timeout(900)]

# It fails now and then on the bare device too.
UNSTEADY = "tests.test_cq.CQTest.test_resize_cq"


def outcomes(launch, *names):
    return run_suite(launch, "rxe0", 1, *names)[0]


@pytest.fixture(scope="module")
def expected():
    names = [name for name, outcome in outcomes(bare).items() if outcome == "passed" and name != UNSTEADY]
    assert len(names) >= 80, "too little of the suite passes on the bare device to compare with"
    return names


def test_what_passes_on_the_bare_device_passes_behind_the_proxy(expected):
    require_passes(expected, outcomes(proxied))


@pytest.mark.needs("runsc")
def test_what_passes_on_the_bare_device_passes_in_gvisor(expected):
    # It is several times as slow there.
    names = expected[:: scaled(4, 1)]
    with sandboxes(1) as (sandbox,):
        require_passes(names, outcomes(sandbox, *names))
