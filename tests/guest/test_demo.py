"""scripts/demo, on a machine that has a device."""

import pytest

from harness import ROOT, run, traffic


@pytest.mark.parametrize("options", ["", pytest.param("--runtime runsc", marks=pytest.mark.needs("runsc"))])
def test_demo_uses_the_machines_own_device(add_rxe, leaves_nothing, options):
    other = add_rxe()
    with traffic(2000):
        output = run(ROOT / "scripts/demo", *options.split(), env={"NO_BUILD": 1}, timeout=220).stdout
    # The host's column lists both devices, and the sandbox's only the first.
    assert output.count("/sys/class/infiniband/rxe0") == 2
    assert output.count(f"/sys/class/infiniband/{other.name}") == 1
    assert ("Starting gVisor" in output) == bool(options)
    assert "the payload checks out" in output
