"""scripts/demo, on a machine that has a device."""

from harness import ROOT, run, traffic


def test_demo_uses_the_machines_own_device(add_rxe):
    other = add_rxe()
    with traffic(2000):
        output = run(ROOT / "scripts/demo", env={"NO_BUILD": 1}).stdout
    # The host's column lists both devices, and the sandbox's only the first.
    assert output.count("/sys/class/infiniband/rxe0") == 2
    assert output.count(f"/sys/class/infiniband/{other.name}") == 1
    assert "the payload checks out" in output
