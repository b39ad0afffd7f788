"""The guest's Soft-RoCE devices, and traffic over them."""

import contextlib
import os
import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .process import TIMEOUT, Result, Word, run, start, wait_until
from .proxy import Launch

# rxe0's address, which is its GID 1.
ADDRESS = "192.0.2.1"
# Where the ping-pongs and perftest meet.
DEFAULT_PORT = 18515
DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Rxe:
    """A further device, on a dummy link of its own."""

    name: str
    netdev: str
    address: str

    @classmethod
    def add(cls, number: int, name: str | None = None) -> "Rxe":
        device = cls(name or f"rxe{number}", f"d{number}", f"198.18.{number}.1")
        run("ip", "link", "add", device.netdev, "up", "type", "dummy")
        run("ip", "address", "add", f"{device.address}/24", "dev", device.netdev)
        run("rdma", "link", "add", device.name, "type", "rxe", "netdev", device.netdev)
        wait_until(device._ready, f"{device.name} to come up")
        return device

    def _ready(self) -> bool:
        port = DEVICES / self.name / "ports/1"
        return "ACTIVE" in (port / "state").read_text() and ":ffff:c612:" in (port / "gids/1").read_text()

    @property
    def uverbs(self) -> str:
        """The name of its node, such as uverbs1."""
        nodes = Path("/sys/class/infiniband_verbs").glob("uverbs*")
        return next(node.name for node in nodes if (node / "ibdev").read_text().strip() == self.name)

    def remove(self) -> None:
        """Does nothing to what is already gone."""
        if (DEVICES / self.name).exists():
            run("rdma", "link", "delete", self.name)
        if Path("/sys/class/net", self.netdev).exists():
            run("ip", "link", "delete", self.netdev)


def sent_packets(device: str = "rxe0") -> int:
    counters = DEVICES / device / "ports/1/hw_counters"
    (counters / "lifespan").write_text("0")  # Or the kernel may answer from its cache.
    return int((counters / "sent_pkts").read_text())


@contextlib.contextmanager
def traffic(at_least: int = 1, device: str = "rxe0") -> Iterator[None]:
    """Asserts that the block sends packets through the device."""
    before = sent_packets(device)
    yield
    sent = sent_packets(device) - before
    assert sent >= at_least, f"{device} sent {sent} packets, fewer than {at_least}"


def resources() -> Counter[str]:
    """How many objects of each kind (ctx, pd, cq, qp, mr, ...) the kernel holds on rxe0.

    On a machine with cards it counts only their contexts, since their drivers keep objects of their own.
    Every object of a program's ends with its context.
    """
    if not (DEVICES / "rxe0").exists():
        return Counter(ctx=sum(map(int, re.findall(r"\bctx (\d+)", run("rdma", "resource", "show").stdout))))
    fields = run("rdma", "resource", "show", "rxe0").stdout.split()[2:]
    return Counter(dict(zip(fields[::2], map(int, fields[1::2]), strict=True)))


def listening(port: int = DEFAULT_PORT) -> bool:
    """Whether a TCP socket listens on the port."""
    tables = [Path(table) for table in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(table)]
    sockets = (line.split() for table in tables for line in table.read_text().splitlines())
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)


def cm_listening() -> bool:
    """Whether an rdma_cm id listens."""
    return "LISTEN" in run("rdma", "resource", "show", "cm_id").stdout


def pair(
    server: Sequence[Word],
    client: Sequence[Word],
    ready: Callable[[], object] = listening,
    env: Mapping[str, Word] | None = None,
    timeout: float = TIMEOUT,
) -> tuple[Result, Result]:
    """Starts the server, and the client once `ready`. Both must succeed."""
    process = start(*server, env=env)
    process.wait_for(ready, "the server to listen", timeout)
    result = run(*client, env=env, timeout=timeout)
    return process.wait(timeout=timeout), result


def perftest_by_cm(
    server: Sequence[Word], client: Sequence[Word], end_server: Callable[[], object] = lambda: None
) -> Result:
    """Gives the client's result. With -R it connects a second time, without waiting for the server to listen
    again. Losing that race, as it can on the bare device, is the one failure that is tried again."""
    for attempts_left in reversed(range(4)):
        listener = start(*server)
        listener.wait_for(cm_listening, "the server to listen")
        connector = start(*client)
        if "REJECTED; error: 8" not in connector.wait(check=False).stderr or not attempts_left:
            break
        listener.signal(signal.SIGKILL)
        end_server()
        listener.wait(check=False)
        wait_until(lambda: not cm_listening(), "the server to be gone")
    result = connector.wait()
    listener.wait()
    return result


def pingpong(
    server: Launch,
    client: Launch,
    *options: Word,
    program: Word = "ibv_rc_pingpong",
    device: str = "rxe0",
    rounds: int = 50,
) -> None:
    """One of rdma-core's ping-pongs, with the payload and the packet counter checked."""
    command: list[Word] = [program, "-d", device, "-g", 1, "-n", rounds, "-c", *options]
    with traffic(2 * rounds, device):
        results = pair(server(*command), client(*command, "127.0.0.1"))
    for result in results:
        assert f"{rounds} iters in" in result.stdout, result
        assert "invalid data" not in result.stdout, result
