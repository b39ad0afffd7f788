"""Runs rdma-core's own Python suite. Mark the test `needs("rdma-core-suite")`."""

import json
from collections.abc import Sequence

import pytest

from .needs import ROOT, prepared
from .process import Result, run
from .proxy import Launch


def run_suite(launch: Launch, device: str, gid_index: int, *names: str) -> tuple[dict[str, str], Result]:
    """Runs the named tests, or all. Gives each one's outcome by name, and the command's result."""
    runner, tests = ROOT / "tests/guest/rdma_core_suite.py", prepared("rdma-core-suite") / "tests"
    result = run(*launch("/usr/bin/python3", runner, tests, device, gid_index, *names), timeout=700)
    return json.loads(result.stdout.splitlines()[-1]), result


def require_passes(expected: Sequence[str], outcomes: dict[str, str]) -> None:
    """Fails, with the outcome of each, if some of the expected tests have not passed."""
    lost = [f"{name}: {outcomes.get(name)}" for name in expected if outcomes.get(name) != "passed"]
    print(f"{len(expected) - len(lost)} of {len(expected)} pass")
    if lost:
        pytest.fail("\n".join(lost), pytrace=False)
