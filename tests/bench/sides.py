"""The sides that take turns: the bare device and each build of rdmaproxy, under each runtime."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness import Word, start
from harness.containers import Bundle, Bundles
from harness.process import started_count
from harness.proxy import Launch, bare
from harness.sandbox import Sandbox

DEVICES = {"rxe": "rxe0", "connectx": "mlx5_0", "roce": "mlx5_0"}


@contextmanager
def mounted(program: Path, device: str) -> Iterator[Launch]:
    """Gives a launch into a running `rdmaproxy mount`."""
    with tempfile.TemporaryDirectory() as directory:
        server = start(program, "mount", "--device", device, directory)
        try:
            server.wait_for_output("Serving")
            yield Mount(program, Path(directory))
        finally:
            server.signal(15)
            server.wait(check=False)


class Mount:
    """A launch by `rdmaproxy exec --mount`."""

    def __init__(self, program: Path, directory: Path) -> None:
        self.program, self.directory = program, directory

    def __call__(self, *command: Word) -> list[Word]:
        return [self.program, "exec", "--mount", self.directory, "--", *command]


class SideBundle(Bundle):
    """A container that goes through one build's wrapper, or with none has the host's nodes."""

    rdmaproxy: Path | None = None

    def wrapper(self, *words: Word) -> list[Word]:
        if self.rdmaproxy:
            return [self.rdmaproxy, *super().wrapper(*words)[1:]]
        return [self.program, *self.flags, *words]


class SideBundles(Bundles):
    def __init__(self, directory: Path, rdmaproxy: Path | None) -> None:
        super().__init__(directory)
        self.rdmaproxy = rdmaproxy

    def __call__(self, runtime: str, *command: Word, nodes: Iterable[str] = ("uverbs0",)) -> Bundle:
        name = f"{self.directory.name.replace('_', '-')}-{len(self.made)}"
        bundle = SideBundle(self.directory / name, runtime, command, nodes)
        bundle.rdmaproxy = self.rdmaproxy
        for device in bundle.spec["linux"]["devices"]:
            device["fileMode"] = 0o666
        self.made.append(bundle)
        return bundle


class Side:
    """One build under one runtime. `program` is None for the bare device.

    Calling it gives the command line that runs a command there. Its mounts and containers last until `stack`
    closes, so no worker's start is in a figure unless that is its point.
    """

    def __init__(self, runtime: str, build: str, program: Path | None, device: str, stack: ExitStack) -> None:
        self.runtime, self.build, self.program, self.device = runtime, build, program, device
        self.stack = stack
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="c")))
        directory.chmod(0o755)
        self.bundles = SideBundles(directory, program)
        self._launches: dict[str, Launch] = {}
        # How many of the harness's processes had been started when its last mount or container was.
        self.kept = 0

    def __call__(self, *command: Word) -> list[Word]:
        return self.granted(self.device)(*command)

    def timed(self, *command: Word) -> list[Word]:
        """A command that also prints how long it ran inside the sandbox."""
        return self("bash", "-c", 's=$EPOCHREALTIME; "$@" && echo "ran $s $EPOCHREALTIME"', "bash", *command)

    def granted(self, device: str) -> Launch:
        """A launch that has the device. Only on the bare host does it have the others too."""
        if device not in self._launches:
            self._launches[device] = self._start(device)
            self.kept = started_count()
        return self._launches[device]

    def _start(self, device: str) -> Launch:
        if self.runtime == "exec":
            return self.stack.enter_context(mounted(self.program, device)) if self.program else bare
        verbs = Path("/sys/class/infiniband_verbs")
        nodes = [node.parent.name for node in verbs.glob("*/ibdev") if node.read_text().strip() == device]
        sandbox = Sandbox.start(self.bundles, runtime=self.runtime, nodes=[*nodes, "rdma_cm"])
        self.stack.callback(sandbox.bundle.delete)
        self.stack.callback(self._signal_sentries, signal.SIGCONT)
        return sandbox

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Outside its turns a side's gVisor is stopped. Its timers would double the others' figures."""
        self._signal_sentries(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal_sentries(signal.SIGSTOP)

    def _signal_sentries(self, number: int) -> None:
        for launch in self._launches.values():
            if isinstance(launch, Sandbox) and self.runtime == "runsc":
                with suppress(ProcessLookupError):
                    os.kill(launch.sentry, number)

    def end_programs(self) -> None:
        """Ends what a failed part has left in its containers."""
        for launch in self._launches.values():
            if isinstance(launch, Sandbox):
                launch.end_programs()
