"""rdma-core's own Python suite, on the bare device and behind the proxy."""

import json
from pathlib import Path

import pytest

from harness import bare, prepared, proxied, run

# It fails now and then on the bare device too.
UNSTEADY = "tests.test_cq.CQTest.test_resize_cq"


def outcomes(launch, tmp_path):
    output = tmp_path / f"{launch.__name__}.json"
    runner = Path(__file__).with_name("rdma_core_suite.py")
    run(*launch("/usr/bin/python3", runner, prepared("rdma-core-suite") / "tests", output), timeout=420)
    return json.loads(output.read_text())


@pytest.mark.needs("rdma-core-suite")
@pytest.mark.timeout(900)
def test_what_passes_on_the_bare_device_passes_behind_the_proxy(tmp_path):
    on_bare = outcomes(bare, tmp_path)
    expected = [name for name, outcome in on_bare.items() if outcome == "passed" and name != UNSTEADY]
    assert len(expected) >= 80, "too little of the suite passes on the bare device to compare with"

    behind_proxy = outcomes(proxied, tmp_path)
    lost = [f"{name}: {behind_proxy.get(name)}" for name in expected if behind_proxy.get(name) != "passed"]
    print(f"{len(expected) - len(lost)} of {len(expected)} pass behind the proxy")
    if lost:
        pytest.fail("\n".join(lost), pytrace=False)
