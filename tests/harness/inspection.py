"""Looks at a grant from outside: by `rdmaproxy status`, in /proc, and from the kernel's side."""

import contextlib
import json
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .process import Process, Result, children, run, wait_until

TRACING = Path("/sys/kernel/tracing")


def scaled(usual: int, full: int) -> int:
    """The size of a heavy loop: the full one with FULL_LOAD=1."""
    return full if os.environ.get("FULL_LOAD") == "1" else usual


def write_policy(directory: Path, text: str) -> Path:
    path = directory / "policy.toml"
    path.write_text(text)
    return path


def answers(output: str) -> dict[str, str]:
    """The `what: outcome` lines of a test program."""
    return dict(line.split(": ") for line in output.splitlines() if ": " in line)


def status(timeout: int = 60) -> Any:
    return json.loads(run("rdmaproxy", "status", "--json", "--timeout", timeout).stdout)


def grant_of(process: Process) -> Any:
    """The status of the grant of an `rdmaproxy exec`."""
    (grant,) = (grant for grant in status()["grants"] if grant["name"] == f"exec-{process.pid}")
    return grant


def refusals() -> list[Any]:
    """For each grant, the kinds of refusal that it has counted."""
    return [grant["refusals"]["kinds"] for grant in status()["grants"]]


def notices(process: Process | Result) -> list[str]:
    """The proxy's lines on a program's standard error."""
    return [line for line in process.stderr.splitlines() if line.startswith("rdmaproxy: ")]


def in_use(grant: Any) -> dict[str, int]:
    return {key: usage["used"] for key, usage in grant["resources"].items() if usage["used"]}


def task_status(task: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in (task / "status").read_text().splitlines())
    return {name: value.strip() for name, _, value in lines}


def _command_line(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:2]
    except OSError:
        return []


def processes_of(pid: int) -> list[int]:
    """A worker's main process, broker and parser, which are counted together, or any other process."""
    return [pid, *(children(pid) if _command_line(pid) == [b"rdmaproxy", b"worker"] else [])]


def child_of(worker: int, role: str) -> int | None:
    """A worker's newest parser or broker."""
    found = [pid for pid in processes_of(worker) if _command_line(pid) == [b"rdmaproxy", role.encode()]]
    return found[-1] if found else None


def kill_worker(worker: int) -> None:
    """Kills a worker's main process, and waits until its children have died with it."""
    processes = [Path(f"/proc/{pid}") for pid in processes_of(worker)]
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not any(process.exists() for process in processes), "the worker to end")


def threads_of(pid: int) -> list[dict[str, str]]:
    found = []
    for task in (task for own in processes_of(pid) for task in Path(f"/proc/{own}/task").iterdir()):
        with contextlib.suppress(OSError):
            found.append(task_status(task))
    return found


def descriptors_of(pid: int) -> int:
    return sum(len(os.listdir(f"/proc/{own}/fd")) for own in processes_of(pid))


def memory_of(pid: int) -> int:
    """KiB of anonymous and shared memory. A page that the processes share is counted for each."""
    statuses = [task_status(Path(f"/proc/{own}")) for own in processes_of(pid)]
    return sum(int(status[part].split()[0]) for status in statuses for part in ("RssAnon", "RssShmem"))


def requests_served(worker: int) -> int:
    """An upper bound, by the kernel's count: the parser takes each request with one `read`."""
    return int(answers(Path(f"/proc/{child_of(worker, 'parser')}/io").read_text())["syscr"])


def _append(path: Path, command: str) -> None:
    """Python's own append mode seeks, which these files refuse, and truncating one clears it."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(fd, command.encode())
    finally:
        os.close(fd)


def _mount_tracefs() -> None:
    if not os.path.ismount(TRACING):
        run("mount", "-t", "tracefs", "tracefs", TRACING)


@contextlib.contextmanager
def calls_in_the_kernel(*functions: str) -> Iterator[dict[str, int]]:
    """After the block, the dictionary holds how often each of the kernel's functions was called."""
    _mount_tracefs()
    calls: dict[str, int] = {}
    for index, function in enumerate(functions):
        _append(TRACING / "kprobe_events", f"p:calls/function{index} {function}")
    _append(TRACING / "events/calls/enable", "1")
    try:
        yield calls
        rows = re.findall(r"function(\d+) +(\d+)", (TRACING / "kprobe_profile").read_text())
        calls.update({functions[int(index)]: int(count) for index, count in rows})
    finally:
        _append(TRACING / "events/calls/enable", "0")
        for index in range(len(functions)):
            _append(TRACING / "kprobe_events", f"-:calls/function{index}")


@contextlib.contextmanager
def qp_types_at_the_driver() -> Iterator[Counter[int]]:
    """After the block, the counter holds how often rxe was asked for each type of queue pair."""
    _mount_tracefs()
    event, histogram = TRACING / "events/rdmaproxy/qp", "hist:keys=type"
    seen: Counter[int] = Counter()
    # 76 is the offset of qp_type in struct ib_qp_init_attr.
    _append(TRACING / "kprobe_events", "p:rdmaproxy/qp rxe_create_qp type=+76($arg2):u32")
    _append(event / "trigger", histogram)
    try:
        yield seen
        rows = re.findall(r"type: +(\d+) } hitcount: +(\d+)", (event / "hist").read_text())
        seen.update({int(kind): int(count) for kind, count in rows})
    finally:
        _append(event / "trigger", "!" + histogram)
        _append(TRACING / "kprobe_events", "-:rdmaproxy/qp")
