"""What a grant costs while its program does nothing."""

import contextlib
import re
import time
from pathlib import Path

from harness import children, start, workers
from harness.inspection import processes_of

from .sides import mounted

SECONDS = 3


def cpu_milliseconds(pids: list[int]) -> float:
    nanoseconds = 0
    for task in (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()):
        with contextlib.suppress(OSError):
            nanoseconds += int((task / "schedstat").read_text().split()[0])
    return nanoseconds / 1e6


def with_descendants(pid: int) -> list[int]:
    return [pid, *(each for child in children(pid) for each in with_descendants(child))]


def idle_grant(rdmaproxy: Path, device: str) -> dict[str, float]:
    """The CPU time of a worker and its delegates while a program holds queues; then the worker's memory."""
    others = workers()
    with mounted(rdmaproxy, device) as launch:
        (worker,) = workers() - others
        program = start(*launch("bench", "idle"))
        program.wait_for_output("waiting")
        # Each burst of calls is followed by a moment of polling, and each program by one of cleaning up.
        time.sleep(0.5)
        pids = [*processes_of(worker), *with_descendants(program.pid)]
        before = cpu_milliseconds(pids)
        time.sleep(SECONDS)
        used = cpu_milliseconds(pids) - before
        program.wait()
        time.sleep(1)
        rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes_of(worker))

    def mebibytes(*names: str) -> float:
        return sum(map(int, re.findall(rf"^(?:{'|'.join(names)}):\s+(\d+) kB", rollups, re.MULTILINE))) / 1024

    return {
        "seconds": SECONDS,
        "cpu_ms": used,
        "private_mib": mebibytes("Pss_Anon", "Pss_Shmem"),
        "proportional_mib": mebibytes("Pss"),
    }
