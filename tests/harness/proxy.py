"""Command lines for the bare device and for the proxy."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from .process import Word

# `bare` or `proxied`.
Launch = Callable[..., list[Word]]


def bare(*command: Word) -> list[Word]:
    return list(command)


def proxied(
    *command: Word,
    devices: Iterable[str] = (),
    policy: Path | None = None,
    trace: bool = False,
    user: str | None = None,
) -> list[Word]:
    options: list[Word] = [word for device in devices for word in ("--device", device)]
    if policy:
        options += ["--policy", policy]
    if trace:
        options += ["--trace"]
    if user:
        options += ["--user", user]
    return ["rdmaproxy", "exec", *options, "--", *command]


def cuse_nodes() -> set[str]:
    """The names of all CUSE devices that workers serve."""
    return {node.name for node in Path("/sys/class/cuse").glob("rdmaproxy-*")}


def workers() -> set[int]:
    """The pids of all `rdmaproxy worker` processes."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as cmdline:
            if cmdline.read().split(b"\0")[1:2] == [b"worker"]:
                found.add(int(pid))
    return found
