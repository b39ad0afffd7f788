"""The guest's emulated cards, and grants of them under each runtime."""

import contextlib
import itertools
import os
import re
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .containers import Bundles, bundles
from .inspection import grant_of, scaled, write_policy
from .needs import conda_env
from .process import Process, Result, Word, end_since, run, started_count
from .proxy import Launch, bare, proxied
from .rdma import DEVICES, pair
from .sandbox import Sandbox

CONNECTX = ("mlx5_0", "mlx5_1")
# The ways of `Grants` that go through the proxy.
RUNTIMES = ("exec", "runc", "runsc")
DEVX = "[features]\ndevx = true\n"


def nodes_of(*cards: str) -> list[str]:
    """The names of the cards' uverbs nodes."""
    return [node.name for card in cards for node in (DEVICES / card).glob("device/infiniband_verbs/*")]


def packets(card: str, direction: str) -> int:
    """A ConnectX's count of packets. `direction` is xmit or rcv."""
    return int((DEVICES / card / f"ports/1/counters/port_{direction}_packets").read_text())


@contextlib.contextmanager
def carried(size: int, sender: str, receiver: str) -> Iterator[None]:
    """Asserts that the block sends at least `size` bytes from one ConnectX to another, or to itself."""
    files = [
        DEVICES / sender / "ports/1/counters/port_xmit_data",
        DEVICES / receiver / "ports/1/counters/port_rcv_data",
    ]
    before = [int(file.read_text()) for file in files]
    yield
    # The counters are in words of four bytes.
    sizes = [4 * (int(file.read_text()) - start) for file, start in zip(files, before, strict=True)]
    assert min(sizes) >= size, f"the cards sent and received {sizes} bytes, fewer than {size}"


def driver_complaints() -> list[str]:
    """mlx5's warnings and errors in the kernel's log."""
    lines = run("dmesg", "--level=emerg,alert,crit,err,warn").stdout.splitlines()
    # The cards lack the PCI capability through which the driver would read a crash dump.
    return [line for line in lines if "mlx5" in line and "mlx5_pci_vsc_init" not in line]


def query_card(card: str, opcode: int, number: int) -> bytes:
    """The context of a ConnectX's object, by a command that the driver's debugfs sends the card."""
    header, context = 16, 64
    if not os.path.ismount("/sys/kernel/debug"):
        run("mount", "-t", "debugfs", "debugfs", "/sys/kernel/debug")
    files = Path("/sys/kernel/debug/mlx5", (DEVICES / card / "device").resolve().name, "cmd")
    (files / "in").write_bytes(struct.pack(">H6xI4x", opcode, number))
    (files / "out_len").write_text(str(header + context))
    (files / "run").write_text("go\n")
    reply = (files / "out").read_bytes()
    assert reply[0] == 0, f"the card answers with the status {reply[0]}"
    return reply[header:]


def combinations(usual: Sequence[tuple[Any, ...]], *axes: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The `usual` cases of a test. With FULL_LOAD=1, every combination of the values on the axes."""
    return list(itertools.product(*axes)) if scaled(0, 1) else list(usual)


def rdma_core(version: int) -> list[Word]:
    """The start of a command line that runs on Debian's libraries (44) or conda-forge's (65)."""
    return ["env", f"LD_LIBRARY_PATH={conda_env('rdma-core')}/lib"] if version == 65 else []


class Grants:
    """Makes launches that have some of the cards. `way` is bare, exec, runc or runsc.

    Under runc and runsc, all commands with the same cards, policy and network run in one container.
    """

    def __init__(self, way: str, make: Bundles) -> None:
        self.way, self._make = way, make
        self.sandboxes: dict[tuple[tuple[str, ...], str, Path | None], Sandbox] = {}
        self._refused: Counter[str] = Counter()

    def __call__(self, *cards: str, policy: str = "", network: Path | None = None) -> Launch:
        """`network` is the file of the network namespace to run in. The worker stays in the host's."""
        entering = ["nsenter", f"--net={network}"] if network else []
        if self.way == "bare":
            return partial(bare, *entering)
        if self.way == "exec":
            directory = Path(tempfile.mkdtemp(dir=self._make.directory))
            return partial(proxied, *entering, devices=cards, policy=write_policy(directory, policy))
        if (key := (cards, policy, network)) not in self.sandboxes:
            nodes = [*nodes_of(*cards), "rdma_cm"]
            self.sandboxes[key] = Sandbox.start(
                self._make, policy, runtime=self.way, nodes=nodes, network=network
            )
        return self.sandboxes[key]

    def status(self, launch: Launch, program: Process) -> Any:
        """What `rdmaproxy status` says of the grant in which `launch` has started a program."""
        return launch.grant() if isinstance(launch, Sandbox) else grant_of(program)

    def new_refusals(self, *results: Result) -> set[str]:
        """The calls that were refused since the last time. Under `exec`, those in the logs of `results`."""
        before, self._refused = self._refused, Counter()
        for sandbox in self.sandboxes.values():
            for kind in sandbox.grant()["refusals"]["kinds"]:
                self._refused[kind["method"]] += kind["count"]
        logged = re.findall(r": refused (\w+) on ", "".join(result.stderr for result in results))
        return {*logged, *(self._refused - before)}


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
