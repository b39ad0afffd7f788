"""rdma-core's own Python suite on the emulated ConnectX: what passes bare passes under each runtime.

The tests and pyverbs are always Debian's, of rdma-core 44, since conda-forge's 65 has neither. What changes
with the version is libibverbs, libmlx5 and librdmacm below them.
"""

import functools
import re
from functools import partial

import pytest

from harness import bare, prepared, run
from harness.cards import DEVX, RUNTIMES, combinations, rdma_core
from harness.inspection import scaled
from harness.suite import require_passes, run_suite

pytestmark = [
    pytest.mark.machine("connectx"),
    pytest.mark.needs("rdma-core-suite", "pyverbs-on-65", "runsc"),
    pytest.mark.timeout(900),
]

NEEDS_DEVX = ("test_reservered_qpn",)
# It expects SHM_HUGETLB to fail where no huge pages are set aside, and gVisor ignores that flag.
NOT_IN_GVISOR = ("test_obj_on_huge",)
PRINT_MAPS = "import pyverbs.device; print(open('/proc/self/maps').read())"


def on_version(launch, version):
    modules = [f"PYTHONPATH={prepared('pyverbs-on-65')}"] if version == 65 else []
    return partial(launch, *rdma_core(version), *modules)


@functools.cache
def passing_on_the_bare_card(version):
    launch = on_version(bare, version)
    assert re.search(
        rf"libibverbs\.so\.1\.\d+\.{version}\.", run(*launch("/usr/bin/python3", "-c", PRINT_MAPS)).stdout
    )
    outcomes, _ = run_suite(launch, "mlx5_0", 0)
    names = [name for name, outcome in outcomes.items() if outcome == "passed"]
    assert len(names) >= 110, "too little of the suite passes on the bare card to compare with"
    return names


USUAL = [("exec", False, 44), ("runc", True, 65), ("runsc", False, 65)]


@pytest.mark.parametrize(
    ("grant", "devx", "version"), combinations(USUAL, RUNTIMES, [False, True], [44, 65]), indirect=["grant"]
)
def test_what_passes_on_the_bare_card_passes_under_each_runtime(grant, devx, version):
    excused = (() if devx else NEEDS_DEVX) + (NOT_IN_GVISOR if grant.way == "runsc" else ())
    expected = [name for name in passing_on_the_bare_card(version) if not name.endswith(excused)]
    if grant.way == "runsc":
        # It is four times as slow there.
        expected = expected[:: scaled(4, 1)]
    launch = on_version(grant("mlx5_0", policy=DEVX if devx else ""), version)
    outcomes, result = run_suite(launch, "mlx5_0", 0, *expected)
    require_passes(expected, outcomes)
    assert grant.new_refusals(result) == set()
