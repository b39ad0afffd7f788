"""The measurements. Each gives figures by name, for one side of one round."""

import functools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import ADDRESS, Word, pair, perftest_by_cm, run, start, wait_until, workers
from harness.containers import Podman, bundles
from harness.inspection import processes_of, threads_of

Figures = dict[str, float]
PERFTEST = ["-d", "rxe0", "-F"]
NOW = ["date", "+%s.%N"]
# Starts the name of each figure that sets runsc beside runc.
GVISOR = "gvisor_"


class Side:
    """The bare device, or a running mount. No worker's start is in a figure, unless that is its point."""

    def __init__(self, mount: Path | None) -> None:
        self.mount = mount

    def __call__(self, *command: Word) -> list[Word]:
        return ["rdmaproxy", "exec", "--mount", self.mount, "--", *command] if self.mount else list(command)

    def timed(self, *command: Word) -> list[Word]:
        """A command that also prints how long it ran inside the sandbox."""
        return self("bash", "-c", 's=$EPOCHREALTIME; "$@" && echo "ran $s $EPOCHREALTIME"', "bash", *command)


@contextmanager
def mounted(program: Word = "rdmaproxy") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        server = start(program, "mount", directory)
        server.wait_for_output("Serving")
        try:
            yield Path(directory)
        finally:
            server.signal(15)
            server.wait()


def milliseconds_in(output: str) -> float:
    ((begin, end),) = re.findall(r"^ran (\S+) (\S+)$", output, re.MULTILINE)
    return (float(end) - float(begin)) * 1e3


def figures_of(command: list[Word], prefix: str = "") -> Figures:
    lines = re.findall(r"^(\w+) ([\d.]+)$", run(*command).stdout, re.MULTILINE)
    return {prefix + name: float(value) for name, value in lines}


def verbs(part: str) -> Callable[[Side], Figures]:
    return lambda side: figures_of(side("bench", part))


def gvisor(side: Side) -> Figures:
    """Both sides use the wrapper: runc takes the bare device's place, and runsc the mount's."""
    with bundles() as make:
        bundle = make("runsc" if side.mount else "runc", "bench", "calls-and-posts")
        figures = figures_of(bundle.command(), GVISOR)
    # The sentry answers that one itself.
    del figures[f"{GVISOR}empty"]
    return figures


def perftest(side: Side, column: int, *command: Word) -> float:
    command = (*command, *PERFTEST, "-x", 1)
    _, client = pair(side(*command), side(*command, "127.0.0.1"))
    (results,) = re.findall(r"^ *\d+ +\d+ +\d.*", client.stdout, re.MULTILINE)
    return float(results.split()[column])


def bandwidth(side: Side) -> Figures:
    return {"bandwidth": perftest(side, 3, "ib_write_bw", "-s", 65536, "-n", 1500)}


def latency(side: Side) -> Figures:
    return {"latency": perftest(side, 4, "ib_write_lat", "-s", 2, "-n", 1000)}


def startup(side: Side) -> Figures:
    command: list[Word] = ["ib_write_bw", *PERFTEST, "-R", "-n", 5, "-s", 64]
    client = perftest_by_cm(side(*command), side.timed(*command, ADDRESS))
    return {"startup": milliseconds_in(client.stdout)}


def allreduce(side: Side) -> Figures:
    choices = {"pml": "ucx", "btl": "self", "osc": "pt2pt", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    env = {f"OMPI_MCA_{name}": value for name, value in choices.items()}
    env |= {"UCX_TLS": "rc_verbs,ud_verbs,self", "UCX_NET_DEVICES": "rxe0:1"}
    env |= {"UCX_UD_VERBS_ETH_DGID_CHECK": "n"}
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    return {"allreduce": milliseconds_in(run(*side.timed(*mpirun, "mpi_allreduce"), env=env).stdout)}


def milliseconds_to_start(command: list[Word], pause: float) -> float:
    """The container's program must be NOW."""
    begin = time.time()
    process = start(*command)
    # Polling for the output would slow the start down, and podman lingers for 20 s in this guest.
    time.sleep(pause)
    process.wait_for(lambda: process.stdout, "the container's program")
    process.signal(9)
    return (float(process.stdout) - begin) * 1e3


def runc(side: Side) -> Figures:
    with bundles() as make:
        bundle = make("runc", *NOW)
        wrapped = bundle.command()
        plain: list[Word] = ["runc", "run", "--bundle", bundle.directory, bundle.id]
        return {"runc": milliseconds_to_start(wrapped if side.mount else plain, 1)}


def podman(side: Side) -> Figures:
    engine, wrapper = podman_and_wrapper()
    command = engine.run(wrapper if side.mount else "runc", ["--device=/dev/infiniband/uverbs0"], *NOW)
    return {"podman": milliseconds_to_start(command, 2.5)}


@functools.cache
def podman_and_wrapper() -> tuple[Podman, Path]:
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    wrapper = directory / "rdmaproxy-runc"
    wrapper.symlink_to(shutil.which("rdmaproxy") or "rdmaproxy")
    return Podman(directory), wrapper


def preload(side: Side) -> Figures:
    env = {"LD_PRELOAD": str(side.mount / "lib/librdmaproxy-preload.so")} if side.mount else {}
    begin = time.monotonic()
    os.waitpid(os.posix_spawn("/bin/true", ["true"], env), 0)
    return {"preload": (time.monotonic() - begin) * 1e3}


def idle_worker() -> Figures:
    """A worker whose device has been opened and closed: its memory, and its CPU time over five seconds."""
    others = workers()
    with mounted() as mount:
        run(*Side(mount)("ibv_devinfo"))
        (worker,) = workers() - others
        wait_until(lambda: not delegates(worker), "the delegate to end")
        # The end of a program is followed by a moment of cleaning up.
        time.sleep(1)

        processes = [Path(f"/proc/{pid}") for pid in processes_of(worker)]

        def ticks() -> int:
            fields = [(process / "stat").read_text().rpartition(")")[2].split() for process in processes]
            return sum(int(field) for own in fields for field in own[11:13])

        def mebibytes(*names: str) -> float:
            rollups = "".join((process / "smaps_rollup").read_text() for process in processes)
            sizes = re.findall(rf"^(?:{'|'.join(names)}):\s+(\d+) kB", rollups, re.MULTILINE)
            return sum(map(int, sizes)) / 1024

        before = ticks()
        time.sleep(5)
        return {
            "proportional_mib": mebibytes("Pss"),
            "private_mib": mebibytes("Pss_Anon", "Pss_Shmem"),
            "cpu_ms": (ticks() - before) * 1e3 / os.sysconf("SC_CLK_TCK"),
        }


def delegates(worker: int) -> bool:
    return any(thread["Name"] == "tracer" for thread in threads_of(worker))


# The parts that start their own workers, and so cannot be run against a baseline.
OWN_WORKERS = {"runc", "podman", "gvisor"}

PARTS: dict[str, Callable[[Side], Figures]] = {
    **{part: verbs(part) for part in ("calls", "control", "large", "objects", "threads", "doorbell")},
    **{
        part.__name__: part
        for part in (bandwidth, latency, startup, allreduce, preload, runc, podman, gvisor)
    },
}

# How often the two sides take turns within a round, where that is not once. The machine's speed wanders.
TURNS = {
    "calls": 2,
    "control": 2,
    "large": 2,
    "bandwidth": 2,
    "latency": 3,
    "allreduce": 2,
    "preload": 100,
    "runc": 2,
    "podman": 2,
}
