"""`rdmaproxy selftest`"""

import json
import os

import pytest

from harness import prepared, run, traffic

TRAFFIC = ["RC send", "RC write", "RC read", "RC send with an event", "UD send"]


def test_it_passes_on_rxe_and_moves_data_both_ways():
    # Each run sends four messages of 64 packets.
    with traffic(at_least=2 * 4 * 64):
        report = json.loads(run("rdmaproxy", "selftest", "--json").stdout)
    (device,) = report["devices"]
    assert (report["version"], device["device"], device["verdict"]) == (1, "rxe0", "passed")
    for side in ("bare", "proxied"):
        worked = [outcome["check"] for outcome in device[side]["outcomes"] if outcome["worked"]]
        assert {"register 4 MiB", "create and resize a CQ", "shared receive queue", *TRAFFIC} <= set(worked)


def checks_in(runtime, *flags):
    """The verdict, the checks that worked in the runtime's container, and its log."""
    result = run("rdmaproxy", "selftest", "--json", "--runtime", runtime, *flags, check=False, timeout=200)
    report = json.loads(result.stdout)
    (device,) = report["devices"]
    assert report["runtime"].startswith(f"{os.path.basename(runtime)} version")
    assert (result.status == 0) == (device["verdict"] == "passed")
    worked = {outcome["check"] for outcome in device["proxied"]["outcomes"] if outcome["worked"]}
    return device["verdict"], worked, "\n".join(device["proxied"]["log"])


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_it_passes_in_a_container(runtime, leaves_nothing):
    verdict, worked, log = checks_in(runtime)
    assert verdict == "passed" and set(TRAFFIC) <= worked, log


@pytest.mark.needs("runsc")
def test_under_runsc_it_also_checks_what_the_proxy_assumes(leaves_nothing):
    verdict, worked, log = checks_in(prepared("runsc") / "runsc")
    assert verdict == "passed", log
    assert {*TRAFFIC, "RC write after a fork", "no write to an unmapped region"} <= worked


@pytest.mark.needs("runsc")
def test_a_runsc_that_moves_no_data_fails_it_with_the_reason(leaves_nothing):
    verdict, worked, log = checks_in(prepared("runsc") / "runsc", "--", "--platform=ptrace")
    assert verdict == "failed" and "query device" in worked and "--platform=systrap" in log


def test_a_difference_fails_it_with_the_proxys_reason(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("[limits]\nqps = 1\n")
    result = run("rdmaproxy", "selftest", "--device", "rxe0", "--policy", policy, check=False)
    assert result.status == 1 and "FAILED" in result.stdout
    assert result.stdout.count("DIFFERS") == len(TRAFFIC) - 1
    assert "proxied log:" in result.stdout and "qps: asked 1, used 1, limit 1" in result.stdout


def test_agreeing_without_traffic_is_no_pass():
    result = run("rdmaproxy", "selftest", "--port", "2", check=False)
    assert result.status == 1 and "INCONCLUSIVE" in result.stdout


def test_an_unknown_device_is_named():
    result = run("rdmaproxy", "selftest", "--device", "mlx5_9", check=False)
    assert result.status == 1 and "mlx5_9" in result.stderr and "rxe0" in result.stderr


def test_it_says_what_to_install_without_libibverbs():
    library = os.path.realpath("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")
    hide = f"mount --bind /dev/null {library} && exec rdmaproxy selftest"
    result = run("unshare", "--mount", "sh", "-c", hide, check=False)
    assert result.status == 1 and "install libibverbs1" in result.stderr


def results_on_a_card(*command):
    """Whether each check worked behind the proxy, and its detail. It must pass."""
    (device,) = json.loads(run(*command, "--json", "--device", "mlx5_0").stdout)["devices"]
    return {each["check"]: (each["worked"], each["detail"]) for each in device["proxied"]["outcomes"]}


@pytest.mark.machine("connectx")
@pytest.mark.parametrize("where", [[], ["--runtime", "runc"]], ids=["exec", "runc"])
def test_it_moves_data_into_a_dma_buf_and_finds_that_the_card_cannot_page(where):
    results = results_on_a_card("rdmaproxy", "selftest", *where)
    assert results["RC write to a dma-buf"] == (True, "")
    # The driver accepts the region, and the card then fails the write.
    worked, detail = results["RC write with on-demand paging"]
    assert not worked and "ended with status" in detail


@pytest.mark.machine("connectx")
def test_it_claims_no_dma_buf_that_it_could_not_make():
    hide = 'mount --bind /dev/null /dev/udmabuf && exec "$@"'
    results = results_on_a_card("unshare", "--mount", "sh", "-c", hide, "sh", "rdmaproxy", "selftest")
    worked, detail = results["RC write to a dma-buf"]
    assert not worked and "cannot make a dma-buf" in detail and results["dma-buf probe"] == (True, "")


@pytest.mark.machine("connectx")
@pytest.mark.needs("runsc")
def test_under_runsc_a_failed_completion_that_libmlx5_prints_does_not_spoil_the_report():
    results = results_on_a_card("rdmaproxy", "selftest", "--runtime", prepared("runsc") / "runsc")
    assert results["no write to an unmapped region"] == (True, "")
