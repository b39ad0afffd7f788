"""A container or gVisor sandbox that outlives the commands run in it, and its processes on the host."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .containers import Bundle, Bundles, bind, bundles, list_device
from .inspection import task_status, write_policy
from .needs import ROOT, TARGET
from .process import Word, end_since, run, start, started_count


class Sandbox:
    """A container on the host's network, for uid 1000. By default it is runsc's, with rxe0 and rdma_cm: mark
    the test `needs("runsc")`.

    Calling it gives the command line that runs a command inside, so it serves as a `Launch`.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.__name__ = bundle.runtime
        self.sentry = bundle.pid()

    @classmethod
    def start(
        cls,
        make: Bundles,
        policy: str = "",
        *flags: str,
        memlock: int | None = None,
        runtime: str = "runsc",
        nodes: Iterable[str] = ("uverbs0", "rdma_cm"),
        network: Path | None = None,
    ) -> "Sandbox":
        bundle = make(runtime, "sleep", "infinity", nodes=nodes)
        if runtime == "runsc":
            bundle.flags = ["--network=host", "--ignore-cgroups", *flags]
        elif os.path.exists("/dev/udmabuf"):
            # Programs make dma-bufs with it. Debian's 6.1 has none.
            number = os.stat("/dev/udmabuf").st_rdev
            list_device(bundle.spec, "/dev/udmabuf", os.major(number), os.minor(number))
            bundle.spec["linux"]["devices"][-1]["fileMode"] = 0o666
        bundle.options = ["--policy", write_policy(bundle.directory, policy)]
        if network:
            bundle.join_network(network)
        if memlock:
            bundle.spec["process"]["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "soft": memlock, "hard": memlock}]
        # Open MPI wants its settings, a name for the user, and somewhere to write.
        for name in ("openmpi", "alternatives"):
            shutil.copytree(Path("/etc", name), bundle.rootfs / "etc" / name, symlinks=True)
        (bundle.rootfs / "etc/passwd").write_text("user:x:1000:1000::/tmp:/bin/sh\n")
        bundle.spec["process"]["env"].append("HOME=/tmp")
        # runc gives a tmpfs the mode of its mount point.
        (bundle.rootfs / "tmp").chmod(0o1777)
        bundle.spec["hostname"] = "localhost"
        bundle.spec["mounts"] += [
            {"destination": path, "type": "tmpfs", "source": "tmpfs", "options": ["mode=1777"]}
            for path in ("/tmp", "/dev/shm")
        ]
        cache = Path(os.environ["XDG_CACHE_HOME"], "rdmaproxy")
        bundle.spec["mounts"] += [bind(path, str(path)) for path in (ROOT / "tests", TARGET / "needs", cache)]
        start(*bundle.command("create")).wait()
        run(*bundle.wrapper("start", bundle.id))
        return cls(bundle)

    def __call__(self, *command: Word) -> list[Word]:
        return self.bundle.wrapper("exec", "--user=1000:1000", self.bundle.id, *command)

    def grant(self) -> Any:
        return self.bundle.grant()

    def end_programs(self) -> None:
        """Killing a command line of ours leaves its program running."""
        run(*self("sh", "-c", "kill -9 -1"), check=False)

    def tasks(self) -> dict[int, dict[str, str]]:
        """The status of each of the host's processes in the sandbox: the sentry, its stubs, and delegates."""
        everyone = {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                everyone[int(pid)] = task_status(Path("/proc", pid))

        def is_inside(pid: int) -> bool:
            return pid == self.sentry or (pid in everyone and is_inside(int(everyone[pid]["PPid"])))

        return {pid: task for pid, task in everyone.items() if is_inside(pid)}

    def delegates(self) -> list[int]:
        return [pid for pid, task in self.tasks().items() if task["TracerPid"] != "0"]

    def zombies(self) -> list[int]:
        return [pid for pid, task in self.tasks().items() if task["State"].startswith("Z")]


@contextlib.contextmanager
def sandboxes(count: int) -> Iterator[list[Sandbox]]:
    """Sandboxes for the tests of one file to share."""
    started_before = started_count()
    with bundles() as make:
        yield [Sandbox.start(make) for _ in range(count)]
    end_since(started_before)
