"""UCX and libfabric between the emulated cards, with DEVX on and off. Neither may cause a refusal."""

import re

import pytest

from harness import bare, listening, pair, ucx
from harness.cards import CONNECTX, DEVX, RUNTIMES, carried, combinations

pytestmark = [pytest.mark.machine("connectx"), pytest.mark.needs("runsc")]

POLICIES = {"default": "", "devx": DEVX}


@pytest.mark.parametrize("version", ucx.VERSIONS)
def test_the_bare_card_has_each_of_ucxs_transports(version):
    assert ucx.transports(bare, version, "mlx5_0")[0] == set(ucx.TRANSPORTS)


USUAL_LISTINGS = [
    ("exec", "default", "1.13"),
    ("exec", "default", "1.22"),
    ("runc", "devx", "1.22"),
    ("runsc", "default", "1.22"),
]


@pytest.mark.parametrize(
    ("grant", "policy", "version"),
    combinations(USUAL_LISTINGS, RUNTIMES, list(POLICIES), ucx.VERSIONS),
    indirect=["grant"],
)
def test_ucx_finds_the_same_transports(grant, policy, version):
    found, result = ucx.transports(grant("mlx5_0", policy=POLICIES[policy]), version, "mlx5_0")
    assert (found, grant.new_refusals(result)) == (set(ucx.TRANSPORTS), set())


# Each transport runs, and each runtime. `test_roce.py` has UCX in gVisor without DEVX.
USUAL_TRAFFIC = [
    ("exec", "default", "1.22", "rc_mlx5"),
    ("exec", "default", "1.13", "ud_verbs"),
    ("exec", "devx", "1.13", "rc_mlx5"),
    ("exec", "devx", "1.22", "dc_mlx5"),
    ("runc", "default", "1.22", "rc_verbs"),
    ("runc", "default", "1.22", "ud_mlx5"),
    ("runc", "devx", "1.22", "rc_mlx5"),
    ("runsc", "devx", "1.22", "rc_mlx5"),
]


@pytest.mark.parametrize(
    ("grant", "policy", "version", "transport"),
    combinations(USUAL_TRAFFIC, RUNTIMES, list(POLICIES), ucx.VERSIONS, ucx.TRANSPORTS),
    indirect=["grant"],
)
def test_ucx_moves_data(grant, policy, version, transport):
    server, client = (
        grant(card, policy=POLICIES[policy])(*ucx.perftest(version, transport, card, server=address))
        for card, address in zip(CONNECTX, ["", "127.0.0.1"], strict=True)
    )
    with carried(ucx.PERFTEST_BYTES, "mlx5_1", "mlx5_0"):
        results = pair(server, client, lambda: listening(ucx.PERFTEST_PORT))
    ucx.check_perftest(*results)
    assert grant.new_refusals(*results) == set()


@pytest.mark.parametrize(("grant",), combinations([("exec",)], RUNTIMES), indirect=True)
def test_fi_pingpong_with_datagrams(grant):
    """Its connected endpoints need rdma_cm, and so run on RoCE."""
    command = ["fi_pingpong", "-p", "verbs", "-e", "dgram", "-I", 20, "-S", 512, "-c", "-d"]
    server, client = (
        grant("mlx5_0")(*command, "mlx5_0-dgram"),
        grant("mlx5_1")(*command, "mlx5_1-dgram", "127.0.0.1"),
    )
    with carried(20 * 512, "mlx5_1", "mlx5_0"):
        results = pair(server, client, lambda: listening(47592))
    assert re.search(r"^512 +20 +=20 ", results[1].stdout, re.M)
    assert grant.new_refusals(*results) == set()
