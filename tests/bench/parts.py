"""The measurements. Each gives the samples of its figures, by name, for one turn of one side."""

import functools
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import ADDRESS, Word, nccl, pair, perftest_by_cm, prepared, run, traffic
from harness.cards import CONNECTX, carried
from harness.containers import Podman
from harness.process import TIMEOUT

from .sides import Mount, Side

Figures = dict[str, list[float]]
PERFTEST = ["-d", "rxe0", "-F"]
NOW = ["date", "+%s.%N"]


def milliseconds_in(output: str) -> float:
    ((begin, end),) = re.findall(r"^ran (\S+) (\S+)$", output, re.MULTILINE)
    return (float(end) - float(begin)) * 1e3


def figures_of(command: list[Word]) -> Figures:
    figures = defaultdict(list)
    for name, value in re.findall(
        r"^(\w+) ([\d.]+)$", run(*command, timeout=5 * TIMEOUT).stdout, re.MULTILINE
    ):
        figures[name].append(float(value))
    return figures


def perftest(side: Side, column: int, *command: Word) -> float:
    command = (*command, *PERFTEST, "-x", 1)
    _, client = pair(side(*command), side(*command, "127.0.0.1"))
    (results,) = re.findall(r"^ *\d+ +\d+ +\d.*", client.stdout, re.MULTILINE)
    return float(results.split()[column])


def bandwidth(side: Side) -> Figures:
    return {"bandwidth": [perftest(side, 3, "ib_write_bw", "-s", 65536, "-n", 1500)]}


def latency(side: Side) -> Figures:
    return {"latency": [perftest(side, 4, "ib_write_lat", "-s", 2, "-n", 1000)]}


def startup(side: Side) -> Figures:
    command: list[Word] = ["ib_write_bw", *PERFTEST, "-R", "-n", 5, "-s", 64]
    client = perftest_by_cm(side(*command), side.timed(*command, ADDRESS))
    return {"startup": [milliseconds_in(client.stdout)]}


def ucx_over_verbs(side: Side) -> list[Word]:
    """The start of a command line on which UCX has no other way between two processes than the device."""
    choices = {"TLS": "rc_verbs,ud_verbs,self", "NET_DEVICES": f"{side.device}:1"}
    # With DEVX, which a grant lacks by default, the bare card would do other work.
    choices |= {"UD_VERBS_ETH_DGID_CHECK": "n"} if side.device == "rxe0" else {"IB_MLX5_DEVX": "n"}
    return ["env", *(f"UCX_{name}={value}" for name, value in choices.items())]


def allreduce(side: Side) -> Figures:
    choices = {"pml": "ucx", "btl": "self", "osc": "pt2pt", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    env = [*ucx_over_verbs(side), *(f"OMPI_MCA_{name}={value}" for name, value in choices.items())]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    return {"allreduce": [milliseconds_in(run(*side.timed(*env, *mpirun, "mpi_allreduce")).stdout)]}


def nixl(side: Side) -> Figures:
    command: list[Word] = [*ucx_over_verbs(side), "RDMAV_DRIVERS=/usr/lib/x86_64-linux-gnu/libibverbs/librxe"]
    command += [Path(sys.executable).resolve(), "-IS", Path(__file__).with_name("nixl_write.py")]
    with traffic(64) if side.device == "rxe0" else carried(65536, side.device, side.device):
        return figures_of(side(*command, prepared("nixl") / "packages"))


def nccl_init(side: Side) -> Figures:
    ranks = nccl.init_ranks([partial(side.granted(card), "env", f"NCCL_IB_HCA={card}") for card in CONNECTX])
    nccl.finish(ranks)
    times = re.findall(r"ncclCommInitRank: (\d+) ms", "".join(rank.stdout for rank in ranks))
    return {"nccl": [max(map(float, times))]}


def milliseconds_to_start(command: list[Word], lingers: bool = False) -> float:
    """The container's program must be NOW. Its output is a pipe, since polling would slow the start down."""
    words, begin = [str(word) for word in command], time.time()
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.readline() if select.select([process.stdout], [], [], TIMEOUT)[0] else b""
        if lingers or not printed:
            process.kill()
    assert printed, "the container did not start"
    # What the container leaves behind is cleaned up meanwhile, and not during the next side's turn.
    time.sleep(0.5 if lingers else 0.1)
    return (float(printed) - begin) * 1e3


def runc(side: Side) -> Figures:
    return {"runc": [milliseconds_to_start(side.bundles("runc", *NOW).command())]}


def podman(side: Side) -> Figures:
    runtime = wrapper_link(side.program) if side.program else "runc"
    command = engine().run(runtime, ["--device=/dev/infiniband/uverbs0"], *NOW)
    # podman lingers for 20 s in this guest.
    return {"podman": [milliseconds_to_start(command, lingers=True)]}


@functools.cache
def engine() -> Podman:
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    return Podman(directory)


@functools.cache
def wrapper_link(program: Path) -> Path:
    link = Path(tempfile.mkdtemp(), "rdmaproxy-runc")
    link.symlink_to(program)
    return link


def preload(side: Side) -> Figures:
    env = {}
    if isinstance(mount := side.granted(side.device), Mount):
        env["LD_PRELOAD"] = str(mount.directory / "lib/librdmaproxy-preload.so")
    begin = time.monotonic()
    os.waitpid(os.posix_spawn("/bin/true", ["true"], env), 0)
    return {"preload": [(time.monotonic() - begin) * 1e3]}


@dataclass(frozen=True)
class Part:
    measure: Callable[[Side], Figures]
    # How often the sides take turns within a round. The machine's speed wanders.
    turns: int = 1
    needs_warming: bool = True
    # Whether it runs only once, and repeats its figures itself.
    is_slow: bool = False
    # The one device that it runs on, and why.
    device: tuple[str, str] | None = None
    # The one runtime that it runs under.
    runtime: str | None = None


def verbs(scenario: str, **fields: Any) -> Part:
    """A part of tests/programs/bench.c, which takes the median of many calls."""
    return Part(lambda side: figures_of(side("bench", scenario)), needs_warming=False, **fields)


DATA_PATH = ("rxe", "the emulated card works while the guest's CPU waits, so its data path cannot be timed")

PARTS = {
    "calls": verbs("calls", turns=2),
    "control": verbs("control", turns=2),
    "large": verbs("large", turns=2),
    "sizes": verbs("sizes"),
    "objects": verbs("objects", is_slow=True),
    "queues": verbs("queues", is_slow=True),
    "threads": verbs("threads"),
    "processes": verbs("processes"),
    "doorbell": verbs("doorbell", device=DATA_PATH),
    "bandwidth": Part(bandwidth, device=DATA_PATH),
    "latency": Part(latency, turns=2, device=DATA_PATH),
    "startup": Part(startup, device=("rxe", "it connects by rdma_cm to rxe0's address")),
    "allreduce": Part(allreduce),
    "nixl": Part(nixl),
    "nccl": Part(nccl_init, device=("connectx", "it takes the two InfiniBand cards")),
    "preload": Part(preload, turns=50, runtime="exec"),
    "runc": Part(runc, turns=3, runtime="runc"),
    "podman": Part(podman, runtime="runc"),
}
