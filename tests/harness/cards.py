"""The guest's emulated cards, and grants of them under each runtime."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .containers import Bundles, bundles
from .inspection import write_policy
from .process import Result, Word, end_since, started_count
from .proxy import Launch, bare, proxied
from .rdma import DEVICES, pair
from .sandbox import Sandbox

CONNECTX = ("mlx5_0", "mlx5_1")


def nodes_of(*cards: str) -> list[str]:
    """The names of the cards' uverbs nodes."""
    return [node.name for card in cards for node in (DEVICES / card).glob("device/infiniband_verbs/*")]


def packets(card: str, direction: str) -> int:
    """A ConnectX's count of packets. `direction` is xmit or rcv."""
    return int((DEVICES / card / f"ports/1/counters/port_{direction}_packets").read_text())


class Grants:
    """Makes launches that have some of the cards. `way` is bare, exec, runc or runsc.

    Under runc and runsc, all commands with the same cards and policy run in one container.
    """

    def __init__(self, way: str, make: Bundles) -> None:
        self.way, self._make = way, make
        self.sandboxes: dict[tuple[tuple[str, ...], str], Sandbox] = {}

    def __call__(self, *cards: str, policy: str = "") -> Launch:
        if self.way == "bare":
            return bare
        if self.way == "exec":
            directory = Path(tempfile.mkdtemp(dir=self._make.directory))
            return partial(proxied, devices=cards, policy=write_policy(directory, policy))
        if (cards, policy) not in self.sandboxes:
            nodes = [*nodes_of(*cards), "rdma_cm"]
            self.sandboxes[cards, policy] = Sandbox.start(self._make, policy, runtime=self.way, nodes=nodes)
        return self.sandboxes[cards, policy]


@contextlib.contextmanager
def grants(way: str) -> Iterator[Grants]:
    """Afterwards, deletes their containers."""
    started_before = started_count()
    with bundles() as make:
        yield Grants(way, make)
    end_since(started_before)


def between(
    grant: Grants, *command: Word, at_least: int, cards: Sequence[str] = CONNECTX, policy: str = ""
) -> tuple[Result, Result]:
    """Runs a server and its client that take `-d CARD`, each with a grant of one ConnectX."""
    server, client = cards
    commands = [
        grant(card, policy=policy)(*command, "-d", card, *address)
        for card, address in [(server, []), (client, ["127.0.0.1"])]
    ]
    sent, received = packets(client, "xmit"), packets(server, "rcv")
    results = pair(commands[0], commands[1])
    assert packets(client, "xmit") - sent >= at_least and packets(server, "rcv") - received >= at_least
    return results
