"""Unmodified programs carry traffic between the emulated ConnectX cards, bare and under each runtime."""

import re

import pytest

from harness import run
from harness.cards import CONNECTX, between

pytestmark = pytest.mark.machine("connectx")


def pingpong(grant, kind, *options, cards=CONNECTX):
    rounds = 30
    command = [f"ibv_{kind}_pingpong", "-n", rounds, "-c", *options]
    for result in between(grant, *command, at_least=rounds, cards=cards):
        assert f"{rounds} iters in" in result.stdout and "invalid data" not in result.stdout, result


@pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polled", "events"])
@pytest.mark.parametrize("kind", ["rc", "ud", "srq"])
def test_pingpong_between_the_cards(grant, kind, waiting):
    pingpong(grant, kind, *waiting, *(["-q", 4] if kind == "srq" else []))


def test_pingpong_on_one_card(grant):
    pingpong(grant, "uc", "-e", cards=["mlx5_1", "mlx5_1"])


@pytest.mark.parametrize("program", ["ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_atomic_bw"])
def test_perftest(grant, program):
    _, client = between(grant, program, "-F", "-n", 200, at_least=200)
    assert re.search(r"^ \d+ +200 ", client.stdout, re.M), client


@pytest.mark.parametrize("scenario", ["operations", "events"])
def test_checked_verbs(grant, scenario):
    run(*grant(*CONNECTX)("connectx", scenario))
