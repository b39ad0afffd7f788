"""Runs commands with a bound on every wait, and ends whatever a test leaves running."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Word = str | int | Path
T = TypeVar("T")

TIMEOUT = 120.0


def wait_until(condition: Callable[[], T], what: str, timeout: float = 60.0) -> T:
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout:g} s in vain for {what}"
        time.sleep(0.05)
    return value


def children(pid: int) -> list[int]:
    """The children of every thread of a process, zombies left out. Delegates are among them."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        listed = []
        with contextlib.suppress(OSError):
            listed = listing.read_text().split()
        for child in listed:
            with contextlib.suppress(OSError):
                if "State:\tZ" not in Path(f"/proc/{child}/status").read_text():
                    found.append(int(child))
    return found


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str


class Output:
    """Collects a stream. It is no pipe, which a daemon could hold open and a chatty program fill."""

    def __init__(self) -> None:
        memory = os.memfd_create("output")
        self.fd = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
        os.close(memory)
        self._kept: str | None = None

    def close(self) -> None:
        if self._kept is None:
            self._kept = self.text()
            os.close(self.fd)

    def text(self) -> str:
        if self._kept is not None:
            return self._kept
        return os.pread(self.fd, os.fstat(self.fd).st_size, 0).decode(errors="replace")


class Process:
    """A command in a session of its own. `env` adds to the environment; stdin is a pipe."""

    def __init__(self, *command: Word, env: Mapping[str, Word] | None = None, cwd: Path | None = None):
        words = [str(word) for word in command]
        self.command = shlex.join(words)
        self._stdout, self._stderr = Output(), Output()
        self._popen = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=self._stdout.fd,
            stderr=self._stderr.fd,
            bufsize=0,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self._popen.pid
        _started.append(self)

    @property
    def stdout(self) -> str:
        return self._stdout.text()

    @property
    def stderr(self) -> str:
        return self._stderr.text()

    def running(self) -> bool:
        return self._popen.poll() is None

    def signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def write(self, text: str) -> None:
        assert self._popen.stdin
        self._popen.stdin.write(text.encode())

    def close_stdin(self) -> None:
        assert self._popen.stdin
        self._popen.stdin.close()

    def wait_for(self, condition: Callable[[], object], what: str, timeout: float = TIMEOUT) -> None:
        """Like `wait_until`, but gives up as soon as the process has ended."""
        wait_until(lambda: condition() or not self.running(), what, timeout)
        assert self.running() or condition(), f"ended while we waited for {what}: {self}"

    def wait_for_output(self, text: str, timeout: float = TIMEOUT) -> None:
        self.wait_for(lambda: text in self.stdout or text in self.stderr, repr(text), timeout)

    def wait(self, check: bool = True, timeout: float = TIMEOUT) -> Result:
        """Closes stdin and waits for the end. A death by signal N has the status -N."""
        self.close_stdin()
        assert self._ended_within(timeout), f"no end after {timeout:g} s: {self}"
        status = self._popen.wait()
        assert status == 0 or not check, str(self)
        return Result(status, self.stdout, self.stderr)

    def _ended_within(self, timeout: float) -> bool:
        if self._popen.returncode is not None:
            return True
        pidfd, poll = os.pidfd_open(self.pid), select.poll()
        poll.register(pidfd, select.POLLIN)
        try:
            return bool(poll.poll(timeout * 1000))
        finally:
            os.close(pidfd)

    def close_output(self) -> None:
        """Keeps what it has printed so far. A test that polls with commands would run out of descriptors."""
        self._stdout.close()
        self._stderr.close()

    def _end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.close_stdin()
        if self._ended_within(10):
            self._popen.poll()
        self.close_output()

    def __str__(self) -> str:
        state = "still running" if self.running() else f"status {self._popen.returncode}"
        return f"$ {self.command}  [{state}]\n{self.stdout[-3000:]}{self.stderr[-3000:]}"


_started: list[Process] = []

start = Process


def run(
    *command: Word,
    check: bool = True,
    timeout: float = TIMEOUT,
    env: Mapping[str, Word] | None = None,
    cwd: Path | None = None,
) -> Result:
    """Runs a command to its end, which must be a success unless `check` is false."""
    process = start(*command, env=env, cwd=cwd)
    result = process.wait(check, timeout)
    process.close_output()
    return result


def started_count() -> int:
    return len(_started)


def transcripts_since(count: int) -> str:
    return "\n".join(str(process) for process in _started[count:][-12:])


def end_since(count: int) -> None:
    """Kills the process group of each command but the first `count`."""
    while len(_started) > count:
        _started.pop()._end()
