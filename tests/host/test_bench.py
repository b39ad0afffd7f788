"""What the benchmark chooses to run, and what it makes of its samples. Nothing here is timed."""

from bench.plan import Selection
from bench.report import figures_of, markdown


def guests(devices=(), cpus=(), runtimes=(), parts=(), is_wide=False):
    return Selection(devices, cpus, runtimes, parts, ["baseline", "current"], is_wide).guests()


def lines_of(samples, baseline="6830ffc"):
    guest = {"device": "rxe", "cpus": 2, "figures": figures_of(samples), "left_out": {}, "failures": []}
    return list(markdown(guest, baseline))


def test_only_soft_roce_gets_a_second_cpu():
    places = [(guest.device, guest.cpus) for guest in guests(is_wide=True)]
    assert places == [("rxe", 2), ("rxe", 1), ("connectx", 1), ("roce", 1)]


def test_a_part_that_a_device_cannot_run_is_named_and_not_run():
    (guest,) = guests(["connectx"], parts=["latency", "nccl"])
    assert list(guest.parts) == ["nccl"] and list(guest.left_out) == ["latency"]


def test_runsc_takes_turns_with_runc_and_has_no_bare_side():
    (guest,) = guests(["rxe"], runtimes=["runsc"], parts=["calls"])
    builds = ["baseline", "current"]
    assert guest.parts["calls"] == [
        *(("runc", build) for build in ["bare", *builds]),
        *(("runsc", build) for build in builds),
    ]


def test_a_share_is_taken_within_each_round_and_judged_only_against_the_release():
    samples = {"exec": {"cq": {"bare": [10, 20, 10], "baseline": [110, 220, 110], "current": [30, 40, 50]}}}
    figure = figures_of(samples)["exec"]["cq"]
    assert figure["current_adds_us"] == {"median": 20, "least": 20, "most": 40}
    assert figure["share"] == {"median": 0.2, "least": 0.1, "most": 0.4}
    assert lines_of(samples)[4].endswith("| Share 0.25, met within the spread |")
    assert "Share 0.25" not in lines_of(samples, "241ff89")[4]


def test_a_side_that_missed_a_round_gives_no_share():
    samples = {"exec": {"cq": {"bare": [10, 10], "baseline": [110], "current": [20, 20]}}}
    assert lines_of(samples)[4].endswith("| Share 0.25, not measured |")
