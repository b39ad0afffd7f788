"""Runs the released NCCL through tests/programs/nccl_*.c. Mark a test that does `needs("nccl")`."""

import re
from collections.abc import Sequence
from pathlib import Path

from .needs import prepared
from .process import Process, Word, start
from .proxy import Launch

ADDRESS = re.compile(r"^address: (\w+\n)", re.MULTILINE)
DISPLAY_CLASS = "0x03"


def command(launch: Launch, *words: Word, **variables: Word) -> list[Word]:
    """The command line of one of the programs. The variables are on it, since a container inherits none."""
    usual: dict[str, Word] = {"NCCL_LIBRARY": prepared("nccl") / "libnccl.so.2", "NCCL_SOCKET_IFNAME": "lo"}
    return launch("env", *(f"{name}={value}" for name, value in (usual | variables).items()), *words)


def introduce(first: Process, *others: Process) -> None:
    """Passes the address that the first process prints to the others."""
    first.wait_for(lambda: ADDRESS.search(first.stdout), "its address")
    (address,) = ADDRESS.findall(first.stdout)
    for process in others:
        process.write(address)


def wait_for_all(processes: Sequence[Process], line: str) -> None:
    """Waits until each has printed the line. It gives up once one has ended, since its peers would hang."""

    def is_settled() -> bool:
        return all(f"{line}\n" in each.stdout for each in processes) or not all(
            map(Process.running, processes)
        )

    processes[0].wait_for(is_settled, repr(line))
    assert all(map(Process.running, processes)), "\n".join(map(str, processes))


def transfer(receiver: list[Word], sender: list[Word]) -> list[Process]:
    """Runs two commands of `nccl_transport` until all has arrived. They stay connected until `finish`."""
    processes = [start(*receiver), start(*sender)]
    introduce(*processes)
    wait_for_all(processes, "waiting")
    return processes


def gpu_address() -> str:
    """The PCI function that the connectx machine has in place of a GPU."""
    functions = Path("/sys/bus/pci/devices").iterdir()
    (gpu,) = (each.name for each in functions if (each / "class").read_text().startswith(DISPLAY_CLASS))
    return gpu


def init_ranks(launches: Sequence[Launch], **variables: Word) -> list[Process]:
    """Runs `ncclCommInitRank` in one process for each launch. The communicator lasts until `finish`.

    Each has printed `ncclCommInitRank: N ms` by then.
    """
    ranks = [
        start(*command(launch, "nccl_init", rank, len(launches), GPU_ADDRESS=gpu_address(), **variables))
        for rank, launch in enumerate(launches)
    ]
    introduce(*ranks)
    wait_for_all(ranks, "ready")
    for rank in ranks:
        rank.write("\n")
    wait_for_all(ranks, "waiting")
    return ranks


def finish(processes: Sequence[Process]) -> None:
    """Lets all of them end together, and checks that they end well."""
    for process in processes:
        process.close_stdin()
    for process in processes:
        process.wait()
